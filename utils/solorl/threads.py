"""Chooses the number of torch's CPU threads, and drops to one while other programs compete for the cores."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

WEIGHTS_PER_THREAD = 32_768  # with fewer, the threading overhead exceeds the gain
ENVS_PER_THREAD = 256  # batches this large gain from threads, however small the layers
TASKS = Path("/proc/self/task")
SECONDS_BETWEEN_LOOKS = 1.0
CROWDED = 0.3  # ratio of time spent waiting for a core to time spent running
PATIENCE = 30  # stay on one thread for this many times the length of the last measurement


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def threads_that_fit(parts: Iterable[object], limit: int, num_envs: int = 1) -> int:
    """The number of threads that the largest CPU layer in `parts`, or a batch of `num_envs` rows, can keep busy."""
    modules = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
    largest = max((weights.numel() for weights in modules.parameters() if weights.is_cpu), default=0)
    return max(1, min(limit, max(largest // WEIGHTS_PER_THREAD, bool(largest) * num_envs // ENVS_PER_THREAD)))


class Crowding:
    """Limits torch to one thread for a while whenever other programs keep its threads waiting for a core.

    Threads spin while they wait for each other (oneDNN's do so whatever the OpenMP settings), so sharing a core is very
    slow.
    """

    def __init__(self) -> None:
        self._count = torch.get_num_threads()
        self._look_again(SECONDS_BETWEEN_LOOKS)

    def gives_way(self) -> bool:
        """Call it once per iteration. Returns whether it has just dropped to one thread."""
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
    """The total time that this process's threads have run, and have waited for a core. Zeros except on Linux."""
    total = np.zeros(2)
    for task in TASKS.glob("*"):
        with suppress(OSError):  # the thread has just ended
            total += [*map(int, (task / "schedstat").read_bytes().split()[:2])]
    return total
