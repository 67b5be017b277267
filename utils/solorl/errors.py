"""The ways a command ends early, and how it speaks to its user."""

import difflib
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType, SimpleNamespace

from tqdm import tqdm

CALLER = SimpleNamespace(is_a_command=False)  # else it is a program, or a notebook
VALUE = r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?|cpu|cuda|mps|sync|async|envpool|native|ray|jax|fp32|bf16"
FLAG = rf"(?<![^\s(])--(?P<no>no-)?(?P<name>[a-z][a-z\d-]*)(?P<values>(?: (?:{VALUE})(?![\w%/-]))*)"
COMMAND_OR_FLAG = re.compile(rf"\b(?:python|pip|solorl) .*|{FLAG}")


class UserError(Exception):
    """A mistake in the command or its files. The message names the cause and the fix."""

    def __str__(self) -> str:
        return in_callers_words(super().__str__())


class WrongScript(UserError):
    """The environment needs a script with another kind of `Args`."""


class NonFiniteError(Exception):
    """A NaN or an infinity turned up. The message says where."""


class WorkerDied(RuntimeError):
    """An environment has exited, or its process is gone. The training state is consistent, so the run saves first."""


class CannotWrite(OSError):
    """A file could not be written, as on a full disk."""

    outcome = ""
    """What has been saved all the same."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}. {self.outcome}".rstrip()


class Interrupted(KeyboardInterrupt):
    """A signal asked the run to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


def note(message: str) -> None:
    """Print to standard error without tearing the progress bar."""
    tqdm.write(in_callers_words(message), file=sys.stderr)


def in_callers_words(message: str) -> str:
    """Messages are written with flags. To a caller in Python they name keywords, except in a command to paste."""
    return message if CALLER.is_a_command else COMMAND_OR_FLAG.sub(_as_keyword, message)


def _as_keyword(found: re.Match[str]) -> str:
    if not found["name"]:
        return found[0]
    name, values = found["name"].replace("-", "_"), found["values"].split()
    if found["no"]:
        return f"{name}=False{found['values']}"
    typed = ", ".join(repr(value) if value[0].isalpha() else value for value in values)
    return name + (f"=({typed})" if len(values) > 1 else f"={typed}" if values else "")


def rounded(score: float, decimals: int = 2) -> str:
    """With at least three significant digits, whatever its units."""
    return f"{score:.{decimals}f}" if abs(score) >= 10 ** (2 - decimals) or not score else f"{score:#.3g}"


def command_line(*words: object) -> str:
    """Quote `words` for this platform's shell."""
    return " ".join(map(quote_for_cmd if os.name == "nt" else shlex.quote, map(str, words)))


def quote_for_cmd(word: str) -> str:
    """For the Command Prompt, which knows no backslash before a quote and expands %NAME% even within quotes."""
    if re.fullmatch(r"[\w.:/\\=+@-]+", word):
        return word
    doubled = re.sub(r'(\\+)(?="|%|\Z)', r"\1\1", word)
    # A quote on each side of a % makes a name that no variable has.
    return '"' + doubled.replace('"', '""').replace("%", '"%"') + '"'


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch's CPU allocator raises a plain RuntimeError, so only its text tells."""
    signs = "DefaultCPUAllocator|out of memory|bad_alloc|size calculation overflowed"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(re.search(signs, str(error))))


def near_match(name: str, known: Iterable[str]) -> str:
    """A sentence to add to a message, or nothing."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1))


def install_hint(extra: str) -> str:
    return f'In the solorl checkout, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{needed_by} needs {module}, which is not installed. {install_hint(extra)}") from error
