"""Writing files so that a crash cannot tear them."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from solorl.system.errors import CannotWrite

# On Windows, a file cannot be replaced or deleted while another program has it open.
SECONDS_FOR_READERS = 30 if sys.platform == "win32" else 0


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _once_free(lambda: partial.replace(path))
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save raises its own on top
        if not isinstance(cause, OSError):
            raise
        raise CannotWrite(cause.errno, cause.strerror, path) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def delete(path: Path) -> None:
    """If it is there."""
    try:
        _once_free(lambda: path.unlink(missing_ok=True))
    except OSError as error:
        raise CannotWrite(error.errno, error.strerror, path) from error


def _once_free(change: Callable[[], object]) -> None:
    deadline = time.monotonic() + SECONDS_FOR_READERS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            change()
            return
        time.sleep(0.1)
    change()
