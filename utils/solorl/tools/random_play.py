"""Playing an environment at random, within its masks, and recording what it returned."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from solorl.envs.make import EnvConfig
from solorl.integrations.teams import ROSTER, Team
from solorl.schema import FIELDS, Reader, schema_of
from solorl.spaces import UNBOUNDED, Spaces


@dataclass
class Moment:
    """A reset, at step 0, or a step. `seen` has the space and the untouched observation of each agent."""

    step: int
    seen: dict[str, tuple[gym.Space, Any]]
    rewards: np.ndarray
    terminated: bool = False
    truncated: bool = False
    state: np.ndarray | None = None

    def frozen(self) -> tuple[Any, ...]:
        """What a replay must repeat."""
        observations = {who: deepcopy(obs) for who, (_, obs) in self.seen.items()}
        return observations, self.rewards, self.terminated, self.truncated


def random_actions(spaces: Spaces, count: int, mask: np.ndarray | None, generator: np.random.Generator) -> np.ndarray:
    if spaces.agents:
        actions = np.zeros((count, len(spaces.agents), spaces.action_size))
        for i, own in enumerate(spaces.agents.values()):
            own_mask = None if mask is None else mask[:, i, : sum(own.action_choices)]
            actions[:, i, : own.action_size] = random_actions(own, count, own_mask, generator)
        return actions
    columns = []
    if spaces.action_choices:
        scores = generator.random((count, sum(spaces.action_choices))) + (0 if mask is None else mask)
        columns += [part.argmax(1)[:, None] for part in np.split(scores, np.cumsum(spaces.action_choices)[:-1], 1)]
    if spaces.action_low:
        low, high = np.array(spaces.action_low), np.array(spaces.action_high)
        low = np.where(low > -UNBOUNDED, low, np.minimum(-1, high - 2))
        columns.append(generator.uniform(low, np.where(high < UNBOUNDED, high, low + 2), (count, len(low))))
    return np.concatenate(columns, 1)


def play(env: gym.Env, config: EnvConfig, episode: int, seed: int | None) -> Iterator[Moment]:
    """Each moment comes before solorl converts its observation, so a caller sees one that would be refused."""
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
        yield moment
        mask = read(obs, info, moment.terminated, moment.truncated).get("mask")
        if moment.terminated or moment.truncated:
            return
        action = schema.decode(random_actions(schema.spaces, 1, None if mask is None else mask[None], generator))[0]
        obs, reward, terminated, truncated, info = env.step(action)
        moment = Moment(moment.step + 1, {}, np.array(reward, float).ravel(), bool(terminated), bool(truncated))
