"""The scripts that learn from recorded data."""

import json
import signal
from pathlib import Path

import gymnasium as gym
import maze_walks
import numpy as np
import onnxruntime
import pytest
import torch
from data_probes import record
from probes import Fork
from support import (
    DEVICE,
    OFFLINE_SCRIPTS,
    charts,
    edited,
    flags,
    load,
    name_of,
    same_weights,
    script_command,
    solorl_command,
    spaces_of,
    steps_of,
)
from support import train as train_online

import evals
import solorl
from algos import bc, iql, ppo, ppo_continuous, td3_bc
from evals import onnx_files

every_script = pytest.mark.parametrize("script", OFFLINE_SCRIPTS, ids=name_of)
SMALL = {"total_updates": 40, "hidden_size": 16, "batch_size": 32, "eval_episodes": 1, "device": DEVICE}


@pytest.fixture
def pendulum():
    return record("Pendulum-v1", max_episode_steps=10)


def train(script, **settings):
    return script.train(script.Args(**SMALL | settings))


def learn(script, **settings):
    quick = {"total_updates": 600, "hidden_size": 32, "batch_size": 64, "learning_rate": 5e-3, "eval_interval": 10**6}
    return train(script, **quick | ({} if script is bc else {"tau": 0.2}) | settings)


@every_script
def test_run_charts_updates_and_its_model_replays(script, pendulum):
    result = train(script, dataset=pendulum)
    found = charts(result.run_dir)
    assert steps_of(found["eval/episodic_return"]) == list(range(2, 41, 2)) and "charts/SPS" in found
    assert evals.evaluate(result.run_dir, eval_episodes=1) == result.evaluation
    assert script_command(script, "--config", result.run_dir / "config.json", "--run-dir", "again") == 0
    assert same_weights(result.run_dir, "again")
    assert not same_weights(train(script, dataset=pendulum, seed=2).run_dir, "again")


@every_script
def test_stopped_run_resumes_to_the_same_weights(script, pendulum, monkeypatch, capsys):
    whole, log = train(script, dataset=pendulum).run_dir, solorl.Run.log
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            solorl.Run, "log", lambda run, x: signal.raise_signal(signal.SIGINT) if run.step == 13 else log(run, x)
        )
        train(script, dataset=pendulum, run_dir="run")
    assert "Stopped at update 13" in capsys.readouterr().err
    assert script_command(script, "--resume", "run") == 0 and same_weights(whole, "run")
    assert script_command(script, "--resume", "run", "--total-updates", 50) == 0 and not same_weights(whole, "run")
    assert steps_of(charts("run")["eval/episodic_return"]) == list(range(2, 51, 2))
    assert script_command(script, "--dataset", pendulum, "--total-timesteps", 50) == 2


@pytest.mark.thorough
@every_script
def test_export_needs_no_environment(script):
    result = train(script, dataset=record("Pendulum-v1", names_env=False))
    onnx_files.export(result.run_dir, "policy.onnx")
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": (obs := np.float32([[1, 0, 0.5]]))})
    np.testing.assert_allclose(action, result.policy.act(torch.tensor(obs))[0].detach(), atol=1e-5)


@pytest.mark.thorough
def test_sweep_report_and_tune(pendulum):
    passed_on = ["--", "--dataset", pendulum, "--total-updates", 20, "--hidden-size", 8, "--eval-episodes", 1]
    sweep = ["sweep", "--algos", "bc", "iql", "--env-ids", "dataset", "--seeds", 1, "--out", "swept", *passed_on]
    assert solorl_command(*sweep) == 0 and solorl_command(*sweep[:-6], "--total-updates", 40, *sweep[-4:]) == 0
    assert solorl_command("report", "swept", "--out", "report") == 0
    report = Path("report/report.md").read_text("utf-8")
    assert "| Pendulum-v1 | iql | 1 | 40 |" in report and "are updates, and the curves are evaluations" in report
    tune = (
        "tune --algo bc --env-ids dataset --seeds 1 --search learning-rate=1e-4:1e-2:log --confirm-seeds 0 --trials 2"
    )
    assert solorl_command(*tune.split(), "--out", "tuned", *passed_on) == 0
    assert len([json.loads(path.read_bytes())["mean"] for path in Path("tuned").rglob("eval.json")]) >= 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    "actions", ["discrete_from_minus_one", "multi_discrete", "multi_binary", "lopsided", "integer_box"]
)
def test_cloning_repeats_an_expert(actions):
    right = gym.make("probes:Cue-v0", actions=actions).unwrapped.right_actions
    name = record("probes:Cue-v0", 20, lambda obs, info: right[int(obs[0])], actions=actions)
    assert learn(bc, dataset=name, eval_episodes=10).evaluation.mean > 0.97


@pytest.mark.thorough
def test_held_out_loss_shows_noise_being_learned_by_heart():
    found = charts(learn(bc, dataset=record("CartPole-v1", 10), hidden_size=128, total_updates=2000).run_dir)
    assert found["losses/policy_loss"][-1][1] < np.log(2) / 2 and found["losses/held_out_loss"][-1][1] > np.log(2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "actions"), [(iql, "discrete"), (iql, "multi_discrete"), (iql, "lopsided"), (td3_bc, "lopsided")]
)
def test_random_play_is_improved_on(script, actions):
    name = record("probes:Cue-v0", 300, actions=actions)
    assert learn(script, dataset=name, eval_episodes=10, **{"beta": 30} if script is iql else {}).evaluation.mean > 0.8


@pytest.mark.thorough
@pytest.mark.parametrize("script", [iql, td3_bc], ids=name_of)
@pytest.mark.parametrize("real_ending", [False, True])
def test_only_a_time_limit_bootstraps(script, real_ending):
    name = record("probes:Fork-v0", 600, actions="continuous", real_ending=real_ending, max_episode_steps=1)
    action, _ = learn(script, dataset=name, **{"beta": 10} if script is iql else {}).policy.act(
        torch.eye(3)[[Fork.FORK]]
    )
    assert action < -0.15 if real_ending else action > 0.15


@pytest.mark.thorough
def test_iql_joins_walks_that_cloning_cannot():
    settings = {"dataset": maze_walks.record(), "env_id": "maze_walks:Maze-v0", "total_updates": 2000}
    assert [learn(script, **settings).evaluation.mean for script in (bc, iql)] == [0, 1]


@pytest.mark.parametrize("expectile", [0.5, 0.7, 0.9])
def test_expectile_loss_is_least_at_the_expectile(expectile):
    """For outcomes of 0 and 1 at even odds, the expectile is its own level."""
    outcomes, guesses = torch.tensor([0.0, 1.0]), torch.linspace(0, 1, 101)
    assert min(guesses, key=lambda guess: iql.expectile_loss(outcomes - guess, expectile)) == pytest.approx(expectile)


def test_iql_losses_by_hand():
    spaces, args = spaces_of(gym.make("CartPole-v1")), iql.Args(gamma=0.5, beta=2, norm_obs=False)
    torch.nn.init.zeros_((policy := iql.Policy(spaces, args)).actor[-1].weight)
    torch.nn.init.zeros_(policy.actor[-1].bias)
    obs, ended = torch.tensor([[1.0], [0.0], [4.0]]).expand(3, 4), torch.tensor([False, True, False])
    batch = solorl.Transition(obs, torch.zeros(3, 1).long(), torch.ones(3), obs + 2, ended, ~ended)
    targets = torch.tensor([[2.0, 9, 9], [3, 5, 3]])  # so the advantages are 1, 5 and -1
    networks = (lambda *_: torch.zeros(2, 3), lambda *_: targets, lambda features: features[:, :1])
    losses = {tag: loss.item() for tag, loss in iql.iql_losses(policy, *networks, batch, args).items()}
    assert losses["losses/value_loss"] == pytest.approx((0.7 * 1 + 0.7 * 25 + 0.3 * 1) / 3)
    assert losses["losses/qf_loss"] == pytest.approx((2.5**2 + 1**2 + 4**2) / 3)
    assert losses["losses/actor_loss"] == pytest.approx(np.log(2) * (np.exp(2) + 100 + np.exp(-2)) / 3)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_td3_bcs_actor_balances_value_and_distance_in_any_units(unit):
    policy = td3_bc.Policy(spaces_of(gym.make("Pendulum-v1")), td3_bc.Args())
    torch.nn.init.zeros_(policy.actor[-1].weight)
    torch.nn.init.zeros_(bias := policy.actor[-1].bias)
    batch = solorl.Transition(torch.zeros(2, 3), torch.tensor([[0.5], [0.1]]), *[None] * 4)
    loss, distance = td3_bc.actor_loss(
        policy, lambda _, action, count: unit * (action.T - 4), batch, td3_bc.Args(beta=0, norm_reward=False)
    )
    assert distance.item() == pytest.approx(0.13)
    assert torch.autograd.grad(loss, bias)[0].item() == pytest.approx(-2 * 0.3 - 2.5 / 4)
    _, distance = td3_bc.actor_loss(
        policy, lambda _, action, count: unit * (action.T - 4), batch, td3_bc.Args(beta=0.5, norm_reward=False)
    )
    assert distance.item() == pytest.approx((np.e * 0.25 + 0.01) / 2)  # advantages two deviations apart


@pytest.mark.parametrize("clone", [bc, iql], ids=name_of)
@pytest.mark.parametrize(("script", "env_id"), [(ppo, "CartPole-v1"), (ppo_continuous, "Pendulum-v1")])
def test_ppos_first_evaluation_is_the_clones(clone, script, env_id):
    start = train(clone, dataset=record(env_id, max_episode_steps=20), eval_episodes=2, eval_interval=100)
    result = train_online(script, init_from=str(start.run_dir), hidden_size=None, eval_interval=128)
    again = train(clone, dataset="test/data-v0", init_from=str(start.run_dir), eval_episodes=2, eval_interval=100)
    (step, first), *later = charts(result.run_dir)["eval/episodic_return"]
    assert (step, first) == (0, pytest.approx(charts(again.run_dir)["eval/episodic_return"][0][1])) and steps_of(
        later
    ) == [128, 256]


@pytest.mark.parametrize("more", [[], ["--auto-resume"]])
def test_network_follows_the_clone_on_the_command_line_unless_it_is_typed(more, capsys):
    clone = train(bc, dataset=record("CartPole-v1", max_episode_steps=20), hidden_size=24).run_dir
    words = [*flags(ppo, init_from=str(clone), hidden_size=None, run_dir="run"), *more]
    assert script_command(ppo, *words, f"--hidden_size={ppo.Args.hidden_size}") == 2
    assert "do not fit" in capsys.readouterr().err
    assert script_command(ppo, *words) == 0 and load("run/model.pt")["args"]["hidden_size"] == 24
    assert script_command(ppo, "--resume", "run", "--total-timesteps", 512) == 0


def test_going_online_warns_of_a_reading_that_never_varied(capfd):
    still = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs * np.float32([1, 1, 1, 0]), None)
    teacher = train_online(ppo, env=still, env_id=None, num_envs=1).run_dir
    evals.evaluate(teacher, env=still, save_dataset="still-v0")
    train_online(ppo, init_from=str(train(bc, dataset="still-v0").run_dir), hidden_size=None)
    assert "1 of the observation's numbers never varied" in capfd.readouterr().err


def test_dataset_of_a_class_names_the_flags_of_its_environment(capfd):
    task = {"env_id": "gymnasium.envs.classic_control:PendulumEnv", "max_episode_steps": 7}
    evals.evaluate(train_online(ppo_continuous, **task).run_dir, env_id=task["env_id"], save_dataset="class-v0")
    train(bc, dataset="class-v0")
    assert f"--env-id {task['env_id']} --max-episode-steps 7" in capfd.readouterr().err
    train(bc, dataset="class-v0", **task)
    assert "give these flags" not in capfd.readouterr().err


@pytest.mark.parametrize("script", [iql, td3_bc], ids=name_of)
def test_target_that_never_moves_is_refused(script, pendulum):
    with pytest.raises(solorl.UserError, match="--tau must be above 0"):
        train(script, dataset=pendulum, tau=0)


def test_edited_copy_trains_and_replays(pendulum):
    copy = edited(bc, '"relu": nn.ReLU', '"relu": nn.GELU', "mine.py")
    result = train(copy, dataset=pendulum)
    assert evals.evaluate(result.run_dir, script="mine.py", eval_episodes=1) == result.evaluation


@every_script
def test_reading_that_never_varied_is_ignored_and_no_row_is_in_the_model(script):
    name = record("probes:Cue-v0", 9, actions="continuous", observations="near_1000", names_env=False)
    result = train(script, dataset=name)
    steady, moved, other_cue = result.policy(torch.tensor([[1000, 999.5], [1000.01, 999.5], [1000, 1000.5]]))
    assert torch.allclose(steady, moved) and steady != other_cue
    assert load(result.run_dir / "model.pt")["fingerprint"]["obs"].max() < 900
