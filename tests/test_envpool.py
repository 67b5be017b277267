"""What earns gymnasium's own tasks a place among the twins: envpool starts, moves, pays and ends as they do."""

import numpy as np
import pytest
import torch
from support import needs_envpool, pool_of

import evals
from algos import ppo, ppo_continuous
from solorl.envs.make import EnvConfig
from solorl.integrations.envpool_tasks import ARMS, CHAOTIC, CLASSIC, TWINS, WALKERS

pytestmark = [needs_envpool, pytest.mark.filterwarnings("ignore:.*out of date")]


def put_in_state(env, obs):
    """envpool's state cannot be read, but at an episode's start its observation tells all that matters."""
    task = env.unwrapped
    if env.spec.name == "InvertedDoublePendulum":
        task.set_state(np.r_[obs[0], np.arctan2(obs[1:3], obs[3:5])], obs[5:8])
    elif env.spec.name == "Reacher":
        task.set_state(np.r_[np.arctan2(obs[2:4], obs[:2]), obs[4:6]], np.r_[obs[6:8], 0, 0])
    elif env.spec.name == "Pusher":
        slid = obs[17:19] - task.model.body("object").pos[:2]
        task.set_state(np.r_[obs[:7], slid[::-1], 0, 0], np.r_[obs[7:14], np.zeros(4)])
    elif hasattr(task, "set_state"):
        size = task.model.nq + task.model.nv
        hidden = 2 if env.spec.id in CHAOTIC else size - len(obs)  # the position along the floor
        task.set_state(*np.split(np.r_[np.zeros(hidden), obs][:size], [task.model.nq]))
    elif env.spec.name == "Pendulum":
        task.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]])
    elif env.spec.name == "Acrobot":
        task.state = np.array([np.arctan2(obs[1], obs[0]), np.arctan2(obs[3], obs[2]), *obs[4:]])
    else:
        task.state = obs


def choose_action(env, obs):
    """Random, except where only pumping energy in would ever reach the ending."""
    if env.spec.name == "Acrobot":
        return np.int64(2 * (obs[5] > 0))
    if env.spec.name == "MountainCar":
        return np.int64(2 * (obs[1] > 0))
    if env.spec.name == "MountainCarContinuous":
        return np.float32([0.9 if obs[1] > 0 else -0.9])
    return env.action_space.sample()


@pytest.mark.parametrize("env_id", [*CLASSIC, *WALKERS, *ARMS])
def test_steps_agree(env_id):
    env = EnvConfig(env_id).make()
    env.action_space.seed(0)
    never_ends = env.spec.name in ("HalfCheetah", "Swimmer", "Reacher", "Pusher")
    real_endings = 0
    # Over more steps, the rounding of the start grows past the tolerance.
    with pool_of(env_id, max_episode_steps=15 if never_ends else None) as pool:
        obs = pool.reset().fields["obs"][0]
        for _ in range(5):
            env.reset(seed=0)
            put_in_state(env, obs.astype(float))
            ended = False
            while not ended:
                if not hasattr(env.unwrapped, "set_state"):
                    put_in_state(env, obs.astype(float))  # long swings would grow the rounding of the start
                action = choose_action(env, obs)
                outcome = pool.step(action[None])
                reached, reward, terminated, _, info = env.step(action)
                np.testing.assert_allclose(outcome.final_fields["obs"][0], reached, atol=2e-3)
                assert outcome.reward[0] == pytest.approx(reward, abs=2e-4)
                assert outcome.terminated[0] == terminated
                for key, value in outcome.info[0].items():  # the start along the floor is not observed, and is small
                    assert value == pytest.approx(info[key], abs=0.11 if key == "x_position" else 2e-3)
                obs, ended = outcome.fields["obs"][0], terminated or outcome.truncated[0]
            real_endings += terminated
    assert never_ends or real_endings


@pytest.mark.parametrize("env_id", CHAOTIC)
def test_single_steps_agree_where_whole_episodes_are_chaotic(env_id):
    """A contact that only one of them makes shows as a rare large error. Ant's reward uses a stale position."""
    env, errors, rewards, endings = EnvConfig(env_id).make().unwrapped, [], [], []
    env.reset(seed=0)
    env.action_space.seed(0)
    with pool_of(env_id) as pool:
        obs = pool.reset().fields["obs"][0]
        for _ in range(700):
            put_in_state(env, obs.astype(float))
            outcome = pool.step((action := env.action_space.sample())[None])
            reached, reward, terminated, *_ = env.step(action)
            errors.append(np.max(np.abs(outcome.final_fields["obs"][0] - reached) / (1 + np.abs(reached))))
            rewards.append(outcome.reward[0] - reward)
            endings.append((outcome.terminated[0], terminated))
            obs = outcome.fields["obs"][0]
    assert np.median(errors) < 1e-4 and np.quantile(errors, 0.98) < 1e-2
    assert abs(np.mean(rewards)) < 1e-3 and np.abs(rewards).max() < 0.1
    assert set(endings) == {(False, False), (True, True)}


def test_pendulum_differs_at_its_speed_limit_and_so_stays_off_envpool():
    env, errors = EnvConfig("Pendulum-v1").make(), []
    env.reset(seed=0)
    with pool_of("Pendulum-v1") as pool:
        obs = pool.reset().fields["obs"][0]
        for _ in range(199):
            put_in_state(env, obs.astype(float))
            action = np.float32([2 if obs[2] > 0 else -2])
            obs = pool.step(action[None]).fields["obs"][0]
            errors.append(np.abs(obs - env.step(action)[0]).max())
    assert max(errors) > 0.01 and "Pendulum-v1" not in TWINS


@pytest.mark.thorough
@pytest.mark.parametrize("env_id", [*CLASSIC, *WALKERS, *ARMS, *CHAOTIC])
def test_starts_agree(env_id):
    env = EnvConfig(env_id).make()
    theirs = np.array([env.reset(seed=seed)[0] for seed in range(1000)], float)
    with pool_of(env_id, 2) as pool:
        ours = np.concatenate([pool.reset().fields["obs"] for _ in range(500)]).astype(float)
    tolerance = 0.2 * theirs.std(0) + 1e-7 * (1 + abs(theirs.mean(0)))  # ours are rounded to float32
    assert (np.abs(ours.mean(0) - theirs.mean(0)) < tolerance).all()
    assert (np.abs(ours.std(0) - theirs.std(0)) < tolerance).all()


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["Hopper-v5", "Walker2d-v3", "HalfCheetah-v5", *CHAOTIC, "LunarLander-v3"])
def test_model_trained_on_envpool_scores_the_same_in_gymnasium(env_id):
    script = ppo if env_id == "LunarLander-v3" else ppo_continuous
    run_dir = script.train(script.Args(env_id=env_id, total_timesteps=300_000, eval_episodes=0)).run_dir
    policy = evals.load_policy(run_dir)
    with pool_of(env_id, 30) as pool:
        obs, returns, playing = pool.reset().fields["obs"], np.zeros(30), np.ones(30, bool)
        while playing.any():
            action = policy.act(torch.from_numpy(obs))[0].numpy(force=True)
            outcome = pool.step(action[:, 0] if script is ppo else action)
            returns += playing * outcome.reward
            obs, playing = outcome.fields["obs"], playing & ~(outcome.terminated | outcome.truncated)
    in_gymnasium = evals.evaluate(run_dir, eval_episodes=30)
    print(f"{env_id}: {returns.mean():.0f} ± {returns.std():.0f} in envpool. {in_gymnasium}")
    assert returns.mean() > (0 if script is ppo else 300)
    assert abs(returns.mean() - in_gymnasium.mean) < 3 * np.hypot(returns.std(), in_gymnasium.std) / 30**0.5
