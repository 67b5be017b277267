"""The vector contract, on every backend."""

import multiprocessing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from support import ASYNC, make_envs, needs_envpool, on_probe, same_weights, train

import solorl
from algos import ppo
from solorl.envs import backend
from solorl.envs.make import EnvConfig
from solorl.integrations import envpool
from solorl.schema import schema_of
from solorl.seeding import Stream, derive_seed


def choose_backend(args):
    return backend.choose_backend(backend.BackendRequest(args, source := EnvConfig.of(args), source.example()))


def push(envs):
    return envs.step(torch.ones(envs.num_envs, 1, dtype=torch.int64))


@pytest.mark.parametrize("backend", ["sync", ASYNC, pytest.param("envpool", marks=needs_envpool)])
def test_every_row_is_a_real_transition(backend):
    """Pushed one way, CartPole falls after 8 to 10 steps: before the limit of 9, on it, or not in time."""
    oracle, endings, lengths = gym.make("CartPole-v1").unwrapped, set(), torch.zeros(5)
    with make_envs(env_backend=backend, num_envs=5, env_workers=2, max_episode_steps=9) as envs:
        obs = envs.reset()
        for _ in range(120):
            step = push(envs)
            lengths += 1
            assert torch.equal(step.truncated, lengths == 9)
            for i in range(5):
                oracle.reset()
                oracle.state = obs[i].double().numpy()
                reached, reward, terminated, *_ = oracle.step(1)
                np.testing.assert_allclose(step.reached_obs[i], reached, atol=1e-5)
                assert (step.reward[i], step.terminated[i]) == (reward, terminated)
                if terminated or step.truncated[i]:
                    assert step.obs[i].abs().max() <= 0.05
                    endings.add((terminated, bool(step.truncated[i])))
                    lengths[i] = 0
                else:
                    assert torch.equal(step.obs[i], step.reached_obs[i])
            obs = step.obs
    assert endings == {(True, False), (True, True), (False, True)}
    assert not multiprocessing.active_children()


@pytest.mark.thorough
def test_async_trains_to_the_same_weights_as_sync():
    train(ppo, env_backend="sync", num_envs=5, run_dir="sync")
    train(ppo, env_backend="async", num_envs=5, env_workers=2, run_dir="async")
    assert same_weights("sync", "async")


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["sync", "async"])
def test_reset_options_reach_automatic_resets_too(backend):
    settings = on_probe(ppo, "Clock", length=1) | {"reset_options": {"start": 7}}
    with make_envs(**settings, env_backend=backend, env_workers=1, num_envs=2) as envs:
        assert envs.reset().tolist() == [[0, 0, 7]] * 2
        assert push(envs).obs.tolist() == [[0, 1, 7]] * 2


@pytest.mark.parametrize("backend", ["sync", pytest.param("envpool", marks=needs_envpool)])
def test_neighbouring_seeds_share_no_stream(backend):
    starts = []
    for seed in (1, 2, 3):
        with make_envs(env_backend=backend, num_envs=8, seed=seed) as envs:
            starts += envs.reset().tolist()
    assert len({tuple(start) for start in starts}) == 24


def test_environment_that_samples_its_spaces_and_the_global_generators_repeats():
    first, second = (train(ppo, **on_probe(ppo, "Dice"), run_dir=name) for name in "ab")
    assert same_weights("a", "b") and first.evaluation == second.evaluation


@pytest.mark.parametrize(
    "change",
    [{"entry_point": probes.Cue, "kwargs": {"actions": "discrete"}}, {"kwargs": {"sutton_barto_reward": True}}],
)
def test_own_task_under_a_standard_id_stays_off_envpool(change, monkeypatch):
    monkeypatch.setitem(gym.registry, "CartPole-v1", replace(gym.spec("CartPole-v1"), **change))
    assert choose_backend(ppo.Args(env_id="CartPole-v1"))[0] == "sync"


def test_seed_derivation_is_fixed():
    """Stored scores can be repeated only while this holds."""
    assert derive_seed(1, Stream.EVALUATION, 0) == 268633348


@pytest.mark.thorough
@pytest.mark.parametrize(("trouble", "message"), [("raise", "probes.py.*the simulator broke"), ("die", "exit code 9")])
def test_failed_worker_is_reported_and_none_is_left(trouble, message, monkeypatch):
    monkeypatch.setenv("TRIPWIRE", f"3 {trouble}")
    with pytest.raises(RuntimeError, match="(?s)" + message):
        train(ppo, **on_probe(ppo, "Tripwire"), env_backend="async", env_workers=2)
    assert not multiprocessing.active_children()


def test_observation_of_the_wrong_size_is_not_broadcast(monkeypatch):
    probes.STEPS.clear()
    monkeypatch.setenv("TRIPWIRE", "3 short_obs")
    with pytest.raises(solorl.UserError, match=r"declares observations in Box\(3\)"):
        train(ppo, **on_probe(ppo, "Tripwire"))


def test_actions_stay_inside_bounds_that_float32_cannot_hold():
    env = probes.Probe("continuous")
    env.action_space = gym.spaces.Box(-0.1, 0.1, (1,), np.float64)
    actions = schema_of(env).decode(np.float32([[0.1], [-5]]))
    assert actions.tolist() == [[0.1], [-0.1]]


def test_open_dimensions_are_not_scaled():
    low, high = (10.0, -np.inf, 2.0, -3e38), (20.0, np.inf, np.inf, 3e38)
    scaler = solorl.ActionScaler(solorl.Spaces(1, "", "continuous", 4, "", low, high))
    assert scaler(torch.tensor([[0.5] * 4, [-3.0] * 4])).tolist() == [[17.5, 0.5, 2.5, 0.5], [10, -3, 2, -3]]


@pytest.mark.parametrize(
    ("settings", "installed", "expected", "reason"),
    [
        ({}, True, "envpool", ""),
        ({"capture_video": True, "max_episode_steps": 5}, True, "envpool", ""),
        ({"env_id": "Hopper-v3", "num_envs": 1}, True, "envpool", ""),
        ({}, False, "sync", "not installed"),
        ({"num_envs": 1}, True, "sync", "slower"),
        ({"env_id": "Humanoid-v4"}, True, "sync", "not known to match"),
        ({"env_kwargs": {"sutton_barto_reward": True}}, True, "sync", "--env-kwargs"),
        ({"reset_options": {"low": 0}}, True, "sync", "--reset-options"),
    ],
)
def test_auto_picks(settings, installed, expected, reason, monkeypatch):
    monkeypatch.setattr(envpool, "find_spec", lambda _: installed)
    picked, why = choose_backend(ppo.Args(**settings))
    assert picked == expected and reason in why
