"""What people's own environments do, and the right result of each."""

import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import own_probes
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete
from own_probes import Habit, Shown
from support import (
    ASYNC,
    action_kind,
    charts,
    flags,
    is_sample,
    load,
    make_envs,
    quick_where,
    same_weights,
    sampled,
    script_command,
    sees_rows,
    small,
    steps_of,
    takes_pettingzoo,
    train,
)
from test_probes import learn

import evals
import solorl
from algos import ars, dqn, mappo, ppo
from solorl.migrations import migrated
from solorl.schema import schema_of

one_agent = sampled(lambda script: sees_rows(script) and not takes_pettingzoo(script))


def habit(script=ppo, name="", **kwargs):
    kwargs |= {"actions": action_kind(script), "habit": name}
    return {"env_id": "own_probes:Habit-v0", "env_kwargs": kwargs, "max_episode_steps": None}


@quick_where(is_sample, among=lambda script: sees_rows(script) and not takes_pettingzoo(script))
@pytest.mark.parametrize("name", ["learns", "reseeds"])
def test_neither_gradient_mode_nor_global_generators_leak(script, name):
    plain, odd = (train(script, **habit(script, own), run_dir=own or "plain") for own in ("", name))
    assert same_weights("plain", name) and plain.evaluation == odd.evaluation


def test_reseeding_does_not_repeat_the_noise_of_an_evaluation():
    run_dir = train(dqn, **habit(dqn, "reseeds")).run_dir
    with torch.no_grad():
        assert 0.3 < evals.evaluate(run_dir, eval_episodes=60, epsilon=1.0).mean < 0.7


def test_training_leaves_the_callers_generators_as_they_were():
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5), np.random.randn()
        between()
        return random.random(), np.random.randn(), torch.rand(()).item()

    assert draws(lambda: evals.evaluate(train(ppo, **habit(ppo, "reseeds")).run_dir)) == draws(lambda: None)


@pytest.mark.parametrize("scale", [1e-12, 1e25])
def test_normaliser_does_not_depend_on_units(scale):
    x, (plain, scaled) = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)), map(solorl.Normalizer, (3, 3))
    for rows in x.split(10):
        plain.update(rows), scaled.update(scale * rows)
    torch.testing.assert_close(scaled(scale * x), plain(x))


def test_statistics_of_format_1_go_on_from_where_they_were():
    x = torch.tensor([[1.0], [3.0], [8.0], [20.0]])
    stored = {"count": torch.tensor(2), "mean": x[:2].mean(0), "var": torch.ones(1), "std": torch.ones(1)}
    parts = migrated("checkpoint", {"format_version": 1, "parts": {"mine": stored}})["parts"]
    (normalizer := solorl.Normalizer(1)).load_state_dict(parts["mine"])
    normalizer.update(x[2:])
    torch.testing.assert_close((normalizer.std, normalizer.mean), torch.std_mean(x, 0, correction=0))


def test_mean_still_moves_after_a_hundred_million_samples():
    normalizer = solorl.Normalizer(1)
    normalizer.update(torch.full((1, 1), 1000.0))
    normalizer.count.fill_(10**8)
    for _ in range(2000):
        normalizer.update(torch.full((100, 1), 1001.0))
    assert normalizer.mean.item() == pytest.approx(1000 + 2e5 / 1.002e8, abs=1e-4)


@pytest.mark.thorough
@one_agent
@pytest.mark.parametrize("scale", [1e-12, 1e25])
def test_learns_in_any_units(script, scale):
    settings = habit(script, scale=scale, reward_scale=scale) | {"v_min": None, "v_max": None}
    assert min(learn(script, **settings, eval_episodes=12).evaluation.returns) > 0.8 * scale


@pytest.mark.thorough
@pytest.mark.parametrize("scale", [1e-12, 1e25])
def test_team_learns_in_any_units(scale):
    def make():
        return own_probes.Crowd({"solo": Habit(scale=scale, reward_scale=scale)})

    assert min(learn(mappo, env=make, env_id=None, eval_episodes=12).evaluation.returns) > 0.8 * scale


@pytest.mark.parametrize(
    ("script", "settings", "scale", "warns"),
    [
        (dqn, {}, 1e6, False),
        (dqn, {"norm_reward": False}, 1e-6, True),
        (dqn, {"norm_reward": False}, 1, False),
        (ppo, {}, 1e6, False),
        (ppo, {"norm_reward": False}, 1e6, True),
    ],
)
def test_script_that_takes_rewards_as_they_are_warns_of_extreme_ones(script, settings, scale, warns, capsys):
    train(script, **habit(script, reward_scale=scale), **settings, total_timesteps=512, eval_episodes=0)
    assert capsys.readouterr().err.count("does not normalise rewards") == warns


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (MultiDiscrete([3, 3]), [3, 1], "has 3 in entry 0, but its space allows the whole numbers from 0 to 2"),
        (MultiDiscrete([3, 3], start=[0, 5]), [0, 4], "has 4 in entry 1, .* from 5 to 7"),
        (Dict(cell=Discrete(4)), {"cell": -1}, "observation cell has -1"),
        (Discrete(4), 1.5, "has 1.5"),
        (Discrete(4, start=-2), 2, "has 2 in entry 0, .* from -2 to 1"),
        (MultiBinary(2), [0, 2], "has 2 in entry 1"),
    ],
)
@pytest.mark.parametrize("script", [ppo, ars])
def test_value_outside_a_discrete_space_is_an_error(script, space, value, message):
    with pytest.raises(solorl.UserError, match=message):
        train(script, env=lambda: Shown(space, value), env_id=None)
    assert not list(Path().iterdir())


def test_action_outside_its_space_is_an_error():
    with (
        pytest.raises(solorl.UserError, match="not valid zero-based indices for Discrete"),
        make_envs(**habit()) as envs,
    ):
        envs.reset()
        envs.step(torch.tensor([[-1]]))


@pytest.mark.parametrize("backend", ["sync", ASYNC])
def test_environment_that_exits_leaves_a_checkpoint_and_a_failing_status(backend, capsys):
    assert (
        script_command(ppo, *flags(ppo, **habit(ppo, "exits"), env_backend=backend, env_workers=1, run_dir="run")) == 1
    )
    assert "sys.exit(0)" in capsys.readouterr().err and load("run/checkpoint.pt")["step"] == 156


def test_simulator_that_allows_one_copy_is_evaluated_along_the_way_and_at_the_end():
    result = train(dqn, **habit(dqn, "alone"), num_envs=1, eval_interval=100, keep_models=True)
    points = charts(result.run_dir)
    assert steps_of(points["eval/episodic_return"]) == [100, 200, 256]
    assert steps_of(points["charts/episodic_return"]) == list(range(1, 257))
    assert evals.evaluate(result.run_dir, eval_episodes=2) == result.evaluation
    with pytest.raises(AssertionError, match="add --num-envs 1"):
        train(dqn, **habit(dqn, "alone"))
    assert not Habit.open_copies


@pytest.mark.parametrize("script", [ppo, ars])
def test_evaluation_is_as_long_as_trainings_own_episodes(script, monkeypatch):
    monkeypatch.setattr("solorl.evaluation.CUT_OFF", 30)
    monkeypatch.setattr("solorl.population.CUT_OFF", 30)
    settings = {"env_id": "own_probes:Season-v0", "env_kwargs": {"actions": "discrete", "length": 50}}
    result = train(script, **settings, max_episode_steps=None, run_dir="run")
    assert result.evaluation.lengths == evals.evaluate("run", eval_episodes=2).lengths == [50, 50]


def test_time_limit_that_a_function_brings_along_counts(monkeypatch, capsys):
    monkeypatch.setattr("solorl.evaluation.CUT_OFF", 30)
    settings = {"env": lambda: gym.make("MountainCar-v0", max_episode_steps=100), "env_id": None}
    assert train(ppo, **settings, max_episode_steps=None).evaluation.lengths == [100, 100]
    train(ppo, **settings, max_episode_steps=500)
    assert "own TimeLimit ends episodes at 100 steps" in capsys.readouterr().err


def test_score_that_was_cut_off_does_not_stay_the_best(monkeypatch):
    """Each step costs, so the early evaluations, which are cut at 30 steps, have the highest returns."""
    monkeypatch.setattr("solorl.evaluation.CUT_OFF", 30)

    def make():
        return gym.wrappers.TransformReward(own_probes.Season("discrete", 50), lambda reward: -1)

    settings = {"max_episode_steps": None, "eval_interval": 128, "total_timesteps": 640}
    train(ppo, env=make, env_id=None, **settings, keep_models=True, patience=2, run_dir="run")
    assert charts("run")["eval/episodic_return"] == [(128, -30), (256, -50), (384, -50), (512, -50), (512, -50)]
    assert load("run/models/best.pt")["score"] == -50


@pytest.mark.parametrize("is_fixed", [True, False])
def test_copies_that_would_all_get_the_same_episodes_are_warned_of(is_fixed, capsys):
    class Patients(Shown):
        def __init__(self):
            super().__init__(Discrete(1000), 0)
            self.generator = np.random.default_rng(42)

        def reset(self, *, seed=None, options=None):
            return (self.generator.integers if is_fixed else np.random.randint)(1000), {}

    train(ppo, env=Patients, env_id=None)
    assert ("same episodes" in capsys.readouterr().err) == is_fixed


SEEN = []


def noting(**kwargs):
    SEEN.append(kwargs)
    return Habit()


def test_stored_values_come_back_as_they_were_given():
    kwargs = {"prices": {0: 1, (1, 2): [3, (4,)]}, "file": Path("a"), "rate": np.float32(0.5), "odd": {"__path__": 1}}
    train(ppo, env_id="test_own_faults:noting", env_kwargs=kwargs, reset_options={"at": (1, 2)}, run_dir="run")
    for reopen in (
        lambda: evals.evaluate("run", env_id="test_own_faults:noting"),
        lambda: ppo.train(ppo.Args(resume="run", total_timesteps=320)),
        lambda: script_command(ppo, "--resume", "run", "--total-timesteps", 384),
        lambda: script_command(ppo, "--config", "run/config.json"),
    ):
        SEEN.clear()
        reopen()
        assert SEEN and all(seen == kwargs for seen in SEEN)


@pytest.mark.parametrize("value", [np.zeros(2), {1, 2}, print])
def test_value_that_cannot_be_stored_is_refused_before_training(value):
    with pytest.raises(solorl.UserError, match=r"cannot hold the .* in env_kwargs"):
        train(ppo, env_id="test_own_faults:noting", env_kwargs={"data": value})
    assert not list(Path().iterdir())


def test_whole_nested_actions_round_trip():
    action = schema_of(own_probes.Drive()).decode(np.float32([[1, 0, 1, 12, -0.5]]))[0]
    assert (action["gear"], action["lamps"].tolist(), *map(float, [action["pedals"][0][0], action["pedals"][1]])) == (
        2,
        [0, 1],
        10,
        -0.5,
    )


class OldApi(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self):
        return 0

    def step(self, action):
        return 0, 1.0, True, {}


class Converted(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(), {}

    def step(self, action):
        obs, reward, done, info = self.env.step(action)
        return obs, reward, done, False, info


def test_old_environment_trains_under_a_wrapper_that_converts_it():
    assert ppo.train(ppo.Args(**small(ppo, env_id=None), env=lambda: Converted(OldApi()))).evaluation.mean == 1


def test_refused_argument_is_a_message_and_a_bug_behind_an_argument_keeps_its_traceback():
    def passes_on(**kwargs):
        len(kwargs.pop("bug", ""))
        return CartPoleEnv(**kwargs)

    with pytest.raises(solorl.UserError, match=r"Correct --env-kwargs.*'windy'"):
        ppo.train(ppo.Args(env=passes_on, env_kwargs={"windy": True}))
    with pytest.raises(TypeError, match="has no len"):
        ppo.train(ppo.Args(env=passes_on, env_kwargs={"bug": 5}))
