"""The package's exceptions, and helpers for writing messages to the user."""

import difflib
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType, SimpleNamespace

from tqdm import tqdm

CALLER = SimpleNamespace(is_a_command=False)  # False when called from Python code or a notebook
VALUE = r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?|cpu|cuda|mps|sync|async|envpool|native|ray|jax|fp32|bf16"
FLAG = rf"(?<![^\s(])--(?P<no>no-)?(?P<name>[a-z][a-z\d-]*)(?P<values>(?: (?:{VALUE})(?![\w%/-]))*)"
COMMAND_OR_FLAG = re.compile(rf"\b(?:python|pip|solorl) .*|{FLAG}")


class UserError(Exception):
    """A mistake in the user's flags, files or environment. The message names the cause and the fix."""

    def __str__(self) -> str:
        return in_callers_words(super().__str__())


class WrongScript(UserError):
    """The environment needs a script with another kind of `Args`."""


class NonFiniteError(Exception):
    """Raised when a NaN or an infinity appears. The message says where."""


class WorkerDied(RuntimeError):
    """An environment called sys.exit, or its process died. The training state is consistent, so the run saves first."""


class CannotWrite(OSError):
    """A file could not be written, as on a full disk."""

    outcome = ""
    """A sentence that tells the user which files were saved despite the failure."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}. {self.outcome}".rstrip()


class Interrupted(KeyboardInterrupt):
    """A signal asked the run to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


def note(message: str) -> None:
    """Print to standard error without breaking the progress bar."""
    tqdm.write(in_callers_words(message), file=sys.stderr)


def in_callers_words(message: str) -> str:
    """Rewrite the --flags in a message as keyword arguments, if the caller is Python. Shell commands are left alone."""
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
    """Format a score with `decimals` decimals, or with three significant digits if it is too small for that."""
    return f"{score:.{decimals}f}" if abs(score) >= 10 ** (2 - decimals) or not score else f"{score:#.3g}"


def command_line(*words: object) -> str:
    """Quote `words` for this platform's shell."""
    return " ".join(map(quote_for_cmd if os.name == "nt" else shlex.quote, map(str, words)))


def quote_for_cmd(word: str) -> str:
    """Quote for Windows' Command Prompt, which has no backslash escapes and expands %NAME% even within quotes."""
    if re.fullmatch(r"[\w.:/\\=+@-]+", word):
        return word
    doubled = re.sub(r'(\\+)(?="|%|\Z)', r"\1\1", word)
    # Quoting each % turns %NAME% into a name that no variable has.
    return '"' + doubled.replace('"', '""').replace("%", '"%"') + '"'


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed. torch's CPU allocator raises a plain RuntimeError, so this checks the text."""
    signs = "DefaultCPUAllocator|out of memory|bad_alloc|size calculation overflowed"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(re.search(signs, str(error))))


def near_match(name: str, known: Iterable[str]) -> str:
    """A " Did you mean ...?" to append to a message, or "" if no known name is close."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1))


def install_hint(extra: str) -> str:
    return f'In the solorl checkout, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{needed_by} needs {module}, which is not installed. {install_hint(extra)}") from error
