"""What every environment is held to."""

import re
from contextlib import suppress
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from solorl.system.errors import UserError
from solorl.system.seeding import Stream, derive_seed

OLD_API = (
    "The environment does not follow gymnasium's API: reset(seed=..., options=...) must return (obs, info), "
    "and step(action) must return (obs, reward, terminated, truncated, info)."
)
REFUSED = {
    gym.wrappers.NormalizeObservation: "no model could hold its running statistics. The scripts have --norm-obs.",
    gym.wrappers.NormalizeReward: "no checkpoint could hold its running statistics, and scores would be scaled too.",
    gym.wrappers.Autoreset: "it adds a step that is no transition. Every backend resets by itself.",
}


class Guard(gym.Wrapper):
    """Refuses the old gym API. Passes a seed on to the spaces too, which environments sample for random starts."""

    def __init__(self, env: gym.Env, checks_reward: bool = True) -> None:
        super().__init__(env)
        self._checks_reward = checks_reward

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.observation_space.seed(derive_seed(seed, Stream.SPACES, 0))
            self.action_space.seed(derive_seed(seed, Stream.SPACES, 1))
        try:
            result = self.env.reset(seed=seed, options=deepcopy(options) or None)
        except TypeError as error:
            if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
                raise UserError(OLD_API) from error
            raise
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UserError(OLD_API)
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            if "(expected 5, got 4)" in str(error):  # raised here or in a wrapper, whichever unpacks first
                raise UserError(OLD_API) from error
            raise
        if self._checks_reward:
            require_one_reward(reward)
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        with suppress(SystemExit):  # a game's close() often ends in sys.exit(), and means no more than itself
            self.env.close()


def require_one_reward(reward: Any) -> None:
    if isinstance(reward, float | int | np.number):
        return
    if isinstance(reward, dict | str | None) or np.size(reward) != 1:
        raise UserError(
            f"The environment's reward is {reward!r}, where one number belongs. To weigh several objectives, return "
            "their weighted sum from step, or from a gymnasium.RewardWrapper that you name in --env-wrapper."
        )


class KeptOpen(gym.Wrapper):
    """An environment that was given as an object is its owner's to close."""

    def close(self) -> None:
        pass


def core_of(env: Any) -> Any:
    """The user's own object, inside a team's adapter too."""
    return getattr(env.unwrapped, "solorl_core", env.unwrapped)


def refuse_misleading(env: gym.Env) -> None:
    """Wherever they came from: the flag, a factory or the registration."""
    while isinstance(env, gym.Wrapper):
        for kind, reason in REFUSED.items():
            is_frozen = not getattr(env, "update_running_mean", True)
            if isinstance(env, kind) and not is_frozen:
                raise UserError(f"Take {kind.__name__} off the environment: {reason}")
        env = env.env


def own_time_limit(env: gym.Env) -> int | None:
    """The shortest among its wrappers, where a function or an object may have brought one along."""
    limits = []
    while isinstance(env, gym.Wrapper):
        limits += [env._max_episode_steps] if isinstance(env, gym.wrappers.TimeLimit) else []
        env = env.env
    return min(limits, default=None)
