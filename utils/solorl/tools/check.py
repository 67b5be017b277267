"""solorl check: the findings on an environment, its speed, and a command that trains on it."""

from dataclasses import dataclass, field
from typing import Any

from solorl.args import Count, ResetOptions, Whole
from solorl.configs import by_flag


@dataclass(kw_only=True)
class Flags:
    """Play random episodes, and report what would break or mislead training. The status is 1 if there is a problem.

    It takes a script's other flags too, such as --config, and passes them on to the command that it prints.
    """

    env_id: str
    """a gymnasium or PettingZoo id, module:Name-v0, module:function, or a PettingZoo module"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment's constructor"""
    reset_options: ResetOptions = field(default_factory=dict)
    """options for every reset, or a list with an entry for each environment"""
    env_wrapper: tuple[str, ...] = ()
    """wrappers as module:Class, innermost first, each followed by any arguments as JSON"""
    max_episode_steps: Count | None = None
    """a time limit, in place of the registered one"""
    action_mask: bool = True
    """honour the environment's action masks, if it gives any"""
    episodes: Count = 10
    """random episodes to play, as far as 20,000 steps and 20 seconds allow"""
    seed: Whole = 1
    """the seed of the random episodes"""


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """The words for `Flags`, and those for the script."""
    own = [
        word for name, group in by_flag(words) if name in {*Flags.__dataclass_fields__, "help", "h"} for word in group
    ]
    # A file of flags may name the environment.
    stand_in = ["--env-id", ""] if "config" in dict(by_flag(words)) else []
    return stand_in + own, [word for name, group in by_flag(words) if name != "episodes" for word in group]


def main(flags: Flags, words: list[str]) -> int:
    from solorl.tools.advice import check_command  # only now, as --help needs no torch

    return int(bool(check_command(words, flags.episodes).problems))
