"""Putting a signal off until the training state is whole, and honouring it even if an environment hangs."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType

from solorl.system.errors import Interrupted

# SIGHUP is a closed terminal, and SIGBREAK is Ctrl-Break on Windows.
STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
HANGUP = getattr(signal, "SIGHUP", None)
SECONDS_OF_GRACE = 10.0

if hasattr(os, "register_at_fork"):  # else a signal to a forked child would reach its parent's Watchdog
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def is_under_nohup(number: int) -> bool:
    """Whether it is a hangup, which this process was started to ignore."""
    return number == HANGUP and signal.getsignal(number) == signal.SIG_IGN


class StopRequests:
    """The first signal is kept for `check` to raise. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._cleanup = ExitStack()
        self._terminals = [stream for stream in (1, 2) if os.isatty(stream)]

    def listen(self) -> None:
        for number in STOPS if _is_main_thread() else ():
            if not is_under_nohup(number):
                before = signal.signal(number, self._receive)
                self._cleanup.callback(signal.signal, number, signal.SIG_DFL if before is None else before)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        for stream in self._terminals if number == HANGUP else ():  # writing to them would fail from now on
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def check(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def close(self) -> None:
        self._cleanup.close()


class Watchdog:
    """Calls `rescue` from a thread of its own if, some time after a signal, the main one is still in a `with` block.

    The main thread cannot leave the block meanwhile. A handler would not do: it waits for native code to return.
    """

    def __init__(self, rescue: Callable[[int], None]) -> None:
        self._rescue, self._cleanup, self._closed = rescue, ExitStack(), threading.Event()
        self._busy = threading.Lock()
        self._busy.acquire()

    def __enter__(self) -> None:
        self._busy.release()

    def __exit__(self, *failure: object) -> None:
        self._busy.acquire()

    def start(self) -> None:
        if _is_main_thread():
            heard, told = socket.socketpair()
            self._cleanup.enter_context(told).setblocking(False)
            self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False))
            threading.Thread(target=self._watch, args=[heard], daemon=True).start()

    def _watch(self, heard: socket.socket) -> None:
        with heard, suppress(ConnectionError):
            for (number,) in iter(lambda: heard.recv(1), b""):
                if number in STOPS and not self._closed.wait(SECONDS_OF_GRACE):
                    self._rescue_when_idle(number)

    def _rescue_when_idle(self, number: int) -> None:
        while not self._busy.acquire(timeout=1):
            if self._closed.is_set():
                return
        try:
            self._rescue(number)
        finally:
            self._busy.release()

    def close(self) -> None:
        self._closed.set()
        self._cleanup.close()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
