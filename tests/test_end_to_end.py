"""The commands that people type."""

import json
import os
import re
import runpy
import shlex
import warnings
from pathlib import Path

import pytest
from support import (
    ONE_OF_EACH_KIND,
    charts,
    command,
    every_script,
    every_script_in_slow_runs,
    final_evaluation,
    flags,
    load,
    name_of,
    needs_envpool,
    on_probe,
    plays_episodes,
    python,
    quick_where,
    same_weights,
    script_command,
    standard_env,
    train,
)

from algos import dqn, ppo


@pytest.fixture
def without_training_libraries(tmp_path):
    """An environment in which importing any of them ends the process."""
    (blocked := tmp_path / "blocked").mkdir()
    for name in ("envpool", "gym", "stable_baselines3", "wandb", "ray"):
        (blocked / f"{name}.py").write_text(f"raise SystemExit('imported {name}')")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(blocked), os.environ["PYTHONPATH"]])}


def check_training(script, out, err):
    """Gives the words of the command that it printed, and its evaluation."""
    (run_dir,) = Path("runs").iterdir()
    assert re.fullmatch(
        rf"{standard_env(script).replace(':', '-')}__{name_of(script)}__1__\d{{8}}-\d{{6}}", run_dir.name
    )
    assert len(charts(run_dir)["charts/episodic_return"]) >= 8
    assert (run_dir / "script.py").read_bytes() == Path(script.__file__).read_bytes()
    step = load(run_dir / "checkpoint.pt")["step"]
    assert 256 <= step < 256 + (80 if plays_episodes(script) else 1)
    assert "\r" not in err and f"step {step}/256, return" in err

    module = f"evals.{script.SCRIPT.family}_eval"
    own = ["--env-id", standard_env(script)] * (":" in standard_env(script))
    words = ["-m", module, "--model-path", str(run_dir / "model.pt"), *own]
    assert out.splitlines()[-1].split() == ["python", *words]
    return words, final_evaluation(run_dir)


@quick_where(lambda script: name_of(script) in ONE_OF_EACH_KIND)
def test_train_save_and_reload_without_envpool(script, without_training_libraries):
    trained = python(script.__file__, *flags(script, env_backend="auto"))
    words, evaluation = check_training(script, trained.stdout, trained.stderr)
    rerun = python(*words, "--eval-episodes", 2, "--json", env=without_training_libraries)
    assert json.loads(rerun.stdout) == evaluation


@every_script
def test_printed_command_repeats_the_evaluation(script, capsys):
    assert script_command(script, *flags(script, env_backend="auto")) == 0
    (_, module, *words), _ = check_training(script, *(trained := capsys.readouterr()))
    with warnings.catch_warnings(action="ignore"):  # that the module has been imported before
        assert command(lambda: runpy.run_module(module, run_name="__main__"), *words, "--eval-episodes", 2) == 0
    assert (printed := capsys.readouterr().out).startswith("Mean return") and trained.out.startswith(printed)


@pytest.mark.thorough
def test_the_short_dqn_command_and_its_evaluation():
    python(dqn.__file__, *shlex.split("--save-model True --total-timesteps 2000 --learning-starts 1000"))
    (model,) = Path("runs").glob("*/model.pt")
    assert "over 10 episodes" in python("-m", "evals.dqn_eval", "--model-path", model).stdout


@pytest.mark.thorough
@quick_where(lambda script: name_of(script) != "pqn_atari")  # its default rollout is large
def test_tiny_budget_runs(script):
    tiny = {"learning_starts": 10, "total_timesteps": 16, "buffer_size": 10, "batch_size": 4}
    defaults = dict.fromkeys(["num_envs", "num_steps", "num_minibatches", "train_frequency"])
    assert script_command(script, *flags(script, **tiny, **defaults, run_dir="run")) == 0
    assert load("run/model.pt")["step"] >= 16
    assert any(tag.startswith(("losses/", "population/")) for tag in charts("run"))


@pytest.mark.thorough
@every_script_in_slow_runs
def test_same_seed_same_weights(script):
    python(script.__file__, *flags(script, env_backend="auto", seed=3, run_dir="there"))
    train(script, env_backend="auto", seed=3, run_dir="here")
    train(script, env_backend="auto", seed=4, run_dir="other")
    assert same_weights("here", "there")
    assert not same_weights("here", "other")


@pytest.mark.thorough
@every_script_in_slow_runs
def test_watching_a_run_does_not_change_it(script):
    train(script, run_dir="plain")
    train(script, run_dir="watched", eval_interval=64, checkpoint_seconds=0, capture_video=True)
    assert same_weights("plain", "watched")


@pytest.mark.thorough
@every_script_in_slow_runs
def test_edited_copy_beside_its_owners_utils(script):
    Path("mine").mkdir()
    Path("mine/utils.py").write_text("from torch.nn import Softsign")
    source, swaps = re.subn(r"nn\.(Tanh|ReLU)\b", "utils.Softsign", Path(script.__file__).read_text())
    assert swaps
    copy = Path("mine", Path(script.__file__).name)
    copy.write_text(source.replace("import solorl\n", "import solorl\nimport utils\n"))
    trained = python(copy, *flags(script, run_dir="run"))
    assert trained.stdout.split()[-2:] == ["--script", str(copy)]

    refused = python("-m", "evals", "--model-path", "run", succeeds=False)
    assert "other outputs" in refused.stderr and f"--script {Path('run/script.py')}" in refused.stderr
    assert "Traceback" not in refused.stderr
    rerun = python("-m", "evals", "--model-path", "run", "--script", copy, "--eval-episodes", 2, "--json")
    assert json.loads(rerun.stdout) == final_evaluation("run")


@pytest.mark.thorough
def test_environment_module_in_the_working_directory_with_async_workers():
    Path("my_sim.py").write_text(
        "import gymnasium, probes\nclass Sim(probes.Chatty): ...\ngymnasium.register('Sim-v0', 'my_sim:Sim')"
    )
    settings = on_probe(ppo, "Cue") | {"env_id": "my_sim:Sim-v0"}
    python(ppo.__file__, *flags(ppo, **settings, env_backend="async", env_workers=2, run_dir="run"))
    rerun = python("-m", "evals", "--model-path", "run", "--env-id", "my_sim:Sim-v0", "--json")
    assert len(json.loads(rerun.stdout)["returns"]) == 10
    assert "from Python" in rerun.stderr and "from C" in rerun.stderr


@pytest.mark.thorough
def test_exception_in_the_environment_keeps_its_traceback(monkeypatch):
    monkeypatch.setenv("TRIPWIRE", "5 raise")
    failed = python(ppo.__file__, *flags(ppo, **on_probe(ppo, "Tripwire")), succeeds=False)
    assert re.search(r'probes.py", line \d+, in step.*ZeroDivisionError: the simulator broke', failed.stderr, re.DOTALL)


@pytest.mark.thorough
@needs_envpool
@pytest.mark.parametrize("task", ["Hopper", "Walker2d"])
def test_v3_trains_on_envpool_and_evaluates_on_v4(task, without_training_libraries, capsys):
    from algos import ppo_continuous

    settings = flags(ppo_continuous, env_id=f"{task}-v3", env_backend="auto", run_dir="run")
    assert script_command(ppo_continuous, *settings) == 0
    assert f"{task}-v3 on envpool" in capsys.readouterr().err
    rerun = python("-m", "evals.ppo_eval", "--model-path", "run", "--json", env=without_training_libraries)
    assert json.loads(rerun.stdout)["env_id"] == f"{task}-v4"
    assert f"evaluation uses {task}-v4" in rerun.stderr
