"""Tasks with a cost in each step's info, for ppo_lagrangian.py."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class SpeedLimit(gym.Wrapper):
    """A cost of 1 for each step above a speed, as in Safety-Gymnasium's velocity tasks."""

    def __init__(self, env: gym.Env, limit: float) -> None:
        super().__init__(env)
        self.limit = limit

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"cost": float(info["x_velocity"] > self.limit)}


class Auction(gym.Env):
    """Buy or pass each of 40 lots, whose worth is drawn from 0 to 1 and whose price from 0 to 1,000.

    Under a budget of B, up to 6,667, the best policy buys where worth / price exceeds a threshold t, and spends
    40,000 / (6 (1,000 t)^2). Its return is 40 / (3,000 t): 8.165 for a budget of 2,500.
    """

    observation_space, action_space = Box(0, np.array([1, 1000], np.float32)), Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self.next_lot(), {}

    def next_lot(self) -> np.ndarray:
        self.lot = (self.np_random.random(2) * (1, 1000)).astype(np.float32)
        return self.lot

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        worth, price = (self.lot * action).tolist()
        return self.next_lot(), worth, False, False, {"cost": price}


gym.register("Auction-v0", f"{__name__}:Auction", max_episode_steps=40)
gym.register("SlowHopper-v0", lambda **kwargs: SpeedLimit(gym.make("Hopper-v5", **kwargs), 0.7402))
