"""Tiny PettingZoo environments: the probes of probes.py with one agent, and some that need several."""

from functools import partial
from typing import ClassVar

import numpy as np
import pettingzoo
import probes
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class Crowd(pettingzoo.ParallelEnv):
    """Each agent plays a gymnasium environment of its own, and leaves when that ends."""

    metadata: ClassVar = {"name": "crowd", "render_modes": ["rgb_array"]}

    def __init__(self, envs):
        self.envs, self.possible_agents = envs, list(envs)

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        seeds = {agent: seed and seed + i for i, agent in enumerate(self.agents)}
        return by_field({agent: env.reset(seed=seeds[agent], options=options) for agent, env in self.envs.items()})

    def step(self, actions):
        assert list(actions) == self.agents
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, result in results.items() if not any(result[2:4])]
        return by_field(results)

    def render(self):
        return self.envs["solo"].render()


def by_field(results):
    return tuple(dict(zip(results, field, strict=True)) for field in zip(*results.values(), strict=True))


def solo(env_type, **kwargs):
    return Crowd({"solo": env_type(**kwargs)})


def mixed():
    """Four agents in three groups, with the two that share spaces apart."""
    kinds = {"a": ("discrete", "box"), "b": ("lopsided", "dict"), "c": ("multi_discrete", "box")}
    return Crowd({name: probes.Cue(*kind) for name, kind in (kinds | {"d": kinds["a"]}).items()})


def locked():
    return Crowd({where: probes.Locks("discrete", where) for where in ("info", "obs")})


class Flattened(pettingzoo.utils.BaseParallelWrapper):
    def observation_space(self, agent):
        return MultiBinary(4)

    def flat(self, obs, *rest):
        return {agent: own["action_mask"] if isinstance(own, dict) else own for agent, own in obs.items()}, *rest

    def reset(self, seed=None, options=None):
        return self.flat(*self.env.reset(seed, options))

    def step(self, actions):
        return self.flat(*self.env.step(actions))


class Shifts(pettingzoo.ParallelEnv):
    """`early` works steps 1 and 2, `steady` 1 to 5, and `late` 4 and 5. `never` does not come. Each sees [step, 1].

    A step pays 1, 10 or 100, and `late` gets 1000 for joining. Observations are lists, and the state is float64.
    """

    metadata: ClassVar = {"name": "shifts"}
    possible_agents: ClassVar = ["early", "steady", "late", "never"]
    spaces = Box(0, 9, (2,)), Discrete(2)

    def __init__(self, has_state=True):
        if has_state:
            self.state = lambda: np.float64([[self.time], [-self.time]])

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early", "steady"]
        return {agent: [0, 1] for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        rewards = {agent: {"early": 1, "steady": 10, "late": 100}[agent] for agent in self.agents}
        if self.time == 3:
            rewards["late"] = 1000
        terminations = {agent: (agent, self.time) == ("early", 2) for agent in rewards}
        truncations = dict.fromkeys(rewards, self.time == 5)
        self.agents = [agent for agent in rewards if not (terminations[agent] or truncations[agent])]
        infos = {agent: {"left_at": self.time} for agent in rewards}
        return {agent: [self.time, 1] for agent in rewards}, rewards, terminations, truncations, infos


class Roles(pettingzoo.ParallelEnv):
    """One step. Two agents see the same, and each is paid for naming its own number. A coin that only state() shows
    adds 10 or nothing."""

    metadata: ClassVar = {"name": "roles"}
    possible_agents: ClassVar = [0, 1]
    spaces = MultiBinary(1), Discrete(2)
    state_space = Dict(coin=Discrete(2))
    observation_space, action_space = Shifts.observation_space, Shifts.action_space

    def reset(self, seed=None, options=None):
        self.generator = self.generator if seed is None else np.random.default_rng(seed)
        self.agents, self.coin = [0, 1], self.generator.integers(2)
        return dict.fromkeys(self.agents, (1,)), {0: {}, 1: {}}

    def state(self):
        return {"coin": self.coin}

    def step(self, actions):
        self.agents = []
        rewards = {agent: float(action == agent) + 10 * self.coin for agent, action in actions.items()}
        return {}, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


def in_turns(parallelizable):
    env = pettingzoo.utils.BaseWrapper(pettingzoo.utils.parallel_to_aec(Roles()))
    env.metadata = {"is_parallelizable": parallelizable}
    return env


parallel_env = Shifts
for env_type in (probes.Cue, probes.Fork, probes.Clock, probes.Job, probes.Tripwire, probes.Locks):
    pettingzoo.register("parallel", f"Solo{env_type.__name__}-v0", partial(solo, env_type))
pettingzoo.register("parallel", "SoloCartPole-v0", partial(solo, CartPoleEnv))
pettingzoo.register("parallel", "Mixed-v0", mixed)
pettingzoo.register("parallel", "Roles-v0", Roles)
pettingzoo.register("parallel", "Locked-v0", locked)
pettingzoo.register("aec", "Turns-v0", in_turns)
