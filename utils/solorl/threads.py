"""torch's CPU threads: how many a run takes, and how they wait when other programs want the cores."""

import ctypes
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

WEIGHTS_PER_THREAD = 32_768  # on a smaller share of a layer, handing the work over costs more than it saves
ENVS_PER_THREAD = 256  # so many environments make batches that are worth sharing, however small the layers
TASKS = Path("/proc/self/task")
SECONDS_BETWEEN_LOOKS, CROWDED = 0.25, 0.15  # the share of the time that threads wait for a core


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


@contextmanager
def sleeping_when_crowded() -> Iterator[None]:
    """Between operations torch's threads spin, which is quick on idle cores and very slow on shared ones.

    So they sleep instead while they are kept waiting. Fewer threads would do too, but would change the rounding.
    It needs Linux, with GNU OpenMP.
    """
    if not (TASKS.exists() and hasattr(openmp := ctypes.CDLL(torch._C.__file__), "GOMP_parallel")):
        yield
        return
    closed = threading.Event()

    def stay_while(is_crowded: bool) -> None:
        waited, since = _seconds_waited(), time.monotonic()
        while not closed.wait(SECONDS_BETWEEN_LOOKS):
            before, waited, then, since = waited, _seconds_waited(), since, time.monotonic()
            if (waited - before > CROWDED * (since - then)) != is_crowded:
                return

    def hold_idle_team() -> None:
        # OpenMP reads its wait policy only when it loads, but spins no more while it has more threads than cores.
        # This team does nothing, and lasts as long as the thread that made it.
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, openmp.omp_get_num_procs() + 1, 0)
        stay_while(is_crowded=True)

    def watch() -> None:
        stay_while(is_crowded=False)
        while not closed.is_set():
            (holder := threading.Thread(target=hold_idle_team, daemon=True)).start()
            holder.join()
            stay_while(is_crowded=False)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        closed.set()
        watcher.join()


def _seconds_waited() -> float:
    """For a core, by this process's threads."""
    nanoseconds = 0
    for task in TASKS.iterdir():
        with suppress(OSError):  # it has just ended
            nanoseconds += int((task / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9
