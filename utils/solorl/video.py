"""Filming an episode."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np

from solorl.envs.source import EnvSource
from solorl.errors import UserError, import_extra


def make_filmable(source: EnvSource) -> gym.Env:
    """The environment, after showing that it can draw a frame here."""
    import_extra("imageio_ffmpeg", "video", "--capture-video")
    is_mujoco = "mujoco" in str(source.spec().entry_point)
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # read when mujoco is first imported
    try:
        env = source.make(render=True)
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UserError(f"--capture-video needs the render mode rgb_array, which {source.env_id} does not list.")
        env.reset(seed=0, options=deepcopy(source.reset_options) or None)
        env.render()
    except Exception as error:
        if isinstance(error, UserError) or not is_mujoco:
            raise
        raise UserError(
            f"MuJoCo cannot draw here ({error}). Without a screen it needs EGL; "
            "on Debian or Ubuntu, run: apt install libegl1 libgl1-mesa-dri"
        ) from error
    return env


@contextmanager
def filming(env: gym.Env, path: Path | None) -> Iterator[Callable[[], None]]:
    """Gives a function that adds the current frame to the video at `path`, or does nothing if there is no path."""
    if path is None:
        yield lambda: None
        return
    import imageio_ffmpeg

    def frame() -> np.ndarray:
        return np.ascontiguousarray(env.render(), np.uint8)

    height, width, _ = frame().shape
    path.parent.mkdir(parents=True, exist_ok=True)
    fps = env.metadata.get("render_fps", 30)
    with closing(imageio_ffmpeg.write_frames(str(path.resolve()), (width, height), fps=fps, macro_block_size=2)) as writer:
        writer.send(None)
        yield lambda: writer.send(frame())
