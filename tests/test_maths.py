"""Each script's estimators, against a plain loop and against Stable-Baselines3 or torch."""

from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import NStepReplayBuffer, RolloutBuffer
from support import rollouts, scripts_where, sees_pixels, takes_turns, tensors_of
from torch.distributions import Categorical, Normal

import solorl
from algos import dqn, mappo, ppo, ppo_atari, ppo_continuous, ppo_icm, ppo_lstm, ppo_rnd, ppo_transformer

SPACE = gym.spaces.Box(-np.inf, np.inf, (1,))
fractions = st.sampled_from([0.0, 0.5, 0.9, 0.99, 1.0])


with_advantages = scripts_where(lambda script: hasattr(script, "advantages"))
with_n_step_returns = scripts_where(lambda script: hasattr(script, "n_step_return"))


def n_step_targets(script, window, gamma):
    if sees_pixels(script):
        window = replace(window, next_obs=window.next_obs[..., None, None])
    reward_sum, discount, next_obs, *_ = script.n_step_return(window, gamma)
    return reward_sum + discount * next_obs.flatten()


@with_advantages
@given(rollouts(), fractions, fractions)
def test_advantages_match_a_plain_loop(script, rollout, gamma, lam):
    value, next_value = rollout.obs[..., 0], rollout.next_obs[..., 0]
    expected = torch.zeros_like(value)
    for start, i in np.ndindex(value.shape):
        for t in range(start, len(value)):
            future = 0 if rollout.terminated[t, i] else next_value[t, i]
            expected[start, i] += (gamma * lam) ** (t - start) * (rollout.reward[t, i] + gamma * future - value[t, i])
            if rollout.terminated[t, i] or rollout.truncated[t, i]:
                break
    torch.testing.assert_close(script.advantages(rollout, value, next_value, gamma, lam), expected)


@with_advantages
@given(rollouts(), fractions, fractions)
def test_advantages_match_stable_baselines3(script, rollout, gamma, lam):
    value, next_value = rollout.obs[..., 0], rollout.next_obs[..., 0]
    done = (rollout.terminated | rollout.truncated).numpy()
    oracle = RolloutBuffer(len(value), SPACE, SPACE, "cpu", gae_lambda=lam, gamma=gamma, n_envs=value.shape[1])
    # Its collector adds a time limit's bootstrap to the reward.
    oracle.rewards[:] = (rollout.reward + gamma * next_value * (rollout.truncated & ~rollout.terminated)).numpy()
    oracle.values[:], oracle.episode_starts[1:] = value.numpy(), done[:-1]
    oracle.compute_returns_and_advantage(next_value[-1], done[-1])
    ours = script.advantages(rollout, value, next_value, gamma, lam)
    torch.testing.assert_close(ours, torch.from_numpy(oracle.advantages))


@with_n_step_returns
@given(rollouts(), fractions)
def test_n_step_targets_match_a_plain_loop(script, window, gamma):
    expected = torch.zeros(window.reward.shape[1])
    for i in range(len(expected)):
        for k in range(len(window.reward)):
            expected[i] += gamma**k * window.reward[k, i]
            if window.terminated[k, i] or window.truncated[k, i]:
                break
        expected[i] += 0 if window.terminated[k, i] else gamma ** (k + 1) * window.next_obs[k, i, 0]
    torch.testing.assert_close(n_step_targets(script, window, gamma), expected)


@with_n_step_returns
@given(rollouts(), fractions, st.integers(1, 5), st.integers(2, 14))
def test_n_step_targets_from_replay_match_stable_baselines3(script, rollout, gamma, n, rows):
    """Also where the buffer has wrapped, and at its newest row. A sample is known by its observation."""
    num_envs = rollout.reward.shape[1]
    spaces = solorl.Spaces(1, "", "discrete", 1, "")
    envs = type("Envs", (), {"spaces": spaces, "num_envs": num_envs, "has_masks": False, "device": torch.device("cpu")})
    replay = solorl.Replay(envs, rows * num_envs, budget=1000)
    oracle = NStepReplayBuffer(rows * num_envs, SPACE, SPACE, "cpu", n_envs=num_envs, n_steps=n, gamma=gamma)
    for row in zip(*tensors_of(rollout).values(), strict=True):
        replay.add(solorl.Transition(*row))
        obs, action, reward, next_obs, terminated, truncated = (field.numpy() for field in row)
        infos = [{"TimeLimit.truncated": timeout} for timeout in truncated & ~terminated]
        oracle.add(obs, next_obs, action, reward, terminated | truncated, infos)

    torch.manual_seed(0)
    np.random.seed(0)
    theirs = oracle.sample(2000)
    their_targets = theirs.rewards + theirs.discounts * (1 - theirs.dones) * theirs.next_observations
    expected = dict(zip(theirs.observations.flatten().tolist(), their_targets.flatten().tolist(), strict=True))
    window = replay.sample_windows(2000, steps=n)
    ours = dict(zip(window.obs[0, :, 0].tolist(), n_step_targets(script, window, gamma).tolist(), strict=True))
    assert ours == pytest.approx(expected, abs=1e-5)


@scripts_where(lambda script: hasattr(script, "lambda_returns"))
@given(rollouts(), fractions, fractions)
def test_lambda_returns_are_the_weighted_mean_of_n_step_returns(script, rollout, gamma, lam):
    next_value = rollout.next_obs[..., 0]
    expected = torch.zeros_like(next_value)
    for start, i in np.ndindex(expected.shape):
        rewards = 0
        for n, t in enumerate(range(start, len(expected))):
            rewards += gamma**n * rollout.reward[t, i]
            n_step = rewards + (0 if rollout.terminated[t, i] else gamma ** (n + 1) * next_value[t, i])
            is_last = rollout.terminated[t, i] or rollout.truncated[t, i] or t == len(expected) - 1
            expected[start, i] += lam**n * (1 if is_last else 1 - lam) * n_step
            if is_last:
                break
    torch.testing.assert_close(script.lambda_returns(rollout, next_value, gamma, lam), expected)


@pytest.mark.parametrize(("double_q", "q_target"), [(True, 1 + 0.5 * 3), (False, 1 + 0.5 * 7)])
def test_dqn_target_with_and_without_double_q(double_q, q_target):
    def online(obs):
        return torch.tensor([[2.0, 1.0]])

    def target(obs):
        return torch.tensor([[3.0, 7.0]])

    one, no = torch.ones(1, 1, 1), torch.zeros(1, 1, dtype=torch.bool)
    window = solorl.Transition(one, one.long(), one[0], one, no, no)
    loss, _ = dqn.dqn_loss(online, target, window, dqn.Args(gamma=0.5, double_q=double_q))
    assert loss.item() == q_target - 1.0 - 0.5  # Huber's linear part


def test_exploration_falls_linearly():
    args = dqn.Args(exploration_fraction=0.5, start_e=0.9, end_e=0.1)
    assert [dqn.exploration_rate(share, args) for share in (0, 0.25, 0.5, 0.9)] == pytest.approx([0.9, 0.5, 0.1, 0.1])
    assert dqn.exploration_rate(0, dqn.Args(exploration_fraction=0, end_e=0.1)) == pytest.approx(0.1)


def random_policy(script, spaces):
    torch.manual_seed(0)
    policy = script.Policy(spaces, script.Args()).requires_grad_(False)
    for weights in policy.parameters():
        weights.normal_(0, 0.2)
    return policy


def test_gaussian_matches_torch():
    policy = random_policy(ppo_continuous, solorl.Spaces(2, "", "continuous", 3, "", (-1.0,) * 3, (1.0,) * 3))
    obs = torch.ones(20_000, 2)
    action, oracle = policy(obs) + policy.noise(len(obs)), Normal(policy(obs), policy.log_std.exp())
    expected = oracle.log_prob(action).sum(-1), oracle.entropy().sum(-1).mean()
    torch.testing.assert_close(policy.log_prob_and_entropy(obs, action), expected)
    torch.testing.assert_close((action.mean(0), action.std(0)), (oracle.loc[0], oracle.scale[0]), atol=0.03, rtol=0)


def test_categoricals_match_torch():
    policy = random_policy(ppo, solorl.Spaces(2, "", "multi_discrete", 2, "", action_choices=(2, 3)))
    obs = torch.ones(20_000, 2)
    action, _ = policy.act(obs, stochastic=True)
    first, second = Categorical(logits=policy(obs)[:, :2]), Categorical(logits=policy(obs)[:, 2:])
    expected = first.log_prob(action[:, 0]) + second.log_prob(action[:, 1]), (first.entropy() + second.entropy()).mean()
    torch.testing.assert_close(policy.log_prob_and_entropy(obs, action, None), expected)
    frequencies = (3 * action[:, 0] + action[:, 1]).bincount() / len(obs)
    torch.testing.assert_close(frequencies, first.probs[0].outer(second.probs[0]).flatten(), atol=0.01, rtol=0)


@scripts_where(lambda script: hasattr(script, "ppo_loss"))
def test_clipped_objective_takes_the_worse_of_both_terms(script):
    ratio, advantage = torch.tensor([2.0, 2.0, 0.5, 0.5, 1.1]), torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0])
    coin = Categorical(torch.stack([ratio / 4, 1 - ratio / 4], -1))

    class Policy:
        features = torch.nn.Identity()

        actor = torch.nn.Identity() if script is ppo_transformer else SimpleNamespace(over_segments=lambda x, *_: x)
        transform = staticmethod(lambda x, *_: (x, None))
        distribution = property(lambda self: self)

        def log_prob_and_entropy(self, *_):
            return coin.logits[:, 0], coin.entropy() if script in (
                mappo,
                ppo_lstm,
                ppo_atari,
            ) else coin.entropy().mean()

        def logits_and_value(self, obs):
            return coin.logits, obs[:, 0]

    first, old_log_prob = torch.zeros(5, 1, dtype=torch.int64), torch.full((5,), 0.25).log()
    more = {mappo: (None, None, *torch.ones(2, 5).bool()), ppo_lstm: (None, torch.ones(5, 2), None)}.get(script, ())
    more = {ppo_icm: (None,), ppo_rnd: (None,), ppo_transformer: (None,) * 3}.get(script, more)
    value_target = torch.full((5, 1) if issubclass(script.Args, solorl.CostArgs) else (5,), 3.0)
    batch = script.Batch(torch.ones(5, 1), first, old_log_prob, advantage, value_target, *more)
    args = script.Args(clip_coef=0.2, vf_coef=0.5, ent_coef=0.1)
    critic = {mappo: lambda *_: torch.ones(5), ppo_lstm: Policy.actor}.get(script, torch.nn.Identity())
    critic = (lambda features: features[:, 0]) if script is ppo_rnd else critic
    others = (batch, torch.tensor(0.2)) if sees_pixels(script) else (critic, batch)
    others += (torch.tensor(args.ent_coef),) * takes_turns(script)
    loss, charts = script.ppo_loss(Policy(), *others, args)
    assert loss.item() == pytest.approx(-(1.2 - 2 + 0.5 - 0.8 + 1.1) / 5 + 0.5 * 4 - 0.1 * coin.entropy().mean().item())
    assert charts["losses/clipfrac"].item() == pytest.approx(0.8)
