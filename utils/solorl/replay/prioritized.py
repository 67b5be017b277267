"""Prioritised replay: the part that samples in proportion to priorities."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.device import to_array, to_tensor
from solorl.errors import NonFiniteError
from solorl.records import Fields
from solorl.replay.buffer import Replay
from solorl.replay.storage import Part, chunks_of, refill

SMALLEST = 1e-6  # a priority of 0 could never be drawn, and so never corrected


class Priorities(Part):
    """Prioritised sampling for a new `replay`, saved along with it. A new record gets the highest priority so far.

    The priorities are stored in a square table with a sum for each row, so a whole batch is drawn with two searches.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay, capacity = replay, replay.rows * replay.num_envs
        self._side = math.isqrt(capacity) + 1
        self._table = np.zeros((self._side, self._side))
        self._line_sums = np.zeros(self._side)
        self._priorities = self._table.ravel()[:capacity]
        self._highest = 1.0
        replay.attach(self)

    def draw(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return indices for `replay.at` or `replay.windows_at`, and the sampling probability of each.

        Sampling is stratified: one index comes from each of `batch_size` equal slices of the total priority.
        """
        line_ends = self._line_sums.cumsum()
        total = line_ends[-1]
        mass = (np.arange(batch_size) + torch.rand(batch_size, dtype=torch.float64).numpy()) * (total / batch_size)
        line = np.searchsorted(line_ends, mass).clip(max=self._side - 1)
        within = mass - (line_ends - self._line_sums)[line]
        column = (self._table[line].cumsum(1) < within[:, None]).sum(1)
        index = (line * self._side + column).clip(max=len(self._replay) - 1)  # rounding can overshoot the last
        chance = (self._priorities[index] / total).astype(np.float32)
        return torch.from_numpy(index), to_tensor(chance, self._replay.device)

    def set(self, index: Tensor, priorities: Tensor) -> None:
        """Set the priorities at indices that `draw` returned."""
        values = to_array(priorities).clip(min=SMALLEST)
        if not np.isfinite(values).all():
            raise NonFiniteError("A replay priority is not finite. A lower --learning-rate may help.")
        self._highest = max(self._highest, float(values.max()))
        self._set(to_array(index), values)

    def _set(self, index: np.ndarray, values: np.ndarray | float) -> None:
        self._priorities[index] = values
        lines = np.unique(index // self._side)
        self._line_sums[lines] = self._table[lines].sum(1)  # recomputed, so that rounding errors cannot build up

    def add(self, t: int, fields: Fields, rings: dict[str, Tensor]) -> None:
        first = t % self._replay.rows * self._replay.num_envs
        self._set(np.arange(first, first + self._replay.num_envs), self._highest)

    def _ring(self) -> Tensor:
        return torch.from_numpy(self._priorities).view(self._replay.rows, -1)

    def save(self, state: dict[str, Any], held: range) -> None:
        state |= {"priorities": chunks_of(self._ring(), held.start, held.stop), "highest": self._highest}

    def load(self, state: dict[str, Any], count: int) -> None:
        refill(self._ring(), state["priorities"], 0, count)
        self._line_sums, self._highest = self._table.sum(1), state["highest"]
