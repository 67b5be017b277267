"""Ending before the budget is spent: at a return, for lack of progress, or by the time."""

import math
import time
from typing import Any

from solorl.flags.args import Args
from solorl.models.evaluation import Evaluation
from solorl.system.errors import rounded


class Ending:
    """`state` carries over resumes, so a run that has ended stays so until its flags allow more."""

    def __init__(self, args: Args, state: dict[str, Any]) -> None:
        self._target, self._patience, self._limit = args.stop_at_return, args.patience, args.max_seconds
        self.is_possible = (self._target, self._patience, self._limit) != (None, None, None)
        self._state: dict[str, Any] = {"latest": -math.inf, "best": -math.inf, "misses": 0, "seconds": 0.0} | state
        self.started_at = time.monotonic()
        """Move it on by any time that is not training."""

    def state(self) -> dict[str, Any]:
        return self._state | {"seconds": self._state["seconds"] + time.monotonic() - self.started_at}

    @property
    def time_spent(self) -> float:
        """The share of --max-seconds."""
        return self.state()["seconds"] / self._limit if self._limit else 0.0

    @property
    def seconds_left(self) -> float:
        return math.inf if self._limit is None else self._limit - self.state()["seconds"]

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self._patience) and self._state["misses"] >= self._patience

    def add(self, result: Evaluation, has_updated: bool) -> None:
        """Warm-up costs no patience."""
        self._state |= {"latest": result.mean, "misses": self._state["misses"] + has_updated}
        if result.mean > self._state["best"] or result.outlasts(self._state.get("cut_off_at", 0)):
            self._state |= {"best": result.mean, "cut_off_at": result.cut_off_at, "misses": 0}

    def reason(self) -> str:
        """Empty while the run should go on."""
        state = self.state()
        if self._target is not None and state["latest"] >= self._target:
            return f"an evaluation of {rounded(state['latest'])} has reached --stop-at-return {self._target:g}"
        if self.is_out_of_patience:
            return f"--patience {self._patience} has run out, with no evaluation above {rounded(state['best'])}"
        if self._limit is not None and state["seconds"] >= self._limit:
            return f"training has used up --max-seconds {self._limit:g}"
        return ""
