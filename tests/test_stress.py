"""What a machine does to a run: kills, a full disk, a failing mirror, odd paths and consoles."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import (
    charts,
    flags,
    load,
    needs_wandb,
    on_probe,
    posix_only,
    processes_marked,
    python,
    script_command,
    steps_of,
    train,
    words_of,
)
from test_resume import assert_whole_chart
from test_sweep import wait_for

import evals
from algos import dqn, ppo

pytestmark = pytest.mark.thorough


@pytest.mark.slow
@posix_only
def test_run_survives_twenty_kills_half_of_them_during_a_save():
    settings = on_probe(dqn, "Tripwire") | {"total_timesteps": 10**6, "checkpoint_seconds": 0.05, "run_dir": "run"}
    words, generator, steps = (
        [sys.executable, dqn.__file__, *flags(dqn, **settings), "--auto-resume"],
        random.Random(0),
        [],
    )
    torn = 0
    for attempt in range(20):
        with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
            wait_for(lambda count=attempt: len(list(Path("run").glob("events*"))) > count, process)
            time.sleep(generator.uniform(0, 0.6))
            while attempt % 2 and not list(Path("run").glob(".*.partial")):
                assert process.poll() is None
            process.send_signal(signal.SIGKILL)
        torn += bool(list(Path("run").glob(".*.partial")))
        steps.append(load("run/checkpoint.pt")["step"] if Path("run/checkpoint.pt").exists() else 0)
    assert torn >= 5 and steps == sorted(steps) and steps[-1] > 0
    dqn.train(dqn.Args(resume="run", total_timesteps=steps[-1] + 64))
    assert_whole_chart("run", steps[-1] + 64)


@posix_only
@pytest.mark.parametrize(("script", "limit", "file"), [(dqn, 60_000, "checkpoint.pt"), (ppo, 100_000, "events.out")])
def test_full_disk_gets_a_message_and_the_last_checkpoint_resumes(script, limit, file, capsys):
    """A limit on the size of files fails a write as a full disk does. Replay outgrows it first, or else the charts."""
    import resource

    settings = on_probe(script, "Clock", length=50 if script is dqn else 1) | {
        "checkpoint_seconds": 0,
        "run_dir": "run",
    }
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        status = script_command(script, *flags(script, **settings, total_timesteps=10_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 1 and f"Error: Cannot write {Path('run', file)}" in capsys.readouterr().err
    step = load("run/checkpoint.pt")["step"]
    assert step > 64 and not list(Path("run").glob(".*.partial"))
    assert script_command(script, "--resume", "run", "--total-timesteps", step + 64) == 0
    if script is ppo:  # the points that did not fit are missing, and no others
        steps = steps_of(charts("run")["charts/episodic_return"])
        assert steps == [*range(1, len(steps) - 63), *range(step + 1, step + 65)] and len(steps) > step


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() == 0, reason="permissions do not bind this user")
def test_read_only_folder(capsys):
    Path("locked").mkdir(mode=0o555)
    for run_dir in ("locked", "locked/run"):
        assert script_command(ppo, *flags(ppo, run_dir=run_dir)) == 2
        assert "Permission denied" in capsys.readouterr().err


def test_dead_async_worker_leaves_a_checkpoint_of_that_moment(tripwire, capsys):
    tripwire(150, "die")
    settings = on_probe(ppo, "Tripwire") | {"env_backend": "async", "env_workers": 1, "run_dir": "run"}
    assert script_command(ppo, *flags(ppo, **settings)) == 1
    said = capsys.readouterr().err
    assert "died with exit code 9" in said and "--resume run" in said and load("run/checkpoint.pt")["step"] == 148


@pytest.mark.skipif(sys.platform != "linux", reason="looks for orphans in /proc")
@pytest.mark.parametrize("backend", ["sync", "async"])
@pytest.mark.parametrize(
    ("trouble", "message", "saved"),
    [("raise", "ZeroDivisionError: the simulator broke", 9_996), ("nan_obs", "At step 10000, the observation", 9_216)],
)
def test_environment_that_breaks_at_step_10_000(backend, trouble, message, saved, tripwire, tmp_path):
    """After an exception the state is saved as it is. After a NaN, it is the last pass's that stays."""
    tripwire(10_000, trouble)
    settings = on_probe(ppo, "Tripwire") | {"env_backend": backend, "env_workers": 1, "checkpoint_seconds": 0}
    words = flags(ppo, **settings, num_steps=256, total_timesteps=10_240, run_dir="run")
    failed = python(ppo.__file__, *words, succeeds=False, env=os.environ | {"MARK": str(tmp_path)})
    assert message in failed.stderr and load("run/checkpoint.pt")["step"] == saved
    wait_for(lambda: not processes_marked(f"MARK={tmp_path}"))
    assert script_command(ppo, "--resume", "run", "--env-backend", "sync") == 0
    assert_whole_chart("run", load("run/checkpoint.pt")["step"])


@needs_wandb
def test_wandb_failing_mid_run_and_at_the_end_does_not_stop_training(monkeypatch, capsys):
    sent = []

    def fail(*given):
        sent.append(given)
        if len(sent) > 3:
            raise ConnectionError("the service is gone")

    mirror = SimpleNamespace(log=fail, finish=fail, define_metric=lambda *_, **__: None)
    monkeypatch.setattr("wandb.init", lambda **_: mirror)
    assert train(ppo, **on_probe(ppo, "Cue"), track=True, run_dir="run").evaluation.lengths == [1, 1]
    assert steps_of(charts("run")["charts/episodic_return"]) == list(range(1, 257))
    assert len(sent) == 5 and capsys.readouterr().err.count("the service is gone") == 2


def test_odd_path_on_a_console_that_cannot_show_it(monkeypatch):
    (home := Path("my runs é").absolute()).mkdir()
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    done = python(ppo.__file__, *flags(ppo, run_dir="日本 it's"), cwd=home, encoding="cp1252")
    assert "Mean return" in done.stdout and "\\u65e5" in done.stdout
    assert len(evals.evaluate(home / "日本 it's", eval_episodes=1).lengths) == 1


@posix_only
def test_printed_command_works_for_an_odd_path(capsys):
    train(ppo, run_dir="日本 it's $HOME")
    assert words_of(capsys.readouterr().out.splitlines()[-1])[-1] == "日本 it's $HOME/model.pt"
