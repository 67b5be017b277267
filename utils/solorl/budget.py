"""A run's budget: counting what is spent, and defaults that follow its size."""

import math
import sys
import time
from typing import Any, TypeVar

OVER = sys.maxsize  # the count of a phase that has ended
Number = TypeVar("Number", int, float)


class Clock:
    """Whoever spends the budget adds to `now`. A pass of the loop is what has been spent since `begin_pass`."""

    def __init__(self, total: int, now: int = 0) -> None:
        self.total = total
        self.at_start = self.at_pass_start = self.now = now
        self.sent = 0
        """The steps that are under way."""
        self.time_fraction, self.seconds_left = 0.0, math.inf
        """The share of --max-seconds that is spent, and the seconds that are not."""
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
        """Whether this pass reached a multiple of `interval`, unless that is 0."""
        return bool(interval) and self.now // interval > self.at_pass_start // interval

    def due(self, after: int, every: int, times: int) -> range:
        """The numbers, counted from 1, of this pass's share of `times` events at each `every`th count past `after`.

        A pass that has only sent its step so far has that step's share.
        """
        until = self.now if self.now > self.at_pass_start else self.now + self.sent
        done, due = (times * max(0, count // every - after // every) for count in (self.at_pass_start, until))
        return range(done + 1, due + 1)

    def mark_saved(self) -> None:
        self._marked_at = time.monotonic()

    def has_run_for(self, seconds: float) -> bool:
        """Since the last `mark_saved`, and with something to show for this pass."""
        return self.now > self.at_pass_start and time.monotonic() - self._marked_at >= seconds


class ByBudget:
    """Marks what `by_budget` gives. A number that is typed or stored is a plain one, and so stays as it is."""

    rule: tuple[float, float, int]


class _Integer(ByBudget, int): ...


class _Float(ByBudget, float): ...


def by_budget(value: Number, *, under: int, towards: Number) -> Number:
    """A flag's default: `value`, or for a budget `under` so many steps, one that goes linearly `towards` another.

    A new run settles and stores it, so extending the budget does not change it.
    """
    return _settled((value, towards, under), under)


def fit_to_budget(args: Any) -> None:
    for name, value in vars(args).items():
        if isinstance(value, ByBudget):
            setattr(args, name, _settled(value.rule, args.total_timesteps))


def end_warm_ups(args: Any, step: int, time_fraction: float) -> dict[str, int]:
    """A default that goes to 0 with the budget is a share of it, and so is over at that share of a time limit too."""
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
