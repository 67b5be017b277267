"""From the environment flags to one gymnasium environment."""

import difflib
import importlib
import inspect
import os
import re
import sys
import warnings
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from solorl.errors import UserError, install_hint
from solorl.seeding import Stream, derive_seed

# Ids that only envpool still has, and the gymnasium task that behaves like each.
STAND_INS = {f"{name}-v3": f"{name}-v4" for name in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d")}

OLD_API = (
    "The environment does not follow gymnasium's API: reset(seed=..., options=...) must return (obs, info), "
    "and step(action) must return (obs, reward, terminated, truncated, info)."
)


@dataclass(frozen=True)
class EnvSource:
    """All that it takes to build and reset the environment."""

    env_id: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    reset_options: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None

    @property
    def module(self) -> str:
        return self.env_id.rpartition(":")[0]

    def spec(self) -> EnvSpec:
        """gymnasium's recipe for the environment, or for its stand-in, with the flags applied."""
        if self.module:
            _import_env_module(self.module)
        name = STAND_INS.get(self.env_id, self.env_id.rpartition(":")[2])
        if name not in gym.registry:
            known = {known.lower(): known for known in gym.registry}
            near = [known[match] for match in difflib.get_close_matches(name.lower(), known)]
            hint = f"Did you mean {' or '.join(near)}? " if near else ""
            where = (
                f"Importing {self.module} did not register it."
                if self.module
                else "Your own needs its module in front, as in my_envs:Maze-v0."
            )
            raise UserError(f"There is no environment {name}. {hint}{where}")
        spec = gym.registry[name]
        kwargs = spec.kwargs | self.env_kwargs
        limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)  # gymnasium.make takes it among the kwargs
        return replace(spec, kwargs=kwargs, max_episode_steps=self.max_episode_steps or limit, disable_env_checker=True)

    def make(self, render: bool = False) -> gym.Env:
        """Build the environment, turning mistakes in the flags into messages."""
        spec = self.spec()
        try:
            return make_env(replace(spec, kwargs=spec.kwargs | {"render_mode": "rgb_array"}) if render else spec)
        except gym.error.DependencyNotInstalled as error:
            hint = install_hint("box2d") if "box2d" in str(error).lower() else str(error)
            raise UserError(f"{self.env_id} needs a package that is not installed. {hint}") from error
        except ImportError as error:
            if getattr(spec.entry_point, "__module__", "").startswith("gymnasium."):  # its stub for retired ids
                raise UserError(f"gymnasium no longer has {self.env_id}. Use a newer version of the task.") from error
            raise
        except TypeError as error:
            for name in self.env_kwargs:
                if f"unexpected keyword argument '{name}'" in str(error):
                    raise UserError(f"{self.env_id} takes no argument {name!r}. Correct --env-kwargs.") from error
            creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
            if unset := _unset_arguments(creator, spec.kwargs):
                raise UserError(f"{self.env_id} needs a value for {unset}. Give it with --env-kwargs.") from error
            if render and "unexpected keyword argument 'render_mode'" in str(error):
                raise UserError(f"{self.env_id} takes no render_mode, so --capture-video cannot film it.") from error
            raise


def make_env(spec: EnvSpec) -> gym.Env:
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        import mujoco

        mujoco.set_mju_user_warning(_mujoco_warning)
    return gym.make(spec)


def start_episode(env: gym.Env, seed: int | None, options: dict[str, Any]) -> Any:
    """Reset. A seed also reaches the spaces, which environments sample for random starts and opponents."""
    if seed is not None:
        env.observation_space.seed(derive_seed(seed, Stream.SPACES, 0))
        env.action_space.seed(derive_seed(seed, Stream.SPACES, 1))
    try:
        result = env.reset(seed=seed, options=deepcopy(options) or None)
    except TypeError as error:
        if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise UserError(OLD_API) from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UserError(OLD_API)
    return result[0]


def _unset_arguments(creator: Any, kwargs: dict[str, Any]) -> str:
    parameters = inspect.signature(creator).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return ", ".join(repr(name) for name in required if name not in kwargs)


def _mujoco_warning(message: str) -> None:
    """Replaces MuJoCo's handler, which repeats itself for every copy and leaves a log in the working directory."""
    if "is deprecated" not in message:  # those are about gymnasium's model files
        warnings.warn(f"MuJoCo: {message}", stacklevel=1)


def search_first(folder: Path) -> None:
    """Let imports find the user's modules in `folder`."""
    if os.fspath(folder) not in sys.path:
        sys.path.insert(0, os.fspath(folder))


def _import_env_module(module: str) -> None:
    parts = module.split(".")
    if not all(part.isidentifier() for part in parts) or parts[-1] in ("py", "__main__"):
        raise UserError(f"{module!r} is not a module's name. For a file envs/maze.py, write envs.maze:Name-v0.")
    search_first(Path.cwd())
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise UserError(
            f"There is no module {module} in {Path.cwd()} or the installed packages. Run from its folder."
        ) from error
