"""Tiny environments with gymnasium-robotics' goal interface."""

import gymnasium as gym
import numpy as np
import probes
from gymnasium.spaces import Box, Dict, Discrete


class Trail(gym.Env):
    """It achieves [its start, the step in the episode], and desires [-1, -1]. A met goal pays the info's prize.

    Episodes are cut off after 2 to 6 steps, unless it `falls` there, which is a real ending that no goal causes.
    """

    observation_space = Dict(achieved_goal=Box(-1, 1e6, (2,)), desired_goal=Box(-1, 1e6, (2,)), z=Discrete(2))
    action_space = Discrete(2)

    def __init__(self, falls=False, bonus=0):
        self.falls, self.bonus = falls, bonus

    def compute_reward(self, achieved_goal, desired_goal, info):
        prizes = info["prize"][0] if isinstance(info, dict) else np.array([own["prize"][0] for own in info])
        return prizes * (achieved_goal == desired_goal).all(-1)

    def view(self):
        return {"achieved_goal": np.float32([self.start, self.time]), "desired_goal": np.float32([-1, -1]), "z": 1}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.time = self.np_random.integers(10**6), 0
        return self.view(), {}

    def step(self, action):
        self.time += 1
        is_over = self.time == 2 + self.start % 5
        info = {"prize": np.int16([10 * self.time]), "handle": self, "success": True}
        return self.view(), self.bonus, is_over and self.falls, is_over, info


class OneAtATime(Trail):
    """Neither method was written for a batch."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["prize"][0] if np.array_equal(achieved_goal, desired_goal) else 0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)


class Careless(Trail):
    """Written for one step, it gives a batch the right shape and one answer. It counts the steps that it has judged."""

    judged = 0

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.judged += achieved_goal.size // 2
        return super().compute_reward(achieved_goal, desired_goal, info) * np.all(achieved_goal == desired_goal)


class Destination(Trail):
    """Its real goal is met at the third step, for a reward of -4 in place of -5. If it `stops`, that terminates."""

    def __init__(self, stops):
        super().__init__()
        self.stops = stops

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 5.0

    def view(self):
        return super().view() | {"desired_goal": np.float32([self.start, 3])}

    def step(self, action):
        obs, _, _, truncated, info = super().step(action)
        return obs, (self.time == 3) - 5.0, self.time == 3 and self.stops, truncated, info


class Needle(probes.Probe):
    """Three steps. A low action achieves 0 and a high one 1. The real goal, 0.5, is never hit."""

    observation_space = Dict(achieved_goal=Box(0, 1, (1,)), desired_goal=Box(0, 1, (1,)))

    def __init__(self, actions, goals=(0.5,)):
        super().__init__(actions)
        self.goals = goals

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.time = np.float32([self.np_random.choice(self.goals)]), 0
        return {"achieved_goal": np.float32([0.5]), "desired_goal": self.goal}, {}

    def step(self, action):
        self.time += 1
        achieved = np.float32([self.lean(action).mean() > 0.5])
        reward = self.compute_reward(achieved, self.goal, {})
        return {"achieved_goal": achieved, "desired_goal": self.goal}, reward, self.time == 3, False, {}


class Fork(gym.ObservationWrapper):
    """The fork of probes.py, with a goal that changes nothing, and the reward in the info."""

    def __init__(self, **kwargs):
        super().__init__(probes.Fork(**kwargs))
        self.observation_space = Dict(achieved_goal=Discrete(1), desired_goal=Discrete(1), x=self.observation_space)

    def observation(self, observation):
        return {"achieved_goal": 0, "desired_goal": 0, "x": observation}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["paid"]

    def step(self, action):
        obs, reward, *endings, _ = super().step(action)
        return obs, reward, *endings, {"paid": reward}


for env_type in (Trail, Careless, Destination, OneAtATime, Needle, Fork):
    gym.register(f"Goal{env_type.__name__}-v0", env_type)
