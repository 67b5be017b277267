"""Default environments that no other package has."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class BitFlip(gym.Env):
    """Flip one bit per step until all match the goal, as in Andrychowicz et al., 2017. The reward is -1 until then."""

    def __init__(self, bits: int = 15) -> None:
        self.observation_space = Dict(achieved_goal=MultiBinary(bits), desired_goal=MultiBinary(bits))
        self.action_space, self.bits = Discrete(bits), bits

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def view(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.view(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.state[action] ^= 1
        self.steps += 1
        is_there = bool(self.compute_terminated(self.state, self.goal, {}))
        return self.view(), is_there - 1.0, is_there, self.steps == self.bits, {"is_success": is_there}


class Delivery(gym.Env):
    """Choose a speed for each of 50 stretches of road. The reward is the distance, and the cost is the fuel.

    Fuel is the slope times the square of the speed, and each slope is drawn from 1 to 4. So under a limit on fuel, the
    best speed is inversely proportional to the slope: a limit of L allows a return of sqrt(50 L ln(4) / 3).
    """

    observation_space, action_space = Box(1, 4, (1,)), Box(0, 2, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.slope = self.np_random.uniform(1, 4)
        return np.array([self.slope], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        speed = float(action[0])
        fuel, self.slope = self.slope * speed**2, self.np_random.uniform(1, 4)
        return np.array([self.slope], np.float32), speed, False, False, {"cost": fuel}


gym.register("BitFlip-v0", f"{__name__}:BitFlip")
gym.register("Delivery-v0", f"{__name__}:Delivery", max_episode_steps=50)
