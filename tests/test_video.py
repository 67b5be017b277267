import ctypes.util
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_shows_motion, flags, python, train

import evals
import solorl
from algos import ppo, ppo_continuous


@pytest.mark.thorough
def test_each_evaluation_films_its_first_episode():
    result = train(ppo, capture_video=True, eval_interval=128, run_dir="run")
    evals.evaluate("run", capture_video=True, eval_episodes=1)
    assert sorted(path.name for path in Path("run/videos").iterdir()) == ["eval-1.mp4", "step-128.mp4", "step-256.mp4"]
    for name in ("step-256.mp4", "eval-1.mp4"):
        assert_shows_motion(Path("run/videos", name), frames=result.evaluation.lengths[0] + 1)


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux" or not ctypes.util.find_library("EGL"), reason="needs EGL")
def test_mujoco_without_a_screen(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    settings = flags(ppo_continuous, env_id="HalfCheetah-v5", env_backend="auto", max_episode_steps=5, run_dir="run")
    done = python(ppo_continuous.__file__, *settings, "--capture-video")
    assert_shows_motion("run/videos/step-256.mp4", frames=6)
    assert "warning" not in done.stderr.lower() and "Traceback" not in done.stderr
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.parametrize("frame", [np.full((8, 8, 3), 0.5), np.full((8, 8, 3), 999), np.zeros((3, 8, 8)), None])
def test_frames_that_would_make_a_wrong_video_are_refused_before_training(frame, monkeypatch):
    monkeypatch.setattr("gymnasium.envs.classic_control.PendulumEnv.render", lambda env: frame)
    with pytest.raises(solorl.UserError, match="must return"):
        train(ppo_continuous, capture_video=True)
    assert not list(Path().iterdir())


def test_grey_frames_are_filmed(monkeypatch):
    shades = itertools.count(-2)
    monkeypatch.setattr(
        "gymnasium.envs.classic_control.PendulumEnv.render",
        lambda env: np.tri(16, k=next(shades), dtype=np.uint8) * 255,
    )
    train(ppo_continuous, capture_video=True, run_dir="run")
    assert_shows_motion("run/videos/step-256.mp4", frames=21)
