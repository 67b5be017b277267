"""The backend that steps gymnasium environments one after another, and the contract that all backends keep."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.envs.registration import EnvSpec

from solorl.envs.source import OLD_API, make_env, start_episode
from solorl.envs.spaces import Codec
from solorl.errors import UserError


class Outcome(NamedTuple):
    """A `Step` in NumPy: new arrays with one row per environment, flat float32 observations, rewards in full."""

    obs: np.ndarray
    reached_obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Backend(Protocol):
    """Takes actions in the environment's own form, and resets within the step that ends an episode."""

    def reset(self) -> np.ndarray: ...
    def step(self, actions: np.ndarray) -> Outcome: ...
    def close(self) -> None: ...


class SyncBackend:
    def __init__(self, spec: EnvSpec, reset_options: dict[str, Any], seeds: list[int]) -> None:
        self._envs = [make_env(spec) for _ in seeds]
        self._codec = Codec(self._envs[0])
        self._reset_options = reset_options
        self._unused_seeds = dict(enumerate(seeds))

    def _reset_one(self, i: int) -> np.ndarray:
        obs = start_episode(self._envs[i], self._unused_seeds.pop(i, None), self._reset_options)
        return self._codec.flatten(obs)

    def reset(self) -> np.ndarray:
        return np.array([self._reset_one(i) for i in range(len(self._envs))])

    def step(self, actions: np.ndarray) -> Outcome:
        count = len(self._envs)
        obs = np.empty((count, self._codec.obs_size), np.float32)
        out = Outcome(obs, np.empty_like(obs), np.empty(count), np.empty(count, bool), np.empty(count, bool))
        for i, env in enumerate(self._envs):
            try:
                reached, reward, terminated, truncated, _ = env.step(actions[i])
            except ValueError as error:
                if "(expected 5, got 4)" in str(error):  # raised here or in a wrapper, whichever unpacks first
                    raise UserError(OLD_API) from error
                raise
            out.reward[i : i + 1] = reward  # the slice also takes an array of one
            out.reached_obs[i] = reached = self._codec.flatten(reached)
            out.terminated[i], out.truncated[i] = bool(terminated), bool(truncated)
            obs[i] = self._reset_one(i) if terminated or truncated else reached
        return out

    def close(self) -> None:
        for env in self._envs:
            env.close()
