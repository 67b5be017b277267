"""--log-info: an episode's figures from its infos."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from solorl.envs.infos import Info, column
from solorl.system.errors import UserError, note

START = np.array([[0], [0], [-math.inf], [math.inf]])  # of the steps, the sum, the highest and the lowest
REDUCTIONS = ("sum", "max", "min", "mean", "any")


def parse_key(key: str) -> tuple[str, str]:
    """The info's entry, and how it is reduced over an episode's steps, if it is."""
    name, _, reduction = key.rpartition(":")
    return (name, reduction) if name and reduction in REDUCTIONS else (key, "")


class InfoLog:
    """The numbers that --log-info names, from last infos and their `Totals`. Each is the mean over those with it."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self._noted: set[str] = set()
        self._successes: set[str] = set()  # keys that have had a value, and for which having none is a failure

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
        numbers, is_given = _numbers(infos, key)
        if is_given.any() and parse_key(key)[0] in ("is_success", "success"):
            self._successes.add(key)
        return numbers, is_given


class Totals:
    """The reductions so far, in the current episode of each of `count` environments, over steps that had the entry."""

    def __init__(self, keys: Sequence[str], count: int) -> None:
        self._keys = {key: parse_key(key) for key in keys if parse_key(key)[1]}
        self._states = {name: np.empty((4, count)) for name, _ in self._keys.values()}
        self.restart()

    def restart(self, rows: Any = slice(None)) -> None:
        for state in self._states.values():
            state[:, rows] = START

    def add(self, infos: Sequence[Info], rows: np.ndarray | None = None) -> None:
        for name, (steps, total, highest, lowest) in self._states.items():
            numbers, is_given = _numbers(infos, name)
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


def _numbers(infos: Sequence[Info], name: str) -> tuple[np.ndarray, np.ndarray]:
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
        raise UserError(f"--log-info takes entries that are a number or a boolean, and {key} is {value!r}.")
    return float(np.asarray(value).item())
