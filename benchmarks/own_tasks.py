"""Small tasks that two cores can afford, most of them with cameras."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

MOVES = np.array([[0, 0], [0, 1], [1, 0], [0, -1], [-1, 0]])
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 16)] * 2), -1)


class Chase(gym.Env):
    """Steer a green hand onto a red target, from 16 x 16 pixels alone. Each step near the target pays 1."""

    observation_space: gym.Space = Box(0, 255, (16, 16, 3), np.uint8)
    action_space: gym.Space = Box(-1, 1, (2,))

    def picture(self, *places: np.ndarray) -> np.ndarray:
        image = np.zeros((16, 16, 3), np.uint8)
        for channel, place in enumerate(places):
            image[..., channel] = 255 * np.exp(-20 * np.square(GRID - place).sum(-1))
        return image

    def view(self) -> Any:
        return self.picture(self.target, self.hand)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.target, self.hand = self.np_random.uniform(-1, 1, (2, 2))
        return self.view(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.hand = (self.hand + 0.25 * action).clip(-1, 1)
        return self.view(), float(np.linalg.norm(self.target - self.hand) < 0.3), False, False, {}


class Reach(Chase):
    """Only the camera shows the target, and only two dials say where the hand is. It moves along one axis a step."""

    action_space = Discrete(len(MOVES))

    def __init__(self, zoom: int = 1) -> None:
        self.zoom = zoom
        self.observation_space = Dict(camera=Box(0, 255, (16 * zoom, 16 * zoom, 3), np.uint8), dials=Box(-1, 1, (2,)))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.image: np.ndarray | None = None
        return super().reset(seed=seed)

    def view(self) -> Any:
        if self.image is None:
            self.image = self.picture(self.target).repeat(self.zoom, 0).repeat(self.zoom, 1)
        return {"camera": self.image.copy(), "dials": self.hand.astype(np.float32)}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return super().step(MOVES[action])


class Seek(Chase):
    """The hand moves along one axis a step."""

    action_space = Discrete(len(MOVES))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return super().step(MOVES[action])


class Catch(gym.Env):
    """Move a paddle under a ball that falls down 9 x 9 pixels. A catch pays 1, and a miss costs 1."""

    observation_space, action_space = Box(0, 255, (9, 9, 1), np.uint8), Discrete(3)

    def view(self) -> np.ndarray:
        image = np.zeros((9, 9, 1), np.uint8)
        image[self.row, self.column] = image[8, self.paddle] = 255
        return image

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, int(self.np_random.integers(9)), 4
        return self.view(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action) - 1, 0), 8)
        has_landed = self.row == 8
        return self.view(), has_landed * (1.0 if self.paddle == self.column else -1.0), has_landed, False, {}


class Crossing(Catch):
    """The ball drifts to one side as it falls, and comes back in on the other. Only a stack of frames shows how."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        first = super().reset(seed=seed)
        self.drift = int(self.np_random.integers(-1, 2))
        return first

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.column = (self.column + self.drift) % 9
        return super().step(action)


class Swing(gym.Wrapper):
    """Pendulum with three torques, and 100 added to each reward, which changes nothing about the task."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = Discrete(3)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, *rest = self.env.step(np.array([2.0 * (action - 1)]))
        return obs, float(reward) + 100, *rest  # type: ignore[return-value]


gym.register("Catch-v0", "own_tasks:Catch")
gym.register("Crossing-v0", "own_tasks:Crossing")
gym.register("Seek-v0", "own_tasks:Seek", max_episode_steps=20)
gym.register("LargeReach-v0", "own_tasks:Reach", max_episode_steps=20, kwargs={"zoom": 5})
