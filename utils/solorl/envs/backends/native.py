"""The backend that steps an environment's own vector implementation."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from solorl.envs.backends import sync
from solorl.envs.backends.choice import Order
from solorl.envs.contract import Backend, Copy, Outcome, Start
from solorl.envs.guard import require_one_reward
from solorl.envs.infos import Info, InfoRows, snapshot
from solorl.envs.vector_class import batched, make_vector, split_final
from solorl.spaces.codec import Codec
from solorl.spaces.fields import Fields, by_path, map_fields, put_rows
from solorl.spaces.spaces import Pair, Spaces
from solorl.system.errors import UserError, note
from solorl.system.seeding import Stream, derive_seed

SUSPICIOUS_ENDINGS = 50


def obstacle(order: Order) -> str:
    if not order.source.spec().vector_entry_point:
        return f"{order.source.env_id} registers no vector_entry_point"
    if order.source.adapter:
        return "this script's environments are adapted one at a time"
    return (needs := order.needs_each_env()) and f"{needs} cannot reach the environments inside a vector class"


def start(order: Order, copies: Sequence[Copy]) -> Backend:
    return NativeBackend(order, copies)


class NativeBackend(Backend):
    """Under NEXT_STEP, the vector spends a row's next step on its reset, and cannot be made to do that sooner.

    For that one step a spare environment takes the row's place. It starts an episode, takes the script's action and
    is cut off, so the row is a real transition too. It is no episode in the charts.
    """

    def __init__(self, order: Order, copies: Sequence[Copy]) -> None:
        spec, example = order.source.spec(), order.example
        self._vector, self._mode = make_vector(spec, len(copies))
        own = Pair(self._vector.single_observation_space, self._vector.single_action_space)
        if (spaces := Spaces.of(own._replace(observation_space=_marked_like(own[0], example.env)))) != example.spaces:
            raise UserError(f"The vector class of {spec.id} has {spaces}, but a single one has {example.spaces}.")
        if example.masks != "ignored" and hasattr(self._vector.unwrapped, "action_masks"):
            raise UserError('--env-backend native reads no action_masks(). Use info["action_mask"], or sync.')
        self._codec = Codec(Pair(example.env.observation_space, example.env.action_space), example.masks)
        is_box = isinstance(example.env.observation_space, gym.spaces.Box)
        self._is_plain = (
            is_box and not order.source.read_as and example.masks != "given" and not example.spaces.obs_fields
        )
        self._make_spare, self._copies, self._time_limit = sync.recipe(order), copies, spec.max_episode_steps
        self._seed: int | None = copies[0].seed
        self._doubts: float = 0
        self._spares: dict[int, Backend] = {}
        self._is_spare, self._elapsed = np.zeros(len(copies), bool), np.zeros(len(copies), int)

    def _infos(self, info: Info) -> list[Info]:
        count = len(self._copies)
        return list(InfoRows(snapshot(info), count)) if info else [{} for _ in range(count)]

    def _read(self, obs: Any, infos: list[Info], rows: Any = slice(None), endings: np.ndarray | None = None) -> Fields:
        """The fields of some rows. `endings` is [terminated or truncated, env], for rows that start no episode."""
        if self._is_plain and np.shape(obs) == self._vector.observation_space.shape:
            return {"obs": np.array(obs, np.float32, order="C").reshape(len(infos), -1)[rows]}
        each = list(iterate(self._vector.observation_space, obs))
        endings = np.zeros((2, len(infos)), bool) if endings is None else endings
        fields = [self._codec.read(each[i], infos[i], *endings[:, i]) for i in np.arange(len(infos))[rows]]
        return map_fields(lambda *parts: np.array(parts), *fields)

    def reset(self) -> Start:
        obs, info = self._vector.reset(seed=self._seed)
        self._seed, self._is_spare[:], self._elapsed[:] = None, False, 0
        return Start(self._read(obs, infos := self._infos(info)), infos)

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Outcome:
        if rows is not None:
            raise UserError(
                "This script steps only some environments, which a vector class cannot. Use --env-backend sync."
            )
        obs, reward, terminated, truncated, info = self._vector.step(batched(self._vector, actions))
        require_one_reward(reward[0])
        infos, was_spare, endings = self._infos(info), self._is_spare, np.array([terminated, truncated], bool)
        ended, is_same_step = endings.any(0) & ~was_spare, self._mode == AutoresetMode.SAME_STEP
        self._keep_time(ended | was_spare)
        shown = self._read(obs, infos, endings=endings & ended & (not is_same_step))
        reset_infos: list[Any] = [None] * len(infos)
        out = Outcome._make(
            (shown, map_fields(np.copy, shown), np.array(reward, float), *endings, infos, reset_infos, was_spare)
        )
        for i in was_spare.nonzero()[0].tolist():
            reset_infos[i] = infos[i]
            spare = self._spare(i).step(actions[i : i + 1])
            put_rows(out.reached, [i], spare.reached)
            out.reward[i], out.terminated[i], out.truncated[i] = spare.reward[0], spare.terminated[0], True
            infos[i] = spare.info[0]

        takes_spares = self._mode == AutoresetMode.NEXT_STEP and not ended.all()
        self._is_spare, starting = ended & takes_spares, ended.nonzero()[0].tolist()
        if is_same_step:
            for i in starting:
                last_obs, infos[i], reset_infos[i] = split_final(infos[i])
                put_rows(out.reached, i, last := self._codec.read(last_obs, infos[i], *endings[:, i]))
                self._doubt(
                    all(np.array_equal(x, by_path(shown)[name][i]) for name, x in by_path({"obs": last["obs"]}).items())
                )
        elif takes_spares:
            for i in starting:
                first, (reset_infos[i],) = self._spare(i).reset()
                put_rows(shown, [i], first)
        elif starting:
            options = {"reset_mask": ended} if self._mode == AutoresetMode.DISABLED else None
            obs, info = self._vector.reset(options=options)
            put_rows(shown, starting, self._read(obs, first_infos := self._infos(info), starting))
            for i in starting:
                reset_infos[i] = first_infos[i]
        return out

    def _doubt(self, ends_where_it_starts: bool) -> None:
        self._doubts += 1 if ends_where_it_starts else -math.inf
        if self._doubts == SUSPICIOUS_ENDINGS:
            note('Warning: info["final_obs"] always equals the next start. If reset overwrites that array, copy it.')

    def _keep_time(self, restarted: np.ndarray) -> None:
        self._elapsed = (self._elapsed + 1) * ~restarted
        if self._time_limit and self._elapsed.max() >= self._time_limit:
            raise UserError(f"The vector class ran past the max_episode_steps of {self._time_limit} that it was given.")

    def _spare(self, i: int) -> Backend:
        if i not in self._spares:
            self._spares[i] = self._make_spare([Copy(derive_seed(self._copies[i].seed, Stream.TRAINING))])
        return self._spares[i]

    def close(self) -> None:
        self._vector.close()
        for spare in self._spares.values():
            spare.close()


def _marked_like(space: gym.Space, env: gym.Env) -> Any:
    marked: Any = copy.copy(space)
    marked.solorl_details = getattr(env.observation_space, "solorl_details", {})
    return marked
