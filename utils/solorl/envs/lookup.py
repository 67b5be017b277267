"""Resolves an environment id, or an object given in Python, to a gymnasium spec."""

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

# Ids of specs that bypass gymnasium.make: a plain class or function, and another library's environment.
FACTORY, PETTINGZOO = "solorl/Factory", "solorl/Foreign"
# Ids of specs for a single copy of a batched simulator. BATCHED_BACKENDS has the backend that steps many.
JAX, ENVPOOL = "solorl/Jax", "solorl/Pool"
BATCHED_BACKENDS = {JAX: "jax", ENVPOOL: "envpool"}
EXTRAS = {"pettingzoo": "multiagent", "mpe2": "multiagent", "minigrid": "minigrid", "shimmy": "dm-control"}
EXTRAS |= {"dm_control": "dm-control", "gymnasium_robotics": "robotics"}
# Id prefixes whose modules are imported automatically, so that users need no "module:" in front.
FAMILIES = {"MiniGrid-": ["minigrid"], "BabyAI-": ["minigrid"], "dm_control/": ["dm_control", "shimmy"]}


def module_of(env_id: str) -> str:
    """The module that an id needs imported: the part before its colon, the whole id if that is a module, or ""."""
    if ":" in env_id or env_id in gym.registry or not all(part.isidentifier() for part in env_id.split(".")):
        return env_id.rpartition(":")[0]
    is_module = "." in env_id or find_spec(env_id) or PathFinder.find_spec(env_id, [os.fspath(Path.cwd())])
    return env_id if is_module else ""


def is_supported(module: str) -> bool:
    """Whether the module belongs to an environment package that solorl supports. True for "" too."""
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
            f"There is no module {module} in {Path.cwd()} or the installed packages. Run the command from the folder "
            "that contains it."
        ) from error


def spec_for_id(env_id: str, kwargs: dict[str, Any], adapter: str) -> EnvSpec:
    """Find the spec for an id. `kwargs` are the environment's, and `adapter` is the script's `Args.env_adapter`."""
    finders = [*map(integration, FINDERS)]  # first, as they configure libraries that the user's module may start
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
        return (
            hint + f"Put your environment's module first, as in my_envs:Maze-v0, or use envpool/{name} for envpool's."
        )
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
        raise UserError(
            "env_kwargs cannot apply to an environment that is already built. Pass its class or a function as env."
        )
    return EnvSpec(FACTORY, _Given(given))


def accepted_kwargs(given: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The stored keyword arguments that the factory `given` accepts and has not bound already."""
    if not callable(given):
        return {}
    bound = getattr(given, "keywords", {})
    return {name: value for name, value in stored.items() if takes(given, name) and name not in bound}


class _Given:
    """Wraps a user's environment or factory, with the factory's signature.

    It passes render_mode only if that names it.
    """

    def __init__(self, given: Any) -> None:
        self._given = given
        with suppress(TypeError, ValueError):  # instances and some native code have no signature
            self.__signature__ = inspect.signature(given)

    def __call__(self, **kwargs: Any) -> Any:
        if not callable(self._given):
            return self._given
        if "render_mode" not in inspect.signature(self).parameters:
            kwargs.pop("render_mode", None)
        return self._given(**kwargs)


def explain_failure(error: Exception, env_id: str, env_kwargs: dict[str, Any], spec: EnvSpec) -> None:
    """If building `spec` failed for a known reason, raise a UserError. Errors in the environment's own code return."""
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
    """Whether `creator` accepts the keyword `name`. Assumed so for native code that has no signature."""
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
            return "takes no render_mode, so --capture-video cannot record it. Add that argument, or drop the flag."
    if not spec.entry_point:
        return ""
    parameters = inspect.signature(creator).parameters
    required = [
        p for p in parameters.values() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if unset := ", ".join(repr(p.name) for p in required if p.name not in spec.kwargs):
        return f"needs a value for {unset}. Give it with --env-kwargs."
    if spec.id not in (FACTORY, PETTINGZOO) and isinstance(creator, type) and not issubclass(creator, gym.Env):
        return "is not a gymnasium.Env. Make its class a subclass of that."
    passed_on = [name for name in spec.kwargs if name not in parameters]
    if passed_on and _was_raised_by_passing_on(error):
        if "render_mode" in passed_on and not env_kwargs:
            return "takes no render_mode, so --capture-video cannot record it. Add that argument, or drop the flag."
        return f"cannot take one of its arguments. Correct --env-kwargs. {error.__context__ or error}"
    return ""


def _was_raised_by_passing_on(error: BaseException) -> bool:
    """Whether the error came from binding the arguments of a **kwargs call, before the called function ran."""
    while isinstance(error.__context__, TypeError):  # gymnasium.make wraps the original error
        error = error.__context__
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "CALL_FUNCTION_EX"
