"""The operating system: atomic writes, the cores and memory that a process may use, and signals."""

import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import IO

from solorl.errors import CannotWrite, Interrupted

# On Windows, a file cannot be replaced or deleted while another program has it open.
SECONDS_FOR_READERS = 30 if sys.platform == "win32" else 0
MEMBERSHIPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
SHARE = "_SOLORL_CORES"
# SIGHUP is a closed terminal, and SIGBREAK is Ctrl-Break on Windows.
STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
HANGUP = getattr(signal, "SIGHUP", None)
SECONDS_OF_GRACE = 10.0


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` atomically: the yielded file replaces it only once it is complete and synced to disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _once_free(lambda: partial.replace(path))
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps the OSError
        if not isinstance(cause, OSError):
            raise
        raise CannotWrite(cause.errno, cause.strerror, path) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def delete(path: Path) -> None:
    """Delete a file if it exists."""
    try:
        _once_free(lambda: path.unlink(missing_ok=True))
    except OSError as error:
        raise CannotWrite(error.errno, error.strerror, path) from error


def _once_free(change: Callable[[], object]) -> None:
    deadline = time.monotonic() + SECONDS_FOR_READERS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            change()
            return
        time.sleep(0.1)
    change()


def allotted_cores() -> int | None:
    """The number of cores that a sweep or a search has given this run, or None if neither started it."""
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
    """The limits in the files `names` of this process's cgroup and its ancestors. For cgroup v2, `controller` is ""."""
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
    """The GPUs, by their names in CUDA_VISIBLE_DEVICES. This avoids importing torch, which takes seconds."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name]
    try:
        said = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"UUID: (MIG-[^)]+)", said) or re.findall(r"UUID: (GPU-[^)]+)", said)


if hasattr(os, "register_at_fork"):  # else a signal to a forked child would reach its parent's Watchdog
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def is_under_nohup(number: int) -> bool:
    """Whether the signal is SIGHUP and this process was started to ignore it."""
    return number == HANGUP and signal.getsignal(number) == signal.SIG_IGN


class Signals:
    """Defers a stop signal until a safe point: after `listen`, the signal is recorded and `check` raises it.

    A second Ctrl-C stops at once. Under torchrun (not `is_alone`) all processes must stop together, so `check` does not
    raise and the caller reads `received`.
    """

    def __init__(self, is_alone: bool = True) -> None:
        self._is_alone = is_alone
        self.received: int | None = None
        self.saves_if_hung = Watchdog()  # a `with` block in which another thread may checkpoint the run
        self._cleanup = ExitStack()
        self._terminals = [stream for stream in (1, 2) if os.isatty(stream)]

    def listen(self, save: Callable[[int], None] | None = None) -> None:
        for number in STOPS if _is_main_thread() else ():
            if not is_under_nohup(number):
                before = signal.signal(number, self._receive)
                self._cleanup.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        if save and self._is_alone and _is_main_thread():
            self._cleanup.enter_context(self.saves_if_hung.watching(save))

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        for stream in self._terminals if number == HANGUP else ():  # writing to a closed terminal would fail
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def check(self) -> None:
        if self.received and self._is_alone:
            raise Interrupted(self.received)

    def close(self) -> None:
        self._cleanup.close()


class Watchdog:
    """Saves the run from a background thread if the main thread hangs after a stop signal.

    If the main thread is inside `with watchdog:` SECONDS_OF_GRACE or more after the signal, `save` is called, and the
    main thread cannot leave the block until that returns. A signal handler would not work, because Python runs handlers
    only after native code returns.
    """

    def __init__(self) -> None:
        self._busy, self._closed = threading.Lock(), threading.Event()
        self._busy.acquire()

    def __enter__(self) -> None:
        self._busy.release()

    def __exit__(self, *failure: object) -> None:
        self._busy.acquire()

    @contextmanager
    def watching(self, save: Callable[[int], None]) -> Iterator[None]:
        heard, told = socket.socketpair()
        with told:
            told.setblocking(False)
            before = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
            (thread := threading.Thread(target=self._watch, args=[heard, save], daemon=True)).start()
            try:
                yield
            finally:
                self._closed.set()
                signal.set_wakeup_fd(before)
                told.shutdown(socket.SHUT_WR)  # close() is not enough, as a forked child may hold it open
                thread.join()  # or it might free the run's tensors while Python exits, which aborts the process

    def _watch(self, heard: socket.socket, save: Callable[[int], None]) -> None:
        with heard, suppress(ConnectionError):
            for (number,) in iter(lambda: heard.recv(1), b""):
                if number in STOPS and not self._closed.wait(SECONDS_OF_GRACE):
                    self._save_when_idle(save, number)

    def _save_when_idle(self, save: Callable[[int], None], number: int) -> None:
        while not self._busy.acquire(timeout=1):
            if self._closed.is_set():
                return
        try:
            save(number)
        finally:
            self._busy.release()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
