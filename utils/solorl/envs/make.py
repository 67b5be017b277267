"""Builds one gymnasium environment from the environment flags, for both the backends and evaluation."""

import warnings
from collections.abc import Callable, Container, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from solorl.args import GIVEN, NO_ENV, Args, ResetOptions, given_names, words_of
from solorl.envs.infos import Info
from solorl.envs.lookup import (
    BATCHED_BACKENDS,
    ENVPOOL,
    FACTORY,
    PETTINGZOO,
    explain_failure,
    is_supported,
    module_of,
    name_of,
    spec_for_id,
    spec_for_object,
)
from solorl.envs.wrappers import (
    CostInInfo,
    Guard,
    KeptOpen,
    NarrowActions,
    core_of,
    load_wrappers,
    own_time_limit,
    refuse_misleading,
    taking_six_values,
    wrapped,
)
from solorl.errors import UserError, WrongScript, note
from solorl.formats import decoded, encoded, to_stored
from solorl.integrations import integration
from solorl.masks import MaskRule
from solorl.privacy import require_values
from solorl.schema import FIELDS, Reader, Schema, schema_of
from solorl.script import advice
from solorl.seeding import ForkedRng
from solorl.spaces import Spaces

CUT_OFF = 10_000  # the episode length limit for an environment that has no time limit
ONE_COPY = "With an environment object, num_envs must be 1. For more, give a function that makes a new one."
PRIVILEGED = "privileged_state"  # MuJoCo Playground's simulator state, which a real robot cannot observe
# Ids that gymnasium has removed, and their equivalents. The old ids train only on a backend that still has them.
SUCCESSORS = {f"{name}-v3": f"{name}-v4" for name in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d")}


class EnvProbe(NamedTuple):
    """A sample environment, already closed, and the results of its first reset."""

    env: gym.Env
    schema: Schema
    info: Info
    masks: MaskRule
    has_time_limit: bool
    obs: Any

    @property
    def spaces(self) -> Spaces:
        return self.schema.spaces


@dataclass(frozen=True)
class EnvConfig:
    """Everything needed to build and reset the environment. An adapter's subclass adds its own flags and wrappers."""

    adapter: ClassVar[str] = ""
    env_id: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    reset_options: ResetOptions = field(default_factory=dict)
    max_episode_steps: int | None = None
    env_wrapper: Sequence[str] = ()
    action_mask: bool = True
    action_bounds: Sequence[float] | None = None
    read_as: Sequence[str] = ()
    log_info: Sequence[str] = ()
    obs_form: str = "flat"
    """How observations are split into fields: "flat", "images", "fields" or "raw". See `Schema`."""
    given: Any = None
    """An environment or a function that makes one, in place of the id."""
    reference_returns: Sequence[float] = ()
    """The returns that correspond to normalised scores of 0 and 100."""

    @staticmethod
    def of(args: Args, obs_form: str = "flat") -> "EnvConfig":
        """Build it from the flags by way of JSON, so that training sees exactly the values that a reloaded run will."""
        kind, stored = _config_type(args.env_adapter), to_stored(args)
        require_values(stored)
        flags = {f.name: decoded(stored[f.name]) for f in fields(kind) if f.name in stored}
        flags |= {"read_as": words_of(args.read_as), "obs_form": obs_form, "given": args.env}
        config = kind(**flags)
        return replace(config, **config.settled_flags())

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "EnvConfig":
        return _config_type(stored["adapter"])(**{k: decoded(value) for k, value in stored.items() if k != "adapter"})

    def to_stored(self) -> dict[str, Any]:
        values = vars(self) | {"given": None if self.given is None else GIVEN, "adapter": self.adapter}
        return {name: encoded(value, name) for name, value in values.items()}

    @property
    def is_builtin(self) -> bool:
        """Whether it is an unwrapped gymnasium or solorl environment, which is known to touch no global state."""
        return not self.env_wrapper and str(self.spec().entry_point).startswith(("gymnasium.", "solorl."))

    def settled_flags(self) -> dict[str, Any]:
        """The values of flags whose defaults depend on the environment."""
        return {}

    def __str__(self) -> str:
        return self.env_id

    def reading_also(self, words: Sequence[str]) -> Self:
        """A copy with more values for --read-as."""
        return replace(self, read_as=(*self.read_as, *words))

    def options_of(self, number: int) -> dict[str, Any]:
        """The reset options of sub-environment `number` in training, or of episode `number` in evaluation."""
        options = self.reset_options
        return options[number % len(options)] if isinstance(options, list) else options

    def modules(self, env: gym.Env) -> list[str]:
        """The modules that provide the id, the wrappers, and the class of `env`, which `make` has built."""
        wrappers = (wrapper.__module__ for wrapper, _ in load_wrappers(self.env_wrapper))
        names = {module_of(self.env_id) if self.given is None else "", type(core_of(env)).__module__, *wrappers}
        return sorted(names - {"", "__main__"})

    def id_runs_code(self, imported: Container[str] = ()) -> bool:
        """Whether this id can run arbitrary code, and so cannot be trusted in a model file. Imports no user module."""
        if self.given is not None or self.env_id == NO_ENV:
            return False
        if "GymV" in self.env_id or any(name.startswith("solorl_") for name in self.env_kwargs):
            return True  # their arguments can name another module
        if not is_supported(module := module_of(self.env_id)) and module not in imported:
            return True
        # envpool's arguments can name a program, as ViZDoom's vzd_path does.
        names_files = any(name.endswith(("_path", "_args", "_dir", "_file")) for name in self.env_kwargs)
        return self.spec().id == FACTORY or (self.spec().id == ENVPOOL and names_files)

    def flags_that_run_code(self) -> list[str]:
        """The flags that the user must repeat on the command line, since a model file may not choose code to run."""
        return (["--env-id", self.env_id] if self.id_runs_code() else []) + (
            ["--env-wrapper", *self.env_wrapper] if self.env_wrapper else []
        )

    def last_infos(self, info: Info) -> Sequence[Info]:
        """The infos that --log-info reads, given an episode's last info."""
        return [info]

    def agent_returns(self, env: gym.Env) -> dict[str, float]:
        """Each agent's return in the current episode. Empty for a single agent."""
        return {}

    def require_playable(self, policy: Any = None) -> None:
        """Raise before training if the final evaluation is bound to fail. `policy` is given once it exists."""

    def for_evaluation(self, env: gym.Env, policy: Any) -> gym.Env:
        """Prepare an environment from `make` for evaluating `policy`, by adding any opponents."""
        return env

    def registered(self) -> EnvSpec:
        """The registered spec, before the flags apply."""
        if self.given is not None:
            return spec_for_object(self.given, self.env_kwargs)
        spec = gym.registry.get(SUCCESSORS.get(self.env_id, self.env_id))
        if spec and str(spec.entry_point).startswith("gymnasium."):
            return spec
        return spec_for_id(self.env_id, self.env_kwargs, self.adapter)

    def spec(self) -> EnvSpec:
        """gymnasium's spec for the environment, or for its successor, with the flags applied."""
        spec = self.registered()
        kwargs, limit = spec.kwargs | self.env_kwargs, spec.max_episode_steps
        if spec.id not in (FACTORY, PETTINGZOO, ENVPOOL):
            limit = kwargs.pop("max_episode_steps", limit)  # gymnasium.make takes it among the kwargs
        return replace(spec, kwargs=kwargs, max_episode_steps=self.max_episode_steps or limit, disable_env_checker=True)

    def maker(self, **kwargs: Any) -> Callable[[], gym.Env]:
        """A function that builds the environment, and can be sent to another process."""
        spec = self.spec()
        wrap = partial(wrapped, wrappers=load_wrappers(self.env_wrapper)) if self.env_wrapper else None
        return partial(self._build, replace(spec, kwargs=spec.kwargs | kwargs), wrap)

    def make(self, render: bool = False) -> gym.Env:
        return (self.maker(render_mode="rgb_array") if render else self.maker())()

    def _build(self, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        try:
            env = _create(spec)
        except (gym.error.DependencyNotInstalled, ImportError, TypeError) as error:
            explain_failure(error, self.env_id, self.env_kwargs, spec)
            raise
        adapted = self.adapt(env, spec, wrap)
        return KeptOpen(adapted) if env is self.given else adapted

    def adapt(self, env: Any, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        """Wrap the newly built environment into the one that backends and the evaluator step."""
        if not isinstance(env, gym.Env):
            raise wrong_kind(self.env_id, env)
        refuse_misleading(env := wrap(Guard(env)) if wrap else env)
        env = NarrowActions(env, *self.action_bounds) if self.action_bounds else env
        return Guard(env, self.schema_for(env))

    def schema_for(self, env: gym.Env) -> Schema:
        return schema_of(env, self.obs_form, self.read_as)

    def default_read_as(self, env: gym.Env, obs: Any) -> list[str]:
        """The --read-as values to add automatically for an environment from `make`, given sample observations."""
        if self.spec().id in BATCHED_BACKENDS and PRIVILEGED in getattr(env.observation_space, "spaces", ()):
            return [] if any(word.startswith(f"{PRIVILEGED}=") for word in self.read_as) else [f"{PRIVILEGED}=skip"]
        return [] if self.is_builtin else schema_of(env).words_needed(obs, self.read_as)

    def example(self) -> EnvProbe:
        self.maker()  # import the user's modules outside ForkedRng, as they may draw random numbers on first import
        with ForkedRng(0), closing(self.make()) as env:
            obs, info = env.reset(seed=0, options=self.options_of(0))
            (schema := schema_of(env)).require_parts(self.read_as)
            is_masked = "mask" in info.get(FIELDS, ()) or Reader(schema, env=env).masks.found(obs, info)
            masks: MaskRule = "ignored" if not self.action_mask else "given" if is_masked else "absent"
            has_time_limit = bool(self.spec().max_episode_steps or own_time_limit(env))
            return EnvProbe(env, schema, info, masks, has_time_limit, obs)


def wrong_kind(env_id: str, env: Any) -> UserError:
    """The error for an environment that needs a script with another kind of `Args`."""
    if integration("multiagent").takes_turns(env):
        return WrongScript(f"{env_id} is turn-based. {advice('GameArgs')}")
    if integration("multiagent").is_team(env):
        return WrongScript(f"{env_id} has several agents. {advice('TeamArgs')}")
    if isinstance(env, gym.Env):
        return WrongScript(f"{env_id} has one agent. {advice('Args')}")
    return UserError(f"{env_id} gave a {type(env).__name__}, not a gymnasium or PettingZoo environment.")


def settle_env_id(args: Args, stored_backend: str = "") -> None:
    """Give envpool's version of a task its own id, so that resumes and reports do not confuse it with the original."""
    is_envpool = "envpool" in (args.env_backend, stored_backend)
    if is_envpool and args.env is None and (args.resume is None or "env_id" in given_names(args)):
        args.env_id = integration("pool_tasks").id_for(args.env_id)


def fit_args_to_env(args: Args) -> None:
    """For an `env` given in Python, set `env_id` and `num_envs` to match, unless the user has set them."""
    asked = given_names(args)
    if "env_id" not in asked:
        args.env_id = name_of(args.env)
    if not callable(args.env) and not isinstance(args.env, str) and args.num_envs > 1:
        if "num_envs" in asked:
            raise UserError(ONE_COPY)
        args.num_envs = 1
        args.__post_init__()
        if args.num_envs > 1:
            raise UserError("This script needs several environments. Give env a function that makes a new one.")
        note("Note: env is an object, so num_envs is 1. To train on several at once, pass a function that makes one.")


def _config_type(adapter: str) -> type[EnvConfig]:
    return integration(adapter).CONFIG if adapter else EnvConfig


def _create(spec: EnvSpec) -> Any:
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        import mujoco

        mujoco.set_mju_user_warning(_mujoco_warning)
    if spec.id in (FACTORY, PETTINGZOO) and callable(spec.entry_point):
        env, limit = spec.entry_point(**deepcopy(spec.kwargs)), spec.max_episode_steps
        return gym.wrappers.TimeLimit(CostInInfo(env), limit) if limit and isinstance(env, gym.Env) else env
    if spec.entry_point:
        env = gym.make(spec)
        return env if str(spec.entry_point).startswith("gymnasium.") else taking_six_values(env)
    return integration("native").VectorOfOne(spec)


def _mujoco_warning(message: str) -> None:
    """Replaces MuJoCo's handler, which repeats itself for every copy and leaves a log in the working directory."""
    if "is deprecated" not in message:  # those are about gymnasium's model files
        warnings.warn(f"MuJoCo: {message}", stacklevel=1)


def evaluation_config(config: EnvConfig, args: Args) -> EnvConfig:
    """`config` itself, or that of the held-out environment. Wrappers, reset options and the time limit carry over."""
    if all(getattr(args, name) is None for name in ("eval_env", "eval_env_id", "eval_env_kwargs")):
        return config
    given, env_id = args.eval_env, args.eval_env_id
    kwargs = decoded(encoded(args.eval_env_kwargs or {}, "eval_env_kwargs"))
    config = replace(config, reference_returns=())
    if given is None and (env_id is None or (env_id == config.env_id and config.given is None)):
        return replace(config, env_kwargs=config.env_kwargs | kwargs)
    return replace(config, given=given, env_id=env_id or f"held-out {name_of(given)}", env_kwargs=kwargs)
