"""A training run that a tool launches: its script, command line, folder and status."""

import difflib
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

from solorl.args import ADJUSTABLE, BUDGET, Args, flag
from solorl.cli import DESCRIBE
from solorl.configs import Recipient, by_flag, with_configs
from solorl.errors import UserError, near_match
from solorl.formats import load
from solorl.provenance import Code, shipped_scripts, version_of
from solorl.system import write_bytes

SET_BY_THE_TOOL = ("--env-id", "--seed", "--run-dir", "--resume", "--auto-resume", "--help", "--h")  # the last is -h
LONGEST_NAME, MOST_SEEDS = 60, 10_000
SHARED = set(map(flag, Args.__dataclass_fields__))


@dataclass(frozen=True)
class Algo:
    given: str
    program: tuple[str, ...]
    """The arguments that follow `python`."""
    code: Code = field(compare=False)

    @classmethod
    def named(cls, given: str) -> Self:
        """One of solorl's scripts by its name, or any script by its path."""
        shipped = shipped_scripts()
        if not (path := shipped.get(given, Path(given))).is_file():
            near = difflib.get_close_matches(path.stem, shipped)
            hint = f"Did you mean {' or '.join(near)}?" if near else f"solorl's own are: {', '.join(sorted(shipped))}."
            raise UserError(f"There is no script {given}. {hint}")
        program = ("-m", f"algos.{given}") if given in shipped else (given,)
        return cls(given, program, Code.at(path))


def flag_names(words: Sequence[str]) -> set[str]:
    """Both forms of a switch count as the same flag."""
    return {flag(name) for name, (first, *_) in by_flag([*words]) if first.startswith("-")}


def spelt_out(words: list[str], settings: Sequence[str], algo: Algo, env_id: str) -> list[str]:
    """Expand any --config into its flags, so that the run's record shows when the file has changed."""
    check_passed_on(words)
    if "--config" not in flag_names(words):
        return words
    known = dict.fromkeys(name[2:].replace("-", "_") for name in flags_of(algo))
    recipient = Recipient(known or None, _describe(algo, algo.code.source, ()).get("sb3", ""), env_id)
    return with_configs(words, recipient, [*SET_BY_THE_TOOL, *(flag(own.partition("=")[0]) for own in settings)])


def check_passed_on(words: Sequence[str]) -> None:
    if taken := sorted(flag_names(words) & set(SET_BY_THE_TOOL)):
        raise UserError(f"{taken[0]} cannot be passed on to the script: each run gets its own. See --help.")


def split_setting(setting: str, example: str) -> tuple[str, str]:
    """Split learning-rate=VALUES into the flag and the values."""
    name, _, values = setting.partition("=")
    if not (values and re.fullmatch(r"[a-zA-Z][\w-]*", name)):
        raise UserError(f"Expected a flag's name and its values, such as {example}, not {setting}")
    check_passed_on([flag(name)])
    return flag(name), values


def listed_values(values: str) -> list[str]:
    """Parse a,b,c, or a JSON list for values that contain commas."""
    try:
        listed = json.loads(values) if values.startswith("[") else [value for value in values.split(",") if value]
    except json.JSONDecodeError as error:
        raise UserError(f"{values} starts like a JSON list, but is not valid JSON ({error}).") from error
    if not listed:
        raise UserError(f"Expected at least one value after the = sign, not {values}")
    return [value if isinstance(value, str) else json.dumps(value) for value in listed]


def listed_seeds(given: Iterable[int | str]) -> list[int]:
    seeds: list[int] = []
    for word in given:
        found = re.fullmatch(r"(\d+)(?:-(\d+))?", str(word))
        if not (found and 0 <= int(found[2] or found[1]) - int(found[1]) < MOST_SEEDS):
            raise UserError(f"--seeds takes whole numbers, and ranges such as 1-10 of up to {MOST_SEEDS:,}, not {word}")
        seeds += range(int(found[1]), int(found[2] or found[1]) + 1)
    return seeds


def as_words(settings: dict[str, str]) -> list[str]:
    """A value with spaces becomes several arguments, unless it is a JSON object."""
    return [word for name, value in settings.items() for word in (name, *([value] if "{" in value else value.split()))]


def folder_name(*parts: object) -> str:
    """Make a name that is valid on every OS. An altered part gets a hash, so that different runs never share a name."""

    def safe(part: str) -> str:
        name = re.sub(r"[^\w.=+-]", "-", part)[:LONGEST_NAME]
        return name if name == part else f"{name}-{hashlib.sha256(part.encode()).hexdigest()[:6]}"

    return "__".join(safe(str(part)) for part in parts)


@dataclass(frozen=True)
class Job:
    """One run. logs/, next to its folder, holds its output and a record of its flags and whether it finished."""

    algo: Algo
    env_id: str
    seed: int
    flags: tuple[str, ...]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.log"

    @property
    def has_started(self) -> bool:
        return (self.folder / "config.json").exists()

    def words(self) -> list[str]:
        own = ["--env-id", self.env_id, "--seed", str(self.seed), "--run-dir", str(self.folder), "--auto-resume"]
        return [*self.algo.program, *own, *self.flags]

    def _record(self) -> dict:
        path = self.log.with_suffix(".json")
        with suppress(FileNotFoundError, ValueError):  # with no record the run is resumed, which checks its flags
            if self.has_started:
                return json.loads(path.read_bytes())
        return {"flags": [], "finished": False}

    def write_record(self, finished: bool) -> None:
        write_bytes(self.log.with_suffix(".json"), json.dumps({"flags": self.flags, "finished": finished}).encode())

    def is_finished(self) -> bool:
        return self._record() == {"flags": list(self.flags), "finished": True} and not self.missing_result()

    def missing_result(self) -> str:
        """Return the name of a missing file that a finished run should have, or "". Resuming writes it again."""
        try:
            args = load(self.folder / "config.json", "config")["args"]
        except UserError:
            return "config.json"
        if args.get("save_model", True) and not (self.folder / "model.pt").is_file():
            return "model.pt"
        return "eval.json" if args.get("eval_episodes") and self.mean_return() is None else ""

    def mean_return(self) -> float | None:
        try:
            return float(json.loads((self.folder / "eval.json").read_bytes())["mean"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def dropped_flags(self) -> list[str]:
        """List flags that were given before and are now omitted. Resuming would silently keep their old values."""
        harmless = set(map(flag, ADJUSTABLE - BUDGET))
        return sorted(flag_names(self._record()["flags"]) - flag_names(self.flags) - harmless)

    def script_has_changed(self) -> bool:
        config = self.folder / "config.json"
        return self.has_started and not self.algo.code.is_version(version_of(load(config, "config")))

    def last_lines(self, start: int = 0) -> list[str]:
        with self.log.open("rb") as file:
            file.seek(max(start, self.log.stat().st_size - 4000))
            return file.read().decode(errors="replace").splitlines()


@cache
def _describe(algo: Algo, version: bytes, words: tuple[str, ...]) -> dict[str, Any]:
    """Ask the script about its flags, through `solorl.main`. A script that does not use it gives an empty answer."""
    command, env = [sys.executable, *algo.program, "--help"], os.environ | {DESCRIBE: json.dumps(words)}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        return {"kinds": {}, "mistake": ""}


def flags_of(algo: Algo) -> dict[str, str]:
    """Map each of a script's flags to "INT", "FLOAT" or "", by the type that it takes."""
    return _describe(algo, algo.code.source, ())["kinds"]


def mistake_in(algo: Algo, words: tuple[str, ...]) -> str:
    """Return the script's error for these flags, or "". Such an error does not depend on the environment or seed."""
    return _describe(algo, algo.code.source, words)["mistake"]


def lacking(algo: Algo, names: Iterable[str]) -> list[str]:
    """Return the flags in `names` that the script is known not to have."""
    own = sorted({name for name in names if name.startswith("--")} - SHARED)
    known = flags_of(algo) if own else {}
    return [name for name in own if known and name.partition(".")[0] not in known]


def no_such_flag(algo: Algo, name: str, way_out: str = "") -> UserError:
    return UserError(f"{algo.given} has no {name}.{way_out or near_match(name, flags_of(algo))}")
