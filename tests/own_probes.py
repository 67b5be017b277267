"""Environments with the habits of those that people bring. Each is a `Cue` of probes.py, unless it says otherwise."""

import random
import sys
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pettingzoo
import probes
import torch
from game_probes import Patience
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from team_probes import Crowd, Shifts


class Habit(probes.Cue):
    """Does `habit` in each step and reset."""

    open_copies = 0

    def __init__(self, actions="discrete", habit="", scale=1.0, reward_scale=1.0):
        super().__init__(actions)
        self.habit, self.steps, self.reward_scale = habit, 0, reward_scale
        self.observation_space, self.show = Box(-np.inf, np.inf, (1,)), lambda cue: np.float32([scale * (1 + cue)])
        if habit == "alone":
            assert not Habit.open_copies, "the port is in use"
            Habit.open_copies = 1

    def indulge(self):
        if self.habit == "reseeds":
            random.seed(7), np.random.seed(7), torch.manual_seed(7)
        if self.habit == "learns":
            (2 * torch.ones(1, requires_grad=True)).backward()
        if self.habit == "exits" and self.steps == 40:
            sys.exit(0)

    def reset(self, **given):
        self.indulge()
        return super().reset(**given)

    def step(self, action):
        self.steps += 1
        self.indulge()
        obs, reward, *rest = super().step(action)
        return obs, self.reward_scale * reward, *rest

    def close(self):
        Habit.open_copies = 0


class Shown(gym.Env):
    """Declares `space`, and returns `value`."""

    action_space = Discrete(2)

    def __init__(self, space, value):
        self.observation_space, self.value = space, value

    def reset(self, *, seed=None, options=None):
        return self.value, {}

    def step(self, action):
        return self.value, 0.0, True, False, {}


class Cockpit(probes.Cue):
    """The cue is whether a lamp in the camera and a dial disagree, so neither tells it alone."""

    def __init__(self, actions="discrete", swapped=False):
        super().__init__(actions, swapped=swapped)
        camera = Box(0, 255, (3, 7, 9), np.uint8)
        self.observation_space = Dict(mission=Text(9), panel=Tuple([Discrete(2), Box(0, 1, ())]), camera=camera)
        self.show = self.view

    def reset(self, *, seed=None, options=None):
        self.dials = []
        return super().reset(seed=seed)

    def view(self, cue):
        # The step's is drawn with the reset's, as a search refuses a game whose moves draw numbers.
        self.dials = self.dials or [int(self.np_random.integers(2)) for _ in range(2)]
        image, dial = np.zeros((3, 7, 9), np.uint8), self.dials.pop(0)
        image[1, 2:5, 3:6] = 9 * (cue ^ dial)
        return {"mission": "fly", "panel": (dial, np.float32(0.5)), "camera": image}


class Drive(gym.Env):
    """A cue calls for a gear, a throttle and a lamp. The third gear and the second lamp are always forbidden."""

    observation_space = Discrete(2)
    action_space = Dict(
        pedals=Tuple([Box(0, 10, (1,)), Box(-1, 1, ())]), gear=Discrete(3, start=1), lamps=MultiBinary(2)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {"action_mask": {"gear": [1, 1, 0], "lamps": [1, 0]}}

    def step(self, action):
        assert self.action_space.contains(action | {"pedals": tuple(map(np.asarray, action["pedals"]))}), action
        assert action["gear"] != 3 and not action["lamps"][1], "a forbidden action was sent"
        right = (action["gear"] == 1 + self.cue) / 2 + (action["lamps"][0] == self.cue) / 2
        return self.cue, right - abs(action["pedals"][0][0] - 3 - 4 * self.cue) / 10, True, False, {}


class Flicker(probes.Clock):
    """Succeeds at its second step only, in every other episode."""

    def step(self, action):
        return *super().step(action)[:4], {"is_success": self.time == 2 and self.episode % 2 == 0}


class Season(probes.Clock):
    """Ends by its own clock."""

    def step(self, action):
        obs, reward, ended, _, info = super().step(action)
        return obs, reward, False, ended, info


class Bench(pettingzoo.ParallelEnv):
    """Five steps. `phoenix` dies on step 2 and is back at once. `reserve` acts on step 1, sits out until it acts on
    step 5, and on step 3 is paid for its first action. The state is a dict with an image in it."""

    metadata: ClassVar = {"name": "bench"}
    possible_agents: ClassVar = ["steady", "phoenix", "reserve"]
    spaces = MultiDiscrete([6]), Discrete(2)
    observation_space, action_space = Shifts.observation_space, Shifts.action_space

    def state(self):
        return {"clock": self.time, "bet": [self.bet], "map": np.full((6, 6, 1), self.time, np.uint8)}

    def reset(self, seed=None, options=None):
        self.time, self.bet, self.agents = 0, 0, list(self.possible_agents)
        return {agent: [0] for agent in self.agents}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.bet = int(actions["reserve"]) if self.time == 1 else self.bet
        rewards = {agent: float(agent != "reserve") for agent in actions} | (
            {"reserve": 3 * self.bet} if self.time == 3 else {}
        )
        ended = {agent: self.time == 5 or (agent, self.time) == ("phoenix", 2) for agent in actions}
        self.agents = [] if self.time == 5 else self.possible_agents[: 3 if self.time == 4 else 2]
        return {agent: [self.time] for agent in [*actions, *self.agents]}, rewards, ended, {}, {}


def cockpits(actions="discrete", swapped=False):
    return Crowd({"pilot": Cockpit(actions, swapped), "blind": probes.Cue(actions)})


def lone_cockpit(actions="discrete", swapped=False):
    return Patience(Cockpit, actions=actions, swapped=swapped)


for env_type in (Habit, Cockpit, Drive, Flicker, Season):
    gym.register(f"{env_type.__name__}-v0", env_type)
