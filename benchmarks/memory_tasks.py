"""A task that needs a memory of long ago."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Recall(gym.Env):
    """A cue of -1 or 1, then `delay` steps of noise in the same entry, and then a question. The right sign wins 1.

    The second and third entries mark the cue and the question.
    """

    observation_space, action_space = Box(-1, 1, (3,)), Discrete(2)

    def __init__(self, delay: int = 100) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.signs, self.time = self.np_random.choice([-1, 1], self.delay + 3), 0
        return self.view(), {}

    def view(self) -> np.ndarray:
        return np.array([self.signs[self.time], self.time == 0, self.time > self.delay], np.float32)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        is_over, self.time = self.time > self.delay, self.time + 1
        return self.view(), float(is_over and action == (self.signs[0] > 0)), is_over, False, {}


gym.register("Recall-v0", f"{__name__}:Recall")
