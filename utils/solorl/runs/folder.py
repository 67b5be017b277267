"""Claiming a run's folder, and recording in it what is being run."""

import itertools
import platform
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from solorl.flags.args import Args
from solorl.models import formats
from solorl.scripts.code import Code, sha256
from solorl.system.errors import UserError, command_line
from solorl.system.files import write_bytes

RUN_FILES = (
    *("config.json", "script.py", "model.pt", "checkpoint.pt", "eval.json"),
    *("events.out.tfevents.*", "videos", "models/*.pt", "phases"),
)
PACKAGES = ("solorl", "torch", "gymnasium", "numpy", "envpool", "mujoco", "ale-py", "pettingzoo")


def refuse_used(folder: Path) -> None:
    if any(any(folder.glob(pattern)) for pattern in RUN_FILES):
        raise UserError(
            f"{folder} already holds a run's files. Choose another --run-dir, "
            f"or continue that run with {command_line('--resume', folder)}."
        )


@contextmanager
def claim(args: Args, algorithm: str) -> Iterator[Path]:
    """Hold a folder for a new run, and take it away again if a mistake ends the run before its first checkpoint."""
    existed = bool(args.run_dir and Path(args.run_dir).exists())
    folder = _create(args, algorithm)
    with ExitStack() as afterwards, lock(folder):  # Windows cannot delete the lock's file while it is held
        refuse_used(folder)
        try:
            yield folder
        except UserError:
            if not existed and not (folder / "checkpoint.pt").exists():
                afterwards.callback(shutil.rmtree, folder, ignore_errors=True)
            raise


def _create(args: Args, algorithm: str) -> Path:
    """Make the folder that --run-dir names, or one that no other run has."""
    try:
        if args.run_dir:
            Path(args.run_dir).mkdir(parents=True, exist_ok=True)
            return Path(args.run_dir)
        parts = (args.env_id, args.exp_name or algorithm, str(args.seed), time.strftime("%Y%m%d-%H%M%S"))
        name = "__".join(re.sub(r"[^\w-]", "-", part)[:60] for part in parts)
        Path("runs").mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            with suppress(FileExistsError):
                (folder := Path("runs", name if attempt == 1 else f"{name}-{attempt}")).mkdir()
                break
        return folder
    except OSError as error:
        raise UserError(f"Cannot create {error.filename}: {error.strerror}. Choose another --run-dir.") from error


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system lets go when the process dies, however it dies."""
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another process is training in {folder}. Stop it, or choose another --run-dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        held.release()


def record(folder: Path, code: Code, config: dict[str, Any], step: int) -> dict[str, Any]:
    """Write config.json and the code. A resume adds to the record, and keeps earlier code under its hash."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    provenance: dict[str, Any]
    provenance = {"command": command_line(*sys.orig_argv), "versions": versions, "git_commit": code.git_commit()}
    config = config | {"script_package": (code.module or "").rpartition(".")[0]}
    if "resumes" in config:
        provenance = {"resumes": [*config["resumes"], {"step": step, **provenance, **code.hashes()}]}
    config |= {"resumes": []} | provenance | code.hashes()
    formats.save(folder / "config.json", "config", config)
    sources = {"script.helper.py" if name == "script.py" else name: source for name, source in code.helpers.items()}
    for name, source in (sources | {"script.py": code.source}).items():
        if (copy := folder / name).exists() and (earlier := copy.read_bytes()) != source:
            copy.replace(copy.with_stem(f"{copy.stem}-{sha256(earlier)[:8]}"))
        if code.path:
            write_bytes(copy, source)
    return config
