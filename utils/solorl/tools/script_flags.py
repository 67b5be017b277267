"""Asking a script which flags it has, so that a mistake shows before any run starts."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import cache

from solorl.flags.args import Args
from solorl.flags.ranges import flag
from solorl.system.errors import UserError, near_match
from solorl.tools.jobs import Algo

SHARED = set(map(flag, Args.__dataclass_fields__))


@cache
def flags_of(algo: Algo, version: bytes) -> dict[str, str]:
    """Each with the word that --help shows for its value, such as INT. Empty if the script gives no such help."""
    env = os.environ | {"COLUMNS": "500", "NO_COLOR": "1", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, *algo.program, "--help"]
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    found = re.findall(r"^[│| ] ?(?:-\w[^,\n]*, )?(--[\w.-]+) ?([A-Z]*)", done.stdout.decode(errors="replace"), re.M)
    return {name.replace("_", "-"): kind for name, kind in found} if not done.returncode else {}


def lacking(algo: Algo, names: Iterable[str]) -> list[str]:
    """Those that the script is known not to have."""
    own = sorted({name for name in names if name.startswith("--")} - SHARED)
    known = {re.sub("^--no-", "--", name) for name in flags_of(algo, algo.code.source)} if own else set()
    return [name for name in own if known and name not in known]


def no_such_flag(algo: Algo, name: str, way_out: str = "") -> UserError:
    return UserError(f"{algo.given} has no {name}.{way_out or near_match(name, flags_of(algo, algo.code.source))}")
