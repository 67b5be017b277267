"""Play an environment with random actions, respecting its masks, and record what it returns."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from solorl.baselines import random_actions
from solorl.envs.make import EnvConfig
from solorl.integrations.teams import ROSTER, Team
from solorl.schema import FIELDS, Reader, schema_of


@dataclass
class Moment:
    """The result of a reset (step 0) or of a step. `seen` holds each agent's space and raw observation."""

    step: int
    seen: dict[str, tuple[gym.Space, Any]]
    rewards: np.ndarray
    terminated: bool = False
    truncated: bool = False
    state: np.ndarray | None = None
    info: dict[str, Any] = field(default_factory=dict)

    def frozen(self) -> tuple[Any, ...]:
        """A copy of the values that must be the same when the episode is replayed."""
        observations = {who: deepcopy(obs) for who, (_, obs) in self.seen.items()}
        return observations, self.rewards, self.terminated, self.truncated


def play(env: gym.Env, config: EnvConfig, episode: int, seed: int | None) -> Iterator[Moment]:
    """Yield each moment before solorl converts its observation, so that the caller also sees invalid ones."""
    schema = schema_of(env)
    read, generator = Reader(schema, None if config.action_mask else "ignored", env), np.random.default_rng(seed or 0)
    obs, info = env.reset(seed=seed, options=config.options_of(episode))
    moment = Moment(0, {}, np.zeros(0))
    while True:
        if isinstance(team := env.unwrapped, Team):
            moment.seen, moment.state = team.latest_given(), info[FIELDS]["state"]
            moment.rewards = info[ROSTER].reward if moment.step else moment.rewards
        else:
            moment.seen = {"": (env.observation_space, obs)}
        moment.info = info
        yield moment
        mask = read(obs, info, moment.terminated, moment.truncated).get("mask")
        if moment.terminated or moment.truncated:
            return
        action = schema.decode(random_actions(schema.spaces, 1, None if mask is None else mask[None], generator))[0]
        obs, reward, terminated, truncated, info = env.step(action)
        moment = Moment(moment.step + 1, {}, np.array(reward, float).ravel(), bool(terminated), bool(truncated))
