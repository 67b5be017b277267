"""envpool's MiniGrid, dm_control and Box2D tasks, held to the libraries that they are evaluated in."""

import re

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import least_squares
from support import needs_envpool, pool_of

from solorl.envs.make import EnvConfig
from solorl.integrations.envpool_tasks import BOX2D, DM_CONTROL, MINIGRID, TWINS
from solorl.schema import schema_of

pytestmark = [needs_envpool, pytest.mark.filterwarnings("ignore:.*(DISPLAY|swig|Swig)")]


def ids(family, quick, later=pytest.mark.thorough):
    return pytest.mark.parametrize(
        "env_id", [pytest.param(i, marks=[] if re.search(quick, i) else [later]) for i in family]
    )


def made(env_id, needs):
    pytest.importorskip(needs)
    env = EnvConfig(env_id, obs_form="images").make()
    env.reset(seed=0)
    env.action_space.seed(0)
    return env


def unlike(ours, theirs, errors=6):
    """The columns of two samples whose means or spreads differ by more than chance would have it."""
    samples = np.array([ours, theirs], float)
    # Distances from the median, as a rare crash moves a deviation by far more than its usual error.
    measures = np.stack([samples, abs(samples - np.median(samples, 1, keepdims=True))], 1)
    tolerance = errors * measures.std(2).max(0) / len(ours) ** 0.5 + 1e-6
    return (abs(measures[0].mean(1) - measures[1].mean(1)) > tolerance).any(0).nonzero()[0].tolist()


# MiniGrid


def cells_of(state):
    return np.reshape(state.grid, (state.width, state.height, 3))


def put_in_grid(task, state):
    task.reset()
    task.grid, task.agent_pos, task.agent_dir = task.grid.decode(cells_of(state))[0], state.agent_pos, state.agent_dir
    task.success_pos, task.failure_pos = state.success_pos, state.failure_pos
    things = {thing.encode()[:2]: thing for thing in task.grid.grid if thing}
    task.obj = things.get((state.target_type, state.target_color))
    task.red_door, task.blue_door = things.get((4, 0)), things.get((4, 2))
    task.door = next((thing for thing in things.values() if thing.type == "door"), None)


def random_episodes(pool, copies, actions, until_one_pays):
    """The first to end, and then the first that pays: each is its start and its [action, row, outcome] steps."""
    generator, found = np.random.default_rng(0), []
    pool.reset()
    starts, began, history = pool.pool.debug_states(), np.zeros(copies, int), []
    while len(found) < 1 + until_one_pays:
        assert len(history) < 20_000
        history.append((action := generator.choice(actions, copies), outcome := pool.step(action)))
        for i in (outcome.terminated | outcome.truncated).nonzero()[0]:
            if not found or outcome.reward[i]:
                found.append((starts[i], [(a[i], i, o) for a, o in history[began[i] :]]))
            starts[i], began[i] = pool.pool.debug_states([i])[0], len(history)
    return found


# Random play solves at least one task of each kind.
TOO_HARD = "16x16|DoorKey-8x8|S[4-6]R3|S3R[23]|N4-S5|N6|S11N5|LavaCrossingS9N3"


@ids(MINIGRID, quick="DoorKey-5x5|LavaGapS5")
def test_minigrid_episodes_agree(env_id):
    env, is_easy = made(env_id, "minigrid"), not re.search(TOO_HARD, env_id)
    with pool_of(env_id, copies := 64 if is_easy else 1) as pool:
        episodes = random_episodes(pool, copies, [0, 1, 2, 2, 2, 3, 4, 5, 5, 6], is_easy)
    for start, steps in episodes[:2]:
        put_in_grid(env.unwrapped, start)
        for action, row, outcome in steps:
            obs, reward, *endings, _ = env.step(action)
            for name, field in schema_of(env).encode(obs).items():
                np.testing.assert_array_equal(outcome.final_fields["obs"][name][row], field)
            assert outcome.reward[row] == pytest.approx(reward, abs=1e-6)
            assert [outcome.terminated[row], outcome.truncated[row]] == endings


def unlike_grids(env_id):
    def summary(cells, state):
        counts = [np.bincount(cells[..., k].ravel(), minlength=11) for k in range(3)]
        return np.r_[*counts, state.agent_pos, state.agent_dir, np.mean(np.nonzero(cells[..., 0] > 2), 1)]

    task, ours, theirs = made(env_id, "minigrid").unwrapped, [], []
    with pool_of(env_id) as pool:
        for _ in range(150):
            pool.reset(), task.reset()
            ours.append(summary(cells_of(state := pool.pool.debug_states()[0]), state))
            theirs.append(summary(task.grid.encode(), task))
    return unlike(ours, theirs)


@ids(MINIGRID, quick="DoorKey-5x5")
def test_minigrid_starts_agree(env_id):
    assert not unlike_grids(env_id)


def test_minigrid_goal_on_the_step_of_the_limit_is_a_real_ending():
    pytest.importorskip("minigrid")
    with pool_of("MiniGrid-Empty-5x5-v0") as pool:
        pool.reset()
        *_, last = (pool.step(np.array([action])) for action in [6] * 95 + [2, 2, 1, 2, 2])
    assert last.terminated[0] and last.truncated[0] and last.reward[0] == pytest.approx(0.1)


# dm_control


def put_in_physics(env, obs):
    """Searches for the joints, speeds and target that show `obs`, which is in the order of the twin's keys."""
    suite, keys = env.unwrapped._env, list(env.observation_space)
    physics, is_fitted = suite.physics, columns_but_touch(env)
    env.reset()
    unknowns = [physics.data.qpos, physics.data.qvel]
    for places in (physics.named.model.geom_pos, physics.named.model.site_pos):
        if "target" in getattr(places.axes.row, "names", ()) and "target" in str(keys):
            unknowns.append(places["target"])

    def error(guess):
        for unknown, part in zip(unknowns, np.split(guess, np.cumsum(list(map(len, unknowns)))[:-1]), strict=True):
            unknown[:] = part
        physics.forward()
        seen = suite.task.get_observation(physics)
        return (np.concatenate([np.ravel(seen[key]) for key in keys]) - obs)[is_fitted]

    exact = {"atol": 1e-12, "btol": 1e-12, "maxiter": 500}
    fit = least_squares(error, np.concatenate(unknowns), gtol=1e-14, max_nfev=60, tr_solver="lsmr", tr_options=exact)
    assert np.abs(error(fit.x)).max() < 1e-5
    hinges = physics.model.jnt_qposadr[(physics.model.jnt_type == 3) & (physics.model.jnt_limited > 0)]
    physics.data.qpos[hinges] = (physics.data.qpos[hinges] + np.pi) % (2 * np.pi) - np.pi
    physics.forward()


def columns_but_touch(env):
    """A touch is a rare, large force."""
    return np.concatenate([np.full(part.low.size, key != "touch") for key, part in env.observation_space.items()])


@ids(DM_CONTROL, quick="walker-walk")
def test_dm_control_steps_agree(env_id):
    env, errors = made(env_id, "dm_control"), []
    with pool_of(env_id) as pool:
        for _ in range(3):
            pool.reset()
            # At rest, the humanoid's observation does not say which way it faces.
            put_in_physics(env, pool.step(env.action_space.sample()[None]).fields["obs"][0])
            for _ in range(20):
                outcome = pool.step((action := env.action_space.sample())[None])
                obs, reward, *_ = env.step(action)
                reached = np.r_[schema_of(env).encode(obs), reward]
                errors.append(
                    np.max(abs(np.r_[outcome.final_fields["obs"][0], outcome.reward] - reached) / (1 + abs(reached)))
                )
        pool.reset()
        endings = [pool.step(np.zeros((1, *env.action_space.shape))) for _ in range(1000)]
    assert np.median(errors) < 1e-3 and np.quantile(errors, 0.9) < 0.03  # the start is rounded to float32
    assert [step.truncated[0] for step in endings] == [False] * 999 + [True]
    assert not any(step.terminated[0] for step in endings)
    assert env.unwrapped._env._step_limit == pytest.approx(1000)


def unlike_starts(env_id):
    env = made(env_id, "dm_control")
    schema, columns = schema_of(env), columns_but_touch(env)
    with pool_of(env_id, 100) as pool:
        return unlike(
            pool.reset().fields["obs"][:, columns], [schema.encode(env.reset()[0])[columns] for _ in range(100)]
        )


@ids(DM_CONTROL, quick="walker-walk", later=pytest.mark.slow)
def test_dm_control_starts_agree(env_id):
    assert not unlike_starts(env_id)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("env_id", "compare"),
    [("dm_control/cartpole-two_poles-v0", unlike_starts), ("MiniGrid-ObstructedMaze-1Dl-v0", unlike_grids)],
)
def test_tasks_that_start_otherwise_are_no_twins(env_id, compare):
    assert compare(env_id) and env_id not in TWINS


# Box2D


@pytest.mark.thorough
@pytest.mark.parametrize("env_id", BOX2D)
@pytest.mark.parametrize("is_steered", [False, True], ids=["random", "steered"])
def test_box2d_episodes_agree_in_distribution(env_id, is_steered):
    """The ground and the engines' noise are hidden, so no state can be shared."""
    env = made(env_id, "Box2D")

    def summary(obs, step):
        walker = gym.envs.box2d.bipedal_walker.BipedalWalkerHeuristics()
        steer = walker.step_heuristic if "Walker" in env_id else lambda x: gym.envs.box2d.lunar_lander.heuristic(env, x)
        seen, total, terminated = [obs], 0, False
        while len(seen) < 300 and not terminated:
            obs, reward, terminated = step(steer(obs) if is_steered else env.action_space.sample())
            seen, total = [*seen, obs], total + reward
        return np.r_[total, len(seen), terminated, seen[0], np.mean(seen, 0), np.std(seen, 0)]

    def pool_step(action):
        outcome = pool.step(np.array([action]))
        return outcome.final_fields["obs"][0], outcome.reward[0], outcome.terminated[0]

    count = 30 if "Walker" in env_id else 100
    theirs = [summary(env.reset()[0], lambda action: env.step(action)[:3]) for _ in range(count)]
    with pool_of(env_id) as pool:
        assert not unlike([summary(pool.reset().fields["obs"][0], pool_step) for _ in range(count)], theirs)
