"""Exploration that lasts over several steps, and runs from before it did."""

import random
import shutil

import numpy as np
import pytest
import torch
from make_fixtures import FIXTURES
from support import load, on_probe, script_command, train

from algos import dqn, flash_sac, ppo_continuous, sac_discrete

GREEDY = -1


def explore(explorer, epsilon, mask=None, envs=1):
    return explorer(torch.full((envs, 1), GREEDY), mask, epsilon).flatten()


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


@pytest.mark.parametrize("max_hold", [1, 3, 100])
def test_holds_have_the_lengths_of_zipf_2(max_hold):
    explorer = dqn.Explorer(4, max_hold)
    first = explore(explorer, 1, envs=10_000)
    later = torch.stack([explore(explorer, 0, envs=10_000) for _ in range(4)])
    assert ((later == first) | (later == GREEDY)).all()
    chances = 1 / np.arange(1, max_hold + 1) ** 2
    longer_than = [chances[n:].sum() / chances.sum() for n in range(1, 5)]
    assert (later == first).float().mean(1).tolist() == pytest.approx(longer_than, abs=0.015)


@pytest.mark.parametrize("epsilon", [0.1, 0.5])
def test_epsilon_is_the_share_of_random_actions(epsilon):
    explorer = dqn.Explorer(4, dqn.Args.max_hold)
    actions = torch.stack([explore(explorer, epsilon, envs=50) for _ in range(2000)])
    assert (actions != GREEDY).float().mean().item() == pytest.approx(epsilon, rel=0.1)


def test_hold_ends_when_its_action_is_forbidden():
    explorer = dqn.Explorer(2, 100)
    explorer.holds = dict.fromkeys(range(3), (1, 50))
    mask = torch.tensor([[True, True], [True, True], [True, False]])
    assert explore(explorer, 0, mask=mask, envs=3).tolist() == [1, 1, GREEDY]


def test_held_noise_draws_from_the_discrete_policy():
    logits, noise = torch.tensor([0.2, 0.3, 0.5]).log(), sac_discrete.HeldNoise(torch.empty(20_000, 3))(16)
    assert ((logits + noise).argmax(1).bincount() / 20_000).tolist() == pytest.approx([0.2, 0.3, 0.5], abs=0.01)


def test_correlated_noise_keeps_its_deviation():
    ppo_continuous.correlate(noise := 2 * torch.randn(4, 20_000), 0.9)
    expected = 4 * 0.9 ** (torch.arange(4) - torch.arange(4)[:, None]).abs()
    torch.testing.assert_close(noise.cov(), expected, atol=0.12, rtol=0)


@pytest.mark.parametrize("correlation", [0, 0.97])
def test_noise_is_correlated_early_if_asked(correlation, monkeypatch):
    noises, collect = [], ppo_continuous.collect
    monkeypatch.setattr(ppo_continuous, "collect", lambda *given: noises.append(given[-1]) or collect(*given))
    settings = {"num_steps": 128, "total_timesteps": 2048, "exploration_steps": 1536, "init_log_std": -3}
    train(ppo_continuous, **on_probe(ppo_continuous, "Clock", length=50), **settings, noise_correlation=correlation)
    noise = torch.stack(noises)
    found = torch.cosine_similarity(noise[:, 1:].flatten(1), noise[:, :-1].flatten(1))
    assert found.tolist() == pytest.approx([correlation] * 3 + [0], abs=0.15)
    assert (noise[:3].std() / noise[3].std() > 1.4) == bool(correlation)


@pytest.mark.parametrize("max_hold", [1, 16])
def test_flash_sac_holds_its_noise_only_where_the_state_moves_slowly(max_hold):
    def repeats(in_full):
        held, speeds = flash_sac.HeldNoise(torch.empty(3, 1)), torch.tensor([[0.01], [0.4], [1.0]]).expand(3, 5)
        draws = torch.cat([held(speeds * t, max_hold, in_full) for t in range(2000)], 1)
        return (draws.diff() == 0).float().mean(1).tolist()

    assert repeats(in_full=True) == pytest.approx([1 - 1 / min(steps, max_hold) for steps in (16, 4, 1)], abs=0.01)
    slow, _, quick = repeats(in_full=False)
    assert quick == 0 and (0.4 < slow < 0.8 if max_hold > 1 else slow == 0)


@pytest.mark.parametrize("how", ["--resume old", "--config old/config.json --run-dir new"])
def test_older_run_explores_and_takes_rewards_as_it_did(how):
    shutil.copytree(FIXTURES / "format-1/dqn", "old")
    assert script_command(dqn, *how.split(), "--total-timesteps", 320) == 0
    args = load(f"{'new' if 'new' in how else 'old'}/model.pt")["args"]
    assert (args["max_hold"], args["precision"], args["norm_reward"]) == (1, "fp32", False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "settings", "floor"),
    [
        (dqn, {"env_id": "MountainCar-v0"}, -120),
        (flash_sac, {"env_id": "MountainCarContinuous-v0", "total_timesteps": 100_000}, 90),
        (ppo_continuous, {"env_id": "MountainCarContinuous-v0", "noise_correlation": 0.97}, 90),
    ],
)
def test_gets_up_the_mountain(script, settings, floor):
    assert script.train(script.Args(**settings)).evaluation.mean > floor


@pytest.mark.slow
def test_random_play_does_not_teach_the_cheetah_to_run_on_its_back():
    assert flash_sac.train(flash_sac.Args(env_id="HalfCheetah-v5", total_timesteps=100_000)).evaluation.mean > 3000
