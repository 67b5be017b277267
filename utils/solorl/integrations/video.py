"""Record an episode as a video."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np

from solorl.envs.make import EnvConfig
from solorl.errors import UserError, import_extra
from solorl.seeding import ForkedRng


def prepare_to_film() -> None:
    """Call this before importing the environment's module, which is when MuJoCo and dm_control choose a GL backend."""
    import_extra("imageio_ffmpeg", "video", "--capture-video")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def require_frames(config: EnvConfig) -> None:
    """Check that the environment can render a frame on this machine."""
    try:
        with warnings.catch_warnings(action="ignore"), ForkedRng(0), closing(config.make(render=True)) as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"--capture-video needs the render mode rgb_array, which {config.env_id} lacks.")
            env.reset(seed=0, options=config.options_of(0))
            if config.given is not None and env.render_mode != "rgb_array":
                raise UserError(
                    "To record a video of an environment that is given in Python, build it with "
                    'render_mode="rgb_array".'
                )
            _frame_of(env)
    except Exception as error:
        places = " ".join(frame.filename for frame in traceback.extract_tb(error.__traceback__))
        if isinstance(error, UserError) or not re.search("mujoco|dm_control|OpenGL", places):
            raise
        raise UserError(
            f"MuJoCo cannot render here ({error}). Without a screen it needs EGL; "
            "on Debian or Ubuntu, run: apt install libegl1 libgl1-mesa-dri"
        ) from error


def _frame_of(env: gym.Env) -> np.ndarray:
    """Render an RGB frame. Greyscale is expanded to three channels, and alpha is dropped."""
    frame = np.atleast_3d(np.asarray(env.render()))
    if frame.dtype.kind not in "iuf" or frame.ndim != 3 or frame.shape[2] not in (1, 3, 4):
        raise UserError(f"render() must return [height, width, 3] bytes, not {frame.dtype} of shape {frame.shape}.")
    if frame.min() < 0 or frame.max() > 255 or (frame.dtype.kind == "f" and 0 < frame.max() <= 1):
        raise UserError(f"render() must return bytes, not {frame.dtype} from {frame.min():g} to {frame.max():g}.")
    return np.ascontiguousarray(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)), np.uint8)


@contextmanager
def filming(env: gym.Env, path: Path) -> Iterator[Callable[[], None]]:
    """Start a video at `path` with the current frame. Yields a function that appends a frame."""
    import imageio_ffmpeg

    height, width, _ = (first := _frame_of(env)).shape
    path.parent.mkdir(parents=True, exist_ok=True)
    fps = env.metadata.get("render_fps", 30)
    with closing(
        imageio_ffmpeg.write_frames(str(path.resolve()), (width, height), fps=fps, macro_block_size=2)
    ) as writer:
        writer.send(None)
        writer.send(first)
        yield lambda: writer.send(_frame_of(env))
