"""Writes and reads config.json, model.pt and checkpoint.pt from any release, and converts flags to and from JSON."""

import dataclasses
import json
import os
import warnings
import zipfile
from enum import Enum
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from solorl.args import GIVEN, AnyArgs, Args, kinds_in, plain_number
from solorl.errors import UserError, command_line, is_out_of_memory
from solorl.migrations import migrated
from solorl.system import memory_bytes, replacing

FORMAT_VERSION = 3  # each new version needs a step in migrations.py
KEYS = {
    "config": {"algorithm", "family", "run_id", "args", "script_sha256", "resumes"},
    "model": {"algorithm", "family", "is_copy", "args", "env", "spaces", "has_masks", "step", "policy", "fingerprint"},
    "checkpoint": {"step", "spaces", "random", "parts"},
}
TAGS: dict[str, Any] = {"__tuple__": tuple, "__items__": dict, "__path__": Path}


def save(path: Path, kind: str, contents: dict[str, Any]) -> None:
    contents = {"format_version": FORMAT_VERSION, "kind": kind, **contents}
    with replacing(path) as file:
        if kind == "config":
            file.write(json.dumps(contents, indent=2).encode() + b"\n")
        else:
            import torch  # imported late, as the tools only read configs

            torch.save(contents, file)


def load(path: Path, kind: str) -> dict[str, Any]:
    """Read a file that was saved as `kind`, and migrate it to the current format. No code in the file is run."""
    if not os.access(path, os.R_OK):
        raise UserError(f"Cannot read {path}: {'permission denied' if path.exists() else 'there is no such file'}.")
    try:
        contents = json.loads(path.read_bytes()) if kind == "config" else _load_tensors(path)
    except Exception as error:  # a damaged file can fail anywhere inside the reader
        if is_out_of_memory(error):
            raise UserError(
                f"{path} needs {path.stat().st_size / 1e9:,.1f} GB of memory to open, which is more than this process "
                "can get. Close other programs, raise its limit, or use a larger machine."
            ) from error
        if zipfile.is_zipfile(path) and zipfile.Path(path, "_stable_baselines3_version").exists():
            command = command_line("solorl", "import-sb3", path, "--env-id", "ID", "--out", "DIR")
            raise UserError(f"{path} is a Stable-Baselines3 model. Convert it with: {command}") from error
        detail = f" ({error})" if kind == "config" else ""
        raise UserError(f"{path} is cut short, damaged or not a solorl {kind} file{detail}.") from error
    return _current(path, kind, contents)


def _load_tensors(path: Path) -> Any:
    import torch

    if path.stat().st_size > memory_bytes():
        raise MemoryError
    with zipfile.ZipFile(path) as archive:  # torch writes checksums but never verifies them
        if archive.testzip():
            raise zipfile.BadZipFile
    with warnings.catch_warnings(action="ignore"):
        return torch.load(path, "cpu", weights_only=True)


def _current(path: Path, kind: str, contents: Any) -> dict[str, Any]:
    if not isinstance(contents, dict) or not isinstance(contents.get("format_version"), int):
        raise UserError(f"{path} is not a solorl {kind} file: another program wrote it.")
    if contents["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {contents['format_version']}, and this solorl reads up to {FORMAT_VERSION}. "
            "Upgrade solorl."
        )
    if contents.get("kind") == "checkpoint" and kind == "model":
        raise UserError(f"{path} is a checkpoint, which is for --resume. Use the model.pt in the same folder.")
    if missing := KEYS[kind] - contents.keys():
        raise UserError(f"{path} is not a complete solorl {kind} file: it lacks {', '.join(sorted(missing))}.")
    try:
        return migrated(kind, contents)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a solorl {kind} file: its contents are malformed.") from error


def to_stored(args: Args) -> dict[str, Any]:
    """Every flag, as JSON values."""
    given = {name: GIVEN for name in ("env", "eval_env") if getattr(args, name) is not None}
    return {f.name: encoded(given.get(f.name) or getattr(args, f.name), f.name) for f in dataclasses.fields(args)}


def from_stored(args_type: type[AnyArgs], stored: dict[str, Any]) -> AnyArgs:
    """Undo `to_stored`. A flag that the script has gained since takes its default; one it has lost is dropped."""
    hints = get_type_hints(args_type)
    names = [f.name for f in dataclasses.fields(args_type) if f.init and stored.get(f.name, GIVEN) != GIVEN]
    values = {name: decoded(stored[name]) for name in names}
    for name, value in values.items():
        for kind in kinds_in(hints[name]):
            kind = get_origin(kind) or kind
            if value is not None and isinstance(kind, type) and issubclass(kind, tuple | Path | Enum):
                values[name] = kind(value)
    return args_type(**values)


def encoded(value: Any, name: str, is_whole_flag: bool = True) -> Any:
    """Convert to JSON values, with TAGS for other types.

    A flag's top-level value needs no tag, as its type is known.
    """
    if is_whole_flag and isinstance(value, Enum | Path | tuple):
        value = value.value if isinstance(value, Enum) else str(value) if isinstance(value, Path) else list(value)
    if (value := plain_number(value)) is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, Enum):
        return value + 0  # converts a subclass to a plain int or float
    if isinstance(value, Path):
        return {"__path__": str(value)}
    if type(value) in (list, tuple):
        entries = [encoded(entry, name, False) for entry in value]
        return entries if isinstance(value, list) else {"__tuple__": entries}
    if isinstance(value, dict) and not hasattr(value, "__missing__"):
        pairs = [[encoded(part, name, False) for part in pair] for pair in value.items()]
        return dict(pairs) if all(type(key) is str and key not in TAGS for key, _ in pairs) else {"__items__": pairs}
    raise UserError(
        f"A run stores its arguments as JSON, which cannot hold the {type(value).__name__} in {name}. Give it as text "
        "or numbers, or from Python build the environment yourself: Args(env=lambda: ...)."
    )


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    entries = {key: decoded(entry) for key, entry in value.items()}
    return next((kind(entries[tag]) for tag, kind in TAGS.items() if entries.keys() == {tag}), entries)
