"""Redacts flags before they are uploaded.

Any string in an environment's arguments may be a secret, so all are hidden.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from solorl.args import CONSENT, LOCATION, flag, parse_wrappers
from solorl.errors import UserError, command_line, note
from solorl.formats import decoded

WITHHELD = "<withheld>"
ARGUMENTS = ("env_kwargs", "eval_env_kwargs", "reset_options")
# These say where and for whom a run was made, and nothing about how it trained.
PRIVATE = {*LOCATION, *CONSENT, "config", "ray_address", "track", "wandb_project_name", "wandb_entity", "hf_entity"}
FOLDERS = re.compile(r"(^|[:=,])[\\/]+[^\\/]+[\\/]|^(~\w*|\.\.?|[A-Za-z]:)[\\/]|^/\w")


def shareable(flags: dict[str, Any], shares_text: bool) -> dict[str, Any]:
    """Redact stored flags for the Hub and Weights & Biases."""
    flags = flags if shares_text else _without_text(flags)
    whole = ("env_id", "eval_env_id", "env_wrapper", *ARGUMENTS)
    return {name: x if name in whole else without_folders(x, name == "init_from") for name, x in flags.items()}


def without_folders(value: Any, is_path: bool = False) -> Any:
    """Reduce any local path in a flag's value, such as that of --dataset, to its last component."""
    if isinstance(value, dict):
        return {without_folders(key): without_folders(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_folders, value))
    if not isinstance(value, str) or re.match("(hf|https?)://", value):
        return value
    is_path = is_path or bool(FOLDERS.search(value)) or os.path.exists(value)  # noqa: PTH110 (Path raises if long)
    if not is_path or (name := PureWindowsPath(value).name) in ("", value):
        return value
    note(f"Note: {value} is shared as {name}.")
    return name


def _without_text(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each environment or wrapper argument that contains a string with WITHHELD."""
    shared = {name: _withheld(flags[name]) for name in ARGUMENTS if flags.get(name)}
    wrappers = parse_wrappers(flags["env_wrapper"])
    shared["env_wrapper"] = [name + (json.dumps(_withheld(kwargs)) if kwargs else "") for name, kwargs in wrappers]
    return {**flags, **shared}


def _withheld(arguments: Any) -> Any:
    if isinstance(arguments, list):  # reset options for each environment
        return list(map(_withheld, arguments))
    if not all(isinstance(name, str) and name.isidentifier() for name in decoded(arguments)):
        return {WITHHELD: WITHHELD}  # these keys are data, and not the names of arguments
    return {name: WITHHELD if _has_text(decoded(value)) else value for name, value in arguments.items()}


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_text, value.items() if isinstance(value, dict) else value))
    return not isinstance(value, int | float | None)


def completed(stored: Any, given: Any) -> Any:
    """Given arguments replace the stored ones. If some stored ones were withheld, the two are merged instead."""
    fills_in = isinstance(stored, dict) and isinstance(given, dict) and WITHHELD in stored.values()
    return {name: value for name, value in stored.items() if name != WITHHELD} | given if fills_in else given


def require_values(flags: Mapping[str, Any]) -> None:
    """If any arguments were withheld, raise an error that lists the flags to supply."""
    words = []
    for name in ARGUMENTS:
        if isinstance(value := flags.get(name), dict) and WITHHELD in value.values():
            words += [flag(name), json.dumps({key: WITHHELD for key in value if value[key] == WITHHELD})]
        elif isinstance(value, list) and any(WITHHELD in options.values() for options in value):
            words += [flag(name), json.dumps(value)]
    if any(WITHHELD in word for word in flags["env_wrapper"]):
        words += ["--env-wrapper", *flags["env_wrapper"]]
    if words:
        raise UserError(
            f"The model was shared without the text in its environment's arguments. Give your own for each {WITHHELD}: "
            + command_line(*words)
        )
