"""The native backend, which steps an id's own vector class, and an adapter from such a class to one environment."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from solorl.envs.backend import Backend, BackendRequest, ResetResult, StepResult, SubEnv
from solorl.envs.infos import Info, InfoRows, snapshot
from solorl.envs.lookup import creator_of, takes
from solorl.envs.wrappers import require_one_reward
from solorl.errors import UserError, note
from solorl.records import Fields, map_fields, put_rows
from solorl.schema import Reader, Schema
from solorl.seeding import ForkedRng

SUSPICIOUS_ENDINGS = 50


def unsupported_reason(request: BackendRequest) -> str:
    if not request.config.spec().vector_entry_point:
        return f"{request.config.env_id} registers no vector_entry_point"
    if request.config.adapter:
        return "this script needs to wrap each environment separately"
    return (needs := request.needs_each_env()) and f"{needs} cannot reach the environments inside a vector class"


def reason_for_sync(request: BackendRequest) -> str:
    """Why to use sync instead, or "". With next-step autoreset, the step that resets is not a real transition."""
    with ForkedRng(0):
        vector, mode = make_vector(request.config.spec(), 1)
        vector.close()
    if mode == AutoresetMode.NEXT_STEP:
        return "its vector class resets on the next step, which gives no transition"
    return ""


def start(request: BackendRequest, subenvs: Sequence[SubEnv]) -> Backend:
    return NativeBackend(request, subenvs)


class NativeBackend(Backend):
    """Steps a vector class whose autoreset mode is SAME_STEP or DISABLED."""

    def __init__(self, request: BackendRequest, subenvs: Sequence[SubEnv]) -> None:
        config, example = request.config, request.example
        self._vector, self._mode = make_vector(spec := config.spec(), len(subenvs))
        single = self._vector.single_observation_space, self._vector.single_action_space
        if (spaces := Schema(*single, config.obs_form, config.read_as).spaces) != example.spaces:
            raise UserError(f"The vector class of {spec.id} has {spaces}, but a single one has {example.spaces}.")
        if example.masks != "ignored" and hasattr(self._vector.unwrapped, "action_masks"):
            raise UserError(
                '--env-backend native cannot call action_masks(). Put the mask in info["action_mask"], or use sync.'
            )
        self._reader, self._time_limit = Reader(example.schema, example.masks), spec.max_episode_steps
        self._is_plain = isinstance(example.env.observation_space, Box) and example.masks != "given"
        self._seed: int | None = subenvs[0].seed
        self._elapsed = np.zeros(len(subenvs), int)
        self._ends_at_starts, self._has_ended_elsewhere = 0, False

    def _infos(self, info: Info) -> list[Info]:
        count = len(self._elapsed)
        return list(InfoRows(snapshot(info), count)) if info else [{} for _ in range(count)]

    def _read(self, obs: Any, infos: list[Info], rows: Any = slice(None), done: np.ndarray | None = None) -> Fields:
        """The fields of `rows`. `done` is [2, env], terminated and then truncated, or None for new episodes."""
        if self._is_plain and np.shape(obs) == self._vector.observation_space.shape:
            return {"obs": np.ascontiguousarray(self._reader.schema.encode(obs, (len(infos),))[rows])}
        each = list(iterate(self._vector.observation_space, obs))
        done = np.zeros((2, len(infos)), bool) if done is None else done
        fields = [self._reader(each[i], infos[i], *done[:, i]) for i in np.arange(len(infos))[rows]]
        return map_fields(lambda *parts: np.array(parts), *fields)

    def reset(self) -> ResetResult:
        obs, info = self._vector.reset(seed=self._seed)
        self._seed, self._elapsed[:] = None, 0
        return ResetResult(self._read(obs, infos := self._infos(info)), infos)

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        if rows is not None:
            raise UserError(
                "This script steps only some environments, which a vector class cannot. Use --env-backend sync."
            )
        obs, reward, terminated, truncated, info = self._vector.step(batched(self._vector, actions))
        require_one_reward(reward[0])
        infos, done, reward = self._infos(info), np.array([terminated, truncated], bool), np.array(reward, float)
        is_same_step, ended = self._mode == AutoresetMode.SAME_STEP, done[0] | done[1]
        self._elapsed = (self._elapsed + 1) * ~ended
        if self._time_limit and self._elapsed.max() >= self._time_limit:
            raise UserError(f"The vector class ran past the max_episode_steps of {self._time_limit} that it was given.")
        fields = self._read(obs, infos, done=None if is_same_step else done)
        final, starting = map_fields(np.copy, fields), ended.nonzero()[0].tolist()
        reset_infos: list[Info | None] = [None] * len(infos)
        if is_same_step:
            for i in starting:
                final_obs, infos[i], reset_infos[i] = split_final(infos[i])
                put_rows(final, i, last := self._reader(final_obs, infos[i], *done[:, i]))
                self._watch_final_obs(
                    data_equivalence(last["obs"], map_fields(itemgetter(i), fields["obs"]), exact=True)
                )
        elif starting:
            obs, info = self._vector.reset(options={"reset_mask": ended})
            put_rows(fields, starting, self._read(obs, first_infos := self._infos(info), starting))
            for i in starting:
                reset_infos[i] = first_infos[i]
        return StepResult(fields, final, reward, done[0], done[1], infos, reset_infos)

    def _watch_final_obs(self, equals_next_start: bool) -> None:
        self._ends_at_starts += equals_next_start
        self._has_ended_elsewhere |= not equals_next_start
        if self._ends_at_starts == SUSPICIOUS_ENDINGS and not self._has_ended_elsewhere:
            note('Warning: info["final_obs"] always equals the next start. If reset overwrites that array, copy it.')

    def close(self) -> None:
        self._vector.close()


def make_vector(spec: EnvSpec, count: int) -> tuple[VectorEnv, AutoresetMode]:
    if spec.max_episode_steps and not takes(creator_of(spec.vector_entry_point), "max_episode_steps"):
        raise UserError(f"{spec.id} has a time limit, so its vector class must take max_episode_steps.")
    vector = gym.make_vec(spec, count, "vector_entry_point")
    try:
        return vector, AutoresetMode(vector.metadata.get("autoreset_mode"))
    except ValueError as error:
        raise UserError(
            f'The vector class of {spec.id} must say how it resets, in metadata["autoreset_mode"].'
        ) from error


def batched(vector: VectorEnv, actions: Any) -> Any:
    if isinstance(space := vector.single_action_space, gym.spaces.Dict | gym.spaces.Tuple):
        empty: Any = create_empty_array(space, len(actions))
        return concatenate(space, actions, empty)
    return np.asarray(actions)


def split_final(info: Info) -> tuple[Any, Info, Info]:
    """Split a SAME_STEP info into the final observation, the final info and the reset's info."""
    if info.get("final_obs") is None:
        raise UserError('A vector class that resets in the same step must give info["final_obs"] when an episode ends.')
    return info.pop("final_obs"), info.pop("final_info", None) or {}, info


class VectorOfOne(gym.Env):
    """A plain environment, for an id that registers nothing but a vector class."""

    def __init__(self, spec: EnvSpec) -> None:
        self._vector, self._mode = make_vector(spec, 1)
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space
        self.metadata = self._vector.metadata
        if method := getattr(self._vector.unwrapped, "action_masks", None):
            self.action_masks = lambda: method()[0]

    def _only(self, obs: Any, info: Info) -> tuple[Any, Info]:
        return next(iterate(self._vector.observation_space, obs)), InfoRows(info, 1)[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        return self._only(*self._vector.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        obs, reward, terminated, truncated, info = self._vector.step(batched(self._vector, [action]))
        obs, info = self._only(obs, info)
        if self._mode == AutoresetMode.SAME_STEP and (terminated[0] or truncated[0]):
            obs, info, _ = split_final(info)
        return obs, reward[0], bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        return (self._vector.render() or [None])[0]

    def close(self) -> None:
        self._vector.close()
