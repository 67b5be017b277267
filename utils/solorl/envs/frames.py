"""Frame stacking for image observations."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box

from solorl.errors import UserError
from solorl.schema import Schema, ambiguous, asked_of, axes_of, describe_image, image_field, image_shape
from solorl.script import advice
from solorl.spaces import Leaf


class FrameSchema(Schema):
    """Observations of `stack` square frames, oldest first, joined along the channels: [stack * channels, size, size].

    A frame is a uint8 image from `image_space`, resized. Unless `is_raw`, its bounds are rescaled to 0 and 255.
    """

    def __init__(self, env: gym.Env, size: int, stack: int, read_as: Sequence[str], is_raw: bool) -> None:
        space = env.observation_space
        if not (isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)):
            raise UserError(f"This script needs images, a uint8 Box, but the environment has {space}. {advice('Args')}")
        self.image_space, self._size, leaf = space, size, Leaf((), space)
        usual = "hwc"[: len(space.shape)]
        axes = usual if is_raw else asked_of(read_as).get("") or axes_of(leaf)
        if axes is None:
            raise ambiguous(leaf)
        field = image_field(leaf, axes or usual)
        self._channels_first, self._stretch, self._bounds = field.axes == "chw", None, (field.low, field.high)
        if self._bounds != (0, 255) and not is_raw:
            self._stretch = np.interp(range(256), self._bounds, (0, 255)).round().astype(np.uint8)
        channels = image_shape(field)[0]
        super().__init__(Box(0, 255, (stack * channels, size, size), np.uint8), env.action_space)
        self.spaces = replace(self.spaces, frame_stack=stack, frame_shape=(channels, size, size))
        self.notes = {"": describe_image(field)}

    def encode(self, obs: Any, rows: tuple[int, ...] = (), xp: Any = np) -> Any:
        return xp.array(obs, "uint8")

    def takes(self, space: gym.Space) -> bool:
        """Whether `space` matches `image_space`. Greyscale images may lack the channel axis."""
        own = self.image_space
        return space == own or (
            own.shape[2:] == (1,) and space == Box(own.low[..., 0], own.high[..., 0], dtype=np.uint8)
        )

    def stacks_of(self, images: np.ndarray) -> np.ndarray:
        """The stacked observations of an episode that consists of these images."""
        first, *others = map(self.to_frame, np.reshape(images, (len(images), *self.image_space.shape)))
        return np.array([*accumulate(others, next_stack, initial=first_stack(first, self.spaces.frame_stack))])

    def are_stacks(self, episode: np.ndarray) -> bool:
        """Whether `stacks_of` could have given these observations."""
        channels = self.spaces.frame_shape[0]
        starts_right = np.array_equal(episode[0], first_stack(episode[0, -channels:], self.spaces.frame_stack))
        return starts_right and np.array_equal(episode[:-1, channels:], episode[1:, :-channels])

    def to_frame(self, given: Any) -> np.ndarray:
        given, shape = np.asarray(given), self.image_space.shape
        with np.errstate(invalid="ignore"):
            image = np.array(given, np.uint8, order="C")
        low, high = (0, 255) if self._stretch is None else self._bounds
        is_outside = self._stretch is not None and not low <= image.min() <= image.max() <= high
        if image.shape != shape or is_outside or (given.dtype != np.uint8 and not np.array_equal(image, given)):
            raise UserError(
                f"The environment declares images of shape {shape} with whole numbers from {low:g} to {high:g}, "
                f"but returned shape {given.shape} with {given.dtype} from {given.min():g} to {given.max():g}."
            )
        image = image if self._stretch is None else self._stretch[image]
        frame = image if self._channels_first else np.atleast_3d(image).transpose(2, 0, 1)
        if frame.shape[1:] == (self._size, self._size):
            return frame
        batch = torch.from_numpy(frame)[None]
        return torch.nn.functional.interpolate(batch, self._size, mode="bilinear", antialias=True)[0].numpy()


def first_stack(frame: np.ndarray, stack: int) -> np.ndarray:
    """The first observation of an episode, which repeats its first frame."""
    return np.concatenate([frame] * stack, axis=-3)


def next_stack(frames: np.ndarray, frame: np.ndarray) -> np.ndarray:
    return np.concatenate([frames[..., frame.shape[-3] :, :, :], frame], axis=-3)


class Frames(gym.Wrapper):
    """Resizes and stacks an environment's images as `schema` describes."""

    def __init__(self, env: gym.Env, schema: FrameSchema) -> None:
        super().__init__(env)
        self.solorl_schema, self.observation_space = schema, schema.observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        image, info = self.env.reset(seed=seed, options=options)
        self._frames = first_stack(self.solorl_schema.to_frame(image), self.solorl_schema.spaces.frame_stack)
        return self._frames, info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        image, reward, terminated, truncated, info = self.env.step(action)
        self._frames = next_stack(self._frames, self.solorl_schema.to_frame(image))
        return self._frames, reward, terminated, truncated, info
