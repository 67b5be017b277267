"""A run's results outlast what happens to it: an early end, a failure, a full disk, an extension or a resume."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import minari
import probes
import pytest
import torch
from data_probes import record
from support import (
    charts,
    edited,
    evals_command,
    flags,
    load,
    on_probe,
    posix_only,
    same_weights,
    script_command,
    train,
)

import evals
import solorl
from algos import bc, dqn, ppo, ppo_continuous
from solorl.evaluation import Arena
from solorl.integrations.minari import folder_of, open_dataset
from solorl.seeding import Stream


@pytest.fixture
def validations(monkeypatch):
    """Give the means that the evaluations along the way are to have."""
    means, summary = [], Arena.summary

    def scripted(arena, *given):
        result = summary(arena, *given)
        return replace(result, mean=means.pop(0)) if arena.stream == Stream.VALIDATION else result

    monkeypatch.setattr(Arena, "summary", scripted)
    return means


def test_run_that_evaluates_keeps_its_best_model(validations):
    validations += [1, 5, 2, 3]
    train(ppo, eval_interval=64, run_dir="run")
    assert [path.name for path in Path("run/models").iterdir()] == ["best.pt"]
    assert (load("run/models/best.pt")["step"], load("run/model.pt")["step"]) == (128, 256)


def test_patience_gives_the_best_model_and_scores_it_afresh(validations):
    validations += [1, 5, 2, 3]
    result = train(ppo_continuous, eval_interval=64, patience=2, total_timesteps=640, run_dir="run")
    assert (load("run/model.pt")["step"], load("run/checkpoint.pt")["step"]) == (128, 256)
    again = ppo_continuous.train(ppo_continuous.Args(resume="run", patience=9, max_seconds=0))
    assert [mean for _, mean in charts("run")["eval/episodic_return"]] == [1, 5, 2, 3]
    for policy in (result.policy, again.policy, evals.load_policy("run")):
        torch.testing.assert_close(policy.state_dict(), load("run/models/best.pt")["policy"], rtol=0, atol=0)
    assert result.evaluation == again.evaluation == evals.evaluate("run", eval_episodes=2)
    assert json.loads(Path("run/eval.json").read_bytes())["mean"] == result.evaluation.mean


def test_warm_up_costs_no_patience(validations):
    validations += [0] * 9
    train(dqn, learning_starts=160, eval_interval=32, patience=2, total_timesteps=640, run_dir="run")
    assert load("run/checkpoint.pt")["step"] == 224


def test_episodes_that_choose_a_model_do_not_score_it():
    result = train(ppo_continuous, learning_rate=0, norm_obs=False, eval_interval=64)
    *chosen_by, final = (mean for _, mean in charts(result.run_dir)["eval/episodic_return"])
    assert len(set(chosen_by)) == 1 and final == pytest.approx(result.evaluation.mean) and final != chosen_by[0]


@pytest.mark.parametrize(("interval", "step"), [(128, 128), (0, 256)])
def test_failed_evaluation_saves_first(interval, step, capsys):
    class Broken(probes.Clock):
        def step(self, action):
            raise ConnectionError("the simulator went away")

    with pytest.raises(ConnectionError):
        train(ppo, **on_probe(ppo, "Clock", length=3), eval_env=lambda: Broken("discrete"), eval_interval=interval)
    (run_dir,) = Path("runs").iterdir()
    assert load(run_dir / "model.pt")["step"] == load(run_dir / "checkpoint.pt")["step"] == step
    assert f"Stopped at step {step} and saved" in capsys.readouterr().err


@contextmanager
def room_for(size):
    """A limit on the size of files fails a write as a full disk does."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@posix_only
def test_model_that_fits_is_saved_where_the_checkpoint_does_not(capsys):
    with room_for(30_000):
        status = script_command(dqn, *flags(dqn, run_dir="run"))
    assert status == 1 and "There is no checkpoint.pt. model.pt is saved, at step 256." in capsys.readouterr().err
    assert evals.evaluate("run").mean > 0


@posix_only
@pytest.mark.parametrize("size", [1000, 1_100_000])
def test_recording_on_a_full_disk_gets_a_message(size, capsys):
    run_dir = train(ppo).run_dir
    with room_for(size):
        status = evals_command("--model-path", run_dir, "--eval-episodes", 50, "--save-dataset", "mine/full-v0")
    assert status == 1 and "Error: Cannot write" in capsys.readouterr().err and not list(folder_of("").iterdir())


@pytest.mark.parametrize("eval_episodes", [0, 2])
def test_extending_a_run_keeps_its_result(eval_episodes, tripwire):
    train(ppo, **on_probe(ppo, "Tripwire"), eval_episodes=eval_episodes, run_dir="run")
    shutil.copytree("run", "before")
    tripwire(100, "SIGINT")
    assert script_command(ppo, "--resume", "run", "--total-timesteps", 512) == 130
    assert script_command(ppo, "--resume", "run") == 0
    kept = {"model.pt": "step-256.pt"} | ({"eval.json": "step-256.json"} if eval_episodes else {})
    found = {path.name: path.read_bytes() for path in Path("run/models").iterdir()}
    assert found == {new: Path("before", old).read_bytes() for old, new in kept.items()}


def test_finished_run_is_not_overwritten_by_another_environment(capsys):
    def cell(length, **more):
        given = {"env": lambda: probes.Clock("discrete", length), "env_id": "clock"}
        return train(ppo, **given, run_dir="run", auto_resume=True, **more).evaluation

    cell(3)
    before = [Path("run", name).read_bytes() for name in ("eval.json", "model.pt", "checkpoint.pt")]
    assert cell(5).mean == 50 and "nothing was trained" in capsys.readouterr().err
    assert [Path("run", name).read_bytes() for name in ("eval.json", "model.pt", "checkpoint.pt")] == before
    cell(3, eval_episodes=4)
    assert json.loads(Path("run/eval.json").read_bytes())["returns"] == [30] * 4


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        *((f", {name}={name}", "", name) for name in ("critic", "optimizer", "reward_normalizer")),
        ("obs = envs.reset()", "obs, lr = envs.reset(), torch.optim.lr_scheduler.StepLR(optimizer, 9)", "lr"),
        ("obs = envs.reset()", "obs, critic.own = envs.reset(), torch.optim.SGD(critic.parameters())", "critic"),
        ("obs = envs.reset()", "obs, more = envs.reset(), [torch.optim.SGD(critic.parameters())]", "more"),
    ],
)
def test_trained_part_that_is_not_kept_is_refused(old, new, name):
    with pytest.raises(solorl.UserError, match=rf"run.keep\({name}={name}\)"):
        train(edited(ppo, old, new, "mine.py"))
    assert not Path("runs").exists()


def test_fixed_network_need_not_be_kept():
    script = edited(ppo, "obs = envs.reset()", "obs, teacher = envs.reset(), nn.Linear(2, 2)", "mine.py")
    train(script, run_dir="run")
    script.train(script.Args(resume="run", total_timesteps=320))
    assert load("run/model.pt")["step"] == 320


def test_target_that_is_not_kept_resumes_all_the_same():
    script = edited(dqn, "target=target, ", "", "mine.py")
    for module, run_dir in ((script, "mine"), (dqn, "ours")):
        train(module, target_network_frequency=100, run_dir=run_dir)
        module.train(module.Args(resume=run_dir, total_timesteps=288))
    assert same_weights("mine", "ours")


def test_interrupted_download_is_made_again(monkeypatch):
    shutil.move(folder_of(record("CartPole-v1")), "remote")

    def cut_short(name):
        (folder_of(name) / "data").mkdir(parents=True)
        raise KeyboardInterrupt

    monkeypatch.setattr(minari, "download_dataset", cut_short)
    with pytest.raises(KeyboardInterrupt):
        open_dataset("public/pole-v0")
    monkeypatch.setattr(minari, "download_dataset", lambda name: shutil.copytree("remote", folder_of(name)))
    assert bc.train(bc.Args(dataset="public/pole-v0", total_updates=2, eval_episodes=1)).evaluation.mean > 0
