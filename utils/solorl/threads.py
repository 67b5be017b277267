"""torch's CPU threads: how many a run takes, and giving way when other programs want the cores."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

WEIGHTS_PER_THREAD = 32_768  # on a smaller share of a layer, handing the work over costs more than it saves
ENVS_PER_THREAD = 256  # so many environments make batches that are worth sharing, however small the layers
TASKS = Path("/proc/self/task")
SECONDS_BETWEEN_LOOKS = 1.0
CROWDED = 0.3  # of time spent waiting for a core, to time spent on one
PATIENCE = 30  # of time on one thread, to the time that it took to find the cores crowded


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def threads_that_fit(parts: Iterable[object], limit: int, num_envs: int = 1) -> int:
    """As many as the largest CPU layer in `parts` keeps busy, or the batches from `num_envs` environments do."""
    modules = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
    largest = max((weights.numel() for weights in modules.parameters() if weights.is_cpu), default=0)
    return max(1, min(limit, max(largest // WEIGHTS_PER_THREAD, bool(largest) * num_envs // ENVS_PER_THREAD)))


class Crowding:
    """Puts torch on one thread for a while whenever other programs keep its threads waiting for a core.

    Threads spin while they wait for each other, in oneDNN whatever OpenMP is told, so sharing a core is very slow.
    """

    def __init__(self) -> None:
        self._count = torch.get_num_threads()
        self._look_again(SECONDS_BETWEEN_LOOKS)

    def gives_way(self) -> bool:
        """Call it between passes. Whether it has just gone down to one thread."""
        if time.monotonic() < self._due:
            return False
        ran, waited = _time_on_and_off_cores() - self._times
        is_crowded = torch.get_num_threads() > 1 and waited > CROWDED * ran
        torch.set_num_threads(1 if is_crowded else self._count)
        self._look_again(PATIENCE * (time.monotonic() - self._since) if is_crowded else SECONDS_BETWEEN_LOOKS)
        return is_crowded

    def _look_again(self, seconds: float) -> None:
        self._since, self._times = time.monotonic(), _time_on_and_off_cores()
        self._due = self._since + seconds


def _time_on_and_off_cores() -> np.ndarray:
    """How long this process's threads have run, and how long they have waited to. Only Linux tells."""
    total = np.zeros(2)
    for task in TASKS.glob("*"):
        with suppress(OSError):  # it has just ended
            total += [*map(int, (task / "schedstat").read_bytes().split()[:2])]
    return total
