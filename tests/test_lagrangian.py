"""ppo_lagrangian.py: its controller, its costs, and which model a run under a limit keeps."""

import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from support import charts, load, python, rollouts, solorl_command, train

import evals
import solorl
from algos import ppo_lagrangian
from evals.onnx_files import export
from solorl.evaluation import Evaluation
from solorl.evaluator import EarlyStopping, Evaluator
from solorl.folder import BEST
from solorl.tasks import Delivery

DELIVERY = {"env_id": "solorl.tasks:Delivery-v0", "cost_limit": 20, "max_episode_steps": 8}


class Priced(Delivery):
    def __init__(self, price=1, key="cost"):
        self.price, self.key = price, key

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, {self.key: self.price * info["cost"]}


class SixValues(Delivery):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, info["cost"], terminated, truncated, {}


gym.register("Priced-v0", Priced)
gym.register("SixValues-v0", SixValues)


def weights(result):
    return torch.cat([own.flatten() for own in result.policy.parameters()])


def test_controller_follows_the_papers_algorithm():
    """Costs average under the limit of 10, which is then the scale."""
    controller = ppo_lagrangian.Multiplier(ppo_lagrangian.Args(cost_limit=10, pid_kp=0.3, pid_ki=0.2, pid_kd=0.7))
    integral = previous = 0
    for cost in (2, 4, 14, 19, 15, 8, 1, 1, 12):
        error, rise, previous = (cost - 10) / 10, max(0, cost - previous) / 10, cost
        integral = max(0, integral + error)
        expected = max(0, 0.3 * error + 0.2 * integral + 0.7 * rise)
        assert controller(torch.tensor(float(cost))).item() == pytest.approx(expected, abs=1e-6)


def test_limit_of_zero_raises_the_multiplier_while_there_is_any_cost():
    controller = ppo_lagrangian.Multiplier(ppo_lagrangian.Args(cost_limit=0, pid_kp=0, pid_kd=0, pid_ki=1))
    assert [controller(torch.tensor(cost)).item() for cost in (0.0, 1e-3, 1e-3, 0.0)] == pytest.approx([0, 1, 2, 2])


@given(rollouts())
def test_episodic_cost_matches_a_plain_loop_over_two_rollouts(rollout):
    (time, envs), average = rollout.reward.shape, solorl.EpisodicCost()
    so_far, seen, expected = np.zeros(envs), 0, 0.0
    for _ in range(2):
        finished = []
        for t, i in np.ndindex(time, envs):
            so_far[i] += rollout.reward[t, i]
            if rollout.terminated[t, i] or rollout.truncated[t, i]:
                finished.append(so_far[i])
                so_far[i] = 0
        seen += len(finished)
        if finished:
            expected += min(1, len(finished) / min(seen, envs)) * (np.mean(finished) - expected)
        is_stale = not seen or (not finished and so_far.mean() > max(expected, 0))
        assert average(rollout, rollout.reward).item() == pytest.approx(
            so_far.mean() if is_stale else expected, abs=1e-4
        )


def test_episodic_cost_rises_once_episodes_stop_ending():
    average, cost, no = solorl.EpisodicCost(), torch.ones(5, 1), torch.zeros(5, 1, dtype=torch.bool)
    rollouts = [SimpleNamespace(terminated=ends, truncated=no) for ends in (~no, no, no)]
    assert [average(rollout, cost).item() for rollout in rollouts] == [1, 5, 10]


@given(rollouts())
def test_advantage_is_that_of_the_lagrangian(rollout):
    class Policy:
        features, log_prob_and_entropy = torch.nn.Identity(), staticmethod(lambda *_: (None, None))

    args, cost = ppo_lagrangian.Args(norm_adv=False), rollout.reward.square()
    batch = ppo_lagrangian.make_batch(Policy, lambda x: x * torch.tensor([1, 3]), rollout, cost, 0.5, args)
    rollout.reward = rollout.reward - 0.5 * cost
    values = (-0.5 * obs[..., 0] for obs in (rollout.obs, rollout.next_obs))
    torch.testing.assert_close(batch.advantage, ppo_lagrangian.advantages(rollout, *values, 0.99, 0.95))


def test_costs_times_1024_give_the_same_policy():
    def run(price):
        settings = {"env_id": "Priced-v0", "env_kwargs": {"price": price, "key": "fuel"}, "cost_key": "fuel"}
        return train(ppo_lagrangian, **DELIVERY | settings | {"cost_limit": 5 * price})

    plain, other = run(1), run(1024)
    assert torch.equal(weights(plain), weights(other))
    assert charts(plain.run_dir)["charts/lagrange_multiplier"][-1][1] > 0.1


@pytest.mark.parametrize("env", [{"env_id": "SixValues-v0"}, {"env": SixValues}, {"env_id": f"{__name__}:SixValues"}])
def test_step_of_six_values_is_the_same_task(env):
    plain, other = (charts(train(ppo_lagrangian, **DELIVERY | own).run_dir) for own in ({}, env))
    assert all(plain[tag] == other[tag] for tag in ("info/cost:sum", "charts/lagrange_multiplier", "losses/value_loss"))


def test_missing_or_bad_cost_is_an_error():
    with pytest.raises(solorl.UserError, match=r"no 'costs'\. It has: cost\."):
        train(ppo_lagrangian, **DELIVERY, cost_key="costs", run_dir="run")
    assert not Path("run").exists()
    with pytest.raises(solorl.NonFiniteError, match="nan as its 'cost'"):
        train(ppo_lagrangian, **DELIVERY | {"env_id": "Priced-v0", "env_kwargs": {"price": float("nan")}})


def evaluation(mean, excess_cost):
    return Evaluation("", "", [mean], [1], mean, None, None, excess_cost=excess_cost)


@pytest.mark.parametrize(
    ("script", "step"),
    [([(9, 3), (1, 0), (2, 0), (8, 1)], 192), ([(9, 3), (1, 2), (2, 4), (8, 5)], 128), ([(0, 0)] * 3 + [(1, 0)], 256)],
)
def test_model_is_the_best_that_meets_the_limit_or_else_the_nearest(script, step, monkeypatch):
    results = iter([*script, (0, 0)])
    monkeypatch.setattr(Evaluator, "_play", lambda *_: evaluation(*next(results)))
    run_dir = train(ppo_lagrangian, **DELIVERY).run_dir
    assert load(run_dir / "model.pt")["step"] == load(run_dir / "models/best.pt")["step"] == step


def test_return_over_the_limit_does_not_stop_a_run():
    stopping = EarlyStopping(ppo_lagrangian.Args(stop_at_return=5, patience=2), {})
    for mean, excess, ends in [(9, 2, False), (8, 1, False), (1, 0, False), (9, 1, False), (5, 0, True)]:
        stopping.add(evaluation(mean, excess), has_updated=True)
        assert bool(stopping.reason()) == ends


def test_run_that_never_met_the_limit_says_so(capsys):
    run_dir = train(ppo_lagrangian, **DELIVERY | {"cost_limit": -1}).run_dir
    out, stored = capsys.readouterr().out, json.loads((run_dir / "eval.json").read_bytes())
    assert "over --cost-limit -1. No evaluation met it" in " ".join(stored["warnings"])
    assert stored["excess_cost"] > 1 and not stored["baselines"] and "has learned" not in out


class Gamble(gym.Env):
    """One action earns 1 and costs 1. A deterministic policy earns nothing, or breaks any limit."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), False, False, {"cost": float(action)}


@pytest.mark.parametrize("interval", [64, 10**6])
def test_model_samples_where_only_a_random_policy_does_well_within_the_limit(interval):
    settings = {"env_id": f"{__name__}:Gamble", "max_episode_steps": 40, "eval_interval": interval}
    result = train(ppo_lagrangian, **settings, cost_limit=30, learning_rate=0, eval_episodes=4)
    assert result.evaluation.stochastic and 10 < result.evaluation.mean < 30
    assert "need sampled actions" in result.evaluation.warnings[0]
    for model in (result.run_dir, result.run_dir / BEST, result.policy):
        assert evals.evaluate(model, env_id=settings["env_id"], eval_episodes=4).returns == result.evaluation.returns
    assert (
        ppo_lagrangian.train(ppo_lagrangian.Args(resume=str(result.run_dir), env_id=settings["env_id"])).evaluation
        == result.evaluation
    )

    words = ["-m", "evals.ppo_eval", "--model-path", result.run_dir, "--env-id", settings["env_id"], "--json"]
    default, refused = (json.loads(python(*words, *more).stdout)["returns"] for more in ([], ["--no-stochastic"]))
    assert default[:4] == result.evaluation.returns and set(refused) <= {0, 40}

    model, obs = evals.load(result.run_dir), np.zeros(100, int)
    assert set(model.predict(obs)[0]) == {0, 1} and len(set(model.predict(obs, deterministic=True)[0])) == 1
    player = solorl.Player(model.policy, Gamble())
    assert {int(player(0, {})) for _ in obs} == {0, 1}

    with pytest.raises(solorl.UserError, match="may break the cost limit"):
        export(result.run_dir, "policy.onnx")
    assert not Path("policy.onnx").exists()
    assert "Output action" in export(result.run_dir, "policy.onnx", deterministic=True)


@pytest.mark.thorough
def test_tune_fails_a_trial_that_never_met_the_limit(capsys):
    words = "tune --algo ppo_lagrangian --env-ids solorl.tasks:Delivery-v0 --seeds 1 --search pid-ki=0:1 --trials 1"
    words += " --out out -- --total-timesteps 64 --num-envs 1 --cost-limit -1"
    assert solorl_command(*words.split())
    assert "never met its --cost-limit" in capsys.readouterr().err


@pytest.mark.thorough
def test_check_points_out_a_cost(capsys):
    solorl.check("solorl.tasks:Delivery-v0", episodes=1)
    assert "ppo_lagrangian.py" in capsys.readouterr().out


@pytest.mark.slow
def test_finds_the_constrained_optimum():
    result = ppo_lagrangian.train(ppo_lagrangian.Args(total_timesteps=200_000, eval_episodes=50)).evaluation
    assert result.mean == pytest.approx((50 * 25 * np.log(4) / 3) ** 0.5, rel=0.05)
    assert result.info_means()["cost:sum"] == pytest.approx(25, rel=0.05)
