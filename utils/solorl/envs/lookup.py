"""From an id that is not one of gymnasium's own to the code that builds its environment."""

import difflib
import importlib
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from solorl.envs.contract import FACTORY, FOREIGN
from solorl.system.errors import UserError, install_hint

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
    return module.partition(".")[0] in ("", "gymnasium", "ale_py", *EXTRAS)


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


def find(env_id: str, takes_games: bool, kwargs: dict[str, Any]) -> EnvSpec:
    from solorl.envs.adapters.jax import ids as jax_ids  # before the user's module, which may start JAX

    module_name = module_of(env_id)
    module = import_module(module_name) if module_name else None
    if module_name == env_id:
        if not (creator := getattr(module, "parallel_env", None) or getattr(module, "env", None)):
            raise UserError(f"The module {env_id} has no parallel_env or env. Name what to build, as in {env_id}:Maze.")
        return EnvSpec(FOREIGN if hasattr(module, "parallel_env") else FACTORY, creator)
    name = env_id.rpartition(":")[2]
    for start, modules in FAMILIES.items():
        if name.startswith(start) and name not in gym.registry:
            for needed in modules:
                import_module(needed)
    spec = gym.registry.get(name)
    if spec and (module or not str(spec.entry_point).startswith("ale_py.")):
        return spec

    from solorl.envs.adapters.pixels import atari
    from solorl.envs.adapters.pools import single
    from solorl.envs.adapters.teams import parallel

    if spec := jax_ids.find(name, module_name, kwargs) or single.find(name):
        return spec
    if spec := None if module else atari.find(name, takes_games):
        return spec
    teams = parallel.registry(name)
    if creator := teams.get(name) or teams.get("-v".join(name.rsplit("_v", 1))):
        return EnvSpec(FOREIGN, creator)
    if callable(creator := getattr(module, name, None)):
        return EnvSpec(FACTORY, creator)
    raise UserError(f"There is no environment {name}. {_advice(name, module_name, [*gym.registry, *teams])}")


def _advice(name: str, module: str, ids: list[str]) -> str:
    known = {known.lower(): known for known in ids}
    near = [known[match] for match in difflib.get_close_matches(name.lower(), known)]
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    if not module:
        return hint + f"Your own needs its module in front, as in my_envs:Maze-v0, and envpool's is envpool/{name}."
    if "gym" in sys.modules:
        return f"{module} imports the old gym. Write `import gymnasium as gym`, and follow gymnasium's API."
    return f"{hint}Importing {module} did not register it, and it has no class or function of that name."
