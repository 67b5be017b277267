"""One Atari on two backends: its frames, its ids, its scores and its lives."""

import json
import shlex
from contextlib import closing
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from support import (
    assert_shows_motion,
    charts,
    flags,
    load,
    make_envs,
    needs_envpool,
    python,
    same_weights,
    script_command,
    scripts_where,
    sees_pixels,
    train,
)
from test_envs import choose_backend

import evals
import solorl
from algos import dqn_atari, ppo_atari
from solorl.envs.backend import BackendRequest, SubEnv
from solorl.envs.make import EnvConfig
from solorl.evaluation import Arena
from solorl.integrations import envpool, integration
from solorl.integrations.envpool import DIFFERING_GAMES

BACKENDS = ["sync", pytest.param("envpool", marks=needs_envpool)]
ALL_GAMES = sorted(spec.name for spec in gym.registry.values() if spec.namespace == "ALE")


def source_of(env_id, **settings):
    return EnvConfig.of(solorl.PixelArgs(env_id=env_id, **settings))


def compare_backends(game, steps, time_limit=None):
    """Play the same random actions on both, and give how many lives and games were lost."""
    source = source_of(f"{game}-v5", noop_max=1, max_episode_steps=time_limit)
    example, generator, lives, games = source.example(), np.random.default_rng(0), 0, 0
    ours, pool = (
        integration(name).start(BackendRequest(solorl.Args(), source, example), [SubEnv(1)])
        for name in ("sync", "envpool")
    )
    with closing(ours), closing(pool):
        assert np.array_equal(ours.reset().fields["obs"], pool.reset().fields["obs"]), "frames differ"
        for actions in generator.integers(example.env.action_space.n, size=(steps, 1)):
            expected, found = ours.step(actions), pool.step(actions)
            assert np.array_equal(expected.fields["obs"], found.fields["obs"]), "frames differ"
            for name in ("reward", "terminated", "truncated"):
                assert getattr(expected, name) == getattr(found, name), f"{name} differs"
            assert all(expected.info[0][key] == found.info[0][key] for key in ("lives", "life_lost")), "lives differ"
            # Nothing is learned from the screen after a game is over, which each draws in its own way.
            assert expected.terminated or np.array_equal(expected.final_fields["obs"], found.final_fields["obs"]), (
                "frames differ"
            )
            lives, games = lives + expected.info[0]["life_lost"], games + (expected.terminated | expected.truncated)[0]
    return lives, games


@pytest.mark.thorough
@needs_envpool
@pytest.mark.parametrize(("game", "time_limit"), [("Breakout", None), ("Pong", 200), ("SpaceInvaders", None)])
def test_frames_are_identical_to_envpools(game, time_limit):
    lives, games = compare_backends(game, 900, time_limit)
    assert games and (lives or game == "Pong")


@pytest.mark.slow
@needs_envpool
@pytest.mark.parametrize("game", ALL_GAMES)
def test_envpool_is_used_for_just_the_games_on_which_it_agrees(game):
    if source_of(f"{game}-v5").spec().kwargs["game"] in DIFFERING_GAMES and game != "Backgammon":
        with pytest.raises(AssertionError, match="differ"):
            compare_backends(game, 600, time_limit=400)
    else:
        compare_backends(game, 600, time_limit=400)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("env_id", "asked", "sticky"),
    [
        ("ALE/Pong-v5", None, 0.25),
        ("Pong-v5", None, 0),
        ("PongNoFrameskip-v4", None, 0),
        ("ALE/Pong-v5", 0, 0),
        ("PongNoFrameskip-v4", 0.5, 0.5),
    ],
)
def test_every_spelling_skips_four_frames_and_stores_its_stickiness(env_id, asked, sticky):
    settings = {"total_timesteps": 1, "num_envs": 1, "eval_episodes": 0}
    run_dir = train(dqn_atari, env_id=env_id, sticky_actions=asked, **settings).run_dir
    assert load(run_dir / "model.pt")["args"]["sticky_actions"] == sticky
    env = evals.make_env(run_dir)
    before = env.reset(seed=0)[1]["episode_frame_number"]
    assert env.step(0)[4]["episode_frame_number"] - before == 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


@pytest.mark.thorough
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("sticky", "noop_max", "differ"), [(0, 1, False), (0.25, 1, True), (0, 30, True)])
def test_only_sticky_actions_and_no_ops_make_games_differ(backend, sticky, noop_max, differ):
    settings = {"env_id": "Pong-v5", "sticky_actions": sticky, "noop_max": noop_max, "num_envs": 2}
    with make_envs(solorl.PixelArgs, **settings, env_backend=backend) as envs:
        envs.reset()
        seen = torch.stack([envs.step(torch.full((2, 1), 2 + t % 2)).obs for t in range(40)])
    assert (seen[:, 0] != seen[:, 1]).any() == differ


@pytest.mark.thorough
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("time_limit", [None, 150])
def test_charts_show_whole_games_in_raw_score_while_learning_sees_lives_and_signs(backend, time_limit):
    """The oracle is the emulator's own count of each game's score."""
    settings = {"env_id": "SpaceInvaders-v5", "noop_max": 1, "max_episode_steps": time_limit}
    actions = torch.randint(6, (1000, 1, 1), generator=torch.Generator().manual_seed(0))
    oracle, games, score, length = source_of(**settings).make(), [], 0, 0
    oracle.reset(seed=0)
    for t, action in enumerate(actions):
        _, reward, terminated, truncated, _ = oracle.step(action.item())
        score, length = score + reward, length + 1
        if terminated or truncated:
            shown = oracle.unwrapped.ale.getRAM()[[102, 104]]  # in decimal digits
            assert score == int(shown.tobytes().hex())
            games, score, length = [*games, (t + 1, score, length)], 0, 0
            oracle.reset()

    with make_envs(solorl.PixelArgs, **settings, env_backend=backend, run_dir="run") as envs:
        envs.reset()
        seen = solorl.stack([envs.step(action) for action in actions])
    points = charts("run")
    assert points["charts/episodic_return"] == [(step, score) for step, score, _ in games]
    assert points["charts/episodic_length"] == [(step, length) for step, _, length in games]
    assert games[0][1] > 5 and set(seen.reward.flatten().tolist()) == {0, 1}
    assert seen.truncated.sum() == len(games) if time_limit else seen.terminated.sum() >= 3 * len(games)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", BACKENDS)
def test_clipping_and_lives_can_be_turned_off(backend):
    settings = {"env_id": "SpaceInvaders-v5", "clip_reward": False, "episodic_life": False, "run_dir": "run"}
    with make_envs(solorl.PixelArgs, **settings, env_backend=backend) as envs:
        envs.reset()
        seen = solorl.stack([envs.step(torch.ones(1, 1, dtype=torch.int64)) for _ in range(800)])
    assert seen.reward.max() >= 5 and seen.terminated.sum() == len(charts("run")["charts/episodic_return"]) > 0


class NeverFires:
    def act(self, obs, state, mask, stochastic):
        return torch.zeros(1, 1, dtype=torch.int64), state


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("env_id", "press_fire"), [("Breakout-v5", True), ("ALE/Breakout-v5", True), ("Breakout-v5", False)]
)
def test_policy_that_never_fires_stalls_only_if_nothing_fires_for_it(env_id, press_fire):
    source = source_of(env_id, press_fire=press_fire, max_episode_steps=400)
    with Arena(source, seed=0).opened(None) as arena:
        lengths = [arena.play(NeverFires(), k).length for k in range(3)]
    assert (max(lengths) < 400) == press_fire


@pytest.mark.thorough
def test_the_short_dqn_atari_command_and_its_video():
    python(dqn_atari.__file__, *shlex.split("--save-model True --total-timesteps 2000 --learning-starts 1000"))
    (model,) = Path("runs").glob("*/model.pt")
    words = ["--model-path", model, "--capture-video", "--eval-episodes", 1, "--json"]
    result = json.loads(python("-m", "evals.dqn_eval", *words).stdout)
    assert result["returns"] == json.loads(model.with_name("eval.json").read_text())["returns"][:1]
    assert_shows_motion(model.parent / "videos/eval-1.mp4", frames=result["lengths"][0] + 1)


@pytest.mark.thorough
@needs_envpool
@scripts_where(sees_pixels)
def test_both_backends_train_the_same_weights(script):
    for backend in ("sync", "envpool"):
        settings = {"env_id": "Breakout-v5", "noop_max": 1, "num_envs": 2, "max_episode_steps": 50, "eval_episodes": 0}
        train(script, **settings, env_backend=backend, run_dir=backend)
    assert same_weights("sync", "envpool")


@pytest.mark.parametrize(("installed", "picked"), [(True, "envpool"), (False, "sync")])
def test_auto_takes_gymnasium_only_where_envpool_is_missing(installed, picked, monkeypatch):
    monkeypatch.setattr(envpool, "find_spec", lambda _: installed)
    assert choose_backend(dqn_atari.Args())[0] == picked


def test_evaluation_can_change_the_stickiness(monkeypatch):
    run_dir, asked = train(dqn_atari, env_id="Pong-v5", total_timesteps=1, num_envs=1, eval_episodes=0).run_dir, []
    init = ale_py.AtariEnv.__init__
    monkeypatch.setattr(ale_py.AtariEnv, "__init__", lambda env, **given: asked.append(given) or init(env, **given))
    evals.evaluate(run_dir, eval_episodes=1, sticky_actions=0.4)
    assert {given["repeat_action_probability"] for given in asked} == {0.4}


def camera(**kwargs):
    return {"env_id": "pixel_probes:Camera-v0", "env_kwargs": kwargs}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "Pong-v4"}, "Use PongNoFrameskip-v4"),
        ({"env_id": "ALE/Pnog-v5"}, "Did you mean ALE/Pong-v5"),
        ({"env_id": "Pong-v5", "env_kwargs": {"frameskip": 4}}, "skips 4 frames, once"),
        ({"env_id": "CartPole-v1"}, "needs images"),
        ({"frame_size": 20}, "at least 36"),
        ({"sticky_actions": 0.25}, "is not one"),
        (camera(shape=[40, 40, 40]), "--read-as chw or hwc"),
        (camera(shape=[40, 40, 3], value=0.5), "float64 from 0.5 to 0.5"),
        (camera(shape=[40, 40, 3], value=300), "from 300 to 300"),
        (camera(shape=[40, 40, 3], returned_shape=[40, 40, 1]), "returned shape (40, 40, 1)"),
    ],
)
def test_mistake_gets_a_message_and_leaves_nothing(settings, message, capsys):
    assert script_command(ppo_atari, *flags(ppo_atari, **settings)) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.thorough
@pytest.mark.parametrize(("shape", "channels"), [([50, 70], 1), ([36, 36, 1], 1), ([10, 10, 3], 3), ([99, 40, 4], 4)])
@pytest.mark.parametrize("backend", ["sync", "async"])
def test_own_images_are_resized_and_stacked(shape, channels, backend, capsys):
    settings = camera(shape=shape, value=200, reward=5) | {"frame_size": 36, "frame_stack": 2, "env_backend": backend}
    with make_envs(solorl.PixelArgs, **settings) as envs:
        assert torch.equal(envs.reset(), torch.full((1, 2 * channels, 36, 36), 200, dtype=torch.uint8))
        assert envs.step(torch.zeros(1, 1, dtype=torch.int64)).reward == 1
    assert "a reward of 5 is clipped to 1" in capsys.readouterr().err


@pytest.mark.parametrize(("anneal_steps", "left"), [(1, 0.25), (256, 0.25), (1920, 0.9)])
def test_schedules_last_for_the_longer_of_budget_and_anneal_steps(anneal_steps, left, monkeypatch):
    ranges, loss = [], ppo_atari.ppo_loss
    monkeypatch.setattr(ppo_atari, "ppo_loss", lambda *given: ranges.append(float(given[2])) or loss(*given))
    rates = charts(train(ppo_atari, anneal_steps=anneal_steps, clip_coef=0.1, learning_rate=2.5e-4).run_dir)[
        "charts/learning_rate"
    ]
    assert ranges[-1] == pytest.approx(0.1 * left)
    assert rates[-1][1] == pytest.approx(2.5e-4 * left)


def test_older_run_keeps_the_schedules_of_its_budget():
    config = json.loads((train(ppo_atari, learning_rate=2.5e-4, run_dir="old").run_dir / "config.json").read_bytes())
    del config["args"]["anneal_steps"]
    Path("old/config.json").write_text(json.dumps(config))
    assert script_command(ppo_atari, "--resume", "old", "--total-timesteps", 320) == 0
    assert charts("old")["charts/learning_rate"][-1] == (320, pytest.approx(2.5e-4 * 64 / 320))
