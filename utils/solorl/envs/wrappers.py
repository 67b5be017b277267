"""solorl's own wrappers, the loading of --env-wrapper, and attribute access through wrappers."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from solorl.args import parse_wrappers
from solorl.envs.lookup import import_module, takes
from solorl.errors import UserError
from solorl.masks import MASK_KEY
from solorl.schema import Schema
from solorl.seeding import Stream, derive_seed

OLD_API = (
    "The environment does not follow gymnasium's API: reset(seed=..., options=...) must return (obs, info), "
    "and step(action) must return (obs, reward, terminated, truncated, info)."
)
REFUSED = {
    gym.wrappers.NormalizeObservation: "the model could not store its running statistics. Use --norm-obs instead.",
    gym.wrappers.NormalizeReward: "a checkpoint could not store its running statistics, and scores would be scaled.",
    gym.wrappers.Autoreset: "its reset step is not a real transition, and every backend resets by itself.",
}
Wrapper = tuple[Callable[..., Any], dict[str, Any]]
MISSING = object()


class CostInInfo(gym.Wrapper):
    """Accepts Safety-Gymnasium's six-value step, and moves its third value, the cost, into the info."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        result: Any = self.env.step(action)
        if len(result) != 6:
            return result
        obs, reward, cost, terminated, truncated, info = result
        return obs, reward, terminated, truncated, {**info, "cost": cost}


def taking_six_values(env: gym.Env) -> gym.Env:
    """Insert `CostInInfo` beneath each TimeLimit, which can only unpack five values."""
    for layer in _layers(env):
        if type(layer) is gym.wrappers.TimeLimit:
            layer.env = CostInInfo(layer.env)
    return env


class Guard(CostInInfo):
    """Rejects the old gym API, and seeds the spaces on reset, as environments may sample initial states from them.

    The outermost Guard holds the environment's `schema`.
    """

    def __init__(self, env: gym.Env, schema: Schema | None = None) -> None:
        super().__init__(env)
        self.solorl_schema = schema
        if schema:  # `schema_of` looks for this very object, and some environments build a new one at each reset
            self.observation_space = env.observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.env.observation_space.seed(derive_seed(seed, Stream.SPACES, 0))
            self.action_space.seed(derive_seed(seed, Stream.SPACES, 1))
        try:
            result = self.env.reset(seed=seed, options=deepcopy(options) or None)
        except TypeError as error:
            if not all(takes(layer.reset, name) for layer in _layers(self.env) for name in ("seed", "options")):
                raise UserError(OLD_API) from error
            raise
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UserError(OLD_API)
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        try:
            obs, reward, terminated, truncated, info = super().step(action)
        except ValueError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            # The innermost wrapper, ours or gymnasium's, has failed to unpack the old API's four values.
            is_ours_or_gymnasiums = frame.f_globals["__name__"].startswith((__name__, "gymnasium."))
            if (
                is_ours_or_gymnasiums
                and isinstance(frame.f_locals.get("self"), gym.Wrapper)
                and frame.f_code.co_name == "step"
            ):
                raise UserError(OLD_API) from error
            raise
        if self.solorl_schema:  # only the outermost checks, as a wrapper may combine a vector reward
            require_one_reward(reward)
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        with suppress(SystemExit):  # a game's close() often calls sys.exit(), which must not end the run
            self.env.close()


def _layers(env: Any) -> Iterator[Any]:
    """Iterate from the outermost wrapper inwards, including a team's adapter and PettingZoo's wrappers."""
    while env is not None:
        yield env
        env = vars(env).get("env", vars(env).get("aec_env"))


def require_one_reward(reward: Any) -> None:
    if isinstance(reward, float | int | np.number):
        return
    if isinstance(reward, dict | str | None) or np.size(reward) != 1:
        raise UserError(
            f"The environment's reward is {reward!r}, but it must be one number. To combine several objectives, return "
            "their weighted sum from step, or from a gymnasium.RewardWrapper that you name in --env-wrapper."
        )


class NarrowActions(gym.Wrapper):
    """Narrows the declared action bounds for --action-bounds. Actions are not rescaled."""

    def __init__(self, env: gym.Env, low: float, high: float) -> None:
        super().__init__(env)
        if not (isinstance(space := env.action_space, gym.spaces.Box) and space.low.dtype.kind == "f"):
            raise UserError(f"--action-bounds needs actions in one Box of floats, and these are in {space}.")
        self.declared_space = space
        lows, highs = (x.astype(space.dtype) for x in (np.maximum(space.low, low), np.minimum(space.high, high)))
        if (lows >= highs)[space.low < space.high].any():
            raise UserError(f"--action-bounds {low:g} {high:g} leaves nothing of one dimension of {space}. Widen them.")
        self.action_space = gym.spaces.Box(
            np.minimum(lows, space.high), np.maximum(highs, space.low), dtype=space.dtype
        )


class KeptOpen(gym.Wrapper):
    """Ignores `close`, because a user who passes an environment object closes it themselves."""

    def close(self) -> None:
        pass


def core_of(env: Any) -> Any:
    """The user's unwrapped environment, also when it is inside a team's adapter."""
    return getattr(env.unwrapped, "solorl_core", env.unwrapped)


def refuse_misleading(env: gym.Env) -> None:
    """Reject the wrappers in REFUSED, whether they came from the flag, a factory or the registration."""
    while isinstance(env, gym.Wrapper):
        for kind, reason in REFUSED.items():
            is_frozen = not getattr(env, "update_running_mean", True)
            if isinstance(env, kind) and not is_frozen:
                raise UserError(f"Remove {kind.__name__} from the environment: {reason}")
        env = env.env


def own_time_limit(env: gym.Env) -> int | None:
    """The shortest TimeLimit among the wrappers, such as one added by the user's factory, or None."""
    limits = []
    while isinstance(env, gym.Wrapper):
        limits += [env._max_episode_steps] if isinstance(env, gym.wrappers.TimeLimit) else []
        env = env.env
    return min(limits, default=None)


def load_wrappers(words: Sequence[str]) -> list[Wrapper]:
    wrappers = [(_load_wrapper(name), kwargs) for name, kwargs in parse_wrappers(words)]
    for wrapper, kwargs in wrappers:
        try:
            inspect.signature(wrapper).bind(None, **kwargs)
        except TypeError as error:
            raise UserError(f"--env-wrapper {wrapper.__name__}: {error}. Its arguments follow it as JSON.") from error
    return wrappers


def _load_wrapper(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    if not module:
        raise UserError(f"--env-wrapper takes module:Class, such as gymnasium.wrappers:ClipAction, not {name}")
    wrapper = getattr(import_module(module), attribute, None)
    if not callable(wrapper):
        raise UserError(f"--env-wrapper: {module} has no class or function {attribute}.")
    return wrapper


def wrapped(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    if isinstance(space := env.observation_space, gym.spaces.Dict) and MASK_KEY in space.spaces:
        env = MaskInInfo(env)
    for wrapper, kwargs in wrappers:
        env = wrapper(env, **kwargs)
    return env


class MaskInInfo(gym.Wrapper):
    """Copies a Dict observation's mask into the info, so that a wrapper which reshapes observations cannot lose it."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, {MASK_KEY: obs[MASK_KEY], **info}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {MASK_KEY: obs[MASK_KEY], **info}


def get_attr(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    """An attribute's value, or a method's result."""
    found = getattr(_owner(env, name), name)
    return found(*deepcopy(args), **deepcopy(kwargs)) if callable(found) or args or kwargs else deepcopy(found)


def set_attr(name: str, value: Any, env: Any) -> None:
    setattr(_owner(env, name), name, deepcopy(value))  # a copy, as an environment in another process gets


def _owner(env: Any, name: str) -> Any:
    """The layer that defines the attribute. Some wrappers forward reads but not writes, so `hasattr` stops too soon.

    gymnasium's `get_wrapper_attr` would also stop at a team's adapter, and PettingZoo's wrappers lack it.
    """
    for layer in _layers(env):
        if inspect.getattr_static(layer, name, MISSING) is not MISSING:
            return layer
    if not hasattr(layer, name):
        raise UserError(f"The environment, a {type(layer).__name__}, has no method or attribute {name!r}.")
    return layer
