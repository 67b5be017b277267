"""Infos: keeping each as it was given."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

Info = dict[str, Any]


def snapshot(value: Any) -> Any:
    """A copy that the environment cannot overwrite. Unlike deepcopy, it leaves handles and other objects alone."""
    if isinstance(value, dict):
        return {key: snapshot(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [snapshot(entry) for entry in value]
    return value.copy() if isinstance(value, np.ndarray) else value


class InfoRows(Sequence[Info]):
    """One info for each environment, from a vector's dict of columns. A row is built only when it is asked for."""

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


class Later(Sequence[Any]):
    """A sequence that is made only if it is looked at."""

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
    """Each info's entry, or None. A batched simulator's numbers come as its own array, with no row built."""
    infos = infos._made if isinstance(infos, Later) else infos
    if isinstance(infos, InfoRows) and f"_{name}" not in infos._columns:
        values = infos._columns.get(name)
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
            return values
    return [info.get(name) for info in infos]


def resets(ended: np.ndarray, count: int) -> list[Info | None]:
    """The reset infos of a backend whose resets say nothing."""
    infos: list[Info | None] = [None] * count
    for row in ended.tolist():
        infos[row] = {}
    return infos
