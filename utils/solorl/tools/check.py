"""solorl check: find problems in an environment, measure its speed, and suggest a training command."""

from dataclasses import dataclass, field
from typing import Any

from solorl.args import Count, ResetOptions, Whole
from solorl.configs import by_flag


@dataclass(kw_only=True)
class Flags:
    """Play random episodes, and report anything that would break or mislead training.

    Then time each backend, and suggest a script and a command. Exits with status 1 if it finds a problem. It also
    accepts a script's other flags, such as --config or --total-timesteps, and includes them in the suggested command.
    """

    env_id: str
    """a gymnasium or PettingZoo id, module:Name-v0, module:function, or a PettingZoo module"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment's constructor"""
    reset_options: ResetOptions = field(default_factory=dict)
    """options for every reset, or a list with one entry per environment"""
    env_wrapper: tuple[str, ...] = ()
    """wrappers as module:Class, innermost first, each followed by any arguments as JSON"""
    max_episode_steps: Count | None = None
    """time limit in steps; it replaces the registered one"""
    action_mask: bool = True
    """use the environment's action masks, if it has any"""
    episodes: Count = 10
    """number of random episodes to play; it stops early after about 20,000 steps or 20 seconds"""
    seed: Whole = 1
    """seed of the random episodes"""


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Split the arguments into those for `Flags` and those for the script."""
    own = [
        word for name, group in by_flag(words) if name in {*Flags.__dataclass_fields__, "help", "h"} for word in group
    ]
    # A config file may name the environment, so --env-id is then optional.
    placeholder = ["--env-id", ""] if "config" in dict(by_flag(words)) else []
    return placeholder + own, [word for name, group in by_flag(words) if name != "episodes" for word in group]


def main(flags: Flags, words: list[str]) -> int:
    from solorl.tools.advice import check_command  # imported late, so that --help does not load torch

    return int(bool(check_command(words, flags.episodes).problems))
