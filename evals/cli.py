"""The command line that all evaluation modules share."""

import os
import sys
from dataclasses import asdict, dataclass
from typing import Any

from solorl.args import Count, Fraction, ResetOptions, Whole, check_ranges
from solorl.cli import clean_exit, parse
from solorl.errors import UserError, command_line


@dataclass(kw_only=True)
class Flags:
    """Reload a saved model and rerun episodes. Each family's module, such as evals.ppo_eval, adds its own flags."""

    model_path: str
    """a model file, a run's folder or hf://OWNER/NAME[@REVISION]"""
    eval_episodes: Count = 10
    """episodes to play"""
    seed: Whole | None = None
    """decides the episodes; the run's own seed unless given, which repeats its final evaluation"""
    script: str | None = None
    """the copied and edited script that trained the model"""
    env_id: str | None = None
    """in place of the environment that the model was trained on"""
    env_kwargs: dict[str, Any] | None = None
    """in place of the stored arguments for the environment's constructor"""
    reset_options: ResetOptions | None = None
    """in place of the stored options for every reset; the episodes take a list's entries in turn"""
    env_wrapper: tuple[str, ...] | None = None
    """the wrappers, which run only if they are named here again; give the flag alone for none"""
    log_info: tuple[str, ...] | None = None
    """info entries to report, in place of the stored ones"""
    max_episode_steps: Count | None = None
    """in place of the stored time limit"""
    sticky_actions: Fraction | None = None
    """Atari: in place of the stored chance that a frame repeats the action before"""
    opponent: str | None = None
    """turn-based games: random, self or the path of a model, in place of the stored one"""
    capture_video: bool = False
    """record a video of the first episode, into videos/ beside the model"""
    save_dataset: str | None = None
    """record fresh episodes as a Minari dataset with this id, such as mine/hopper-v0"""
    json: bool = False
    """print one JSON object, and nothing else, on standard output"""


def main(flags_type: type[Flags] = Flags, family: str | None = None) -> None:
    with clean_exit():
        flags = parse(flags_type)
        check_ranges(flags)
        from evals.models import evaluate  # only now, as --help needs no torch
        from solorl.model import read_model

        if family and (actual := read_model(flags.model_path)["family"]) != family:
            command = command_line("python", "-m", f"evals.{actual}_eval", "--model-path", flags.model_path)
            raise UserError(f"This model is of the {actual} family, not {family}. Use: {command}")
        options = asdict(flags)
        path, as_json = options.pop("model_path"), options.pop("json")
        if not as_json:
            print(evaluate(path, **options))
            return
        # Environments print, some from C and some at exit, so the descriptor itself goes to standard error for good.
        with os.fdopen(os.dup(sys.stdout.fileno()), "w") as real_stdout:
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            print(evaluate(path, **options).to_json(), file=real_stdout)
