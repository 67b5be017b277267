"""solorl bundle, and what a run records for a paper."""

import json
import os
import zipfile
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import pytest
from support import ROOT, flags, python, same_weights, solorl_command, train

from algos import mappo, ppo

WORLD = """
import gymnasium
from . import sizes
def make(): return gymnasium.make("CartPole-v1", max_episode_steps=sizes.LIMIT)
"""
# Where solorl is installed, hide all of it but the archive's copy.
ISOLATED = """
import os, runpy, sys
sys.modules.update(algos=None, evals=None)
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
assert all(m.__file__.startswith(os.getcwd()) for name, m in sys.modules.items() if name.startswith("solorl"))
"""


@pytest.mark.thorough
def test_archive_repeats_the_run_by_itself(capsys):
    Path("world").mkdir()
    sources = {
        "world/__init__.py": "",
        "world/maze.py": WORLD,
        "world/sizes.py": "LIMIT = 9",
        "unused.py": "",
        "extra.py": "",
    }
    for name, text in (sources | {"mine.py": "import extra\n" + Path(ppo.__file__).read_text()}).items():
        Path(name).write_text(text)
    python("mine.py", *flags(ppo, env_id="world.maze:make", run_dir="run", wandb_entity="my-lab"))
    Path("run/config.json").write_text(
        Path("run/config.json").read_text().replace('"ray_address": null', '"ray_address": "my-lab:6379"')
    )
    Path("mine.py").write_text("edited since")
    assert solorl_command("bundle", "run", "--out", "code.zip") == 0
    assert solorl_command("bundle", "run", "--out", "code.zip") == 2

    with zipfile.ZipFile("code.zip") as archive:
        archive.extractall("elsewhere")
        files = {name.removeprefix("code/"): archive.read(name).decode() for name in archive.namelist()}
    own = {name for name in files if not name.startswith("solorl/")}
    assert own == {*sources, "mine.py", "flags.json", "requirements.txt", "README.md"} - {"unused.py"}
    assert not [name for name in files if any(part in name for part in ("tools", "hub", "hindsight", "soap"))]
    assert not any(word in text for text in files.values() for word in (str(Path.cwd()), str(ROOT), "my-lab"))
    assert f"gymnasium=={gym.__version__}\n" in files["requirements.txt"] and "solorl" not in files["requirements.txt"]
    assert "ruamel.yaml==" in files["requirements.txt"] and "Warning" not in capsys.readouterr().err
    assert "python -m mine --config flags.json" in files["README.md"] and "MIT" in files["solorl/LICENSE"]
    words = ["mine", "--config", "flags.json", "--run-dir", "again"]
    python("-c", ISOLATED, *words, cwd="elsewhere/code", env=os.environ | {"PYTHONPATH": ""})
    assert same_weights("run", "elsewhere/code/again")


@pytest.mark.thorough
def test_missing_data_file_is_named(capsys):
    Path("limit.txt").write_text("9")
    Path("reads.py").write_text(
        WORLD.replace("from . import sizes", "").replace("sizes.LIMIT", "int(open('limit.txt').read())")
    )
    train(ppo, env_id="reads:make", run_dir="run")
    assert solorl_command("bundle", "run", "--out", "code.zip") == 0 and "limit.txt" in capsys.readouterr().err


def test_what_no_command_can_repeat_is_refused(capsys):
    train(ppo, env=lambda: gym.make("CartPole-v1"), run_dir="run")
    for run, words in {"run": "given in Python", "run/model.pt": "a run's folder"}.items():
        assert solorl_command("bundle", run, "--out", "code.zip") == 2 and words in capsys.readouterr().err


def test_run_records_the_version_of_its_environments_package():
    run_dir = train(mappo, env_id="mpe2.simple_spread_v4", eval_episodes=0).run_dir
    assert json.loads((run_dir / "config.json").read_text())["versions"]["mpe2"] == metadata.version("mpe2")


def test_citation_has_the_packages_version():
    assert f"\nversion: {metadata.version('solorl')}\n" in (ROOT / "CITATION.cff").read_text()
