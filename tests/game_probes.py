"""Tiny turn-based games: the probes of probes.py with one seat, and some that need more."""

from functools import partial
from typing import ClassVar

import numpy as np
import pettingzoo
import probes
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Discrete


class Table(pettingzoo.AECEnv):
    metadata: ClassVar = {"name": "table", "render_modes": ["rgb_array"]}
    possible_agents: ClassVar = ["first", "second"]
    spaces = Box(-np.inf, np.inf, (3,)), Discrete(2)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), self.possible_agents[0]
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos, self.time = {agent: {} for agent in self.agents}, 0


class Patience(Table):
    """One seat, which plays a gymnasium environment."""

    metadata: ClassVar = Table.metadata | {"perfect_information": True}
    possible_agents: ClassVar = ["solo"]

    def __init__(self, env_type, **kwargs):
        env = env_type(**kwargs)
        self.envs, self.spaces = {"solo": env}, (env.observation_space, env.action_space)
        self.render, self.render_mode = env.render, env.render_mode
        if hasattr(env, "action_masks"):
            self.action_masks = lambda agent: env.action_masks()

    def reset(self, seed=None, options=None):
        super().reset()
        self.obs, self.infos["solo"] = self.envs["solo"].reset(seed=seed, options=options)

    def step(self, action):
        self.obs, *rest = self.envs["solo"].step(action)
        self.rewards, self.terminations, self.truncations, self.infos = ({"solo": part} for part in rest)

    def observe(self, agent):
        return self.obs


class Script(Table):
    """The seats move in `order`. Move t pays seat s (s + 1) 10^t, and each observes [t, its seat, the last action].

    The game is over after the last move. Seat `drops_out` leaves after the first.
    """

    def __init__(self, order=(0, 1, 0, 1), drops_out=None):
        self.order, self.drops_out, self.possible_agents = order, drops_out, list(range(max(1, *order) + 1))

    def reset(self, seed=None, options=None):
        super().reset()
        self.agent_selection, self.last_action = self.order[0], -1

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.rewards = {seat: (seat + 1) * 10**self.time for seat in self.agents}
        self.time, self.last_action = self.time + 1, action
        self.terminations = {seat: self.time == len(self.order) or seat == self.drops_out for seat in self.agents}
        self.agent_selection = self.order[self.time % len(self.order)]
        self._deads_step_first()

    def observe(self, agent):
        return np.float32([self.time, agent, self.last_action])


class Bluff(Table):
    """Only the first seat's action counts, and it is settled on the second's move: 1 wins, and 0 loses."""

    def step(self, action):
        if self.time == 0:
            self.stake = 2 * int(action) - 1
        else:
            self.rewards = {"first": self.stake, "second": -self.stake}
            self.terminations = dict.fromkeys(self.agents, True)
        self.time, self.agent_selection = self.time + 1, "second"

    def observe(self, agent):
        return np.float32([self.time, 0, 0])


class Unequal(Table):
    def action_space(self, agent):
        return Discrete(2 + (agent == "second"))


for env_type in (probes.Cue, probes.Fork, probes.Clock, probes.Job, probes.Tripwire, probes.Locks):
    pettingzoo.register("aec", f"Lone{env_type.__name__}-v0", partial(Patience, env_type))
pettingzoo.register("aec", "LoneCartPole-v0", partial(Patience, CartPoleEnv))
for game in (Script, Bluff, Unequal):
    pettingzoo.register("aec", f"{game.__name__}-v0", game)
