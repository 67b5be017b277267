"""The same task in other units is learned the same."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import own_probes
import pytest
import torch
from data_probes import record
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from support import (
    ASYNC,
    OFFLINE_SCRIPTS,
    charts,
    every_script,
    has_flag,
    load,
    name_of,
    on_probe,
    plays_episodes,
    quick_where,
    rollouts,
    sampled,
    sees_rows,
    takes_pettingzoo,
    train,
)
from test_offline import learn as learn_offline
from test_offline import train as train_offline
from test_probes import learn

import evals
import solorl
from algos import bc, c51, dqn, flash_sac, iql, mappo, ppo, ppo_continuous, rainbow_atari, td3_bc
from evals import onnx_files


def steps(reward, terminated=False):
    reward = torch.as_tensor(reward, dtype=torch.float32)
    return solorl.Transition(None, None, reward, None, torch.as_tensor(terminated).expand(reward.shape), None)


@given(rollouts(), rollouts())
def test_statistics_are_those_of_all_rewards_so_far(first, second):
    normalizer = solorl.RewardNormalizer(0.9)
    normalizer(first), normalizer(second)
    reward, ended = (
        torch.cat([vars(r)[k].flatten() for r in (first, second)]).double() for k in ("reward", "terminated")
    )
    horizon = 1 / (1 - 0.9 * (1 - ended.mean().item()))
    centred = reward + reward.mean() * horizon * (0.9 * (1 - ended) - 1)
    assert centred.mean().item() == pytest.approx(0, abs=1e-9)
    spread = (centred.var(correction=0) * horizon).sqrt().item()
    assert normalizer.scale.item() == pytest.approx(max(spread, normalizer.largest.item() / 3), rel=1e-4, abs=1e-6)
    optimism = normalizer.scale.item() - spread
    assert normalizer.offset.item() == pytest.approx(reward.mean().item() * horizon + optimism, abs=1e-4)


@pytest.mark.parametrize("offset", [-50, 0, 50])
@pytest.mark.parametrize("is_rare", [False, True])
@pytest.mark.parametrize("gamma", [0.9, 1.0])
def test_every_value_comes_back_in_a_task_that_terminates(offset, is_rare, gamma):
    """So the best policy is that of the rewards as given. The last two of four actions terminate."""
    generator = torch.Generator().manual_seed(0)
    reward = torch.randn(60, 4, generator=generator) * (torch.arange(60)[:, None] == 7 if is_rare else 1) + offset
    reached = (torch.arange(60)[:, None] + torch.tensor([1, 2, 0, 0])).clamp(max=59)
    terminated = (torch.arange(4) > 1) | (reached == 59)

    def q_values(reward):
        values = torch.zeros(60, 4)
        for _ in range(60):
            values = reward + gamma * values.amax(1)[reached] * ~terminated
        return values

    normalizer = solorl.RewardNormalizer(gamma, size=10)
    learned = q_values(normalizer(steps(reward, terminated)))
    torch.testing.assert_close(normalizer.denormalize(learned), q_values(reward), atol=2e-3, rtol=1e-5)


@pytest.mark.parametrize("reward", [0.0, -0.1, 1e6])
def test_constant_rewards_make_unvisited_states_look_better(reward):
    normalizer = solorl.RewardNormalizer(0.99)
    for _ in range(3):
        assert normalizer(steps([reward] * 7)).tolist() == pytest.approx([-0.01] * 7, rel=1e-3)


def test_rare_reward_is_not_blown_up():
    assert 1 < solorl.RewardNormalizer(0.99)(steps([0.0] * 100_000 + [5.0]))[-1] <= 3


def test_members_are_normalised_as_each_would_be_with_its_own_discount():
    torch.manual_seed(0)
    batch, gammas = steps(torch.randn(50, 1).expand(50, 2) + 3, torch.rand(50, 1) < 0.1), [0.5, 0.99]
    alone = torch.stack([solorl.RewardNormalizer(gamma)(batch)[:, 0] for gamma in gammas], 1)
    torch.testing.assert_close(solorl.RewardNormalizer(torch.tensor(gammas))(batch), alone)


def parameters(result):
    return torch.cat([weights.flatten() for weights in result.policy.parameters()])


def assert_same_but_for_the_units(plain, other, scale=1, offset=0, tolerance=0):
    torch.testing.assert_close(parameters(other), parameters(plain), atol=tolerance, rtol=0)
    ours, theirs = charts(plain.run_dir), charts(other.run_dir)
    if "losses/q_values" in ours:
        expected = [scale * value + offset / (1 - 0.5) for _, value in ours["losses/q_values"]]
        assert [value for _, value in theirs["losses/q_values"]] == pytest.approx(expected, rel=1e-4)


def on_clock(script, **kwargs):
    """Clock's rewards are sums of powers of two only with discrete actions, so others round under an offset."""
    settings = on_probe(script, "Clock", bonus=1, **kwargs) | {"max_episode_steps": 8, "updates_per_step": 0.05}
    return train(script, **settings, gamma=0.5)


@every_script
def test_rewards_times_1024_give_the_same_policy(script):
    plain, other = (on_clock(script, length=5, scale=scale) for scale in (1, 1024))
    assert_same_but_for_the_units(plain, other, scale=1024)
    assert other.evaluation.returns == [1024 * own for own in plain.evaluation.returns]


@sampled(lambda script: not has_flag(script, "num_simulations"))  # a game's rewards sum to 0
def test_constant_changes_nothing_where_nothing_terminates(script):
    plain, other = (on_clock(script, offset=offset) for offset in (0, -100))
    assert_same_but_for_the_units(plain, other, offset=-100, tolerance=2e-3)


@pytest.mark.parametrize("script", OFFLINE_SCRIPTS, ids=name_of)
@pytest.mark.parametrize("units", [{"scale": 1024}, {"offset": 100}], ids=str)
def test_recorded_rewards_may_be_in_any_units(script, units):
    def run(name, **kwargs):
        record("probes:Clock-v0", 8, name=name, actions="continuous", bonus=1, max_episode_steps=8, **kwargs)
        return train_offline(script, dataset=name, **{"gamma": 0.5} if has_flag(script, "gamma") else {})

    tolerance = 2e-3 * ("offset" in units)
    assert_same_but_for_the_units(run("plain/data-v0"), run("other/data-v0", **units), **units, tolerance=tolerance)


@pytest.mark.thorough
@quick_where(sees_rows)
@pytest.mark.parametrize("wage", [-100, 100])
def test_constant_decides_whether_to_terminate(script, wage):
    """Subtracting the mean reward would make staying and leaving worth the same."""
    settings = on_probe(script, "Job", wage=wage, has_chance=script.SCRIPT.family != "search")
    settings |= {"max_episode_steps": 4, "v_min": None, "v_max": None}
    lengths = learn(script, **settings, gamma=0.8, eval_episodes=8).evaluation.lengths
    assert lengths == [4 if wage > 0 else 1] * 8


@pytest.mark.parametrize("script", [c51, rainbow_atari], ids=name_of)
def test_given_support_is_in_the_environments_units(script):
    policy = train(script, **on_probe(script, "Clock", length=5), v_min=0, v_max=50).policy
    assert policy.reward_normalizer.denormalize(policy.atoms)[[0, -1]].tolist() == [0, 50]


def test_model_gives_its_values_in_the_environments_units():
    run_dir = learn(dqn, **on_probe(dqn, "Clock", length=1, bonus=1, scale=1000)).run_dir
    policy = evals.load_policy(run_dir)
    q_values = policy.reward_normalizer.denormalize(policy(torch.tensor([[0, 100, 0.5]])))
    assert q_values[0].tolist() == pytest.approx([10_000, 11_000], abs=250)


class Gauge(gym.Env):
    """One step, in which the action should have the sign of a reading. `spare` is an entry that means nothing."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,), np.float64), Box(-1, 1, (1,))

    def __init__(self, offset=0.0, scale=1.0, spare=0.0):
        self.offset, self.scale, self.spare = offset, scale, spare

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        self.obs = np.array([self.offset + self.scale * self.sign, self.spare])
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action[0] * self.sign > 0), True, False, {}


class Switch(Gauge):
    """The same in a Dict, with discrete actions."""

    observation_space, action_space = Dict(gauge=Gauge.observation_space, mode=Discrete(2)), Discrete(2)

    def reset(self, **given):
        return {"gauge": super().reset(**given)[0], "mode": 1}, {}

    def step(self, action):
        obs, *rest = super().step([action - 0.5])
        return {"gauge": obs, "mode": 1}, *rest


gym.register("Gauge-v0", f"{__name__}:Gauge")
gym.register("Switch-v0", f"{__name__}:Switch")
SIGNALS = {"pressure": (101_325, 0.02), "latitude": (48.85, 1e-7), "large": (1e8, 1)}


def gauge(script, **kwargs):
    name = "Gauge" if script.SCRIPT.actions[0] == "continuous" else "Switch"
    return {"env_id": f"{__name__}:{name}-v0", "env_kwargs": kwargs}


def recorded_gauge(name, offset=0.0, scale=1.0):
    def choose(obs, info):
        return [0.5 * np.sign(obs[0] - offset)]

    return {"dataset": record("Gauge-v0", 40, choose, name, offset=offset, scale=scale), "eval_episodes": 12}


@sampled(lambda script: sees_rows(script) and not takes_pettingzoo(script))
def test_small_signal_on_a_large_offset_is_learned_and_replayed(script):
    result = learn(script, **gauge(script, offset=1e8), eval_episodes=12)
    assert result.evaluation.mean == evals.evaluate(result.run_dir, eval_episodes=12).mean == 1


@pytest.mark.thorough
def test_team_learns_a_small_signal_on_a_large_offset():
    result = learn(mappo, env=lambda: own_probes.Crowd({"solo": Gauge(1e8)}), env_id=None, eval_episodes=12)
    assert result.evaluation.mean == 1


@pytest.mark.parametrize("backend", ["sync", ASYNC])
def test_float64_is_kept_in_replay_over_a_resume_and_in_the_export(backend):
    settings = gauge(dqn, offset=1e8) | {"read_as": ("mode=vector",), "env_backend": backend, "run_dir": "run"}
    train(dqn, **settings)
    policy = train(dqn, **settings, auto_resume=True, total_timesteps=512).policy
    obs = torch.cat(load("run/checkpoint.pt")["parts"]["replay"]["fields"]["obs"])
    assert obs[..., 0].unique().tolist() == [1e8 - 1, 1e8 + 1]
    onnx_files.export("run", "run.onnx")
    (action,) = onnxruntime.InferenceSession("run.onnx").run(None, {"obs": obs[0].numpy()})
    assert action.tolist() == policy.act(obs[0])[0].flatten().tolist()


@pytest.mark.parametrize(("offset", "read_as"), [(0, ()), (1e8, ("vector",))])
def test_float32_is_enough_for_small_numbers_and_can_be_asked_for(offset, read_as):
    run_dir = train(ppo_continuous, **gauge(ppo_continuous, offset=offset), read_as=read_as).run_dir
    assert load(run_dir / "model.pt")["fingerprint"]["obs"].dtype == torch.float32


@pytest.mark.parametrize("script", [bc, *(pytest.param(s, marks=pytest.mark.thorough) for s in (iql, td3_bc))])
@pytest.mark.parametrize("signal", SIGNALS)
def test_small_signal_on_a_large_offset_is_learned_from_data(script, signal):
    assert (
        learn_offline(script, **recorded_gauge("test/b-v0", *SIGNALS[signal]), total_updates=200).evaluation.mean == 1
    )


def test_float32_signal_of_a_few_roundings_is_kept():
    (normalizer := solorl.Normalizer(1)).update(readings := torch.tensor([[101_324.95], [101_325.05]]))
    assert normalizer(readings).flatten().tolist() == pytest.approx([-1, 1])


@sampled(lambda script: sees_rows(script) and not takes_pettingzoo(script))
def test_entry_that_never_varied_changes_nothing_when_it_does(script):
    policy = train(
        script, **gauge(script, spare=0.3), **{"total_timesteps": 64} if plays_episodes(script) else {}
    ).policy
    obs = torch.tensor([[1, 0.3, 0, 1]])[:, : policy.normalizer.mean.shape[-1]]
    assert torch.equal(policy(obs), policy(obs + 1e-3 * torch.eye(obs.shape[1])[1]))


def test_exported_model_ignores_it_too():
    onnx_files.export(train(ppo_continuous, **gauge(ppo_continuous)).run_dir, "model.onnx")
    (action,) = onnxruntime.InferenceSession("model.onnx").run(None, {"obs": np.float32([[1, 0], [1, 5], [-1, 0]])})
    assert action[0] == action[1] != action[2]


@pytest.mark.parametrize("units", [{"offset": 1000}, {"offset": 1e8}, {"scale": 1e-4}, {"scale": 1e4}], ids=str)
def test_init_from_learns_data_in_other_units(units):
    start = learn_offline(bc, **recorded_gauge("test/first-v0"), total_updates=100).run_dir
    result = learn_offline(bc, **recorded_gauge("test/second-v0", **units), init_from=str(start), total_updates=100)
    obs = torch.tensor([[units.get("offset", 0) + units.get("scale", 1), 0]], dtype=torch.float64)
    assert result.evaluation.mean == 1 and result.policy.normalizer(obs)[0, 0] == pytest.approx(1, abs=0.4)


@pytest.mark.parametrize("offset", [0, 1000])
def test_init_from_keeps_its_statistics_only_in_an_environment_that_they_fit(offset):
    start = train(ppo, **gauge(ppo))
    normalizer = train(ppo, **gauge(ppo, offset=offset), init_from=str(start.run_dir)).policy.normalizer
    assert normalizer.count == 512 and normalizer.mean[0] == pytest.approx(offset, abs=0.3)
    assert normalizer.std[0] == pytest.approx(1, abs=0.1)


def test_defaults_follow_the_budget_once_and_given_values_stay():
    def stored(run_dir):
        args = json.loads(Path(run_dir, "config.json").read_bytes())["args"]
        return args["learning_starts"], args["target_network_frequency"], args["train_frequency"]

    dqn.train(args := dqn.Args(total_timesteps=200, train_frequency=8, eval_episodes=0, run_dir="short"))
    assert stored("short") == (20, 2, 8)
    dqn.train(replace(args, total_timesteps=400, run_dir="longer"))
    assert stored("longer") == (40, 4, 8)
    dqn.train(replace(args, resume="short", total_timesteps=400))
    assert stored("short") == (20, 2, 8)


def test_default_that_followed_the_budget_gives_way_to_an_environment_object():
    flash_sac.train(args := flash_sac.Args(env=Gauge(), total_timesteps=50_000, max_seconds=0, eval_episodes=0))
    assert (args.num_envs, args.train_frequency) == (1, 5)
