"""The flags of a run that has been stored: reading them back, and which of them may change."""

import dataclasses
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from solorl.flags.args import GIVEN, AnyArgs, Args
from solorl.flags.ranges import ByBudget
from solorl.flags.values import decoded

LOCATION = {"resume", "auto_resume", "run_dir"}
BUDGET = {"total_timesteps", "total_updates", "stop_at_return", "patience", "max_seconds"}
CONSENT = ("upload_model", "hf_public", "share_env_kwargs")  # given for one command, and never taken from a stored run
# Flags that leave the experiment what it was. The budget is among them so that a run can be extended.
ADJUSTABLE = {
    *BUDGET,
    *("env_backend", "env_workers", "ray_address", "device", "cuda", "compile", "torch_threads"),
    *("checkpoint_seconds", "save_model", "keep_models", "eval_episodes", "eval_interval", "capture_video", "log_info"),
    *("track", "wandb_project_name", "wandb_entity", "hf_entity", *CONSENT),
}


def from_stored(args_type: type[AnyArgs], stored: dict[str, Any]) -> AnyArgs:
    """Undo `to_stored`. A flag that the script has gained since takes its default; one it has lost is dropped."""
    hints = get_type_hints(args_type)
    names = [f.name for f in dataclasses.fields(args_type) if f.init and stored.get(f.name, GIVEN) != GIVEN]
    values = {name: decoded(stored[name]) for name in names}
    for name, value in values.items():
        hint = hints[name]
        for kind in get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,):
            kind = get_origin(kind) or kind
            if value is not None and isinstance(kind, type) and issubclass(kind, tuple | Path | Enum):
                values[name] = kind(value)
    return args_type(**values)


def given_names(args: Args) -> set[str]:
    """The fields that were passed to the constructor or set afterwards."""
    defaults = type(args)()
    changed = {f.name for f in dataclasses.fields(args) if getattr(args, f.name) != getattr(defaults, f.name)}
    return {name for name in changed | vars(args)["_given"] if not isinstance(getattr(args, name), ByBudget)}
