"""Two CPU processes that train one model."""

import json
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from support import charts, edited, flags, load, on_probe, python, steps_of, train

import evals
from algos import ppo, ppo_atari

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
]
TORCHRUN = ["-m", "solorl", "torchrun", "--nproc-per-node", "2"]
SAVE_EACH_RANK = """    torch.save(policy.state_dict(), f"rank-{torch.os.environ['RANK']}.pt")\n    return run.result"""


def test_ranks_keep_equal_weights_and_share_one_folder_and_axis_through_a_resume():
    edited(ppo_atari, "    return run.result", SAVE_EACH_RANK, "ppo_atari.py")
    settings = flags(ppo_atari, **on_probe(ppo_atari, "Cue"))
    output = python(*TORCHRUN, "ppo_atari.py", *settings).stdout
    (run_dir,) = Path("runs").iterdir()
    halfway = load("rank-1.pt")
    assert output.count("Mean return") == 1
    python(*TORCHRUN, "ppo_atari.py", "--resume", run_dir, "--total-timesteps", 512)

    model = load(run_dir / "model.pt")
    for rank in (0, 1):
        torch.testing.assert_close(load(f"rank-{rank}.pt"), model["policy"], rtol=0, atol=0)
    assert not any(map(torch.equal, halfway.values(), model["policy"].values()))
    assert model["step"] == 512 and load(run_dir / "checkpoint.pt")["parts"]["optimizer"]["count"] == 64
    assert steps_of(charts(run_dir)["charts/episodic_return"]) == list(range(1, 513))
    assert (
        evals.evaluate(run_dir, eval_episodes=2, env_id="pixel_probes:DrawnCue-v0").returns
        == json.loads((run_dir / "eval.json").read_text())["returns"]
    )


def test_two_ranks_take_the_steps_that_one_process_would():
    """With greedy actions and whole rollouts for minibatches, no random draw depends on the number of ranks."""
    greedy = edited(ppo_atari, "envs.mask, stochastic=True)", "envs.mask)", "greedy.py")
    python(*TORCHRUN, "greedy.py", *flags(ppo_atari, num_minibatches=1, precision="fp32", run_dir="two"))
    alone = train(greedy, num_minibatches=1, precision="fp32", run_dir="one")
    torch.testing.assert_close(load("two/model.pt")["policy"], alone.policy.state_dict(), atol=2e-5, rtol=0)
    assert charts("two")["charts/episodic_return"] == charts("one")["charts/episodic_return"]


def test_signal_to_torchrun_saves_and_the_run_resumes_in_one_process():
    settings = flags(
        ppo_atari, **on_probe(ppo_atari, "Cue"), total_timesteps=10**7, checkpoint_seconds=0, run_dir="run"
    )
    with subprocess.Popen([sys.executable, *TORCHRUN, ppo_atari.__file__, *settings], stderr=subprocess.PIPE) as job:
        while job.poll() is None and not Path("run/model.pt").exists():
            time.sleep(0.1)
        job.send_signal(signal.SIGTERM)
        said = job.communicate(timeout=120)[1].decode()
    step = load("run/checkpoint.pt")["step"]
    assert f"Stopped at step {step:,} and saved" in said and "torchrun --nproc-per-node 2" in said
    ppo_atari.train(ppo_atari.Args(resume="run", total_timesteps=step + 64))
    assert steps_of(charts("run")["charts/episodic_return"]) == list(range(1, step + 65))


def test_copy_that_forgets_to_average_is_stopped():
    edited(ppo_atari, ", run.average)", ")", "apart.py")
    assert "drifted apart" in python(*TORCHRUN, "apart.py", *flags(ppo_atari), succeeds=False).stderr


@pytest.mark.parametrize(
    ("script", "num_envs", "message"), [(ppo, 4, "trains in one process"), (ppo_atari, 3, "cannot be shared equally")]
)
def test_mistake_gets_a_message_and_leaves_nothing(script, num_envs, message, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(script.solorl.UserError, match=message):
        train(script, num_envs=num_envs)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_compiled_ranks_match_eager_ones():
    for name, compiled in (("eager", False), ("compiled", True)):
        words = flags(ppo_atari, compile=compiled, precision="fp32", total_timesteps=64, run_dir=name)
        python(*TORCHRUN, ppo_atari.__file__, *words)
    torch.testing.assert_close(load("compiled/model.pt")["policy"], load("eager/model.pt")["policy"], atol=2e-4, rtol=0)


def test_no_process_listens_beyond_loopback():
    """Each process notes the listening sockets that it or the launcher holds."""
    note = """    import glob, os, json
    held = {os.path.realpath(fd).rpartition("[")[2][:-1] for p in (os.getpid(), os.getppid()) for fd in glob.glob(f"/proc/{p}/fd/*")}
    rows = [line.split() for name in glob.glob("/proc/net/tcp*") for line in open(name)]
    json.dump([row[1] for row in rows if row[3] == "0A" and row[9] in held], open(f"{os.getpid()}.sockets", "w"))
"""  # noqa: E501
    edited(
        ppo_atari, "        obs = envs.reset()", textwrap.indent(note, "    ") + "        obs = envs.reset()", "a.py"
    )
    python(*TORCHRUN, "--standalone", "a.py", *flags(ppo_atari))
    sockets = [address for path in Path().glob("*.sockets") for address in json.loads(path.read_text())]
    assert len(sockets) >= 4 and {address.partition(":")[0] for address in sockets} == {"0100007F"}


def test_failed_evaluation_saves_in_every_process():
    line = "        obs = envs.reset()"
    edited(ppo_atari, line, "        solorl.evaluation.Arena.play = lambda *_, **__: 1 / 0\n" + line, "a.py")
    failed = python(*TORCHRUN, "a.py", *flags(ppo_atari, eval_interval=128, run_dir="run"), succeeds=False)
    assert load("run/checkpoint.pt")["step"] == 128 and "ZeroDivisionError" in failed.stderr
