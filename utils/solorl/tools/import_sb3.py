"""solorl import-sb3: a Stable-Baselines3 model as one of ours."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from solorl.args import Count
from solorl.errors import UserError, note


@dataclass(kw_only=True)
class Flags:
    """Convert a model of PPO, A2C, DQN, SAC, TD3 or DDPG. Its files are pickles, and loading them runs their code."""

    model: tyro.conf.Positional[Path]
    """the .zip that model.save wrote"""
    env_id: str
    """the environment that it was trained on"""
    out: Path
    """the folder for model.pt"""
    vecnormalize: str | None = None
    """the file that VecNormalize.save wrote, if it was trained with one; none if only rewards were normalised"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment's constructor"""
    env_wrapper: tuple[str, ...] = ()
    """wrappers as module:Class, innermost first, each followed by any arguments as JSON"""
    max_episode_steps: Count | None = None
    """a time limit, in place of the registered one"""


def main(flags: Flags) -> int:
    if any((flags.out / name).exists() for name in ("model.pt", "config.json")) or flags.out.is_file():
        raise UserError(f"{flags.out} is taken. Choose another --out.")
    from solorl.integrations.sb3 import read  # only now, as --help needs no torch
    from solorl.tools.conversion import convert

    note("Note: the files of Stable-Baselines3 run code when they are loaded. Import only those that you trust.")
    of_env = {name: getattr(flags, name) for name in ("env_id", "env_kwargs", "env_wrapper", "max_episode_steps")}
    path = (
        flags.model if flags.model.is_file() or flags.model.suffix == ".zip" else Path(f"{flags.model}.zip")
    )  # as it saves
    print(convert(read(path, flags.vecnormalize), of_env, flags.out / "model.pt"))
    return 0
