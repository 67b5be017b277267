"""Hindsight replay: where goals come from, and what they are paid."""

import io
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from goal_probes import Trail
from probes import Fork
from support import (
    ASYNC,
    action_kind,
    charts,
    flags,
    script_command,
    scripts_where,
    small,
    solorl_command,
    train,
)
from test_probes import learn

import evals
import solorl
from algos import dqn_her
from solorl.tasks import BitFlip

with_goals = scripts_where(lambda script: script.SCRIPT.goals)
ACHIEVED, DESIRED = slice(0, 2), slice(2, 4)


@contextmanager
def trail(name="Trail", env_backend="sync", **kwargs):
    task = {"env_id": f"goal_probes:Goal{name}-v0", "env_kwargs": kwargs, "env_backend": env_backend}
    args = solorl.Args(**task, num_envs=3, eval_episodes=0, save_model=False)
    with solorl.Run(args, script=dqn_her.SCRIPT) as run:
        run.keep(torch.nn.Identity())
        yield run.envs


def filled(envs, steps, size=39, state=None):
    replay = solorl.Replay(envs, size, budget=1000)
    hindsight = solorl.Hindsight(replay, envs)
    if state:
        torch.save(state, file := io.BytesIO())
        replay.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    obs, action = envs.reset(), torch.zeros(3, 1, dtype=torch.int64)
    for _ in range(steps):
        replay.add((step := envs.step(action)).transition(obs, action, info=step.info))
        obs = step.obs
    return replay, hindsight


def sample(replay, hindsight, script=dqn_her, share=1.0):
    torch.manual_seed(0)
    return script.hindsight_batch(replay, hindsight, script.Args(batch_size=4000, hindsight_share=share))


def assert_every_future_goal_and_no_other(replay, batch):
    held = replay.at(torch.arange(len(replay))).next_obs[:, ACHIEVED].tolist()
    expected = {(*step, *later) for step in held for later in held if step[0] == later[0] and step[1] <= later[1]}
    assert set(map(tuple, batch.next_obs[:, :4].tolist())) == expected
    assert torch.equal(batch.obs[:, DESIRED], batch.next_obs[:, DESIRED])
    is_met = batch.next_obs[:, 1] == batch.next_obs[:, 3]
    assert torch.equal(batch.reward, 10 * batch.next_obs[:, 1] * is_met)


@with_goals
@pytest.mark.parametrize(("steps", "size"), [(1, 39), (10, 39), (13, 39), (31, 39), (31, 6)])
def test_goals_come_from_the_same_episode_also_across_the_wrap(script, steps, size):
    with trail() as envs:
        replay, hindsight = filled(envs, steps, size)
        assert_every_future_goal_and_no_other(replay, sample(replay, hindsight, script))


@pytest.mark.parametrize(("before", "after", "size"), [(0, 4, 39), (7, 3, 39), (20, 0, 39), (20, 5, 18), (20, 5, 90)])
def test_goals_come_from_the_same_episode_across_a_resume(before, after, size):
    with trail() as envs:
        replay, hindsight = filled(envs, after, size, state=filled(envs, before)[0].state_dict())
        assert_every_future_goal_and_no_other(replay, sample(replay, hindsight))


def test_share_keeps_its_real_goal_and_the_replay_is_untouched():
    with trail() as envs:
        replay, hindsight = filled(envs, 20)
        is_real = sample(replay, hindsight, share=0.8).obs[:, 2] == -1
        assert is_real.float().mean().item() == pytest.approx(0.2, abs=0.03)
        assert (replay.sample(500).next_obs[:, DESIRED] == -1).all()


@pytest.mark.parametrize("backend", ["sync", ASYNC])
@pytest.mark.parametrize("falls", [False, True])
def test_endings_follow_the_new_goal_and_a_fall_stays_one(falls, backend):
    with trail("OneAtATime", backend, falls=falls) as envs:
        replay, hindsight = filled(envs, 20)
        assert_every_future_goal_and_no_other(replay, batch := sample(replay, hindsight))
    start, time, _, goal_time = batch.next_obs[:, :4].T
    assert torch.equal(batch.terminated, (time == goal_time) | ((time == 2 + start % 5) & falls))
    with trail("OneAtATime", falls=True) as envs:
        replay, hindsight = filled(envs, 20)
        index = replay.at(torch.arange(len(replay))).terminated.nonzero()[:, 0]
        other_episode = hindsight.relabelled(index, torch.ones_like(index), torch.ones_like(index).bool())
        assert len(index) and other_episode.terminated.all() and not other_episode.reward.any()


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("resumed", [False, True])
def test_new_goal_terminates_if_real_ones_do_with_no_compute_terminated(stops, resumed):
    with trail("Destination", stops=stops) as envs:
        replay, hindsight = filled(envs, 20, size=60)
        replay, hindsight = filled(envs, 0, 60, replay.state_dict()) if resumed else (replay, hindsight)
        batch = sample(replay, hindsight)
    is_met = (batch.next_obs[:, ACHIEVED] == batch.next_obs[:, DESIRED]).all(1)
    assert is_met.any() and torch.equal(batch.terminated, is_met & stops)


def test_rewards_that_compute_reward_does_not_know_are_refused():
    with trail(bonus=1) as envs, pytest.raises(solorl.UserError, match="compute_reward does not give the rewards"):
        sample(*filled(envs, 5), share=0.8)


@pytest.mark.parametrize("backend", ["sync", ASYNC])
def test_wrong_answers_to_a_batch_are_not_trusted_and_each_copy_judges_its_own_steps(backend):
    with trail("Careless", backend) as envs:
        replay, hindsight = filled(envs, 20)
        assert_every_future_goal_and_no_other(replay, sample(replay, hindsight))
        envs.set_attr("judged", 0)
        assert_every_future_goal_and_no_other(replay, sample(replay, hindsight))
        assert sum(judged := envs.call("judged")) == 4000 and min(judged) > 1000


@pytest.mark.parametrize("reads_info", [False, True])
def test_reward_that_ignores_the_goal_is_warned_of(reads_info, capsys, monkeypatch):
    if reads_info:
        monkeypatch.setattr(Trail, "compute_reward", lambda self, achieved, desired, info: info["success"] - 1.0)
    with trail() as envs:
        _, hindsight = filled(envs, 5)
        index = torch.arange(10_001) % 15
        hindsight.relabelled(index, 0 * index, index >= 0)
    assert ("no step's reward has changed" in capsys.readouterr().err) == reads_info


def test_success_is_charted_without_a_flag():
    args = dqn_her.Args(env_id="goal_probes:GoalTrail-v0", total_timesteps=64, eval_episodes=1)
    points = charts(dqn_her.train(args).run_dir)
    assert points["info/is_success"][0][1] == points["eval/info/is_success"][0][1] == 1


@with_goals
def test_environment_without_goals_is_refused(script, capsys):
    assert script_command(script, *flags(script, hindsight_share=0.8)) == 2
    assert "Hindsight needs a Dict observation" in capsys.readouterr().err and not list(Path().iterdir())


@pytest.mark.thorough
@with_goals
@pytest.mark.parametrize("share", [0.8, 0])
def test_learns_goals_that_training_never_set_only_with_hindsight(script, share):
    kwargs = {"actions": action_kind(script)}
    task = {"env_id": "goal_probes:GoalNeedle-v0", "env_kwargs": kwargs, "hindsight_share": share, "gamma": 0}
    returns = evals.evaluate(learn(script, **task).run_dir, env_kwargs=kwargs | {"goals": [0, 1]}).returns
    assert (min(returns) == 0) == bool(share)


@pytest.mark.thorough
@with_goals
@pytest.mark.parametrize("real_ending", [False, True])
def test_relabelled_step_bootstraps_at_a_time_limit_only(script, real_ending):
    kwargs = {"actions": action_kind(script), "real_ending": real_ending}
    result = learn(script, env_id="goal_probes:GoalFork-v0", env_kwargs=kwargs, max_episode_steps=1, hindsight_share=1)
    fork = (env := evals.make_env(result.run_dir)).unwrapped
    seen = next(seen for seed in range(99) for seen in [env.reset(seed=seed)] if fork.state == Fork.FORK)
    high = fork.place(solorl.Player(result.policy, env)(*seen)).mean()
    assert high < 0.25 if real_ending else high > 0.75


@with_goals
def test_run_with_goals_resumes(script):
    task = {"env_id": "goal_probes:GoalNeedle-v0", "env_kwargs": {"actions": action_kind(script)}}
    train(script, **task, hindsight_share=0.8, buffer_size=100, run_dir="run")
    script.train(script.Args(resume="run", total_timesteps=320))
    assert charts("run")["losses/q_values"][-1][0] == 320


@pytest.mark.thorough
def test_check_recommends_hindsight_for_goals(capsys):
    solorl_command("check", "--env-id", "goal_probes:GoalNeedle-v0", "--env-kwargs", '{"actions": "discrete"}')
    assert "python -m algos.dqn_her" in capsys.readouterr().out


def test_recorded_steps_are_relabelled_within_their_own_episodes():
    task = {"env_id": "solorl.tasks:BitFlip-v0", "env_kwargs": {"bits": 6}, "max_episode_steps": None}
    evals.evaluate(train(dqn_her, **task).run_dir, eval_episodes=5, save_dataset="bits-v0")
    with solorl.Run(dqn_her.Args(**small(dqn_her, **task, num_envs=1)), script=dqn_her.SCRIPT) as run:
        replay = solorl.Replay(run.envs, 1000, budget=8, start_with=(data := run.read_dataset("bits-v0")))
        hindsight, index = solorl.Hindsight(replay, run.envs), torch.arange(len(data))
        left = hindsight.steps_left(index)
        batch = hindsight.relabelled(index, 0 * left, torch.ones(len(data), dtype=torch.bool))
    assert left.tolist() == [i for length in data.lengths.tolist() for i in reversed(range(length))]
    assert batch.terminated.all() and not batch.reward.any()


class Pictured(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Dict(
            **env.observation_space, view=gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
        )

    def observation(self, obs):
        return obs | {"view": np.full((8, 8, 3), obs["achieved_goal"].sum(), np.uint8)}


def test_goals_are_relabelled_beside_an_image():
    args = dqn_her.Args(**small(dqn_her, env_id=None), env=lambda: Pictured(BitFlip(4)))
    with solorl.Run(args, script=dqn_her.SCRIPT) as run:
        replay = solorl.Replay(envs := run.envs, 8, budget=8)
        hindsight, obs, action = solorl.Hindsight(replay, envs), envs.reset(), torch.zeros(4, 1, dtype=torch.int64)
        run.keep(dqn_her.Policy(envs.spaces, args))
        step = envs.step(action)
        replay.add(step.transition(obs, action, info=step.info))
        batch = hindsight.relabelled(
            torch.arange(4), torch.zeros(4, dtype=torch.int64), torch.ones(4, dtype=torch.bool)
        )
    assert torch.equal(batch.obs["vector"][:, 4:], step.reached_obs["vector"][:, :4]) and not batch.reward.any()
    assert torch.equal(batch.obs["view"], obs["view"])
