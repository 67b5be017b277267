"""Released programs keep working, and do what they did. When one of these fails, mend the package and not the test."""

import importlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import releases
import torch
from data_probes import folder_of, record
from filelock import FileLock
from support import ROOT, charts, load, python, small

import evals
import solorl
from evals.scripts import import_script

CASES = [(release, name) for release in releases.RELEASES for name in releases.scripts_of(release)]
every_released_script = pytest.mark.parametrize(("release", "name"), CASES)
SAMPLE = ("ppo", "sac", "mappo", "dqn_atari")
# The changelog has an upgrade step for each.
RETIRED = r"Spaces\.of$|Envs\.(step_some|failure|waiting)$|Envs$|\.outlasts$|"  # the manual showed none of these
RETIRED += r"(Frame|Prioritized)Replay|(Adam|RMSProp)(\.minimize|\.lr$|\(max_grad_norm|\(average)|Run\((?!args|script)"
TASKS = {"mappo": {"env_id": "mpe2.simple_speaker_listener_v4"}, "ppo": {"env_id": "Taxi-v4"}}
TASKS |= {"dqn": TASKS["ppo"] | {"buffer_size": 100}, "rainbow_atari": {"buffer_size": 100}}


def stock(name):
    return importlib.import_module(f"algos.{name}")


def settings_of(name, folder):
    if issubclass(stock(name).Args, solorl.OfflineArgs):
        return {"dataset": str(folder / "data"), "total_updates": 20, "hidden_size": 32, "eval_episodes": 2}
    return small(stock(name), **TASKS.get(name, {}))


def extended(script, settings):
    return script.train(script.Args(resume="run", **releases.doubled(settings)))


@pytest.fixture
def shared_folder(release, tmp_path_factory):
    """One for all of pytest's processes, with the release's source in it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / release
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            shutil.move(
                folder_of(record("Pendulum-v1", max_episode_steps=20)), releases.unpack(release, folder) / "data"
            )
    return folder


@pytest.fixture
def copy(shared_folder, name):
    return import_script(shared_folder / "algos" / f"{name}.py")


@pytest.fixture
def recorded(shared_folder, release):
    """What the release itself does on this machine, so that results can be held to the last digit."""
    with FileLock(f"{shared_folder}.lock"):
        if not (shared_folder / "surface.json").exists():
            path = os.pathsep.join(map(str, [shared_folder, shared_folder / "utils", ROOT / "tests"]))
            settings = json.dumps({name: settings_of(name, shared_folder) for name in releases.scripts_of(release)})
            python("-m", "releases", settings, cwd=shared_folder, env=os.environ | {"PYTHONPATH": path})
    return shared_folder


@pytest.fixture
def released_statistics(monkeypatch):
    """Observations as the release scaled them. Today's ignore an entry that has not varied."""
    update = solorl.Normalizer.update

    def floored(own, x):
        update(own, x)
        if own.enabled and x.numel():
            own.std.copy_(torch.addcmul(own.exact_var, own.exact_mean, own.exact_mean, value=1e-12).sqrt().clamp(1e-30))

    monkeypatch.setattr(solorl.Normalizer, "update", floored)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def assert_same_run(ours, theirs):
    weights, expected = (load(run_dir / "model.pt")["policy"] for run_dir in (ours, theirs))
    torch.testing.assert_close({name: weights[name] for name in expected}, dict(expected), atol=0, rtol=0)
    assert read_json(ours / "eval.json").items() >= read_json(theirs / "eval.json").items()
    assert read_json(ours / "config.json").keys() >= read_json(theirs / "config.json").keys()
    found, expected = charts(ours), charts(theirs)
    assert found.keys() >= expected.keys()
    for tag in expected.keys() - {"charts/SPS", *(tag for tag in expected if tag.startswith("eval/"))}:
        np.testing.assert_array_equal(found[tag], expected[tag], err_msg=tag)
    for path in theirs.glob("*.csv"):
        assert (ours / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("release", "name"),
    [pytest.param(*case, marks=[] if case[1] in SAMPLE else pytest.mark.thorough) for case in CASES],
)
def test_released_script_trains_resumes_and_evaluates(name, copy, shared_folder):
    copy.train(copy.Args(**(settings := settings_of(name, shared_folder)), run_dir="run"))
    before = load("run/model.pt")
    result = extended(copy, settings)
    after = load("run/model.pt")
    assert after["step"] > before["step"] and not all(
        map(torch.equal, *(m["policy"].values() for m in (before, after)))
    )
    assert evals.evaluate("run", eval_episodes=2, script=copy.__file__) == result.evaluation


@pytest.mark.thorough
@every_released_script
def test_released_script_gives_the_weights_charts_and_returns_that_it_gave(name, copy, recorded, released_statistics):
    copy.train(copy.Args(**(settings := settings_of(name, recorded)), run_dir="run"))
    assert_same_run(Path("run"), recorded / "first" / name)
    extended(copy, settings)
    assert_same_run(Path("run"), recorded / "longer" / name)


@pytest.mark.thorough
@every_released_script
def test_run_that_a_release_saved_replays_and_goes_on_as_it_would_have(name, copy, recorded, released_statistics):
    """A lost transition, moment or random state would change the weights."""
    run_dir = shutil.copytree(recorded / "first" / name, Path("run"))
    env_id = load(run_dir / "model.pt")["env"]["env_id"]
    for script in (copy.__file__, None):
        replayed = evals.evaluate(run_dir, eval_episodes=2, script=script, env_id=env_id)
        assert json.loads(replayed.to_json()).items() >= read_json(run_dir / "eval.json").items()
    extended(copy, settings_of(name, recorded))
    assert_same_run(run_dir, recorded / "longer" / name)


@pytest.mark.thorough
@pytest.mark.parametrize("release", releases.RELEASES)
def test_released_names_arguments_and_flags_are_all_there(release, recorded):
    then, now = read_json(recorded / "surface.json"), releases.surface(releases.scripts_of(release))
    for command, flags in then["flags"].items():
        assert set(flags) <= set(now["flags"][command]), command
    promised = {
        name: [argument for argument in arguments if not re.search(RETIRED, f"{name}({argument}")]
        for name, arguments in then["names"].items()
        if not (re.search(RETIRED, name) or name.endswith("Args"))
    }
    assert {
        name: now["names"][name][: len(kept)] for name, kept in promised.items() if name in now["names"]
    } == promised


@pytest.mark.thorough
@pytest.mark.parametrize("release", releases.RELEASES)
def test_released_script_runs_from_the_command_line(shared_folder):
    shutil.copy(shared_folder / "algos/ppo.py", "mine.py")
    trained = python("mine.py", "--total-timesteps", 64, "--num-envs", 1, "--run-dir", "run")
    assert trained.stdout.split()[-2:] == ["--script", "mine.py"]
    assert Path("run/script.py").read_bytes() == Path("mine.py").read_bytes()
