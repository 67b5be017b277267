"""Small tasks and wrappers with a flaw each, on which a run fails in a known way."""

from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Corridor(gym.Env):
    """All cells look alike, and every second one swaps the controls. Only a policy that mixes its actions gets out."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, cells: int = 3) -> None:
        self.cells = cells

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.cell = self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.cell, self.steps = max(0, self.cell + (1 if action != self.cell % 2 else -1)), self.steps + 1
        return np.ones(1, np.float32), -1.0, self.cell == self.cells, self.steps == 100, {}


class Rent(gym.Env):
    """Pay 1 a step for a long time, or buy for a quarter of that in all."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, length: int = 800) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.steps += 1
        obs = np.full(1, self.steps / self.length, np.float32)
        return obs, -self.length / 4 if action else -1.0, bool(action) or self.steps == self.length, False, {}


class Dial(gym.Env):
    """Set two dials to the values shown. The bounds are far wider than those."""

    observation_space = Box(-1, 1, (2,))

    def __init__(self, bound: float = 200) -> None:
        self.action_space = Box(-bound, bound, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.shown, self.steps = self.np_random.uniform(-1, 1, 2).astype(np.float32), 0
        return self.shown.copy(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.steps += 1
        return self.shown.copy(), -float(np.square(action - self.shown).sum()), False, self.steps == 20, {}


class Widened(gym.Wrapper):
    """Declares bounds a hundred times too wide, and charges for the part of an action that lies past the real ones."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.real = cast(Box, env.action_space)
        self.action_space = Box(100 * self.real.low, 100 * self.real.high)

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, *rest = self.env.step(inside := action.clip(self.real.low, self.real.high))
        return obs, float(reward) - 0.01 * float(np.square(action - inside).sum()), *rest


class Costly(gym.RewardWrapper):
    """Each step costs more than it earns, and failing costs nothing."""

    def reward(self, reward: Any) -> float:
        return float(reward) - 3


class SensorFails(gym.ObservationWrapper):
    """Observations turn into noise after so many steps in this process."""

    steps = 0

    def __init__(self, env: gym.Env, after: int) -> None:
        super().__init__(env)
        self.after = after

    def observation(self, obs: Any) -> Any:
        SensorFails.steps += 1
        return obs if SensorFails.steps < self.after else self.np_random.normal(size=obs.shape).astype(obs.dtype)
