"""The async backend: worker processes, each stepping a shard of the environments. The ray backend builds on it."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch

from solorl.envs.backend import Backend, BackendRequest, ResetResult, StepResult, SubEnv
from solorl.envs.sync import factory
from solorl.errors import Interrupted, UserError, WorkerDied
from solorl.records import map_fields
from solorl.seeding import exited, seed_globals
from solorl.system import STOPS, is_under_nohup

MakeShard = Callable[[Sequence[SubEnv]], Backend]
SECONDS_TO_CLOSE = 5
HAS_WORKERS = True
unsupported_reason = BackendRequest.lacks_id


class Shard:
    """The worker's side. It replies with a pickled result, or a pickled exception if the call failed."""

    def __init__(self, pickled_shard: bytes) -> None:
        self._pickled_shard = pickled_shard
        self._backend: Backend | None = None

    def answer(self, request: bytes) -> bytes:
        try:
            if self._backend is None:
                make_shard, subenvs = cloudpickle.loads(self._pickled_shard)
                seed_globals(subenvs[0].seed)
                torch.set_num_threads(1)  # torch resizes images here, and the other workers need their cores
                self._backend = make_shard(subenvs)
            method, *given = pickle.loads(request)
            return _packed(getattr(self._backend, method)(*given))
        except UserError as error:
            return pickle.dumps(error)
        except SystemExit as error:
            return pickle.dumps(exited(error))
        except Exception:
            return pickle.dumps(RuntimeError(f"An environment raised in its process:\n\n{traceback.format_exc()}"))

    def close(self) -> None:
        if self._backend:
            self._backend.close()


def _packed(reply: Any) -> bytes:
    try:
        return pickle.dumps(reply)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"An info or a result cannot be sent between processes ({error}). Use --env-backend sync."
        ) from error


class ShardedBackend(Backend):
    """The learner's side. A subclass starts a `Shard` for each of `pickled_shards`, and transports the messages."""

    def __init__(self, make_shard: MakeShard, subenvs: Sequence[SubEnv], workers: int) -> None:
        shares = np.array_split(range(len(subenvs)), min(workers, len(subenvs)))
        self._edges = np.cumsum([0, *map(len, shares)])
        # cloudpickle also handles classes defined in a notebook.
        self.pickled_shards = [cloudpickle.dumps((make_shard, [subenvs[i] for i in share])) for share in shares]

    def _post(self, requests: dict[int, bytes]) -> Callable[[], list[bytes]]:
        """Send each worker its request, and return a function that waits for the replies."""
        raise NotImplementedError

    def _ask_all(self, request: bytes) -> list[Any]:
        return _unpickle_or_raise(self._post(dict.fromkeys(range(len(self.pickled_shards)), request))())

    def reset(self) -> ResetResult:
        return _joined(self._ask_all(pickle.dumps(["reset"])))

    def apply(self, function: Callable[[gym.Env], Any]) -> list[Any] | None:
        replies = self._ask_all(cloudpickle.dumps(["apply", function]))
        return None if replies[0] is None else list(chain(*replies))

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        return self.send(actions, rows)()

    def send(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Callable[[], StepResult]:
        cuts = self._edges if rows is None else np.searchsorted(rows, self._edges)
        requests = {}
        for i, part in enumerate(map(slice, cuts[:-1], cuts[1:])):
            if part.stop > part.start:
                requests[i] = pickle.dumps(
                    ["step", actions[part], None if rows is None else rows[part] - self._edges[i]]
                )
        answers = self._post(requests)
        return lambda: _joined(_unpickle_or_raise(answers()))


def _unpickle_or_raise(answers: list[bytes]) -> list[Any]:
    replies = [pickle.loads(answer) for answer in answers]
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _joined(shards: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else list(chain(*parts))

    return type(shards[0])(*(map_fields(join, *parts) for parts in zip(*shards, strict=True)))


def start(request: BackendRequest, subenvs: Sequence[SubEnv]) -> Backend:
    return AsyncBackend(factory(request), subenvs, request.workers(len(subenvs)))


class AsyncBackend(ShardedBackend):
    def __init__(self, make_shard: MakeShard, subenvs: Sequence[SubEnv], workers: int) -> None:
        super().__init__(make_shard, subenvs, workers)
        # A forked child would inherit the run's lock, and thread pools without their threads.
        context = multiprocessing.get_context("spawn")
        self._pipes = []
        self._processes = []
        for own in self.pickled_shards:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, own), daemon=True)
            with _ignoring_ctrl_c():
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _post(self, requests: dict[int, bytes]) -> Callable[[], list[bytes]]:
        for i, request in requests.items():
            with suppress(ConnectionError), _as_ctrl_c():  # `_answer` reports a dead worker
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
    """On Windows, Ctrl-C interrupts a wait on a pipe whatever the handler does, so treat that as a stop signal."""
    try:
        yield
    except InterruptedError:
        raise Interrupted(signal.SIGINT) from None


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Processes started in this block inherit the ignored SIGINT, so Ctrl-C during their imports prints nothing."""
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


def _serve(pipe: Any, pickled_shard: bytes) -> None:
    """Answer requests until the pipe closes, which it also does when the run is killed."""
    for number in STOPS:
        # These signals reach the whole process group, but the learner must save first. Use a no-op handler, as child
        # processes would inherit SIG_IGN. On Windows a handler would interrupt the wait, so use SIG_IGN.
        if not is_under_nohup(number):
            signal.signal(number, signal.SIG_IGN if os.name == "nt" else lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with closing(Shard(pickled_shard)) as shard, suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(shard.answer(pipe.recv_bytes()))


def _exit_with_parent() -> None:
    """Exit when the parent dies. A worker whose environment hangs would never see its pipe close."""
    if run := multiprocessing.parent_process():
        run.join()
        time.sleep(SECONDS_TO_CLOSE)
        os._exit(1)
