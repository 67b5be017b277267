"""The Optuna study of a search: where it is kept, and what it must agree with to go on."""

import json
import sqlite3
from pathlib import Path
from typing import Any

from solorl.scripts.code import version_of
from solorl.system.errors import UserError, note
from solorl.tools.jobs import Algo

FORMAT_VERSION = 1
OLDER_STUDIES = {"metric": None, "minimize": False}  # what they meant by the flags that they lack


def open_study(storage: str | None, out: Path, name: str, minimize: bool) -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    direction: Any = "minimize" if minimize else "maximize"
    try:
        where: dict[str, Any] = {"storage": storage or _storage_in(out), "study_name": name}
        study = optuna.create_study(**where, direction=direction, load_if_exists=True)
    except Exception as error:  # each database's driver has errors of its own
        raise UserError(f"Cannot open the study: {str(error.__cause__ or error).splitlines()[0]}") from error
    may_differ = study.trials or study.direction.name.lower() != direction
    if may_differ and all(trial.user_attrs.get("has_failed") for trial in study.trials):
        optuna.delete_study(**where)  # it holds no result, and must not stand in the way of a corrected command
        study = optuna.create_study(**where, direction=direction)
    return study


def _storage_in(out: Path) -> Any:
    """Not by a URL, in which ? and % have meanings."""
    from optuna.storages import RDBStorage
    from sqlalchemy.pool import NullPool

    engine = {"creator": lambda: sqlite3.connect(out.absolute() / "study.db"), "poolclass": NullPool}
    return RDBStorage("sqlite://", engine_kwargs=engine)


def check_definition(study: Any, algo: Algo, definition: dict[str, Any]) -> None:
    """A new study takes the definition, and one with trials must have it already."""
    asked = json.loads(json.dumps(definition))
    if not study.trials:
        version = version_of(algo.code.hashes())
        study.set_user_attr("solorl", {"format_version": FORMAT_VERSION, "sha256": version, **asked})
    stored = OLDER_STUDIES | study.user_attrs.get("solorl", {})
    if stored.get("format_version") != FORMAT_VERSION:
        raise UserError("This study was made by another program, or by a newer solorl.")
    for name in (name for name in asked if asked[name] != stored[name]):
        raise UserError(f"This study has {name} {stored[name]}, not {asked[name]}. Use another --out or study name.")
    if not algo.code.is_version(stored["sha256"]):
        note(f"Warning: {algo.given} has changed since this study began, so its trials may not compare.")
