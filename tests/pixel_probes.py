"""Tiny image environments: the probes of probes.py drawn as pictures, and one that only a stack of frames solves."""

from functools import partial

import gymnasium as gym
import numpy as np
import probes
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Discrete

SIZE = 36


class Drawn(gym.ObservationWrapper):
    """Each entry of the observation is a stripe, black at 0 and white at 1."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = Box(0, 255, (SIZE, SIZE, 1), np.uint8)

    def observation(self, observation):
        row = gym.spaces.flatten(self.env.observation_space, observation)
        stripes = 255 * row[np.arange(SIZE) * len(row) // SIZE].astype(float)
        return np.tile(stripes.clip(0, 255).astype(np.uint8)[:, None], (SIZE, 1, 1))


class Drift(gym.Env):
    """A green bar slides to the middle from one side, in two steps. The second action must say from which."""

    observation_space = Box(0, 255, (48, 60, 3), np.uint8)
    action_space = Discrete(2)

    def show(self):
        image = np.zeros((48, 60, 3), np.uint8)
        left = 24 + (2 * self.side - 1) * 20 * (self.time == 0)
        image[:, left : left + 12, 1] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = self.np_random.integers(2), 0
        return self.show(), {}

    def step(self, action):
        self.time += 1
        return self.show(), float(self.time == 2 and action == self.side), self.time == 2, False, {}


class Camera(gym.Env):
    """Declares one kind of image and returns a constant one, which may be of another kind."""

    action_space = Discrete(2)

    def __init__(self, shape, value=0, returned_shape=None, reward=0.0):
        self.observation_space = Box(0, 255, shape, np.uint8)
        self.image, self.reward = np.full(returned_shape or shape, value), reward

    def reset(self, *, seed=None, options=None):
        return self.image, {}

    def step(self, action):
        return self.image, self.reward, True, False, {}


def drawn(env_type, **kwargs):
    return Drawn(env_type(**kwargs))


for env_type in (probes.Cue, probes.Fork, probes.Clock, probes.Job, probes.Tripwire, probes.Locks):
    gym.register(f"Drawn{env_type.__name__}-v0", partial(drawn, env_type))
gym.register("DrawnCartPole-v0", partial(drawn, CartPoleEnv), max_episode_steps=500)
gym.register("Drift-v0", Drift)
gym.register("Camera-v0", Camera)
