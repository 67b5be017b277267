"""The cores, the memory and the GPUs that this process may use."""

import math
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
SHARE = "_SOLORL_CORES"


def allotted_cores() -> int | None:
    """This run's share, if a sweep or a search has started it."""
    return int(os.environ[SHARE]) if SHARE in os.environ else None


def usable_cores() -> int:
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))  # a cluster job sees every core but may use only its own
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, allotted_cores() or cores, *(max(1, quota // period) for quota, period in quotas)])


def memory_bytes() -> float:
    total = math.inf  # Windows does not overcommit, so there the allocation itself fails
    if sys.platform != "win32":
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([total, *(limit for (limit,) in _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes"))])


def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in some files of our control group and those above it. Version 2's controller has no name."""
    found = []
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents) if controller in controllers.split(",") else ():
            with suppress(OSError, ValueError):  # no such group within a container, or "max" for no limit
                words = " ".join((GROUPS / controller / folder / name).read_text() for name in names).split()
                found.append(list(map(int, words)))
    return [numbers for numbers in found if numbers[0] > 0]


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Asking torch would take seconds."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name]
    try:
        said = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"UUID: (MIG-[^)]+)", said) or re.findall(r"UUID: (GPU-[^)]+)", said)
