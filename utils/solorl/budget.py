"""Tracks how much of a run's budget is used, and scales defaults to the budget."""

import math
import sys
import time
from typing import Any, TypeVar

OVER = sys.maxsize  # the stored count of a phase that has finished
Number = TypeVar("Number", int, float)


class Clock:
    """Counts steps or updates towards `total`. Callers add to `now`, and call `begin_pass` as each iteration starts."""

    def __init__(self, total: int, now: int = 0) -> None:
        self.total = total
        self.at_start = self.at_pass_start = self.now = now
        self.sent = 0
        """The steps that have been sent to the environments but not yet received."""
        self.time_fraction, self.seconds_left = 0.0, math.inf
        """The fraction of --max-seconds that is used, and the seconds that remain."""
        self._marked_at = time.monotonic()

    @property
    def progress(self) -> float:
        return min(1.0, max(self.now / self.total, self.time_fraction))

    @property
    def is_spent(self) -> bool:
        return self.now >= self.total

    def begin_pass(self) -> None:
        self.at_pass_start = self.now

    def has_passed(self, interval: int) -> bool:
        """Whether this iteration reached a multiple of `interval`. Always False for an interval of 0."""
        return bool(interval) and self.now // interval > self.at_pass_start // interval

    def due(self, after: int, every: int, times: int) -> range:
        """The events due in this iteration, numbered from 1 over the whole run.

        Once the count is past `after`, `times` events fall due at each multiple of `every`. If the iteration has sent a
        step but received none yet, the sent step counts.
        """
        until = self.now if self.now > self.at_pass_start else self.now + self.sent
        done, due = (times * max(0, count // every - after // every) for count in (self.at_pass_start, until))
        return range(done + 1, due + 1)

    def mark_saved(self) -> None:
        self._marked_at = time.monotonic()

    def has_run_for(self, seconds: float) -> bool:
        """Whether this iteration has advanced the count, and `seconds` have passed since the last `mark_saved`."""
        return self.now > self.at_pass_start and time.monotonic() - self._marked_at >= seconds


class ByBudget:
    """Marks a default made by `by_budget`.

    Values that are typed or stored are plain numbers, and are never rescaled.
    """

    rule: tuple[float, float, int]


class _Integer(ByBudget, int): ...


class _Float(ByBudget, float): ...


def by_budget(value: Number, *, under: int, towards: Number) -> Number:
    """A flag default that scales with the budget.

    It is `value` if --total-timesteps is at least `under`. Below that it is interpolated linearly, and would reach
    `towards` at a budget of 0. A new run computes and stores the number, so extending the budget does not change it.
    """
    return _settled((value, towards, under), under)


def fit_to_budget(args: Any) -> None:
    for name, value in vars(args).items():
        if isinstance(value, ByBudget):
            setattr(args, name, _settled(value.rule, args.total_timesteps))


def end_warm_ups(args: Any, step: int, time_fraction: float) -> dict[str, int]:
    """Under --max-seconds, end each warm-up whose share of the time has passed. Returns the flags set to `step`.

    A warm-up is an integer `by_budget` default that goes towards 0, so it amounts to a fraction of the budget.
    """
    rules = {name: value.rule for name, value in vars(args).items() if isinstance(value, _Integer) and value > step}
    ended = {
        name: step for name, (value, towards, under) in rules.items() if not towards and time_fraction >= value / under
    }
    vars(args).update(ended)
    return ended


def _settled(rule: tuple[float, float, int], budget: int) -> Any:
    value, towards, under = rule
    number = value if budget >= under else towards + (value - towards) * budget / under
    marked = _Integer(number) if isinstance(value, int) else _Float(f"{number:.3g}")
    marked.rule = rule  # so that the same Args can start a run with another budget
    return marked
