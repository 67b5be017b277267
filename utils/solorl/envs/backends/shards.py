"""What the backends with worker processes share: dealing the environments out, and joining the answers."""

import pickle
import traceback
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch

from solorl.envs.contract import Backend, Copy, Outcome, Start
from solorl.envs.insulation import exited
from solorl.spaces.fields import map_fields
from solorl.system.errors import UserError
from solorl.system.seeding import seed_globals

MakeShard = Callable[[Sequence[Copy]], Backend]


class Shard:
    """A worker's side. It answers in bytes, with an exception in place of a result if it failed."""

    def __init__(self, recipe: bytes) -> None:
        self._recipe = recipe
        self._backend: Backend | None = None

    def answer(self, request: bytes) -> bytes:
        try:
            if self._backend is None:
                make_shard, copies = cloudpickle.loads(self._recipe)
                seed_globals(copies[0].seed)
                torch.set_num_threads(1)  # it resizes images, and the other workers need the other cores
                self._backend = make_shard(copies)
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
    """The run's side. A subclass starts a `Shard` for each of `recipes`, and carries the bytes."""

    def __init__(self, make_shard: MakeShard, copies: Sequence[Copy], workers: int) -> None:
        shares = np.array_split(range(len(copies)), min(workers, len(copies)))
        self._edges = np.cumsum([0, *map(len, shares)])
        # cloudpickle carries a class defined in a notebook too.
        self.recipes = [cloudpickle.dumps((make_shard, [copies[i] for i in share])) for share in shares]

    def _post(self, requests: dict[int, bytes]) -> Callable[[], list[bytes]]:
        """Send each worker its request. What this returns waits for their answers."""
        raise NotImplementedError

    def _ask_all(self, request: bytes) -> list[Any]:
        return _opened(self._post(dict.fromkeys(range(len(self.recipes)), request))())

    def reset(self) -> Start:
        return _joined(self._ask_all(pickle.dumps(["reset"])))

    def apply(self, function: Callable[[gym.Env], Any]) -> list[Any] | None:
        replies = self._ask_all(cloudpickle.dumps(["apply", function]))
        return None if replies[0] is None else list(chain(*replies))

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Outcome:
        return self.send(actions, rows)()

    def send(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Callable[[], Outcome]:
        cuts = self._edges if rows is None else np.searchsorted(rows, self._edges)
        requests = {}
        for i, part in enumerate(map(slice, cuts[:-1], cuts[1:])):
            if part.stop > part.start:
                requests[i] = pickle.dumps(
                    ["step", actions[part], None if rows is None else rows[part] - self._edges[i]]
                )
        answers = self._post(requests)
        return lambda: _joined(_opened(answers()))


def _opened(answers: list[bytes]) -> list[Any]:
    replies = [pickle.loads(answer) for answer in answers]
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _joined(shards: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else list(chain(*parts))

    return type(shards[0])(*(map_fields(join, *parts) for parts in zip(*shards, strict=True)))
