"""Simultaneous-move PettingZoo environments, as a single gymnasium environment with an agent axis."""

import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from torch import Tensor

from solorl.args import Args
from solorl.envs.backend import BackendRequest, StepResult
from solorl.envs.infos import Info, Totals, snapshot
from solorl.envs.make import EnvConfig, wrong_kind
from solorl.envs.stats import EpisodeStatistics
from solorl.envs.vector import Envs, Step
from solorl.envs.wrappers import OLD_API, Guard, require_one_reward
from solorl.errors import UserError
from solorl.integrations.pettingzoo import agents_mask_method, is_team, to_parallel, with_masks_in_infos
from solorl.integrations.team_schema import State, TeamSchema
from solorl.masks import WAY_OUT, MaskReader
from solorl.records import Transition, record_of
from solorl.schema import FIELDS
from solorl.seeding import Stream, derive_seed
from solorl.spaces import Spaces

ROSTER = "solorl_roster"  # the info key that holds a step's `Roster`
ALL_AWAY = (
    "`agents` became empty although no agent was terminated or truncated, so the episode ends. "
    "If all agents are only inactive for a step, skip that step inside the environment."
)


class Roster(NamedTuple):
    """Each agent's reward and done flags for a step. An agent that neither acted nor waited counts as terminated."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    returns: dict[str, float]
    """The returns of the agents that took part. Empty until the episode ends."""
    last_infos: list[Info]


class Team(gym.Env):
    """Observations, actions and masks have one row per possible agent, padded to the widest.

    The field `present` marks the agents that act next, `waiting` those that skip that step, and `state` is the input of
    a centralised critic. Over an episode, the rewards sum to the mean return of the agents that took part. The episode
    ends when no agent is left.
    """

    def __init__(self, env: Any, config: EnvConfig, time_limit: int | None) -> None:
        if not getattr(env, "possible_agents", None):
            raise UserError("The environment needs possible_agents: a list of every agent that can ever appear.")
        if not (callable(env.observation_space) and callable(env.action_space)):
            raise UserError("In PettingZoo, observation_space and action_space are methods that take an agent.")
        self.env, self.solorl_core, self._config, self._time_limit = env, env.unwrapped, config, time_limit
        self._index = {agent: i for i, agent in enumerate(env.possible_agents)}
        members = {str(agent): (env.observation_space(agent), env.action_space(agent)) for agent in self._index}
        self.schema = TeamSchema(members, config)
        self.members, self._state = self.schema.members, State(env, self.schema, config)
        self.observation_space, self.action_space = self.schema.observation_space, self.schema.action_space
        self.metadata, self.render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        counts = np.array([sum(own.spaces.action_choices) for own in self.members])
        self._all_allowed = np.arange(counts.max()) < counts[:, None]
        self._masks = [MaskReader(own, own.spaces.action_choices, None) for own in self.members]
        for agent, masks in zip(self._index, self._masks, strict=True):
            masks.method = agents_mask_method(env, agent)
        # Scripts that do not declare images cannot value a waiting agent, so for them leaving counts as terminating.
        self._agents_can_wait = config.obs_form in ("images", "fields")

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
        self._totals = {agent: Totals(self._config.log_info, 1) for agent in self._index}
        rows, *_, info = self._take_in(result[0], {}, {}, {}, result[1])
        self.schema.notes |= self._state.notes
        if not self._acting:
            raise UserError("After a reset, the environment's `agents` is empty. List the agents that start in it.")
        return rows, info

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, Info]:
        actions = {}
        for agent in self._acting:
            own = self.members[i := self._index[agent]]
            actions[agent] = own.decode(action[i : i + 1, : own.spaces.action_size])[0]
        if len(result := self.env.step(actions)) != 5:
            raise UserError(OLD_API)
        self._elapsed += 1
        return self._take_in(*result)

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
        # A done agent that is still listed has respawned, unless all are done: some environments never empty the list.
        others_go_on = {*listed, *(() if any(truncations.values()) else self._waiting)} - flagged
        staying = [a for a in listed if a not in flagged or (obs.get(a) is not None and others_go_on)]
        self._acting = [] if self._elapsed == self._time_limit else staying
        away = [agent for agent in involved if agent not in flagged and agent not in staying]
        is_cut_off = any(truncations.values()) or (bool(staying) and not self._acting)
        can_return = self._agents_can_wait and (bool(self._acting) or is_cut_off)
        self._waiting = away if can_return and self._acting else []

        count, rows, mask = len(self._index), self.schema.blank(), self._all_allowed.copy()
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
                self.schema.put(rows, i, self.members[i].encode(obs[agent]))
                if self._config.action_mask and is_in_play:
                    self._read_mask(i, obs[agent], info, not present[i], mask[i])
            elif is_in_play and (present[i] or agent in acted):
                raise UserError(f"The environment gave no observation for {agent!r}, which has not terminated.")
            self._returns.setdefault(agent, 0.0)
        for agent in self._returns:  # rewards on joining or after leaving also count towards the return
            if infos.get(agent) or (agent in infos and agent in involved) or agent not in self._last_infos:
                info = snapshot(infos.get(agent) or {})
                if self._elapsed:
                    self._totals[agent].add([info])
                self._last_infos[agent] = info | self._totals[agent].of(0)
            self._returns[agent] += float(np.asarray(rewards.get(agent, 0.0)).item())
        mean_before, self._mean_return = self._mean_return, sum(self._returns.values()) / max(1, len(self._returns))

        ended, cut_off = not self._acting, bool(truncated.any())
        fields = {"present": present, "waiting": waiting, "state": self._state.read(rows, not ended or cut_off)}
        fields |= {"mask": mask} if self._config.action_mask and mask.size else {}
        at_end = (self.returns, list(self._last_infos.values())) if ended else ({}, [])
        info = {**infos, FIELDS: fields, ROSTER: Roster(reward, terminated, truncated, *at_end)}
        return rows.get("", rows), self._mean_return - mean_before, ended and not cut_off, ended and cut_off, info

    def _read_mask(self, i: int, obs: Any, info: Info, truncated: bool, into: np.ndarray) -> None:
        if not self.members[i].spaces.action_choices:
            if self._masks[i].found(obs, info):
                raise UserError(f"An agent with continuous actions has an action mask, which cannot apply. {WAY_OUT}")
        elif (mask := self._masks[i].read(obs, info, truncated=truncated)) is not None:
            into[: len(mask)] = mask

    def latest_given(self) -> dict[str, tuple[gym.Space, Any]]:
        """Return each agent's space and its latest observation, exactly as the environment returned it."""
        given = [(agent, i) for agent, i in self._index.items() if self._given.get(agent) is not None]
        return {str(agent): (self.members[i].observation_space, self._given[agent]) for agent, i in given}

    def too_fine(self, read_as: Sequence[str]) -> list[str]:
        """Return the --read-as values that the agents' latest observations need."""
        latest = [(i, self._given[agent]) for agent, i in self._index.items() if self._given.get(agent) is not None]
        return sorted({word for i, obs in latest for word in self.members[i].words_needed(obs, read_as)})

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


@dataclass(kw_only=True)
class TeamArgs(Args):
    """Flags for a multi-agent script. Its observations and actions have an agent axis."""

    env_adapter = "teams"

    env_id: str = "mpe2.simple_spread_v4"
    """a PettingZoo environment: its module, its registry id, or module:function"""


class TeamConfig(EnvConfig):
    adapter = "teams"

    def adapt(self, env: Any, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        if not is_team(env):
            raise wrong_kind(self.env_id, env)
        if self.action_bounds:
            raise UserError("--action-bounds supports one agent only. Narrow the agents' action spaces instead.")
        env = to_parallel(env)
        team = Team(wrap(with_masks_in_infos(env)) if wrap else env, self, spec.max_episode_steps)
        return Guard(team, team.schema)

    def default_read_as(self, env: Any, obs: Any) -> list[str]:
        return env.unwrapped.too_fine(self.read_as)

    def agent_returns(self, env: Any) -> dict[str, float]:
        return env.unwrapped.returns

    def last_infos(self, info: Info) -> Sequence[Info]:
        return info[ROSTER].last_infos


@dataclass(kw_only=True)
class TeamTransition(Transition):
    """A multi-agent `Transition`. Every field except the states has an agent axis after its leading axes."""

    present: Tensor
    """Whether the agent acted. If it neither acted nor waited, its reward is 0 and `terminated` is true."""
    state: Tensor
    """The global state: the environment's state(), or else the joined observations."""
    next_state: Tensor
    waiting: Tensor | None = None
    """Whether the agent skipped this step but may return. Its reward and done flags are valid; its action is not."""


@dataclass(kw_only=True)
class TeamStep(Step):
    """A `Step` whose reward and done flags are [env, agent]."""

    present: Tensor
    state: Tensor
    reached_state: Tensor
    acted_waiting: Tensor | None = None

    def transition(self, obs: Tensor, action: Tensor, **more: Tensor) -> TeamTransition:
        own = {"present": self.present, "state": self.state, "next_state": self.reached_state}
        own |= {} if self.acted_waiting is None else {"waiting": self.acted_waiting}
        return record_of(TeamTransition, vars(super().transition(obs, action, **own | more)))


class TeamStatistics(EpisodeStatistics):
    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._reads_infos = True

    def _metrics_of(self, last_info: Info) -> dict[str, float]:
        returns = {f"agents/{agent}/episodic_return": total for agent, total in last_info[ROSTER].returns.items()}
        return super()._metrics_of(last_info) | returns


class TeamEnvs(Envs):
    """`Envs` for a script that uses `TeamArgs`. The actions of absent agents are ignored.

    `state_spaces` describes the global state, and `state_size` is its length. That state is the environment's state(),
    or else the joined observations.
    """

    state_size, stats_type = 0, TeamStatistics

    def __init__(self, request: BackendRequest, *rest: Any) -> None:
        super().__init__(request, *rest)
        self.state_spaces: Spaces = request.example.env.get_wrapper_attr("state_spaces")
        """The global state described as an observation, for `ObsNormalizer` and `Encoder`."""
        self.state_size = self.state_spaces.obs_size
        self._agents_masks = [MaskReader(self._schema, own.action_choices, None) for own in self.spaces.agents.values()]

    def reset(self) -> Tensor:
        obs = super().reset()
        for info in self.reset_info:
            del info[FIELDS], info[ROSTER]
        return obs

    if TYPE_CHECKING:

        def step(self, action: Tensor) -> TeamStep: ...
        def receive(self) -> TeamStep: ...

    def _as_step(self, outcome: StepResult) -> TeamStep:
        acted, step = self.fields, super()._as_step(outcome)
        for info in filter(None, (*step.info, *step.reset_info)):
            del info[FIELDS], info[ROSTER]
        return record_of(TeamStep, vars(step) | {"present": acted["present"], "state": acted["state"]})

    def _reward_and_done(self, outcome: StepResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        reward, terminated, truncated = map(np.array, zip(*(info[ROSTER][:3] for info in outcome.info), strict=True))
        return reward, terminated, truncated

    def _require_allowed(self, actions: np.ndarray, masks: np.ndarray) -> None:
        for i, own in enumerate(self.spaces.agents.values()):
            if own.action_choices:
                self._agents_masks[i].require_allowed(actions[:, i, : own.action_size], masks[:, i])

    def _name_of(self, entry: list[int]) -> str:
        return f"{entry[1]} for {list(self.spaces.agents)[entry[0]]}" if len(entry) == 2 else super()._name_of(entry)


CONFIG, ENVS = TeamConfig, TeamEnvs
