"""envpool's tasks that may not match gymnasium's: they train when asked for, and say whose their evaluation is."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
from gymnasium.utils.env_checker import check_env
from support import by_path, make_envs, needs_envpool, pool_of, same_weights, train

import evals
import solorl
from algos import ppo, ppo_continuous
from solorl.envs.make import EnvConfig
from solorl.schema import Reader, schema_of

pytestmark = needs_envpool

FAMILIES = [
    (ppo, "CoinrunEasy-v0"),
    (ppo, "Basic-v1"),
    (ppo, "gfootball/academy_empty_goal_close-v1"),
    (ppo, "Highway-v0"),
    (ppo, "Game2048-v1"),
    (ppo, "BabyAI-GoToObj-v0"),
    (ppo, "Catch-v0"),
    (ppo_continuous, "CarRacing-v3"),
    (ppo_continuous, "Ant-v3"),
    (ppo_continuous, "QuadrupedWalk-v1"),
    (ppo_continuous, "MetaWorld/Reach-v3"),
    (ppo_continuous, "myoElbowPose1D6MFixed-v0"),
    (ppo_continuous, "Go1JoystickFlatTerrain-v1"),
    (ppo_continuous, "FetchReach-v4"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "env_id"), FAMILIES, ids=[env_id for _, env_id in FAMILIES])
def test_one_of_each_family_trains_and_reloads(script, env_id):
    try:
        result = train(script, env_id=env_id, env_backend="envpool")
    except solorl.UserError as error:
        if "Qt 5" in str(error):
            pytest.skip("Procgen needs Qt 5")
        raise
    assert evals.evaluate(result.run_dir, eval_episodes=2) == result.evaluation


def test_run_and_evaluator_say_that_the_evaluation_is_envpools_own(capsys):
    result = train(ppo_continuous, env_id="Pendulum-v1", env_backend="envpool", run_dir="run")
    assert "evaluation is envpool's own" in capsys.readouterr().err
    assert json.loads((result.run_dir / "eval.json").read_text())["env_id"] == "envpool/Pendulum-v1"
    assert evals.evaluate("run", eval_episodes=2) == result.evaluation
    assert "needs a gymnasium environment with the same spaces" in capsys.readouterr().err
    assert evals.evaluate("run", eval_episodes=1, env_id="Pendulum-v1").env_id == "Pendulum-v1"
    assert "envpool" not in capsys.readouterr().err


def test_the_same_command_resumes_it():
    settings = {"env_id": "Catch-v0", "env_backend": "envpool", "run_dir": "run", "auto_resume": True}
    train(ppo, **settings)
    assert train(ppo, **settings, total_timesteps=512).evaluation.env_id == "envpool/Catch-v0"


def test_resuming_on_another_backend_keeps_the_task():
    train(ppo_continuous, env_id="Pendulum-v1", env_backend="envpool", run_dir="pool")
    assert json.loads(Path("pool/config.json").read_text())["args"]["env_id"] == "envpool/Pendulum-v1"
    resumed = ppo_continuous.train(ppo_continuous.Args(resume="pool", env_backend="sync", total_timesteps=512))
    assert resumed.evaluation.env_id == "envpool/Pendulum-v1"
    train(ppo_continuous, env_id="Pendulum-v1", run_dir="original")
    with pytest.raises(solorl.UserError, match="not known to match"):
        ppo_continuous.train(ppo_continuous.Args(resume="original", env_backend="envpool", total_timesteps=512))


def test_envpools_own_time_limit_can_be_raised():
    task = {"env_id": "envpool/Pendulum-v1", "env_kwargs": {"max_episode_steps": 230}, "max_episode_steps": None}
    assert train(ppo_continuous, **task, env_backend="auto").evaluation.lengths == [230, 230]


def test_auto_takes_no_unchecked_task():
    with pytest.raises(solorl.UserError, match="no environment Catch-v0"):
        train(ppo, env_id="Catch-v0", env_backend="auto")


def test_users_task_is_not_swapped_for_envpools_of_that_name(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Catch-v0", probes.Cue, kwargs={"actions": "discrete"})
    monkeypatch.setitem(gym.registry, "Catch-v0", spec)
    with pytest.raises(solorl.UserError, match="not known to match"):
        train(ppo, env_id="Catch-v0", env_backend="envpool")


@pytest.mark.parametrize("name", ["Catch-v0", "Game2048-v1", "Taxi-v3", "FetchReach-v4", "MiniGrid-Fetch-5x5-N2-v0"])
def test_backend_plays_as_one_copy_does(name):
    env = EnvConfig(f"envpool/{name}", obs_form="images", max_episode_steps=7).make()
    read, shown = Reader(schema_of(env), env=env), env.reset(seed=0)
    env.action_space.seed(0)
    with pool_of(f"envpool/{name}", max_episode_steps=7) as pool:
        fields = pool.reset().fields
        for _ in range(30):
            expected = read(*shown)
            np.testing.assert_equal({k: x[0] for k, x in by_path(fields).items()}, by_path(expected))
            action = env.action_space.sample(expected["mask"].astype(np.int8) if "mask" in expected else None)
            outcome, (obs, reward, *endings, info) = pool.step(np.array([action])), env.step(action)
            assert [outcome.reward[0], outcome.terminated[0], outcome.truncated[0]] == [reward, *endings]
            reached = by_path(read(obs, info, *endings))
            np.testing.assert_equal({k: x[0] for k, x in by_path(outcome.final_fields).items()}, reached)
            fields, shown = outcome.fields, env.reset() if any(endings) else (obs, info)


@pytest.mark.filterwarnings("ignore:.*(infinity|unwrapped)")
@pytest.mark.parametrize("name", ["Catch-v0", "WalkerWalk-v1"])
def test_one_copy_passes_gymnasiums_checker(name):
    check_env(EnvConfig(f"envpool/{name}").make().unwrapped, skip_render_check=True)


def test_seeds_reproduce():
    for run_dir, seed in {"first": 1, "again": 1, "other": 2}.items():
        train(ppo, env_id="envpool/Catch-v0", env_backend="auto", run_dir=run_dir, seed=seed, eval_episodes=0)
    assert same_weights("first", "again") and not same_weights("first", "other")


def test_arguments_reach_envpool():
    with make_envs(env_id="envpool/Catch-v0", env_kwargs={"height": 6}, num_envs=2) as envs:
        assert envs.reset().shape == (2, 30)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "envpool/Cach-v0"}, "Did you mean Catch-v0"),
        ({"env_id": "TicTacToe-v1"}, "several players"),
        ({"env_id": "Catch-v0", "env_kwargs": {"heigt": 6}}, "Did you mean height"),
        ({"env_id": "Catch-v0", "env_kwargs": {"seed": 6}}, "takes no 'seed'"),
        ({"env_id": "Catch-v0", "env_kwargs": {"height": "x"}}, "cannot take 'x' for height"),
        ({"env_id": "Highwy-v0"}, "envpool/Highwy-v0"),
        ({"env_id": "Catch-v0", "reset_options": {"x": 1}}, "takes no --reset-options"),
        ({"env_id": "Catch-v0", "env_wrapper": ["gymnasium.wrappers:FlattenObservation"]}, "needs the sync backend"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(solorl.UserError, match=message):
        train(ppo, env_backend="envpool", **settings)


def test_model_cannot_name_a_file_for_envpool_to_run():
    train(ppo, env_id="envpool/Catch-v0", env_kwargs={"base_path": "elsewhere"}, env_backend="auto", run_dir="run")
    with pytest.raises(solorl.UserError, match="only if you name it again"):
        evals.evaluate("run")
