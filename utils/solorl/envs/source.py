"""From the environment flags to one gymnasium environment."""

import importlib
import warnings
from collections.abc import Callable, Container, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from solorl.envs.contract import FACTORY, FOREIGN, HOMES, POOL
from solorl.envs.guard import Guard, KeptOpen, own_time_limit, refuse_misleading
from solorl.envs.infos import Info
from solorl.envs.insulation import Insulation
from solorl.flags.args import FORMAT_1, GIVEN, NO_ENV, Args, ResetOptions, to_stored
from solorl.flags.privacy import require_values
from solorl.flags.ranges import words_of
from solorl.flags.stored import given_names
from solorl.flags.values import decoded, encoded
from solorl.spaces.codec import FIELDS, Codec
from solorl.spaces.masks import MaskRule
from solorl.spaces.reading import Read, require_parts, too_fine_for_float32
from solorl.spaces.spaces import Spaces

PRIVILEGED = "privileged_state"  # what Playground's simulator knows and its robot does not
# Ids that gymnasium has retired, and the task that behaves like each. They train only on a backend that has them.
STAND_INS = {f"{name}-v3": f"{name}-v4" for name in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d")}


class Example(NamedTuple):
    """One environment, closed again, and what its first reset showed."""

    env: gym.Env
    spaces: Spaces
    info: Info
    masks: MaskRule
    has_time_limit: bool
    obs: Any


@dataclass(frozen=True)
class EnvSource:
    """All that it takes to build and reset the environment. An adapter's subclass adds its own flags and wrappers."""

    adapter: ClassVar[str] = ""
    env_id: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    reset_options: ResetOptions = field(default_factory=dict)
    max_episode_steps: int | None = None
    env_wrapper: Sequence[str] = ()
    action_mask: bool = True
    read_as: Sequence[str] = ()
    log_info: Sequence[str] = ()
    obs_form: str = "flat"
    """Whether an observation is one "flat" row, or has its "images" or all its parts as "fields". Or it is FORMAT_1."""
    given: Any = None
    """An environment or a function that makes one, in place of the id."""
    reference_returns: Sequence[float] = ()
    """Those that a normalised score counts as 0 and 100."""

    @staticmethod
    def of(args: Args, obs_form: str = "flat") -> "EnvSource":
        """By way of JSON, so that training gets the very values that a stored run will."""
        kind, stored = _source_type(args.env_adapter), to_stored(args)
        require_values(stored)
        flags = {f.name: decoded(stored[f.name]) for f in fields(kind) if f.name in stored}
        flags |= {"read_as": words_of(args.read_as), "obs_form": obs_form, "given": args.env}
        source = kind(**flags)
        return replace(source, **source.settled_flags())

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "EnvSource":
        return _source_type(stored["adapter"])(**{k: decoded(value) for k, value in stored.items() if k != "adapter"})

    def to_stored(self) -> dict[str, Any]:
        values = vars(self) | {"given": None if self.given is None else GIVEN, "adapter": self.adapter}
        return {name: encoded(value, name) for name, value in values.items()}

    @property
    def is_builtin(self) -> bool:
        """Whether it is gymnasium's own code or a batched simulator alone, which is known to keep to itself."""
        return not self.env_wrapper and str(self.spec().entry_point).startswith(("gymnasium.", "solorl."))

    def settled_flags(self) -> dict[str, Any]:
        """The values of flags that were left for the environment to decide."""
        return {}

    def __str__(self) -> str:
        return self.env_id

    def options_of(self, number: int) -> dict[str, Any]:
        """The reset options of a copy in training, or of an episode in evaluation."""
        options = self.reset_options
        return options[number % len(options)] if isinstance(options, list) else options

    def id_runs_code(self, imported: Container[str] = ()) -> bool:
        """Whether a model file may not choose this id. Finding out imports no module of the user's."""
        if self.given is not None or self.env_id == NO_ENV:
            return False
        if "GymV" in self.env_id or any(name.startswith("solorl_") for name in self.env_kwargs):
            return True  # their arguments name a module in turn
        if self.env_id not in gym.registry:
            from solorl.envs.lookup import is_supported, module_of

            if not is_supported(module := module_of(self.env_id)) and module not in imported:
                return True
        # envpool's arguments can name a program, as ViZDoom's vzd_path does.
        names_files = any(name.endswith(("_path", "_args", "_dir", "_file")) for name in self.env_kwargs)
        return self.spec().id == FACTORY or (self.spec().id == POOL and names_files)

    def flags_that_run_code(self) -> list[str]:
        """What a command line must name again, since a model file may not choose code to run."""
        return (["--env-id", self.env_id] if self.id_runs_code() else []) + (
            ["--env-wrapper", *self.env_wrapper] if self.env_wrapper else []
        )

    def last_infos(self, info: Info) -> Sequence[Info]:
        """Where --log-info looks, given an episode's last info."""
        return [info]

    def agent_returns(self, env: gym.Env) -> dict[str, float]:
        """In the episode so far, if there are several agents."""
        return {}

    def registered(self) -> EnvSpec:
        if self.given is not None:
            from solorl.envs.given import spec_of

            return spec_of(self.given, self.env_kwargs)
        spec = gym.registry.get(STAND_INS.get(self.env_id, self.env_id))
        if spec and str(spec.entry_point).startswith("gymnasium."):
            return spec
        from solorl.envs import lookup

        return lookup.find(self.env_id, takes_games=False, kwargs=self.env_kwargs)

    def spec(self) -> EnvSpec:
        """gymnasium's recipe for the environment, or for its stand-in, with the flags applied."""
        spec = self.registered()
        kwargs, limit = spec.kwargs | self.env_kwargs, spec.max_episode_steps
        if spec.id not in (FACTORY, FOREIGN, POOL):
            limit = kwargs.pop("max_episode_steps", limit)  # gymnasium.make takes it among the kwargs
        return replace(spec, kwargs=kwargs, max_episode_steps=self.max_episode_steps or limit, disable_env_checker=True)

    def maker(self, **kwargs: Any) -> Callable[[], gym.Env]:
        """Builds the environment in any process that it is sent to."""
        spec, wrap = self.spec(), None
        if self.env_wrapper:
            from solorl.envs.wrappers import load_wrappers, wrapped

            wrap = partial(wrapped, wrappers=load_wrappers(self.env_wrapper))
        return partial(self._build, replace(spec, kwargs=spec.kwargs | kwargs), wrap)

    def make(self, render: bool = False) -> gym.Env:
        return (self.maker(render_mode="rgb_array") if render else self.maker())()

    def _build(self, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        try:
            env = _create(spec)
        except (gym.error.DependencyNotInstalled, ImportError, TypeError) as error:
            from solorl.envs.mistakes import explain_failure

            explain_failure(error, self.env_id, self.env_kwargs, spec)
            raise
        adapted = self.adapt(env, spec, wrap)
        return KeptOpen(adapted) if env is self.given else adapted

    def adapt(self, env: Any, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        """From what the id built to what backends and the evaluator step."""
        if not isinstance(env, gym.Env):
            from solorl.envs.mistakes import wrong_kind

            raise wrong_kind(self.env_id, env)
        # A wrapper may be there to turn several objectives into one reward.
        refuse_misleading(env := Guard(wrap(Guard(env, checks_reward=False))) if wrap else Guard(env))
        return self.read(env)

    def read(self, env: gym.Env) -> gym.Env:
        return read(env, self.obs_form, self.read_as)

    def default_read_as(self, env: gym.Env, obs: Any) -> list[str]:
        """The words for --read-as that an environment from `make` needs, given one or more of its observations."""
        if self.spec().id in HOMES and PRIVILEGED in getattr(env.observation_space, "spaces", ()):
            return [] if any(word.startswith(f"{PRIVILEGED}=") for word in self.read_as) else [f"{PRIVILEGED}=skip"]
        return [] if self.is_builtin else too_fine_for_float32(env.observation_space, obs, self.read_as)

    def example(self) -> Example:
        self.maker()  # imports the user's modules, which may draw random numbers, and only do so once
        with Insulation(0), closing(self.make()) as env:
            obs, info = env.reset(seed=0, options=self.options_of(0))
            codec, notes = Codec(env), getattr(env.observation_space, "solorl_notes", {"": ""})
            if self.read_as:
                require_parts(self.read_as, notes)
            is_masked = "mask" in info.get(FIELDS, ()) or codec.masks.found(obs, info)
            masks: MaskRule = "ignored" if not self.action_mask else "given" if is_masked else "absent"
            has_time_limit = bool(self.spec().max_episode_steps or own_time_limit(env))
            return Example(env, codec.spaces, info, masks, has_time_limit, obs)


def settle_env_id(args: Args) -> None:
    """A backend's own version of a task gets an id of its own, which no resume or report takes for the original's."""
    if args.env_backend == "envpool" and args.env is None:
        from solorl.envs.adapters.pools.own import id_for

        if args.resume is None or "env_id" in given_names(args):
            args.env_id = id_for(args.env_id)


def read(env: gym.Env, obs_form: str, read_as: Sequence[str]) -> gym.Env:
    """With its observation space marked for `Codec`, unless that is a plain vector or has been marked."""
    space = env.observation_space
    is_plain = isinstance(space, gym.spaces.Box) and len(space.shape) < 2 and not read_as
    if is_plain or obs_form == FORMAT_1 or hasattr(space, "solorl_details"):
        return env
    return Read(env, obs_form, read_as)


def _source_type(adapter: str) -> type[EnvSource]:
    return importlib.import_module(f"solorl.envs.adapters.{adapter}.source").Source if adapter else EnvSource


def _create(spec: EnvSpec) -> Any:
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        import mujoco

        mujoco.set_mju_user_warning(_mujoco_warning)
    if spec.id in (FACTORY, FOREIGN) and callable(spec.entry_point):
        env, limit = spec.entry_point(**deepcopy(spec.kwargs)), spec.max_episode_steps
        return gym.wrappers.TimeLimit(env, limit) if limit and isinstance(env, gym.Env) else env
    if spec.entry_point:
        return gym.make(spec)
    from solorl.envs.vector_class import VectorOfOne

    return VectorOfOne(spec)


def _mujoco_warning(message: str) -> None:
    """Replaces MuJoCo's handler, which repeats itself for every copy and leaves a log in the working directory."""
    if "is deprecated" not in message:  # those are about gymnasium's model files
        warnings.warn(f"MuJoCo: {message}", stacklevel=1)
