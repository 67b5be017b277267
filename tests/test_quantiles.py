"""QR-DQN and TQC: the quantile loss, and a return distribution that is known."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import scripts_where
from test_probes import learn

import solorl
from algos import qrdqn, tqc


@scripts_where(lambda script: hasattr(script, "quantile_loss"))
@pytest.mark.parametrize("kappa", [0.0, 1.0, 2.0])
def test_quantile_loss_matches_a_plain_loop(script, kappa):
    torch.manual_seed(0)
    quantiles, samples, terms = 3 * torch.randn(2, 4), 3 * torch.randn(2, 5), []
    for row, i, j in np.ndindex(2, 4, 5):
        u = (samples[row, j] - quantiles[row, i]).item()
        terms.append(abs((2 * i + 1) / 8 - (u < 0)) * (u * u / 2 / kappa if abs(u) < kappa else abs(u) - kappa / 2))
    assert script.quantile_loss(quantiles, samples, kappa).item() == pytest.approx(np.mean(terms))


class Lottery(gym.Env):
    """Nothing, and then a reward that is uniform from 0 to `prize`."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(1)

    def __init__(self, prize):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.has_ticket = False
        return 0, {}

    def step(self, action):
        is_drawn, self.has_ticket = self.has_ticket, True
        return 1, is_drawn * self.np_random.uniform(0, self.prize), is_drawn, False, {}


@pytest.mark.thorough
@pytest.mark.parametrize(("prize", "kappa"), [(1, 0), (40, 1)])
def test_qrdqn_recovers_a_known_distribution(prize, kappa):
    task = {"env_id": "test_quantiles:Lottery", "env_kwargs": {"prize": prize}, "gamma": 0.5, "n_step": 1}
    policy = learn(
        qrdqn, **task, kappa=kappa, norm_reward=not kappa, n_quantiles=10, total_timesteps=8000, batch_size=128
    ).policy
    expected = torch.tensor([[0.5], [1]]) * (torch.arange(10) + 0.5) / 10
    torch.testing.assert_close(
        policy.reward_normalizer.denormalize(policy(torch.eye(2)))[:, 0] / prize, expected, atol=0.04, rtol=0
    )


def test_tqc_must_keep_a_quantile():
    with pytest.raises(solorl.UserError, match="must be below"):
        tqc.Args(n_quantiles=2)
