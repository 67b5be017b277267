import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import probes
import pytest
import torch
from support import (
    charts,
    edited,
    every_script,
    flags,
    has_flag,
    load,
    on_probe,
    posix_only,
    python,
    same_weights,
    sampled,
    script_command,
    scripts_where,
    small,
    steps_of,
    steps_together,
    train,
)

import solorl
from algos import dqn, ppo
from solorl import folder


def assert_whole_chart(run_dir, total):
    """Tripwire's episodes last one step, so each step has one point."""
    points = charts(run_dir)
    assert steps_of(points["charts/episodic_return"]) == list(range(1, total + 1))
    for tag, series in points.items():
        assert steps_of(series) == sorted(set(steps_of(series))), tag


@pytest.mark.thorough
@every_script
@posix_only
def test_killed_run_resumes_to_the_weights_of_an_unbroken_one(script, tripwire):
    settings = on_probe(script, "Tripwire") | {"checkpoint_seconds": 0}
    settings |= {"max_hold": 1} if script.SCRIPT.overlaps else {}  # its held noise ends with the episodes in flight
    train(script, **settings, run_dir="unbroken")
    tripwire(150, "SIGKILL")
    killed = python(script.__file__, *flags(script, **settings, run_dir="run"), succeeds=False)
    assert killed.returncode == -signal.SIGKILL
    assert 64 < load("run/checkpoint.pt")["step"] < 150

    tripwire(0, "never")
    assert script_command(script, "--resume", "run") == 0
    assert same_weights("run", "unbroken")
    assert_whole_chart("run", 256)


@sampled()
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signal_saves_and_prints_the_command_that_resumes(script, name, tripwire, capsys):
    handler_before = signal.getsignal(getattr(signal, name))
    tripwire(150, name)
    status = script_command(script, *flags(script, **on_probe(script, "Tripwire"), run_dir="run"))
    assert status == 128 + getattr(signal, name)
    assert capsys.readouterr().err.endswith(f"python -m {script.__name__} --resume run\n")
    assert load("run/checkpoint.pt")["step"] == load("run/model.pt")["step"] == 152
    assert signal.getsignal(getattr(signal, name)) == handler_before

    assert script_command(script, "--resume", "run") == 0
    assert_whole_chart("run", load("run/model.pt")["step"])


def test_run_stopped_before_its_first_step_ends_as_an_unbroken_one(monkeypatch):
    train(ppo, run_dir="unbroken")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("solorl.system.Signals.listen", lambda own, _: setattr(own, "received", signal.SIGINT))
        train(ppo, run_dir="run")
    assert load("run/checkpoint.pt")["step"] == 0
    ppo.train(ppo.Args(resume="run"))
    assert same_weights("run", "unbroken")


def test_signal_in_the_closing_evaluation_leaves_it_for_the_resume(tripwire, capsys):
    tripwire(257, "SIGINT")
    assert script_command(ppo, *flags(ppo, **on_probe(ppo, "Tripwire"), run_dir="run")) == 130
    assert "--resume run" in capsys.readouterr().err and not Path("run/eval.json").exists()
    for _ in range(2):
        assert ppo.train(ppo.Args(resume="run")).evaluation.lengths == [1, 1]
        assert steps_of(charts("run")["eval/episodic_return"]) == [256]


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000], ids=["from_a_checkpoint", "before_any"])
def test_points_after_the_last_checkpoint_are_replaced(checkpoint_seconds, tripwire):
    tripwire(150, "nan_obs")
    with pytest.raises(solorl.NonFiniteError):
        train(ppo, **on_probe(ppo, "Tripwire"), run_dir="run", checkpoint_seconds=checkpoint_seconds)
    assert steps_of(charts("run")["charts/episodic_return"])[-1] == 148
    ppo.train(ppo.Args(resume="run"))
    assert_whole_chart("run", 256)


@sampled()
def test_larger_budget_extends_the_run(script, capsys):
    train(script, **on_probe(script, "Clock", length=4), anneal_steps=1, run_dir="run")
    assert script_command(script, "--resume", "run", "--total-timesteps", "512") == 0
    assert "from 256 to 512 steps. Schedules are recomputed" in capsys.readouterr().err
    assert (
        load("run/model.pt")["step"]
        == json.loads(Path("run/config.json").read_text())["args"]["total_timesteps"]
        == 512
    )
    assert steps_of(charts("run")["eval/episodic_return"]) == [256, 512]
    if getattr(script.Args, "anneal_lr", False):
        rates = charts("run")["charts/learning_rate"]
        last_pass = 64 if has_flag(script, "num_steps") else 4
        share = rates[-1][1] / load("run/model.pt")["args"]["learning_rate"]
        assert last_pass / 512 - 1e-6 < share < last_pass / 512 + 0.05  # a schedule may end at a twentieth


def test_budget_equal_to_the_default_extends_too(tripwire):
    train(ppo, **on_probe(ppo, "Tripwire"), run_dir="run")
    shutil.copytree("run", "twin")
    default = ppo.Args().total_timesteps
    tripwire(1, "SIGINT")
    assert script_command(ppo, "--resume", "run", "--total-timesteps", default) == 130
    tripwire(1, "SIGINT")
    with pytest.raises(KeyboardInterrupt):
        ppo.train(ppo.Args(resume="twin", total_timesteps=default))
    assert (
        load("run/model.pt")["args"]["total_timesteps"] == load("twin/model.pt")["args"]["total_timesteps"] == default
    )


with_warm_up = scripts_where(lambda script: has_flag(script, "learning_starts") and steps_together(script))


def replayed(run_dir, field):
    return torch.cat(load(Path(run_dir, "checkpoint.pt"))["parts"]["replay"]["fields"][field]).flatten(0, 1)


@pytest.mark.thorough
@with_warm_up
def test_warm_up_actions_are_seeded_and_uniform(script):
    first, again, other = (
        replayed(train(script, seed=seed, total_timesteps=1000, learning_starts=1000, max_hold=1).run_dir, "action")
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    shares = torch.histc(first.float(), 4, -1, 1) if first.is_floating_point() else first.flatten().bincount()
    assert (shares / 1000).tolist() == pytest.approx([1 / len(shares)] * len(shares), abs=0.05)


@sampled(lambda script: has_flag(script, "learning_starts") and steps_together(script))
def test_resumed_run_has_its_replay_and_does_not_warm_up_again(script, monkeypatch):
    greedy = {"start_e": 0, "end_e": 0, "exploration_noise": 0, "learning_rate": 0, "norm_obs": False}
    greedy["noisy_std"] = 0
    train(script, **on_probe(script, "Tripwire"), **greedy, run_dir="run")
    before, steps = replayed("run", "action"), []
    monkeypatch.setattr(solorl, "minimize", lambda *_: steps.append(probes.STEPS["Tripwire"]))
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    monkeypatch.setattr(torch, "randn", lambda *shape, generator=None, **rest: torch.zeros(*shape, **rest))
    monkeypatch.setattr("algos.sac_discrete.HeldNoise.__call__", lambda own, _: 1e-6 * torch.rand_like(own.noise))
    probes.STEPS.clear()
    script.train(script.Args(resume="run", total_timesteps=288))
    after = replayed("run", "action")
    assert torch.equal(after[:256], before)
    assert steps[0] == (4 if script.SCRIPT.overlaps else 8)  # 4 more are under way
    assert after[256:264].float().std() < 1e-6  # before the first update, and with no noise, a policy repeats itself


def test_state_named_too_late_is_refused():
    with pytest.raises(RuntimeError, match="before the loop"), solorl.Run(solorl.Args(), script=ppo.SCRIPT) as run:
        run.keep(torch.nn.Identity())
        while run.unfinished():
            run.keep(late=torch.zeros(1))


def test_resumed_episodes_are_new_ones():
    train(dqn, **on_probe(dqn, "Clock"), run_dir="run", total_timesteps=8, eval_episodes=0)
    dqn.train(dqn.Args(resume="run", total_timesteps=16))
    assert len(replayed("run", "obs")[:, 2].unique()) == 8
    assert replayed("run", "truncated").view(4, -1).all(1).tolist() == [False, True, False, False]


def test_auto_resume_starts_then_continues(tripwire):
    words = [*flags(ppo, **on_probe(ppo, "Tripwire"), run_dir="run", eval_episodes=0), "--auto-resume"]
    tripwire(128, "SIGTERM")
    assert script_command(ppo, *words) == 143
    assert script_command(ppo, *words) == 0
    assert probes.STEPS["Tripwire"] == 256


@pytest.mark.thorough
def test_changed_script_is_noted_and_both_versions_kept():
    train(ppo, run_dir="run")
    original = Path(ppo.__file__).read_bytes()
    Path("ppo.py").write_bytes(original + b"# edited\n")
    assert "script has changed" in python("ppo.py", "--resume", "run", "--total-timesteps", 320).stderr
    assert {path.read_bytes() for path in Path("run").glob("script*.py")} == {original, original + b"# edited\n"}


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        (ppo, ["--resume", "run", "--gamma", "0.5"], "--gamma 0.995, and resuming cannot change it to 0.5"),
        (ppo, ["--resume", "run", "--seed", "1"], "--seed 7"),
        (ppo, ["--resume", "run", "--run-dir", "elsewhere"], "leave out --run-dir"),
        (ppo, ["--resume", "run/checkpoint.pt"], "takes a run's folder"),
        (ppo, ["--run-dir", "run"], "already holds a run"),
        (ppo, ["--resume", "run", "--total-timesteps", "100"], "has taken 256 steps, so its budget cannot shrink"),
        (dqn, ["--resume", "run"], "is a run of ppo.py, not dqn.py"),
    ],
)
def test_refusal_leaves_the_run_as_it_was(script, words, message, capsys):
    train(ppo, run_dir="run", seed=7)
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    assert script_command(script, *words) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("run").glob("[!.]*")} == before


def test_changed_script_cannot_rewrite_a_finished_run():
    train(ppo, run_dir="run")
    model = Path("run/model.pt").read_bytes()
    with pytest.raises(solorl.UserError, match="spent its budget"):
        (copy := edited(ppo, "nn.Tanh", "nn.Softsign", "ppo.py")).train(copy.Args(resume="run"))
    assert Path("run/model.pt").read_bytes() == model


@pytest.mark.thorough
def test_resume_adds_to_the_record_and_leaves_no_stale_model():
    train(ppo, run_dir="run")
    first = json.loads(Path("run/config.json").read_text())
    python(ppo.__file__, "--resume", "run", "--total-timesteps", 320, "--no-save-model")
    config = json.loads(Path("run/config.json").read_text())
    assert config["command"] == first["command"]
    assert [(entry["step"], "--resume" in entry["command"]) for entry in config["resumes"]] == [(256, True)]
    assert load("run/model.pt")["step"] == 320


def test_state_that_could_not_be_read_back_is_refused_before_training():
    counts = SimpleNamespace(state_dict=lambda: {"visits": np.zeros(3)})
    with (
        pytest.raises(solorl.UserError, match="cannot store counts"),
        solorl.Run(solorl.Args(), script=ppo.SCRIPT) as run,
    ):
        run.keep(torch.nn.Identity(), counts=counts)
    assert not Path("runs").exists()


def test_run_that_lost_its_checkpoint_is_not_started_over():
    train(ppo, run_dir="run")
    Path("run/checkpoint.pt").unlink()
    with pytest.raises(solorl.UserError, match="lost its checkpoint"):
        ppo.train(ppo.Args(resume="run"))


@pytest.mark.thorough
def test_folder_held_by_a_live_process_is_refused():
    train(ppo, run_dir="run")
    with folder.lock(Path("run")):
        assert "Another process is training" in python(ppo.__file__, "--resume", "run", succeeds=False).stderr


def test_runs_started_in_the_same_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr(folder.time, "strftime", lambda _: "now")
    args = ppo.Args(**small(ppo, **on_probe(ppo, "Cue"), exp_name='a/b: "c"'))
    names = [ppo.train(args).run_dir.name for _ in range(2)]
    assert names == ["probes-Cue-v0__a-b---c-__1__now", "probes-Cue-v0__a-b---c-__1__now-2"]
