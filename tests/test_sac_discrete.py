"""Discrete SAC's losses, against sums written out for a table of logits and values."""

import math
from types import SimpleNamespace

import pytest
import torch

import solorl
from algos import sac_discrete

ALPHA, REWARD, GAMMA, SCALE = 0.2, 1.0, 0.9, 0.5
Q_VALUES, TARGET_VALUES = [[1.0, 4.0, 9.0], [2.0, 3.0, 8.0]], [[5.0, 1.0, 7.0], [4.0, 2.0, 6.0]]


def losses(mask=None, next_mask=None, terminated=False, autotune=True):
    """Of one step that takes action 1, under a policy whose odds are 1 : 3 : 4."""
    args = sac_discrete.Args(alpha=ALPHA, gamma=GAMMA, target_entropy_scale=SCALE, autotune=autotune)
    policy = sac_discrete.Policy(solorl.Spaces(1, "", "discrete", 1, "", action_choices=(3,)), args)
    policy.actor[-1].weight.data.zero_()
    policy.actor[-1].bias.data = torch.tensor([1.0, 3.0, 4.0]).log()
    critic, target = (torch.tensor(values)[:, None].requires_grad_() for values in (Q_VALUES, TARGET_VALUES))
    columns = {"obs": [0.0], "next_obs": [0.0], "action": [1], "reward": REWARD, "terminated": terminated}
    columns |= {"mask": mask, "next_mask": next_mask}
    batch = SimpleNamespace(**{key: None if x is None else torch.tensor([x]) for key, x in columns.items()})
    temperature = sac_discrete.Temperature(ALPHA)
    loss, charts = sac_discrete.sac_loss(
        policy, lambda _: critic, lambda _: target, temperature, batch, torch.tensor(args.target_entropy_scale), args
    )
    loss.backward()
    gradients = {"logits": policy.actor[-1].bias.grad, "critic": critic.grad, "log_alpha": temperature.log_factor.grad}
    assert target.grad is None
    return {name.removeprefix("losses/"): value.item() for name, value in charts.items()}, gradients


def soft_value(probs, values):
    return sum(p * (q - ALPHA * math.log(p)) for p, q in zip(probs, values, strict=True))


def squared_error(target):
    return ((4 - target) ** 2 + (3 - target) ** 2) / 2


@pytest.mark.parametrize(
    ("settings", "next_value"),
    [
        ({"autotune": False}, soft_value([1 / 8, 3 / 8, 4 / 8], [4, 1, 6])),
        ({}, soft_value([1 / 8, 3 / 8, 4 / 8], [4, 1, 6]) - ALPHA * SCALE * math.log(3)),
        ({"next_mask": [True, False, True]}, soft_value([1 / 5, 4 / 5], [4, 6]) - ALPHA * SCALE * math.log(3)),
        ({"terminated": True}, 0),
    ],
    ids=["fixed_temperature", "tuned", "masked", "terminated"],
)
def test_critics_learn_the_soft_value_of_the_allowed_actions(settings, next_value):
    charts, gradients = losses(**settings)
    target = REWARD + GAMMA * next_value
    assert charts["qf_loss"] == pytest.approx(squared_error(target), rel=1e-5)
    assert gradients["critic"].flatten().tolist() == pytest.approx([0, 4 - target, 0, 0, 3 - target, 0], abs=1e-5)


def test_actor_and_temperature_see_only_the_allowed_actions():
    charts, gradients = losses(mask=[True, True, False])
    value, entropy = soft_value([1 / 4, 3 / 4], [1, 3]), soft_value([1 / 4, 3 / 4], [0, 0]) / ALPHA
    assert (charts["actor_loss"], charts["entropy"]) == pytest.approx((-value, entropy))
    expected = [p * (value - q + ALPHA * math.log(p)) for p, q in [(1 / 4, 1), (3 / 4, 3)]]
    assert gradients["logits"].tolist() == pytest.approx([*expected, 0], abs=1e-6)
    assert gradients["log_alpha"].item() == pytest.approx(entropy - SCALE * math.log(2))


@pytest.mark.slow
def test_defaults_go_for_a_goal_that_ends_the_episode():
    args = sac_discrete.Args(env_id="FrozenLake-v1", total_timesteps=100_000, eval_episodes=100)
    assert sac_discrete.train(args).evaluation.mean > 0.5
