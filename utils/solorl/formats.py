"""Writing and reading config.json, model.pt and checkpoint.pt, whichever release wrote them."""

import json
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

from solorl.errors import UserError, is_out_of_memory
from solorl.migrations import migrated
from solorl.system import memory_bytes, replacing

FORMAT_VERSION = 3  # a new one comes with a step in migrations.py
KEYS = {
    "config": {"algorithm", "family", "run_id", "args", "script_sha256", "resumes"},
    "model": {"algorithm", "family", "is_copy", "args", "env", "spaces", "has_masks", "step", "policy", "fingerprint"},
    "checkpoint": {"step", "spaces", "random", "parts"},
}


def save(path: Path, kind: str, contents: dict[str, Any]) -> None:
    contents = {"format_version": FORMAT_VERSION, "kind": kind, **contents}
    with replacing(path) as file:
        if kind == "config":
            file.write(json.dumps(contents, indent=2).encode() + b"\n")
        else:
            import torch  # not for a config, which is all that the tools read

            torch.save(contents, file)


def load(path: Path, kind: str) -> dict[str, Any]:
    """Read a file that was saved as `kind`, in today's format. No code in it runs."""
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
        detail = f" ({error})" if kind == "config" else ""
        raise UserError(f"{path} is cut short, damaged or not a solorl {kind} file{detail}.") from error
    return _current(path, kind, contents)


def _load_tensors(path: Path) -> Any:
    import torch

    if path.stat().st_size > memory_bytes():
        raise MemoryError
    with zipfile.ZipFile(path) as archive:  # torch writes checksums, and does not read them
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
        raise UserError(f"{path} is a checkpoint, which is for --resume. Name the model.pt beside it.")
    if missing := KEYS[kind] - contents.keys():
        raise UserError(f"{path} is not a whole solorl {kind} file: it lacks {', '.join(sorted(missing))}.")
    try:
        return migrated(kind, contents)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a solorl {kind} file: its parts are not in their form.") from error
