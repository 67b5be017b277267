"""solorl import-sb3: convert a Stable-Baselines3 model to a solorl model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from solorl.args import Count
from solorl.errors import UserError, note


@dataclass(kw_only=True)
class Flags:
    """Convert a Stable-Baselines3 model of PPO, A2C, DQN, SAC, TD3 or DDPG to a solorl model.

    Its files are pickles, which run code when loaded, so import only files that you trust.
    """

    model: tyro.conf.Positional[Path]
    """the .zip file written by model.save"""
    env_id: str
    """the environment that the model was trained on"""
    out: Path
    """the folder to write model.pt in; it must not hold a model or a run yet"""
    vecnormalize: str | None = None
    """the file written by VecNormalize.save, if training used VecNormalize; pass none if it normalised only rewards"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment's constructor"""
    env_wrapper: tuple[str, ...] = ()
    """wrappers as module:Class, innermost first, each followed by any arguments as JSON"""
    max_episode_steps: Count | None = None
    """time limit in steps; it replaces the registered one"""


def main(flags: Flags) -> int:
    if any((flags.out / name).exists() for name in ("model.pt", "config.json")) or flags.out.is_file():
        raise UserError(f"{flags.out} is a file, or already holds a model or a run. Choose another --out.")
    from solorl.integrations.sb3 import read  # imported late, so that --help does not load torch
    from solorl.tools.conversion import convert

    note("Note: the files of Stable-Baselines3 run code when they are loaded. Import only those that you trust.")
    of_env = {name: getattr(flags, name) for name in ("env_id", "env_kwargs", "env_wrapper", "max_episode_steps")}
    # model.save appends .zip.
    path = flags.model if flags.model.is_file() or flags.model.suffix == ".zip" else Path(f"{flags.model}.zip")
    print(convert(read(path, flags.vecnormalize), of_env, flags.out / "model.pt"))
    return 0
