"""Damage, hangs, hangups and slow disks lose no work."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import flags, load, on_probe, posix_only, processes_marked, script_command, small, train, wait_for

import evals
import solorl
from algos import dqn, flash_sac, ppo
from solorl import system

# The signal comes from a thread, as a sweep's does, and so on Windows too.
HASTY = """
import glob, signal, sys, threading, time, solorl, solorl.system, algos.{script} as s
solorl.system.SECONDS_OF_GRACE = 0.1

def stop():
    while not glob.glob("hung-*"):
        time.sleep(0.1)
    signal.raise_signal(signal.SIGTERM)

threading.Thread(target=stop, daemon=True).start()
solorl.main(s.train, s.Args)
"""


def test_budget_can_shrink_as_far_as_the_steps_taken_and_keeps_the_replay(tripwire):
    tripwire(150, "SIGINT")
    assert script_command(dqn, *flags(dqn, **on_probe(dqn, "Tripwire"), run_dir="run")) == 130
    assert script_command(dqn, "--resume", "run", "--total-timesteps", 151) == 2
    assert script_command(dqn, "--resume", "run", "--total-timesteps", 152) == 0
    assert torch.cat(load("run/checkpoint.pt")["parts"]["replay"]["fields"]["reward"]).numel() == 152


@pytest.mark.parametrize("name", ["checkpoint.pt", "model.pt"])
def test_zeros_within_a_tensor_are_found(name):
    train(dqn, run_dir="run", hidden_size=128)
    data = (path := Path("run", name)).read_bytes()
    weights = max(load("run/model.pt")["policy"].values(), key=torch.numel).numpy().tobytes()[:4096]
    path.write_bytes(damaged := data.replace(weights, bytes(4096)))
    assert damaged != data and load(path)
    with pytest.raises(solorl.UserError, match=f"{name} is cut short, damaged"):
        evals.evaluate(path) if name == "model.pt" else dqn.train(dqn.Args(resume="run"))
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("how", ["limit", "allocation"])
def test_checkpoint_too_large_for_memory_is_not_called_damaged(how, monkeypatch):
    train(dqn, run_dir="run")
    if how == "limit":
        monkeypatch.setattr("solorl.formats.memory_bytes", lambda: 1000)
    else:
        monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(solorl.UserError, match=r"checkpoint\.pt needs .* of memory to open"):
        dqn.train(dqn.Args(resume="run"))


@pytest.mark.parametrize("name", [name for name in ("SIGHUP", "SIGBREAK") if hasattr(signal, name)])
def test_closed_terminal_saves(name, tripwire):
    before = signal.signal(number := getattr(signal, name), signal.SIG_DFL)
    tripwire(150, name)
    status = script_command(ppo, *flags(ppo, **on_probe(ppo, "Tripwire"), run_dir="run"))
    signal.signal(number, before)
    assert status == 128 + number and load("run/checkpoint.pt")["step"] == 152


@posix_only
def test_run_under_nohup_goes_on(tripwire):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    tripwire(150, "SIGHUP")
    status = script_command(ppo, *flags(ppo, **on_probe(ppo, "Tripwire")))
    signal.signal(signal.SIGHUP, before)
    assert status == 0


@pytest.mark.thorough
@posix_only
def test_run_whose_terminal_is_gone_saves_and_says_nothing():
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    code = "import os, signal, sys, solorl, algos.ppo as s; signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    code += "; os.login_tty(0); solorl.main(s.train, s.Args)"
    words = [sys.executable, "-c", code, *flags(ppo, run_dir="run", total_timesteps=10**9)]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        said = b""
        while b"step " not in said:
            said += os.read(ours, 1000)
        os.close(ours)
    assert process.returncode == 128 + signal.SIGHUP and load("run/checkpoint.pt")["step"]


# With no updates, during which the signal would stop the run before it began to wait.
IN_A_WORKER = {"env_backend": "async", "env_workers": 1, "learning_starts": 1000}


@pytest.mark.parametrize(
    ("script", "settings", "step"),
    [
        (dqn, {}, 148),
        pytest.param(flash_sac, IN_A_WORKER, 148, marks=pytest.mark.thorough),
        pytest.param(ppo, {"eval_interval": 128, "eval_episodes": 50}, 128, marks=pytest.mark.thorough),
    ],
    ids=["in_this_process", "in_a_worker", "in_an_evaluation"],
)
def test_signal_saves_though_the_environment_hangs(script, settings, step, tripwire):
    tripwire(150, "hang")
    words = flags(script, **on_probe(script, "Tripwire"), **settings, run_dir="run")
    code = HASTY.format(script=Path(script.__file__).stem)
    # The pipe closes only when the workers are gone too.
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=600)
    assert done.returncode == 128 + signal.SIGTERM and "has not answered" in done.stderr
    assert load("run/checkpoint.pt")["step"] == step
    tripwire(0, "never")
    assert script_command(script, "--resume", "run", "--env-backend", "sync") == 0


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="looks for orphans in /proc")
def test_hung_worker_does_not_outlive_a_killed_run(tripwire, monkeypatch):
    tripwire(20, "hang")
    monkeypatch.setenv("MARK", str(Path.cwd()))
    words = flags(ppo, **on_probe(ppo, "Tripwire"), env_backend="async", env_workers=1)
    with subprocess.Popen([sys.executable, ppo.__file__, *words]) as process:
        wait_for(lambda: any(Path().glob("hung-*")), process)
        assert len(processes_marked(f"MARK={Path.cwd()}")) > 1
        process.kill()
    wait_for(lambda: not processes_marked(f"MARK={Path.cwd()}"))


def test_ctrl_c_that_breaks_off_the_wait_for_a_worker_saves(monkeypatch):
    """As it does on Windows."""
    from solorl.envs.subproc import AsyncBackend

    def broken_off():
        raise InterruptedError

    backend = AsyncBackend.__new__(AsyncBackend)
    backend._pipes = [SimpleNamespace(recv_bytes=broken_off)]
    monkeypatch.setattr("solorl.envs.sync.SyncBackend.step", lambda *_: backend._answer(0))
    assert script_command(ppo, *flags(ppo, run_dir="run")) == 130 and Path("run/checkpoint.pt").exists()


@pytest.mark.parametrize("seconds_to_save", [0.1, 15, 200])
def test_saving_takes_under_a_twentieth_of_a_run(seconds_to_save, monkeypatch):
    clock, saves, save = SimpleNamespace(now=0.0), [], torch.save
    clock.monotonic = lambda: clock.now

    def slowly(contents, file):
        if isinstance(contents, dict) and contents.get("kind") == "checkpoint":
            saves.append(clock.now)
            clock.now += seconds_to_save
        save(contents, file)

    for module in ("loop", "budget"):
        monkeypatch.setattr(f"solorl.{module}.time", clock)
    monkeypatch.setattr(torch, "save", slowly)
    args = solorl.Args(total_timesteps=600, eval_episodes=0, save_model=False, env_backend="sync")
    with solorl.Run(args, script=ppo.SCRIPT) as run:
        run.keep(torch.nn.Identity())
        run.envs.reset()
        while run.unfinished():
            run.envs.step(torch.zeros(1, 1, dtype=torch.int64))
            clock.now += max(1, seconds_to_save)
    assert len(saves) > 9 and len(saves) * seconds_to_save < 0.05 * clock.now
    assert seconds_to_save > 2 or saves[1] - saves[0] < 62


@pytest.mark.parametrize("change", [lambda path: system.write_bytes(path, b"new"), system.delete])
def test_file_that_a_reader_holds_is_changed_once_it_lets_go(change):
    (path := Path("model.pt")).write_bytes(b"old")
    reader = path.open("rb")
    (thread := threading.Thread(target=lambda: time.sleep(0.3) or reader.close())).start()
    change(path)
    thread.join()
    assert [own.read_bytes() for own in Path().iterdir()] == ([] if change is system.delete else [b"new"])


def own_loop(stop_at=None, **settings):
    """A script that takes its steps with no `run.unfinished`."""
    with solorl.Run(args := ppo.Args(**settings), script=ppo.SCRIPT) as run:
        run.keep(policy := ppo.Policy(run.envs.spaces, args))
        run.envs.reset()
        while run.step < args.total_timesteps:
            run.envs.step(torch.zeros(4, 1, dtype=torch.int64))
            policy.actor[0].bias.data += 1
            if run.step == stop_at:
                signal.raise_signal(signal.SIGINT)


def test_steps_outside_the_loop_are_saved_at_a_signal_and_at_the_end(capsys):
    with pytest.raises(KeyboardInterrupt):
        own_loop(stop_at=40, **small(ppo, run_dir="run"))
    assert load("run/checkpoint.pt")["step"] == 40
    for budget in (256, 300):
        own_loop(resume="run", total_timesteps=budget)
        assert load("run/checkpoint.pt")["step"] == load("run/model.pt")["step"] == budget
    assert not re.search("spent its budget|changed none", capsys.readouterr().err)


def test_run_leaves_no_thread_behind():
    """One that frees tensors while Python exits aborts the process."""
    train(ppo)  # tqdm starts a monitor of its own, once
    before = set(threading.enumerate())
    with solorl.Run(args := ppo.Args(**small(ppo)), script=ppo.SCRIPT) as run:
        run.keep(ppo.Policy(run.envs.spaces, args))
        run.unfinished()
        own = set(threading.enumerate()) - before
    assert len(own) == 2 and not any(thread.is_alive() for thread in own)
