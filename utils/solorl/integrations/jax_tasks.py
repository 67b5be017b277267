"""gymnax, Brax and MuJoCo Playground, each as pure `reset` and `step` functions for a single environment.

The libraries' own wrappers are not used. Those of Brax and Playground always reset to the same initial state, lose the
final observation, and mix up truncation with termination.
"""

import dataclasses
import importlib
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from solorl.envs.infos import Info
from solorl.errors import UserError, install_hint, near_match
from solorl.spaces import as_value_of

BRAX_TIME_LIMIT = 1000  # the default of brax.envs.create
_loaded: dict[str, "Simulator"] = {}


@dataclass(frozen=True)
class Simulator:
    """One environment as pure functions. `reset` and `step` pass its entire state around as a `Position`."""

    begin: Callable[..., Any]
    """key -> (the library's state, obs)"""
    move: Callable[..., Any]
    """(key, state, action) -> (state, obs, reward, terminated, truncated, info)"""
    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int
    draw: Callable[[Any], np.ndarray] | None = None
    frame_seconds: float = 1 / 30

    def reset(self, key: jax.Array) -> tuple["Position", Any]:
        next_key, first_key, steps_key = jax.random.split(key, 3)
        state, obs = self.begin(first_key)
        # Python scalars are weakly typed, which would make the second step compile again.
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
        return Position(state, jnp.zeros((), jnp.int32), steps_key, next_key), obs

    def step(self, position: "Position", action: Any) -> tuple["Position", Any, Any, Any, Any, dict[str, Any]]:
        key, before = jax.random.fold_in(position.steps_key, position.elapsed), position.state
        state, obs, reward, terminated, truncated, info = self.move(key, _copied(before), action)
        state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype).reshape(old.shape), state, before)
        position = dataclasses.replace(position, state=state, elapsed=position.elapsed + 1)
        done = (jnp.asarray(one, bool).reshape(()) for one in (terminated, truncated))
        return position, obs, jnp.asarray(reward, jnp.float32).reshape(()), next(done), next(done), info

    @cached_property
    def compiled(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """`reset` and `step`, compiled once for all evaluations."""
        return jax.jit(self.reset), jax.jit(self.step)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Position:
    state: Any
    elapsed: jax.Array
    steps_key: jax.Array
    next_key: jax.Array
    """The key for the next episode's reset."""


def first_key(generator: np.random.Generator) -> np.ndarray:
    return generator.integers(2**32, size=2, dtype=np.uint32)


def _copied(state: Any) -> Any:
    """Brax and Playground mutate the dicts in the state that they are given."""
    return jax.tree.map(lambda leaf: leaf, state)


def load(name: str, kwargs: dict[str, Any], device: Any = None) -> Simulator:
    """Load a simulator, on the CPU by default. It is cached, because loading and compiling take seconds or more."""
    library, _, task = name.partition("/")
    device = device or jax.devices("cpu")[0]
    if (key := repr((name, kwargs, device))) not in _loaded:
        with jax.default_device(device):
            try:
                _loaded[key] = {"gymnax": _gymnax, "brax": _brax, "playground": _playground}[library](task, **kwargs)
            except (TypeError, KeyError, ValueError) as error:
                if kwargs:
                    raise UserError(f"{name} cannot take {kwargs}. Correct --env-kwargs. {error}") from error
                raise
    return _loaded[key]


def _require(library: str, task: str, known: Collection[str]) -> None:
    if task not in known:
        raise UserError(f"{library} has no {task}.{near_match(task, known) or ' It has ' + ', '.join(known) + '.'}")


def _gymnax(task: str, /, **kwargs: Any) -> Simulator:
    """A keyword argument that names a field of the task's params sets that field. The rest go to the constructor."""
    import gymnax
    from gymnax.environments.spaces import gymnax_space_to_gym_space as converted

    _require("gymnax", task, gymnax.registered_envs)
    env, params = gymnax.make(task)
    settings = {name: kwargs.pop(name) for name in vars(params) if name in kwargs}
    env, params = gymnax.make(task, **kwargs) if kwargs else (env, params)
    for name, value in settings.items():
        if np.asarray(value).dtype.kind not in "biuf" or (name == "max_steps_in_episode" and value < 1):
            raise ValueError(f"{name} cannot be {value!r}.")
    params = params.replace(**settings)
    unlimited = params.replace(max_steps_in_episode=2**31 - 1)  # so only other causes truncate

    def move(key: jax.Array, state: Any, action: Any) -> Any:
        obs, state, reward, terminated, info = env.step_env(key, state, action, params)
        return state, obs, reward, terminated, env.is_truncated(state, unlimited), info

    spaces = converted(env.observation_space(params)), converted(env.action_space(params))
    return Simulator(lambda key: env.reset_env(key, params)[::-1], move, *spaces, int(params.max_steps_in_episode))


def _brax(task: str, /, **kwargs: Any) -> Simulator:
    import mujoco
    from brax import envs

    if mujoco.mj_version() >= 4_000_000:
        raise UserError(f"Brax does not work with MuJoCo {mujoco.mj_versionString()}. {install_hint('brax')}")
    _require("brax", task, envs._envs)
    time_limit, repeat = kwargs.pop("episode_length", BRAX_TIME_LIMIT), kwargs.pop("action_repeat", 1)
    env = envs.get_environment(task, **kwargs)
    simulator = _physics(env, time_limit, repeat)
    if not isinstance(env, envs.PipelineEnv):
        return simulator
    return _filmed(simulator, lambda state: env.render([state.pipeline_state])[0], float(env.dt) * repeat)


def _playground(task: str, /, **kwargs: Any) -> Simulator:
    """The arguments override the task's config."""
    from mujoco_playground import dm_control_suite, locomotion, manipulation, registry

    _require("playground", task, dm_control_suite.ALL_ENVS + locomotion.ALL_ENVS + manipulation.ALL_ENVS)
    config = registry.get_default_config(task).lock()
    # The default, Warp, keeps contacts outside the per-environment state, and is 15 times slower on a CPU.
    config.update_from_flattened_dict(({"impl": "jax"} if "impl" in config else {}) | kwargs)
    env = registry.load(task, config)
    simulator = _ending_on_nan(_physics(env, config.episode_length, config.action_repeat))
    return _filmed(simulator, lambda state: env.render([state])[0], env.dt * config.action_repeat)


def _ending_on_nan(simulator: Simulator) -> Simulator:
    """Playground terminates when the physics diverges. Replace those NaNs with the last observation and 0 reward."""

    def move(key: jax.Array, before: Any, action: jax.Array) -> Any:
        state, obs, reward, terminated, *rest = simulator.move(key, _copied(before), action)

        def mended(new: jax.Array, old: Any) -> jax.Array:
            return jnp.where(jnp.logical_and(terminated, ~jnp.isfinite(new)), old, new)

        return state, jax.tree.map(mended, obs, before.obs), mended(reward, 0), terminated, *rest

    return dataclasses.replace(simulator, move=move)


def _filmed(simulator: Simulator, draw: Callable[[Any], np.ndarray], frame_seconds: float) -> Simulator:
    return dataclasses.replace(simulator, draw=draw, frame_seconds=frame_seconds)


def _physics(env: Any, time_limit: int, repeat: int) -> Simulator:
    """Adapt Brax or Playground, whose states hold `obs`, `reward`, `done` and `metrics`. Actions are in [-1, 1]."""

    # GPUs default to TF32 matmuls, whose three significant digits make the physics drift.
    in_float32 = partial(jax.default_matmul_precision, jax.config.jax_default_matmul_precision or "highest")

    @in_float32()
    def begin(key: jax.Array) -> Any:
        return (state := env.reset(key)), state.obs

    @in_float32()
    def move(_: jax.Array, state: Any, action: jax.Array) -> Any:
        state = env.step(state, action)
        for _repetition in range(repeat - 1):
            later = env.step(_copied(state), action)
            later = later.replace(reward=state.reward + later.reward)
            state = jax.tree.map(jax.tree_util.Partial(jnp.where, state.done), state, later)
        return state, state.obs, state.reward, state.done, False, state.metrics

    def space_of(obs: Any) -> gym.Space:
        if hasattr(obs, "shape"):
            return gym.spaces.Box(-np.inf, np.inf, obs.shape)
        return gym.spaces.Dict({name: space_of(part) for name, part in obs.items()})

    observations = space_of(jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs)
    return Simulator(begin, move, observations, gym.spaces.Box(-1, 1, (env.action_size,)), -(-time_limit // repeat))


class JaxEnv(gym.Env):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, solorl_id: str, solorl_module: str = "", render_mode: str | None = None, **kwargs: Any) -> None:
        if solorl_module:  # a worker process has not imported it yet
            importlib.import_module(solorl_module)
        self.name_and_kwargs, self.render_mode = (solorl_id, kwargs), render_mode
        self._simulator = simulator = load(*self.name_and_kwargs)
        self.observation_space, self.action_space = deepcopy((simulator.observation_space, simulator.action_space))
        self.metadata = {"render_modes": ["rgb_array"] if simulator.draw else []}
        self.metadata["render_fps"] = 1 / simulator.frame_seconds
        self._position: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if options:
            raise UserError(f"{self.name_and_kwargs[0]} takes no --reset-options.")
        super().reset(seed=seed)
        key = self._position.next_key if seed is None and self._position else first_key(self.np_random)
        self._position, obs = self._simulator.compiled[0](jax.device_put(key, jax.devices("cpu")[0]))
        return as_value_of(self.observation_space, obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        action = as_value_of(self.action_space, action)
        self._position, obs, reward, terminated, truncated, info = self._simulator.compiled[1](self._position, action)
        info = jax.tree.map(np.array, info)
        return as_value_of(self.observation_space, obs), float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return self._simulator.draw(self._position.state) if self._simulator.draw and self.render_mode else None
