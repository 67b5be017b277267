"""The backend that steps gymnasium environments one after another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from solorl.envs.backend import Backend, BackendRequest, ResetResult, StepResult, SubEnv
from solorl.envs.infos import Info, snapshot
from solorl.envs.wrappers import core_of
from solorl.errors import UserError
from solorl.masks import MaskRule
from solorl.records import Fields
from solorl.schema import Reader, schema_of

unsupported_reason = BackendRequest.lacks_id


def factory(request: BackendRequest) -> Callable[[Sequence[SubEnv]], Backend]:
    """A function that starts sub-environments, and can be sent to another process."""
    return partial(SyncBackend, request.config.maker(), request.example.masks)


def start(request: BackendRequest, subenvs: Sequence[SubEnv]) -> Backend:
    return factory(request)(subenvs)


class SyncBackend(Backend):
    def __init__(self, make_env: Callable[[], gym.Env], masks: MaskRule, subenvs: Sequence[SubEnv]) -> None:
        self._envs: list[gym.Env] = []
        try:
            for _ in subenvs:
                self._envs.append(make_env())
        except Exception as error:
            error.add_note(
                f"This happened while making environment {len(self._envs) + 1}. If only one can be open, add "
                "--num-envs 1."
            )
            self.close()
            raise
        if len({id(core_of(env)) for env in self._envs}) < len(subenvs):
            raise UserError(
                "Each call gave the same environment object. Make a new one each time, or set num_envs to 1."
            )
        # Each turns an observation and its info into {"obs": ..., "mask": ...}.
        self._readers = [Reader(schema_of(env), masks, env) for env in self._envs]
        self._subenvs = subenvs
        self._unused_seeds = {i: subenv.seed for i, subenv in enumerate(subenvs)}

    def _reset_one(self, i: int) -> tuple[Fields, Info]:
        obs, info = self._envs[i].reset(seed=self._unused_seeds.pop(i, None), options=self._subenvs[i].reset_options)
        return self._readers[i](obs, info), snapshot(info)

    def reset(self) -> ResetResult:
        fields, infos = zip(*map(self._reset_one, range(len(self._envs))), strict=True)
        return ResetResult(_stacked(fields), list(infos))

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        rewards, (terminations, truncations) = np.empty(len(actions)), np.empty((2, len(actions)), bool)
        fields, final, infos, reset_infos = [], [], [], []
        for i, k in enumerate(range(len(actions)) if rows is None else rows.tolist()):
            obs, reward, terminated, truncated, info = self._envs[k].step(actions[i])
            rewards[i : i + 1] = reward  # a slice also accepts an array of size 1
            terminations[i], truncations[i] = bool(terminated), bool(truncated)
            final.append(self._readers[k](obs, info, terminated, truncated))
            infos.append(snapshot(info))
            next_fields, reset_info = self._reset_one(k) if terminated or truncated else (final[-1], None)
            fields.append(next_fields)
            reset_infos.append(reset_info)
        return StepResult(_stacked(fields), _stacked(final), rewards, terminations, truncations, infos, reset_infos)

    def apply(self, function: Callable[[gym.Env], Any]) -> list[Any]:
        return list(map(function, self._envs))

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _stacked(rows: Sequence[Fields]) -> Fields:
    return {
        name: _stacked([row[name] for row in rows]) if type(field) is dict else np.array([row[name] for row in rows])
        for name, field in rows[0].items()
    }
