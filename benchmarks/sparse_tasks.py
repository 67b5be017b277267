"""Small tasks in which random play all but never finds the reward."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from solorl.tasks import BitFlip

Step = tuple[Any, float, bool, bool, dict]


class Dock(gym.Env):
    """Steer a point to within 0.1 of a goal in four dimensions, and keep it there. A step away from it costs 1."""

    observation_space = Dict(achieved_goal=Box(-1, 1, (4,)), desired_goal=Box(-1, 1, (4,)))
    action_space = Box(-1, 1, (4,))

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.1) - 1.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-0.9, 0.9, (2, 4)).astype(np.float32)
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action: Any) -> Step:
        self.place = (self.place + 0.15 * action).clip(-1, 1)
        reward = self.compute_reward(self.place, self.goal, {})
        return (
            {"achieved_goal": self.place, "desired_goal": self.goal},
            reward,
            False,
            False,
            {"is_success": not reward},
        )


class Walk(gym.Env):
    """Walk to a goal cell on a grid of 10 x 10 x 10. Each step that does not arrive costs 1."""

    observation_space = Dict(achieved_goal=Box(0, 9, (3,), np.int64), desired_goal=Box(0, 9, (3,), np.int64))
    action_space = Discrete(6)
    compute_terminated, compute_reward = BitFlip.compute_terminated, BitFlip.compute_reward

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.integers(10, size=(2, 3))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action: Any) -> Step:
        self.place = (self.place + np.eye(3, dtype=int)[action % 3] * (1 if action < 3 else -1)).clip(0, 9)
        is_there = bool((self.place == self.goal).all())
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, is_there - 1.0, is_there, False, {"is_success": is_there}


class Lock(gym.Env):
    """Enter a fixed code, of `length` digits from 0 to 3, for a reward of 1. A wrong digit starts it over."""

    action_space = Discrete(4)

    def __init__(self, length: int = 20, code: int = 0) -> None:
        self.observation_space = Discrete(length + 1)
        self.code = np.random.default_rng(code).integers(4, size=length)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.entered = 0
        return self.entered, {}

    def step(self, action: Any) -> Step:
        self.entered = self.entered + 1 if action == self.code[self.entered] else 0
        is_open = self.entered == len(self.code)
        return self.entered, float(is_open), is_open, False, {}


class Safe(Lock):
    """A lock whose episode terminates at a wrong digit."""

    def step(self, action: Any) -> Step:
        before = self.entered
        entered, reward, is_open, *_ = super().step(action)
        return entered or before, reward, is_open or not entered, False, {}


class Arrive(Dock):
    """Reaching the goal is rewarded with 1, and terminates the episode. It has no compute_terminated to say so."""

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return super().compute_reward(achieved_goal, desired_goal, info) + 1

    def step(self, action: Any) -> Step:
        obs, reward, *_ = super().step(action)
        return obs, reward, bool(reward), False, {"is_success": bool(reward)}


gym.register("Dock-v0", f"{__name__}:Dock", max_episode_steps=30)
gym.register("Arrive-v0", f"{__name__}:Arrive", max_episode_steps=30)
gym.register("Walk-v0", f"{__name__}:Walk", max_episode_steps=30)
gym.register("Lock-v0", f"{__name__}:Lock", max_episode_steps=50)
gym.register("Safe-v0", f"{__name__}:Safe")
