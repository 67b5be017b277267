"""The Optuna study behind solorl tune: its search space, its storage, and the settings that must match to resume."""

import json
import math
import re
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from solorl.errors import UserError, note
from solorl.provenance import version_of
from solorl.tools.jobs import Algo, flag_names, listed_values, split_setting

EXAMPLE = "learning-rate=1e-4:1e-2:log, num-steps=16:256 or activation=relu,tanh"
FORMAT_VERSION = 1
OLDER_STUDIES = {"metric": None, "minimize": False}  # the values implied by studies that predate these flags


def parse_space(settings: Sequence[str], passed_on: Sequence[str], kinds: dict[str, str]) -> dict[str, Any]:
    """`kinds` says which flags take an INT or a FLOAT. For any other flag, a range written with integers is integer."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    space: dict[str, Any] = {}
    for setting in settings:
        name, values = split_setting(setting, EXAMPLE)
        if name in space or name in flag_names(passed_on):
            raise UserError(f"{name} is given twice. Give it only once, in --search.")
        if not re.match(r"[-+.]*\d[-+.\deE]*:", values):
            space[name] = CategoricalDistribution(listed_values(values))
            continue
        low, high, *scale = values.split(":")
        try:
            if scale not in ([], ["log"]) or not math.isfinite(float(low) + float(high)):
                raise ValueError("a range is LOW:HIGH or LOW:HIGH:log")
            if kinds.get(name) == "INT" or (
                kinds.get(name) != "FLOAT" and re.fullmatch(r"-?\d+:-?\d+", f"{low}:{high}")
            ):
                if float(low) % 1 or float(high) % 1:
                    raise ValueError(f"{name} takes whole numbers")
                space[name] = IntDistribution(int(float(low)), int(float(high)), log=bool(scale))
            else:
                space[name] = FloatDistribution(float(low), float(high), log=bool(scale))
        except ValueError as error:
            raise UserError(f"--search {setting}: {error}") from error
    if not space:
        raise UserError(f"--search needs a flag to search, such as {EXAMPLE}.")
    return space


def as_settings(params: dict[str, Any]) -> dict[str, str]:
    """Round floats to the printed precision, so that the printed command trains exactly what was tried."""
    return {name: f"{value:.4g}" if isinstance(value, float) else str(value) for name, value in sorted(params.items())}


def open_study(storage: str | None, out: Path, name: str, minimize: bool) -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    direction: Any = "minimize" if minimize else "maximize"
    try:
        where: dict[str, Any] = {"storage": storage or _storage_in(out), "study_name": name}
        study = optuna.create_study(**where, direction=direction, load_if_exists=True)
    except Exception as error:  # each database driver raises different errors
        raise UserError(f"Cannot open the study: {str(error.__cause__ or error).splitlines()[0]}") from error
    may_differ = study.trials or study.direction.name.lower() != direction
    if may_differ and all(trial.user_attrs.get("has_failed") for trial in study.trials):
        optuna.delete_study(**where)  # it has no results, and would block a corrected command
        study = optuna.create_study(**where, direction=direction)
    return study


def _storage_in(out: Path) -> Any:
    """Open SQLite by path instead of by URL, where ? and % are special."""
    from optuna.storages import RDBStorage
    from sqlalchemy.pool import NullPool

    engine = {"creator": lambda: sqlite3.connect(out.absolute() / "study.db"), "poolclass": NullPool}
    return RDBStorage("sqlite://", engine_kwargs=engine)


def check_definition(study: Any, algo: Algo, definition: dict[str, Any]) -> None:
    """Store the definition in a new study. A study that has trials must match it."""
    asked = json.loads(json.dumps(definition))
    if not study.trials:
        version = version_of(algo.code.hashes())
        study.set_user_attr("solorl", {"format_version": FORMAT_VERSION, "sha256": version, **asked})
    stored = OLDER_STUDIES | study.user_attrs.get("solorl", {})
    if stored.get("format_version") != FORMAT_VERSION:
        raise UserError(
            "This study was made by another program, or by a newer solorl. Use another --out or --study-name."
        )
    for name in (name for name in asked if asked[name] != stored[name]):
        raise UserError(f"This study has {name} {stored[name]}, not {asked[name]}. Use another --out or --study-name.")
    if not algo.code.is_version(stored["sha256"]):
        note(f"Warning: {algo.given} has changed since this study began, so its trials may not be comparable.")
