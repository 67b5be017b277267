"""The async backend: worker processes, each stepping its share of the environments."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from solorl.envs.backends import sync
from solorl.envs.backends.choice import Order
from solorl.envs.backends.shards import MakeShard, Shard, ShardedBackend
from solorl.envs.contract import Backend, Copy
from solorl.system.errors import Interrupted, WorkerDied
from solorl.system.signals import STOPS, is_under_nohup

SECONDS_TO_CLOSE = 5
HAS_WORKERS = True
obstacle = Order.lacks_id


def start(order: Order, copies: Sequence[Copy]) -> Backend:
    return AsyncBackend(sync.recipe(order), copies, order.workers(len(copies)))


class AsyncBackend(ShardedBackend):
    def __init__(self, make_shard: MakeShard, copies: Sequence[Copy], workers: int) -> None:
        super().__init__(make_shard, copies, workers)
        # A forked child would inherit the run's lock, and thread pools without their threads.
        context = multiprocessing.get_context("spawn")
        self._pipes = []
        self._processes = []
        for recipe in self.recipes:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, recipe), daemon=True)
            with _ignoring_ctrl_c():
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _post(self, requests: dict[int, bytes]) -> Callable[[], list[bytes]]:
        for i, request in requests.items():
            with suppress(ConnectionError), _as_ctrl_c():  # a dead worker is reported with its answer
                self._pipes[i].send_bytes(request)
        return lambda: [self._answer(i) for i in requests]

    def _answer(self, i: int) -> bytes:
        try:
            with _as_ctrl_c():
                return self._pipes[i].recv_bytes()
        except (EOFError, ConnectionError):
            self._processes[i].join(timeout=5)
            raise WorkerDied(f"An environment's process died with exit code {self._processes[i].exitcode}.") from None

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        for process in self._processes:
            process.join(timeout=max(0, deadline - time.monotonic()))
            process.kill()


@contextmanager
def _as_ctrl_c() -> Iterator[None]:
    """On Windows, Ctrl-C breaks off a wait on a pipe, whatever its handler does."""
    try:
        yield
    except InterruptedError:
        raise Interrupted(signal.SIGINT) from None


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """A process started in here inherits that, and so keeps quiet if Ctrl-C comes while it is still importing."""
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


def _serve(pipe: Any, recipe: bytes) -> None:
    """Answer requests until the pipe closes, which it also does when the run is killed."""
    for number in STOPS:
        # These reach the whole process group, and the run wants to save first. SIG_IGN would pass to child processes,
        # except on Windows, where a handler would break off the wait.
        if not is_under_nohup(number):
            signal.signal(number, signal.SIG_IGN if os.name == "nt" else lambda *_: None)
    threading.Thread(target=_follow_the_run, daemon=True).start()
    with closing(Shard(recipe)) as shard, suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(shard.answer(pipe.recv_bytes()))


def _follow_the_run() -> None:
    """A worker whose environment hangs would never see its pipe close."""
    if run := multiprocessing.parent_process():
        run.join()
        time.sleep(SECONDS_TO_CLOSE)
        os._exit(1)
