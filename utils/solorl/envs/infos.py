"""Copies step infos, and reduces their entries over an episode for --log-info."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from solorl.errors import UserError, note

Info = dict[str, Any]
INITIAL_TOTALS = np.array([[0], [0], [-math.inf], [math.inf]])  # step count, sum, maximum and minimum
REDUCTIONS = ("sum", "max", "min", "mean", "any")


def snapshot(value: Any) -> Any:
    """A copy that the environment cannot overwrite. Unlike deepcopy, it leaves handles and other objects alone."""
    if isinstance(value, dict):
        return {key: snapshot(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [snapshot(entry) for entry in value]
    return value.copy() if isinstance(value, np.ndarray) else value


class InfoRows(Sequence[Info]):
    """One info per environment, as a view of a vector environment's dict of columns. Rows are built on demand."""

    def __init__(self, columns: Info, count: int) -> None:
        self._columns, self._rows = columns, range(count)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, i: Any) -> Any:
        rows = self._rows[i]
        return [self[row] for row in rows] if isinstance(rows, range) else _row_of(self._columns, rows)


def _row_of(columns: Info, i: int) -> Info:
    """In gymnasium's form, a column named _key says which environments have an entry for key."""
    row = {}
    for key, column in columns.items():
        if not str(key).startswith("_") and (f"_{key}" not in columns or columns[f"_{key}"][i]):
            is_shared = not isinstance(column, list) and not getattr(column, "ndim", 0)
            row[key] = _row_of(column, i) if isinstance(column, dict) else column if is_shared else column[i]
    return row


class LazySequence(Sequence[Any]):
    """A sequence that is built on first access."""

    def __init__(self, make: Callable[[], Sequence[Any]]) -> None:
        self._make = make

    @cached_property
    def _made(self) -> Sequence[Any]:
        return self._make()

    def __len__(self) -> int:
        return len(self._made)

    def __getitem__(self, i: Any) -> Any:
        return self._made[i]


def column(infos: Sequence[Info], name: str) -> np.ndarray | list[Any]:
    """Each info's entry `name`, or None. A batched simulator's numeric column is returned without building rows."""
    infos = infos._made if isinstance(infos, LazySequence) else infos
    if isinstance(infos, InfoRows) and f"_{name}" not in infos._columns:
        values = infos._columns.get(name)
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
            return values
    return [info.get(name) for info in infos]


def empty_reset_infos(ended: np.ndarray, count: int) -> list[Info | None]:
    """The reset infos for a backend that has none: {} where an episode has ended, and None elsewhere."""
    infos: list[Info | None] = [None] * count
    for row in ended.tolist():
        infos[row] = {}
    return infos


def parse_key(key: str) -> tuple[str, str]:
    """Split a --log-info key into the info's entry and its reduction over an episode, which is "" if there is none."""
    name, _, reduction = key.rpartition(":")
    return (name, reduction) if name and reduction in REDUCTIONS else (key, "")


class InfoLog:
    """Reads the --log-info values from final infos and their `Totals`, averaging over the infos that have one."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self._noted: set[str] = set()
        self._successes: set[str] = set()  # success keys seen so far; once seen, a missing value counts as 0

    def values(self, infos: Sequence[Info]) -> dict[str, float]:
        values = {}
        for key in self.keys:
            numbers, is_given = self._look_up(infos, key)
            if is_given.any() and math.isfinite(mean := fmean(numbers[is_given])):
                values[key] = mean
            elif key in self._successes and not is_given.any():
                values[key] = 0.0
            elif key not in self._noted:
                self._noted.add(key)
                known = ", ".join(sorted({str(name) for info in infos for name in info})) or "nothing"
                note(f"Warning: an episode has no finite {key}, so it is left out. Its last info has: {known}.")
        return values

    def columns(self, episodes: Sequence[Sequence[Info]]) -> dict[str, list[float | None]]:
        """Each key's value in each episode."""
        for key in self.keys:
            self._look_up([info for infos in episodes for info in infos], key)
        rows = list(map(self.values, episodes))
        return {key: [row.get(key) for row in rows] for key in self.keys}

    def _look_up(self, infos: Sequence[Info], key: str) -> tuple[np.ndarray, np.ndarray]:
        numbers, is_given = numbers_in(infos, key)
        if is_given.any() and parse_key(key)[0] in ("is_success", "success"):
            self._successes.add(key)
        return numbers, is_given


class Totals:
    """The running --log-info reductions of each environment's current episode, over the steps that had the entry."""

    def __init__(self, keys: Sequence[str], count: int) -> None:
        self._keys = {key: parse_key(key) for key in keys if parse_key(key)[1]}
        self._states = {name: np.empty((4, count)) for name, _ in self._keys.values()}
        self.restart()

    def restart(self, rows: Any = slice(None)) -> None:
        for state in self._states.values():
            state[:, rows] = INITIAL_TOTALS

    def add(self, infos: Sequence[Info], rows: np.ndarray | None = None) -> None:
        for name, (steps, total, highest, lowest) in self._states.items():
            numbers, is_given = numbers_in(infos, name)
            at, numbers = is_given if rows is None else rows[is_given], numbers[is_given]
            steps[at] += 1
            total[at] += numbers
            highest[at], lowest[at] = np.maximum(highest[at], numbers), np.minimum(lowest[at], numbers)

    def of(self, row: int) -> dict[str, float]:
        values = {}
        for key, (name, reduction) in self._keys.items():
            steps, total, highest, lowest = self._states[name][:, row].tolist()
            if steps:
                was_true = float(highest > 0 or lowest < 0) if math.isfinite(total) else math.nan
                values[key] = (total, highest, lowest, total / steps, was_true)[REDUCTIONS.index(reduction)]
        return values


def numbers_in(infos: Sequence[Info], name: str) -> tuple[np.ndarray, np.ndarray]:
    """An entry's value in each info, and whether it is there."""
    values = column(infos, name)
    if isinstance(values, np.ndarray):
        return values.astype(float), np.ones(len(values), bool)
    if name == "is_success":
        values = [other if own is None else own for own, other in zip(values, column(infos, "success"), strict=True)]
    is_given = np.array([value is not None for value in values], bool)
    return np.array([0.0 if value is None else _to_number(name, value) for value in values]), is_given


def _to_number(key: str, value: Any) -> float:
    if isinstance(value, int | float):
        return float(value)
    if not (np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf"):
        raise UserError(f"The info's entry {key} must be a number or a boolean, and it is {value!r}.")
    return float(np.asarray(value).item())
