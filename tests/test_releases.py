"""Released programs keep working, and do what they did. When one of these fails, mend the package and not the test."""

import importlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import releases
import torch
from filelock import FileLock
from support import ROOT, charts, load, python, small

import evals
import solorl
from evals.scripts import import_script

CASES = [(release, name) for release in releases.RELEASES for name in releases.scripts_of(release)]
every_released_script = pytest.mark.parametrize(("release", "name"), CASES)
SAMPLE = ("ppo", "sac", "mappo", "dqn_atari")
# Today's scripts explore or normalise rewards otherwise. test_fixtures.py holds that they take over the whole state.
REWORKED = ("dqn", "pbt_ppo", "ppo", "ppo_continuous", "ppo_lstm")
TASKS = {"mappo": {"env_id": "mpe2.simple_speaker_listener_v4"}, "ppo": {"env_id": "Taxi-v4"}}
TASKS |= {"dqn": TASKS["ppo"] | {"buffer_size": 100}, "rainbow_atari": {"buffer_size": 100}}


def stock(name):
    return importlib.import_module(f"algos.{name}")


def settings_of(name):
    return small(stock(name), **TASKS.get(name, {}))


@pytest.fixture
def shared_folder(release, tmp_path_factory):
    """One for all of pytest's processes, with the release's source in it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / release
    with FileLock(f"{folder}.lock"):
        return folder if folder.exists() else releases.unpack(release, folder)


@pytest.fixture
def copy(shared_folder, name):
    return import_script(shared_folder / "algos" / f"{name}.py")


@pytest.fixture
def recorded(shared_folder, release):
    """What the release itself does on this machine, so that results can be held to the last digit."""
    with FileLock(f"{shared_folder}.lock"):
        if not (shared_folder / "surface.json").exists():
            path = os.pathsep.join(map(str, [shared_folder, shared_folder / "utils", ROOT / "tests"]))
            settings = json.dumps({name: settings_of(name) for name in releases.scripts_of(release)})
            python("-m", "releases", settings, cwd=shared_folder, env=os.environ | {"PYTHONPATH": path})
    return shared_folder


@pytest.fixture
def single_precision(monkeypatch):
    """Running statistics as format 1 rounded them. Today's differ in a last digit, which training amplifies."""

    def update(own, x):
        if own.enabled and x.numel():
            samples = x.detach().reshape(-1, *own.mean.shape)
            var, mean = torch.var_mean(samples, dim=0, correction=0)
            share = len(samples) / own.count.add_(len(samples))
            own.var.lerp_(var + (1 - share) * (mean - own.mean).square(), share)
            own.mean.lerp_(mean, share)
            own.std.copy_((own.var + 1e-8).sqrt())

    monkeypatch.setattr(solorl.Normalizer, "update", update)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def assert_same_run(ours, theirs, rounding=0):
    weights, expected = (load(run_dir / "model.pt")["policy"] for run_dir in (ours, theirs))
    weights = {name.replace(".rnn.", "."): tensor for name, tensor in weights.items()}
    torch.testing.assert_close({name: weights[name] for name in expected}, dict(expected), atol=rounding, rtol=0)
    assert read_json(ours / "eval.json").items() >= read_json(theirs / "eval.json").items()
    assert read_json(ours / "config.json").keys() >= read_json(theirs / "config.json").keys()
    found, expected = charts(ours), charts(theirs)
    assert found.keys() >= expected.keys()
    for tag in expected.keys() - {"charts/SPS"}:
        np.testing.assert_allclose(found[tag], expected[tag], atol=rounding, rtol=rounding, err_msg=tag)
    for path in theirs.glob("*.csv"):
        assert (ours / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("release", "name"),
    [pytest.param(*case, marks=[] if case[1] in SAMPLE else pytest.mark.thorough) for case in CASES],
)
def test_released_script_trains_resumes_and_evaluates(name, copy):
    copy.train(copy.Args(**small(stock(name), run_dir="run")))
    before = load("run/model.pt")["policy"]
    result = copy.train(copy.Args(resume="run", total_timesteps=512))
    after = load("run/model.pt")
    assert after["step"] >= 512 and not all(map(torch.equal, before.values(), after["policy"].values()))
    assert evals.evaluate("run", eval_episodes=2, script=copy.__file__) == result.evaluation
    assert evals.evaluate("run", eval_episodes=2) == result.evaluation


@pytest.mark.thorough
@every_released_script
def test_released_script_gives_the_weights_charts_and_returns_that_it_gave(name, copy, recorded, single_precision):
    copy.train(copy.Args(**settings_of(name), run_dir="run"))
    assert_same_run(Path("run"), recorded / "first" / name)
    copy.train(copy.Args(resume="run", total_timesteps=512))
    assert_same_run(Path("run"), recorded / "longer" / name)


@pytest.mark.thorough
@every_released_script
@pytest.mark.parametrize("by", ["copy", "stock"])
def test_run_that_a_release_saved_replays_and_goes_on_as_it_would_have(name, by, copy, recorded, single_precision):
    """A lost transition, moment or random state would change the weights."""
    script, run_dir = copy if by == "copy" else stock(name), shutil.copytree(recorded / "first" / name, Path("run"))
    replayed = evals.evaluate(run_dir, eval_episodes=2, script=script.__file__ if by == "copy" else None)
    assert json.loads(replayed.to_json()).items() >= read_json(run_dir / "eval.json").items()
    script.train(script.Args(resume="run", total_timesteps=512))
    if by == "stock" and name in REWORKED:
        assert load(run_dir / "model.pt")["step"] == load(recorded / "longer" / name / "model.pt")["step"]
    else:
        assert_same_run(run_dir, recorded / "longer" / name, rounding=0 if by == "copy" else 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("release", releases.RELEASES)
def test_released_names_arguments_and_flags_are_all_there(release, recorded):
    then, now = read_json(recorded / "surface.json"), releases.surface(releases.scripts_of(release))
    for command, flags in then["flags"].items():
        assert set(flags) <= set(now["flags"][command]), command
    for name, arguments in then["names"].items():
        assert now["names"][name][: len(arguments)] == arguments or name.endswith("Args"), name


@pytest.mark.thorough
@pytest.mark.parametrize("release", releases.RELEASES)
def test_released_script_runs_from_the_command_line(shared_folder):
    shutil.copy(shared_folder / "algos/ppo.py", "mine.py")
    trained = python("mine.py", "--total-timesteps", 64, "--num-envs", 1, "--run-dir", "run")
    assert trained.stdout.split()[-2:] == ["--script", "mine.py"]
    assert Path("run/script.py").read_bytes() == Path("mine.py").read_bytes()
