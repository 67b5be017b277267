"""Each recipe in the manual does what it says, in a copy of a script."""

import json
import math
import signal
import sys
from pathlib import Path

import pytest
import torch
from recipes import block, with_recipe
from support import ASYNC, charts, edited, flags, load, on_probe, python, same_weights, script_command, steps_of, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_memory import UNEVEN, largest_kl
from test_probes import learn

import evals
import solorl
from algos import dqn, ppo, ppo_continuous, ppo_lstm, sac
from solorl.tools.records import load_records

OPTIMISER, PRETRAINING, MEMORY = (
    "Another optimiser and schedule",
    "Pretraining on fixed data",
    "A deeper LSTM, or a GRU",
)


def check_resumes_as_if_unbroken(script, tripwire):
    settings = on_probe(script, "Tripwire")
    train(script, **settings, run_dir="unbroken")
    tripwire(128, "SIGINT")
    assert script_command(script, *flags(script, **settings, run_dir="run")) == 130
    assert script_command(script, "--resume", "run") == 0 and same_weights("run", "unbroken")


def test_adamw_with_two_groups_follows_the_cosine_and_resumes(tripwire):
    check_resumes_as_if_unbroken(with_recipe(ppo_continuous, OPTIMISER), tripwire)
    optimizer, last = load("run/checkpoint.pt")["parts"]["optimizer"], (1 + math.cos(0.75 * math.pi)) / 2
    assert [(g["lr"], g["weight_decay"]) for g in optimizer["param_groups"]] == [
        (pytest.approx(lr * last), 0.01) for lr in (1e-3, 3e-3)
    ]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {32}


@pytest.mark.parametrize("optimizer", ["solorl.Adam(policy, critic,", "torch.optim.SGD([*policy.parameters()],"])
@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_a_torch_scheduler_resumes(optimizer, tripwire):
    edited(ppo, "solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)", f"{optimizer} lr=0.01)", "mine.py")
    changes = {
        "optimizer=optimizer)": "optimizer=optimizer, schedule=schedule)",
        "run.keep(": "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8); run.keep(",
        "solorl.scale_lr(optimizer, 1 - run.progress)": "pass",
        "policy.normalizer.update(": "schedule.step(); policy.normalizer.update(",
    }
    for old, new in changes.items():
        script = edited(sys.modules["solorl_user_script"], old, new, "mine.py")
    check_resumes_as_if_unbroken(script, tripwire)
    assert charts("run")["charts/learning_rate"][-1][1] == pytest.approx(0.005)  # half of the cosine's 8 steps


def test_gradient_norms_histogram_and_file():
    train(with_recipe(ppo_continuous, "Gradient norms, a histogram and a file"), max_grad_norm=1e-3, run_dir="run")
    points = charts("run")
    assert points["gradients/all"][0][1] > 0.1 and 0 < points["gradients/log_std"][0][1] < 1e-3
    ((*_, step, spread),) = (vars(e).values() for e in EventAccumulator("run").Reload().Histograms("rollout/advantage"))
    assert (step, spread.num, sum(spread.bucket)) == (256, 64, 64)
    assert (spread.sum, spread.sum_squares) == pytest.approx((0, 64), abs=1e-3)  # they are standardised
    assert load("run/observations.pt").shape == (16, 4, 3)


def test_field_comes_back_from_replay_with_its_own_transition_after_a_resume_too(monkeypatch):
    script, batches = with_recipe(sac, "Another field in replay"), []
    train(script, run_dir="run")
    critic_loss = script.critic_loss
    monkeypatch.setattr(script, "critic_loss", lambda *given: batches.append(given[3]) or critic_loss(*given))
    script.train(script.Args(resume="run", total_timesteps=272))
    seen = solorl.stack(batches)
    torch.testing.assert_close(seen.bonus, (seen.next_obs - seen.obs).norm(dim=-1))
    assert len(seen.bonus.unique()) > 40


@pytest.fixture
def demonstrations():
    """On Cue, the right action is the observation."""
    cue = torch.arange(100)[:, None] % 2
    torch.save({"obs": cue.float(), "action": cue}, "demonstrations.pt")


def signal_at(n):
    return "    if n == 1:", f"    if n == {n}: __import__('signal').raise_signal(2)\n            if n == 1:"


def test_pretraining_comes_before_any_step_and_is_charted_and_resumed(demonstrations, capsys):
    settings = on_probe(ppo, "Cue") | {"total_timesteps": 64, "eval_episodes": 10}
    unbroken = train(with_recipe(ppo, PRETRAINING), **settings, run_dir="unbroken")
    assert unbroken.evaluation.mean == 1 and all(
        value == 1 for _, value in charts("unbroken")["charts/episodic_return"]
    )

    script = with_recipe(ppo, PRETRAINING, signal_at(203))
    assert script_command(script, *flags(script, **settings, run_dir="run")) == 128 + signal.SIGINT
    assert "Stopped at pretrain update 203 and saved" in capsys.readouterr().err
    saved = load("run/checkpoint.pt")
    assert (saved["step"], saved["parts"]["optimizer"]["count"]) == (0, 203)
    assert script_command(script, "--resume", "run") == 0 and same_weights("run", "unbroken")
    losses = charts("run/phases/pretrain")["losses/cloning"]
    assert steps_of(losses) == sorted([*range(5, 501, 5), 203]) and losses[-1][1] < 0.01 < 0.5 < losses[0][1]
    assert "losses/cloning" not in charts("run")

    script.train(script.Args(resume="run", total_timesteps=128))
    assert load("run/checkpoint.pt")["parts"]["optimizer"]["count"] == 500 + 2 * 8
    assert len(load_records([Path("run")], None, notes := [])) == 1 and not notes


def test_pretraining_that_was_left_early_is_not_taken_up_again(demonstrations):
    script = with_recipe(ppo, PRETRAINING, ("    if n == 1:", "    if n == 11: break\n            if n == 1:"))
    train(script, **on_probe(ppo, "Cue"), total_timesteps=64, run_dir="run")
    script.train(script.Args(resume="run", total_timesteps=128))
    assert load("run/checkpoint.pt")["parts"]["optimizer"]["count"] == 10 + 2 * 8


def check_curriculum(run_dir):
    """Through the environments' physics, a weaker motor changes the weights."""
    assert [value for _, value in charts(run_dir)["charts/force"]] == [20, 17.5, 15, 12.5]
    train(with_recipe(ppo, "A curriculum"), run_dir="sync")
    train(ppo, run_dir="plain")
    assert same_weights(run_dir, "sync") and not same_weights(run_dir, "plain")


@pytest.mark.parametrize("backend", ["auto", ASYNC])
def test_curriculum(backend):
    train(with_recipe(ppo, "A curriculum"), env_backend=backend, env_workers=2, checkpoint_seconds=0, run_dir="run")
    check_curriculum("run")


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="the test cluster is Linux's")
def test_curriculum_on_ray(ray_address):
    script = with_recipe(ppo, "A curriculum")
    python("mine.py", *flags(script, env_backend="ray", ray_address=ray_address, checkpoint_seconds=0, run_dir="run"))
    check_curriculum("run")


@pytest.mark.thorough
@pytest.mark.parametrize("layer", ["nn.GRU", "nn.LSTM"])
def test_two_layers_of_memory_replay_the_states_that_they_acted_with(layer):
    script = with_recipe(ppo_lstm, MEMORY, ("nn.GRU", layer))
    assert largest_kl(script, **UNEVEN) < 1e-7
    result = train(script, **UNEVEN)
    assert evals.evaluate(result.run_dir, script="mine.py", eval_episodes=2) == result.evaluation
    assert result.policy.actor.lstm.rnn.num_layers == 2


@pytest.mark.thorough
@pytest.mark.parametrize("layer", ["nn.GRU", "nn.LSTM"])
def test_two_layers_of_memory_recall_a_cue(layer):
    script = with_recipe(ppo_lstm, MEMORY, ("nn.GRU", layer))
    result = learn(script, **on_probe(script, "Recall"), total_timesteps=10_000, eval_episodes=12)
    assert min(result.evaluation.returns) > 0.8


def test_each_twin_has_orthogonal_weights_and_its_own_layer_norm():
    copy = with_recipe(sac, "Twin critics with other layers and weights")
    critic = copy.Critic(4, copy.Args(hidden_size=64))
    for weights in critic.layers[3].weight.detach():
        torch.testing.assert_close(weights @ weights.T, torch.eye(64), atol=1e-5, rtol=0)
    first, second = load(train(copy).run_dir / "checkpoint.pt")["parts"]["critic"]["layers.1.weight"]
    assert (first != 1).any() and (first != second).any()


def test_helper_module_is_stored_and_its_versions_are_told_apart(monkeypatch):
    title, results = "A network in a module of its own", {}
    for name, activation in (("first", "ReLU"), ("again", "ReLU"), ("second", "Softsign")):
        Path("nets.py").write_text(block(title, "python").replace("ReLU", activation))
        monkeypatch.delitem(sys.modules, "nets", raising=False)
        results[name] = train(with_recipe(dqn, title), seed=1 + (name == "again"), run_dir=f"runs/{name}")
    assert "ReLU" in Path("runs/first/nets.py").read_text()
    assert json.loads(Path("runs/first/config.json").read_bytes())["modules_sha256"].keys() == {"nets.py"}
    variants = {record.folder.name: record.variant for record in load_records([Path("runs")], None, [])}
    assert variants["first"] == variants["again"] != variants["second"]

    with pytest.raises(solorl.UserError, match="other outputs"):
        evals.load_policy("runs/first", script="mine.py")
    for name, result in results.items():
        assert evals.evaluate(f"runs/{name}", script=f"runs/{name}/script.py", eval_episodes=2) == result.evaluation


def test_changed_helper_is_noted_on_a_resume_and_both_versions_are_kept(monkeypatch, capsys):
    title = "A network in a module of its own"
    monkeypatch.delitem(sys.modules, "nets", raising=False)
    Path("nets.py").write_text(block(title, "python"))
    train(with_recipe(dqn, title), run_dir="run")
    Path("nets.py").write_text(block(title, "python") + "\n# edited")
    script = with_recipe(dqn, title)
    with pytest.raises(solorl.UserError, match="spent its budget"):
        script.train(script.Args(resume="run"))
    script.train(script.Args(resume="run", total_timesteps=320))
    assert "has changed" in capsys.readouterr().err and len(list(Path("run").glob("nets*.py"))) == 2


def test_scheduler_that_is_built_after_its_optimiser_was_kept_resumes(tripwire):
    more = "schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1); run.keep(schedule=schedule); obs ="
    script = edited(ppo, "obs = envs.reset()", f"{more} envs.reset()", "mine.py")
    script = edited(script, "solorl.scale_lr(optimizer, 1 - run.progress)", "pass", "mine.py")
    step = "policy.normalizer.update("
    check_resumes_as_if_unbroken(edited(script, step, f"schedule.step(); {step}", "mine.py"), tripwire)


def test_phase_after_the_steps_can_be_mended_and_follows_each_extension():
    def with_phase(body):
        phase = f"        for n in run.updates('polish', 3):\n            {body}\n        run.log({{'final': 7}})\n"
        return edited(ppo, "    return run.result", phase + "    return run.result", "mine.py")

    with pytest.raises(NameError):
        train(with_phase("mistake"), run_dir="run")
    script = with_phase("solorl.minimize(critic(torch.ones(4)).sum(), optimizer)")
    for total, updates in ((256, 32 + 3), (320, 35 + 8 + 3), (320, 46)):
        script.train(script.Args(resume="run", total_timesteps=total))
        assert load("run/checkpoint.pt")["parts"]["optimizer"]["count"] == updates
    assert set(charts("run")["final"]) == {(256, 7), (320, 7)}


@pytest.mark.thorough
def test_script_in_a_package_with_relative_imports_reloads():
    title = "A network in a module of its own"
    Path("pack").mkdir()
    Path("pack/__init__.py").touch()
    for place in ("nets.py", "pack/nets.py"):
        Path(place).write_text(block(title, "python"))
    with_recipe(dqn, title)
    Path("pack/q.py").write_text(Path("mine.py").read_text().replace("from nets", "from .nets"))
    python("-m", "pack.q", *flags(dqn, run_dir="run"))
    expected = json.loads(Path("run/eval.json").read_bytes())["returns"]
    assert evals.evaluate("run", script="pack/q.py", eval_episodes=2).returns == expected
    Path("pack/nets.py").write_text(block(title, "python").replace("ReLU", "Tanh"))
    assert evals.evaluate("run", script="run/script.py", eval_episodes=2).returns == expected
    assert Path(sys.modules["pack.nets"].__file__).parent.parent.name == "run"
