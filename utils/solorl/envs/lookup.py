"""From an id, or from what was given in Python, to gymnasium's spec for building the environment."""

import difflib
import dis
import importlib
import inspect
import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from solorl.errors import UserError, install_hint
from solorl.integrations import FINDERS, integration

# The ids of specs that gymnasium.make has no part in: any class or function, and what another library has registered.
FACTORY, PETTINGZOO = "solorl/Factory", "solorl/Foreign"
# The ids of specs for one copy of a batched simulator, and the backend that steps many.
JAX, ENVPOOL = "solorl/Jax", "solorl/Pool"
BATCHED_BACKENDS = {JAX: "jax", ENVPOOL: "envpool"}
EXTRAS = {"pettingzoo": "multiagent", "mpe2": "multiagent", "minigrid": "minigrid", "shimmy": "dm-control"}
EXTRAS |= {"dm_control": "dm-control", "gymnasium_robotics": "robotics"}
# The modules to import for a family of ids, which then need no module in front.
FAMILIES = {"MiniGrid-": ["minigrid"], "BabyAI-": ["minigrid"], "dm_control/": ["dm_control", "shimmy"]}


def module_of(env_id: str) -> str:
    """The module that the id has imported: what stands before its colon, or all of it if it names a module."""
    if ":" in env_id or env_id in gym.registry or not all(part.isidentifier() for part in env_id.split(".")):
        return env_id.rpartition(":")[0]
    is_module = "." in env_id or find_spec(env_id) or PathFinder.find_spec(env_id, [os.fspath(Path.cwd())])
    return env_id if is_module else ""


def is_supported(module: str) -> bool:
    """Whether it is part of an environment package that solorl supports, or is no module at all."""
    return module == "solorl.tasks" or module.partition(".")[0] in ("", "gymnasium", "ale_py", *EXTRAS)


def search_first(folder: Path) -> None:
    """Let imports find the user's modules in `folder`."""
    if os.fspath(folder) not in sys.path:
        sys.path.insert(0, os.fspath(folder))


def import_module(module: str) -> ModuleType:
    parts = module.split(".")
    if not all(part.isidentifier() for part in parts) or parts[-1] == "py" or "__main__" in parts:
        raise UserError(f"{module!r} is not a module's name. For a file envs/maze.py, write envs.maze:Name-v0.")
    if not (is_supported(module) or module in sys.modules):
        search_first(Path.cwd())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if extra := EXTRAS.get(error.name or ""):
            raise UserError(f"{module} needs {error.name}, which is not installed. {install_hint(extra)}") from error
        if error.name == "gym":
            raise UserError(f"{module} imports the old gym. Write `import gymnasium as gym`.") from error
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise UserError(
            f"There is no module {module} in {Path.cwd()} or the installed packages. Run from its folder."
        ) from error


def spec_for_id(env_id: str, kwargs: dict[str, Any], adapter: str) -> EnvSpec:
    """`kwargs` are for the environment, and `adapter` is the one that the script's `Args` name."""
    finders = [*map(integration, FINDERS)]  # before the user's module, which may start a library that they set up
    module_name = module_of(env_id)
    module = import_module(module_name) if module_name else None
    if module_name == env_id:
        if not (creator := getattr(module, "parallel_env", None) or getattr(module, "env", None)):
            raise UserError(f"The module {env_id} has no parallel_env or env. Name what to build, as in {env_id}:Maze.")
        return EnvSpec(PETTINGZOO if hasattr(module, "parallel_env") else FACTORY, creator)
    name = env_id.rpartition(":")[2]
    for start, modules in FAMILIES.items():
        for needed in modules if name.startswith(start) and name not in gym.registry else ():
            import_module(needed)
    if (spec := gym.registry.get(name)) and module:
        return spec
    for finder in finders:
        if found := finder.find(name, module_name, kwargs, adapter):
            return found
    if spec:
        return spec
    if callable(creator := getattr(module, name, None)):
        return EnvSpec(FACTORY, creator)
    known = [*gym.registry, *integration("multiagent").registry(name)]
    raise UserError(f"There is no environment {name}. {_advice(name, module_name, known)}")


def _advice(name: str, module: str, ids: list[str]) -> str:
    known = {known.lower(): known for known in ids}
    near = [known[match] for match in difflib.get_close_matches(name.lower(), known)]
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    if not module:
        return hint + f"Your own needs its module in front, as in my_envs:Maze-v0, and envpool's is envpool/{name}."
    if "gym" in sys.modules:
        return f"{module} imports the old gym. Write `import gymnasium as gym`, and follow gymnasium's API."
    return f"{hint}Importing {module} did not register it, and it has no class or function of that name."


def name_of(given: Any) -> str:
    if callable(given):
        return getattr(getattr(given, "func", given), "__name__", type(given).__name__).strip("<>")
    env = getattr(given, "unwrapped", given)
    return getattr(getattr(env, "spec", None), "id", None) or type(env).__name__


def spec_for_object(given: Any, env_kwargs: dict[str, Any]) -> EnvSpec:
    if isinstance(given, str):
        raise UserError(f"env takes an environment or a function that makes one. For an id, write env_id={given!r}.")
    if env_kwargs and not callable(given):
        raise UserError("env_kwargs cannot reach an environment that is already built. Give its class or a function.")
    return EnvSpec(FACTORY, _Given(given))


def accepted_kwargs(given: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's arguments that a function takes and has not bound itself."""
    if not callable(given):
        return {}
    bound = getattr(given, "keywords", {})
    return {name: value for name, value in stored.items() if takes(given, name) and name not in bound}


class _Given:
    """Builds what was given, and has its signature. A video's render mode goes only to a function that names it."""

    def __init__(self, given: Any) -> None:
        self._given = given
        with suppress(TypeError, ValueError):  # an object has none, nor has some native code
            self.__signature__ = inspect.signature(given)

    def __call__(self, **kwargs: Any) -> Any:
        if not callable(self._given):
            return self._given
        if "render_mode" not in inspect.signature(self).parameters:
            kwargs.pop("render_mode", None)
        return self._given(**kwargs)


def explain_failure(error: Exception, env_id: str, env_kwargs: dict[str, Any], spec: EnvSpec) -> None:
    """Raise a message in place of the `error` from building `spec`, unless it comes from the environment's own code."""
    if isinstance(error, gym.error.DependencyNotInstalled):
        hint = install_hint("box2d") if ".box2d." in str(spec.entry_point) else str(error)
        raise UserError(f"{env_id} needs a package that is not installed. {hint}") from error
    if isinstance(error, ImportError):
        if getattr(spec.entry_point, "__module__", "").startswith("gymnasium."):  # its stub for retired ids
            raise UserError(f"gymnasium no longer has {env_id}. Use a newer version of the task.") from error
        if spec.id == PETTINGZOO and isinstance(error, ModuleNotFoundError):
            raise UserError(f"{env_id} needs {error.name}, which is not installed.") from error
    elif mistake := _mistake_in_arguments(error, env_kwargs, spec):
        raise UserError(f"{env_id} {mistake}") from error


def creator_of(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def takes(creator: Any, name: str) -> bool:
    """Whether its signature has a place for that keyword. Native code may have none to tell by."""
    try:
        parameters = inspect.signature(creator).parameters
    except ValueError:
        return True
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _mistake_in_arguments(error: BaseException, env_kwargs: dict[str, Any], spec: EnvSpec) -> str:
    creator = creator_of(spec.entry_point or spec.vector_entry_point)
    for name in (name for name in spec.kwargs if not takes(creator, name)):
        if name in env_kwargs:
            return f"takes no argument {name!r}. Correct --env-kwargs."
        if name == "render_mode":
            return "takes no render_mode, so --capture-video cannot film it."
    if not spec.entry_point:
        return ""
    parameters = inspect.signature(creator).parameters
    required = [
        p for p in parameters.values() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if unset := ", ".join(repr(p.name) for p in required if p.name not in spec.kwargs):
        return f"needs a value for {unset}. Give it with --env-kwargs."
    if spec.id not in (FACTORY, PETTINGZOO) and isinstance(creator, type) and not issubclass(creator, gym.Env):
        return "is not a gymnasium.Env. Its class must derive from that."
    passed_on = [name for name in spec.kwargs if name not in parameters]
    if passed_on and _was_raised_by_passing_on(error):
        if "render_mode" in passed_on and not env_kwargs:
            return "takes no render_mode, so --capture-video cannot film it."
        return f"cannot take one of its arguments. Correct --env-kwargs. {error.__context__ or error}"
    return ""


def _was_raised_by_passing_on(error: BaseException) -> bool:
    """Whether a call with **kwargs was itself refused, so that no line of the function that it calls has run."""
    while isinstance(error.__context__, TypeError):  # gymnasium.make raises its own on top
        error = error.__context__
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "CALL_FUNCTION_EX"
