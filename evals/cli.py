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
    """Load a saved model and evaluate it.

    Each family's module, such as evals.ppo_eval, adds its own flags, such as --stochastic.
    """

    model_path: str
    """a model file, a run folder, or hf://OWNER/NAME[@REVISION] for the Hugging Face Hub"""
    eval_episodes: Count = 10
    """number of episodes to play"""
    seed: Whole | None = None
    """seed of the episodes; defaults to the run's seed, which reproduces its final evaluation"""
    script: str | None = None
    """path of the script that trained the model, if that was an edited copy; the file is executed"""
    env_id: str | None = None
    """evaluate on this environment instead of the stored one; its spaces must match the model's"""
    env_kwargs: dict[str, Any] | None = None
    """arguments for the environment's constructor; they replace the stored ones"""
    reset_options: ResetOptions | None = None
    """options for every reset; they replace the stored ones, and the episodes cycle through a list of them"""
    env_wrapper: tuple[str, ...] | None = None
    """wrappers as module:Class, innermost first, each followed by any arguments as JSON;
    stored wrappers run only if you list them again here; pass the flag with no value to use none"""
    log_info: tuple[str, ...] | None = None
    """info keys to report instead of the stored ones: KEY for its last step, or KEY:sum, :max, :min, :mean or :any"""
    max_episode_steps: Count | None = None
    """time limit in steps; it replaces the stored one"""
    sticky_actions: Fraction | None = None
    """Atari: probability that a frame repeats the previous action; it replaces the stored value"""
    opponent: str | None = None
    """turn-based games: random, self or the path of a model; it replaces the stored opponent"""
    capture_video: bool = False
    """record a video of the first episode, in videos/ next to the model"""
    save_dataset: str | None = None
    """record episodes as a Minari dataset with this id, such as mine/hopper-v0; they avoid the evaluation seeds"""
    json: bool = False
    """print the result as one JSON object, and send all other output to standard error"""


def main(flags_type: type[Flags] = Flags, family: str | None = None) -> None:
    with clean_exit():
        flags = parse(flags_type)
        check_ranges(flags)
        from evals.models import evaluate  # imported late, so that --help does not load torch
        from solorl.model import read_model

        if family and (actual := read_model(flags.model_path)["family"]) != family:
            command = command_line("python", "-m", f"evals.{actual}_eval", "--model-path", flags.model_path)
            raise UserError(f"This model is of the {actual} family, not {family}. Use: {command}")
        options = asdict(flags)
        path, as_json = options.pop("model_path"), options.pop("json")
        if not as_json:
            print(evaluate(path, **options))
            return
        # Environments may print from C code or at exit, so redirect the file descriptor itself, and never restore it.
        with os.fdopen(os.dup(sys.stdout.fileno()), "w") as real_stdout:
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            print(evaluate(path, **options).to_json(), file=real_stdout)
