"""Counting what a loop spends, environment steps or updates, and saying what is due."""

import time


class Clock:
    """Whoever spends the budget adds to `now`. A pass of the loop is what has been spent since `begin_pass`."""

    def __init__(self, total: int, now: int = 0) -> None:
        self.total = total
        self.first = self.before = self.now = now
        self.time_spent = 0.0
        """The share of a limit in seconds."""
        self._marked_at = time.monotonic()

    @property
    def progress(self) -> float:
        return min(1.0, max(self.now / self.total, self.time_spent))

    @property
    def is_spent(self) -> bool:
        return self.now >= self.total

    def begin_pass(self) -> None:
        self.before = self.now

    def has_passed(self, interval: int) -> bool:
        """Whether this pass reached a multiple of `interval`, unless that is 0."""
        return bool(interval) and self.now // interval > self.before // interval

    def due(self, after: int = 0, every: int = 1, times: int = 1) -> range:
        """The numbers, counted from 1, of this pass's share of `times` events at each `every`th count past `after`."""
        done, due = (times * max(0, count // every - after // every) for count in (self.before, self.now))
        return range(done + 1, due + 1)

    def mark(self) -> None:
        self._marked_at = time.monotonic()

    def has_run_for(self, seconds: float) -> bool:
        """Since the last `mark`, and with something to show for this pass."""
        return self.now > self.before and time.monotonic() - self._marked_at >= seconds
