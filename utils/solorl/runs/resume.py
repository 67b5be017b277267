"""Continuing a run: with which arguments, and from which state."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from solorl.flags.args import BUDGET_FLAGS, FORMAT_1, GIVEN, AnyArgs, Args, to_stored
from solorl.flags.ranges import flag
from solorl.flags.stored import ADJUSTABLE, CONSENT, LOCATION, from_stored, given_names
from solorl.models.reading import load
from solorl.runs.ending import Ending
from solorl.runs.loop import OVER
from solorl.scripts.code import Code, version_of
from solorl.spaces.spaces import Spaces
from solorl.system.errors import UserError, command_line, is_out_of_memory, note
from solorl.system.seeding import seed_globals, set_random_state


def folder_to_resume(args: Args) -> Path | None:
    if args.resume is not None:
        folder = Path(args.resume)
        if not (folder / "config.json").is_file():
            raise UserError(f"--resume takes a run's folder, the one with its config.json, and {folder} is not one.")
        return folder
    if args.auto_resume and args.run_dir and (Path(args.run_dir) / "config.json").is_file():
        return Path(args.run_dir)
    return None


def stored_args(args: AnyArgs) -> AnyArgs | None:
    """The arguments of the run that `args` continues, if it continues one."""
    folder = folder_to_resume(args)
    if folder is None:
        return None
    stored = load(folder / "config.json", "config")["args"]
    for name in ("env", "eval_env"):
        if (was_given := stored.get(name) == GIVEN) != (getattr(args, name) is not None):
            how = f"train(Args(resume={str(folder)!r}, {name}=...))"
            raise UserError(
                f"This run's {name} was given in Python. Give it again: {how}"
                if was_given
                else f"This run has no {name} from Python, and resuming cannot change that. Leave {name} out."
            )
    result = from_stored(type(args), stored | {name: getattr(args, name) for name in (*LOCATION, *CONSENT)})
    vars(result).update({name: getattr(args, name) for name in stored if stored[name] == GIVEN})
    return result


def load_run(folder: Path, args: Args, code: Code) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the checkpoint of the run in `folder`. Fills `args` in, in place, with that run's values."""
    config = load(folder / "config.json", "config")
    changed = not code.is_version(version_of(config))
    is_other = code.hashes()["script_sha256"] != config["script_sha256"] and code.name != config["algorithm"]
    if is_other and code.path != (folder / "script.py").resolve():
        command = command_line("python", folder / "script.py", "--resume", folder)
        raise UserError(f"{folder} is a run of {config['algorithm']}.py, not {code.name}.py. Use that, or: {command}")
    _adopt_stored_args(args, is_format_1=config["obs_form"] == FORMAT_1)
    saved, budget_before = _load_checkpoint(folder), config["args"]["total_timesteps"]
    if args.total_timesteps < min(budget_before, saved.get("step", 0)):
        raise UserError(
            f"{folder} has taken {saved['step']:,} {args.budget_unit}s, so its budget cannot shrink to "
            f"{args.total_timesteps:,}. Give at least that many, or start a new run."
        )
    if args.total_timesteps != budget_before:
        note(
            f"Note: the budget changes from {budget_before:,} to {args.total_timesteps:,} {args.budget_unit}s. "
            "Schedules are recomputed for it."
        )
    if (
        changed
        and saved
        and (saved["step"] >= args.total_timesteps or Ending(args, saved["ending"]).reason())
        and set(saved["phases"].values()) <= {OVER}
    ):
        raise UserError(
            f"{folder} has spent its budget, and the script has changed since, so its results stay as they are. "
            f"A larger {BUDGET_FLAGS[args.budget_unit]} trains it further with the new code."
        )
    if changed:
        note("Note: the script has changed since this run last trained. It goes on with the new code.")
    return config, saved


def _load_checkpoint(folder: Path) -> dict[str, Any]:
    """Empty for a run that has saved no work, and so starts over, as if it had never been stopped."""
    if (folder / "checkpoint.pt").exists():
        saved = load(folder / "checkpoint.pt", "checkpoint")
        return saved if saved["step"] or any(saved["phases"].values()) else {}
    if (folder / "model.pt").exists() or (folder / "eval.json").exists():
        raise UserError(
            f"{folder} has lost its checkpoint.pt, and starting over would overwrite its results. A new run can start "
            "from its model, with --init-from."
        )
    return {}


def _adopt_stored_args(args: Args, is_format_1: bool) -> None:
    stored = stored_args(args)
    assert stored is not None
    given, before, asked = given_names(args), to_stored(stored), to_stored(args)
    for name in sorted(given & before.keys() - ADJUSTABLE - LOCATION):
        # Format 1 stored tuples as lists, and keys and paths as text.
        if asked[name] != before[name] and not (is_format_1 and _as_plain_json(getattr(args, name)) == before[name]):
            raise UserError(
                f"This run has {flag(name)} {before[name]}, and resuming cannot change it to {asked[name]}. "
                "Leave the flag out, or start a new run."
            )
    for field in dataclasses.fields(args):
        if field.name not in given:
            setattr(args, field.name, getattr(stored, field.name))
    args.__post_init__()


def _as_plain_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def restore(
    checkpoint: dict[str, Any], parts: dict[str, Any], kept: dict[str, Any], spaces: Spaces, folder: Path
) -> None:
    """`parts` are the latest of all that are `kept`."""
    if (trained_on := Spaces.from_stored(checkpoint["spaces"])) != spaces:
        raise UserError(f"This run trained with {trained_on}, but the environment now has {spaces}. Start a new run.")
    # Building a scheduler changes the rates of its optimiser, which may have been restored by then.
    scheduled = [part.optimizer for part in parts.values() if isinstance(part, torch.optim.lr_scheduler.LRScheduler)]
    for name, part in (
        parts | {name: part for name, part in kept.items() if any(part is s for s in scheduled)}
    ).items():
        try:
            if isinstance(part, Tensor):
                with torch.no_grad():
                    part.copy_(checkpoint["parts"][name])
            else:
                part.load_state_dict(checkpoint["parts"][name])
        except (KeyError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"The checkpoint has no {name} that fits this script. Start a new run, or resume with the script.py in "
                f"the run's folder: {command_line('python', folder / 'script.py', '--resume', folder)}"
            ) from error


def restore_randomness(checkpoint: dict[str, Any], rank: int, processes: int, seed: int) -> None:
    """With another number of processes than it had, a run goes on from `seed`."""
    if len(states := checkpoint["random"]) == processes:
        set_random_state(states[rank])
    else:
        seed_globals(seed)
