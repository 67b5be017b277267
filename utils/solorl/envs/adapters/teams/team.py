"""A PettingZoo environment as one gymnasium environment, so that every backend and the evaluator can step it."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from solorl.envs.adapters.teams.layout import Layout
from solorl.envs.adapters.teams.parallel import agents_mask_method
from solorl.envs.adapters.teams.state import State
from solorl.envs.guard import OLD_API, require_one_reward
from solorl.envs.info_log import Totals
from solorl.envs.infos import Info, snapshot
from solorl.envs.source import EnvSource
from solorl.spaces.codec import FIELDS
from solorl.spaces.masks import WAY_OUT
from solorl.spaces.reading import too_fine_for_float32
from solorl.spaces.spaces import Pair, Spaces
from solorl.system.errors import UserError
from solorl.system.seeding import Stream, derive_seed

ROSTER = "solorl_roster"  # the entry of an info in which a `Team` reports on its agents
ALL_AWAY = (
    "`agents` became empty though none was terminated or truncated, which ends the episode. "
    "If all only sit a step out, skip that step inside the environment."
)


class Roster(NamedTuple):
    """How things stand for each agent after a step. One that neither acted nor waited counts as terminated."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    returns: dict[str, float]
    """At an episode's end, for the agents that took part."""
    last_infos: list[Info]


class Team(gym.Env):
    """Observations, actions and masks have a row for each possible agent, padded to the widest.

    The field `present` says who acts next, `waiting` who sits that step out, and `state` is what a central critic sees.
    The rewards add up to the mean return of the agents that took part. The episode ends when none is left.
    """

    def __init__(self, env: Any, source: EnvSource, time_limit: int | None) -> None:
        if not getattr(env, "possible_agents", None):
            raise UserError("The environment needs possible_agents: a list of every agent that can ever appear.")
        if not (callable(env.observation_space) and callable(env.action_space)):
            raise UserError("In PettingZoo, observation_space and action_space are methods that take an agent.")
        self.env, self.solorl_core, self._source, self._time_limit = env, env.unwrapped, source, time_limit
        self._index = {agent: i for i, agent in enumerate(env.possible_agents)}
        self.members = [Pair(env.observation_space(agent), env.action_space(agent)) for agent in self._index]
        self._layout = Layout(dict(zip(map(str, self._index), self.members, strict=True)), source)
        self._codecs, self._state = self._layout.codecs, State(env, self._layout, source)
        self.observation_space, self.action_space = self._layout.spaces()
        self.metadata, self.render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        counts = np.array([sum(codec.spaces.action_choices) for codec in self._codecs])
        self._all_allowed = np.arange(counts.max()) < counts[:, None]
        for agent, codec in zip(self._index, self._codecs, strict=True):
            codec.masks.method = agents_mask_method(env, agent)
        # The released script has no value for an agent that waits, so there leaving with no flag is an ending.
        self._agents_can_wait = source.obs_form in ("images", "fields")

    @property
    def state_spaces(self) -> Spaces:
        return self._state.spaces

    @property
    def returns(self) -> dict[str, float]:
        return {str(agent): total for agent, total in self._returns.items()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if seed is not None:
            for i, member in enumerate(self.members):
                member.observation_space.seed(derive_seed(seed, Stream.SPACES, 0, i))
                member.action_space.seed(derive_seed(seed, Stream.SPACES, 1, i))
        result = self.env.reset(seed=seed, options=deepcopy(options))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UserError(OLD_API)
        self._acting: list[Any] = []
        self._waiting: list[Any] = []
        self._elapsed, self._mean_return = 0, 0.0
        self._returns: dict[Any, float] = {}
        self._last_infos: dict[Any, Info] = {}
        self._totals = {agent: Totals(self._source.log_info, 1) for agent in self._index}
        rows, *_, info = self._take_in(result[0], {}, {}, {}, result[1])
        vars(self.observation_space)["solorl_notes"] |= self._state.notes
        if not self._acting:
            raise UserError("After a reset, the environment's `agents` is empty. List the agents that start in it.")
        return rows, info

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, Info]:
        actions = {}
        for agent in self._acting:
            codec = self._codecs[i := self._index[agent]]
            actions[agent] = codec.decode(action[i : i + 1, : codec.spaces.action_size])[0]
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        self._elapsed += 1
        return self._take_in(obs, rewards, terminations, truncations, infos)

    def _take_in(
        self, obs: dict, rewards: dict, terminations: dict, truncations: dict, infos: dict
    ) -> tuple[Any, float, bool, bool, Info]:
        acted, involved = self._acting, [*self._acting, *self._waiting]
        for own in rewards.values():
            require_one_reward(own)
        self._given, listed = obs, list(self.env.agents)
        if unknown := [agent for agent in listed if agent not in self._index]:
            raise UserError(f"The agent {unknown[0]!r} is not in the environment's possible_agents. Add it.")
        flagged = {agent for agent in self._index if terminations.get(agent) or truncations.get(agent)}
        if acted and not (listed or flagged):
            warnings.warn(ALL_AWAY, stacklevel=1)
        # One that is flagged and still listed has respawned, unless all are: some environments never empty the list.
        others_go_on = {*listed, *(() if any(truncations.values()) else self._waiting)} - flagged
        staying = [a for a in listed if a not in flagged or (obs.get(a) is not None and others_go_on)]
        self._acting = [] if self._elapsed == self._time_limit else staying
        away = [agent for agent in involved if agent not in flagged and agent not in staying]
        is_cut_off = any(truncations.values()) or (bool(staying) and not self._acting)
        can_return = self._agents_can_wait and (bool(self._acting) or is_cut_off)
        self._waiting = away if can_return and self._acting else []

        count, rows, mask = len(self._index), self._layout.blank(), self._all_allowed.copy()
        reward, terminated = np.zeros(count), np.ones(count, bool)
        present, waiting, truncated = np.zeros((3, count), bool)
        for agent in dict.fromkeys([*involved, *self._acting]):
            i, info = self._index[agent], infos.get(agent) or {}
            present[i], waiting[i] = agent in self._acting, agent in self._waiting
            is_over = bool(terminations.get(agent) or (agent in away and not can_return))
            if agent in involved:
                reward[i : i + 1] = rewards.get(agent, 0.0)
                goes_on = (present[i] or waiting[i]) and agent not in flagged
                terminated[i], truncated[i] = is_over, not (is_over or goes_on)
            is_in_play = present[i] or not (is_over or agent in away)
            if obs.get(agent) is not None:
                self._layout.put(rows, i, self._codecs[i].encode(obs[agent]))
                if self._source.action_mask and is_in_play:
                    self._read_mask(i, obs[agent], info, not present[i], mask[i])
            elif is_in_play and (present[i] or agent in acted):
                raise UserError(f"The environment gave no observation for {agent!r}, which has not terminated.")
            self._returns.setdefault(agent, 0.0)
        for agent in self._returns:  # a reward for joining, or one paid after leaving, is part of the score too
            if infos.get(agent) or (agent in infos and agent in involved) or agent not in self._last_infos:
                info = snapshot(infos.get(agent) or {})
                if self._elapsed:
                    self._totals[agent].add([info])
                self._last_infos[agent] = info | self._totals[agent].of(0)
            self._returns[agent] += float(np.asarray(rewards.get(agent, 0.0)).item())
        mean_before, self._mean_return = self._mean_return, sum(self._returns.values()) / max(1, len(self._returns))

        ended, cut_off = not self._acting, bool(truncated.any())
        fields = {"present": present, "waiting": waiting, "state": self._state.read(rows, not ended or cut_off)}
        fields |= {"mask": mask} if self._source.action_mask and mask.size else {}
        at_end = (self.returns, list(self._last_infos.values())) if ended else ({}, [])
        info = {**infos, FIELDS: fields, ROSTER: Roster(reward, terminated, truncated, *at_end)}
        return rows.get("", rows), self._mean_return - mean_before, ended and not cut_off, ended and cut_off, info

    def _read_mask(self, i: int, obs: Any, info: Info, truncated: bool, into: np.ndarray) -> None:
        if not self._codecs[i].spaces.action_choices:
            if self._codecs[i].masks.found(obs, info):
                raise UserError(f"An agent with continuous actions has an action mask, which cannot apply. {WAY_OUT}")
        elif (mask := self._codecs[i].masks.read(obs, info, truncated=truncated)) is not None:
            into[: len(mask)] = mask

    def latest_given(self) -> dict[str, tuple[gym.Space, Any]]:
        """Each agent's space, and its observation as the environment returned it."""
        given = [(agent, i) for agent, i in self._index.items() if self._given.get(agent) is not None]
        return {str(agent): (self.members[i].observation_space, self._given[agent]) for agent, i in given}

    def too_fine(self, read_as: Sequence[str]) -> list[str]:
        """The words for --read-as that the agents' latest observations need."""
        given = ((self._layout.read[agent], obs) for agent, (_, obs) in self.latest_given().items())
        return sorted({word for space, obs in given for word in too_fine_for_float32(space, obs, read_as)})

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
