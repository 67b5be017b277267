"""Deriving every random stream from one seed, and keeping the global generators of a run and its environments apart."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from solorl.errors import WorkerDied


class Stream(IntEnum):
    GLOBAL = 0
    TRAINING = 1
    EVALUATION = 2
    SPACES = 3
    # Episodes that choose a model, or that it may learn from, must not be those that score it.
    VALIDATION = 4
    RECORDING = 5


def derive_seed(seed: int, stream: Stream, *position: int) -> int:
    """A hash of the arguments, since `seed + i` would give neighbouring runs nearly the same streams."""
    word = np.random.SeedSequence(seed, spawn_key=(stream, *position)).generate_state(1)[0]
    return int(word) >> 1  # envpool takes signed 32-bit seeds


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state() -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].clone())
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].clone())
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"].clone())


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leaves the global generators as it found them, so that a caller's loop does not draw the same numbers again."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


class ForkedRng:
    """Within it, code has global random generators of its own, and gradients work as in a new process."""

    def __init__(self, seed: int) -> None:
        self._python, self._numpy = random.Random(seed).getstate(), np.random.MT19937(seed)
        self._torch = torch.Generator().manual_seed(seed).get_state()
        self._cuda = torch.Generator("cuda").manual_seed(seed).get_state() if torch.cuda.is_initialized() else None

    def __enter__(self) -> None:
        self._exchange()
        self._mode = torch.inference_mode(False)  # which turns gradients on too
        self._mode.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._mode.__exit__(kind, error, traceback)
        self._exchange()
        if isinstance(error, SystemExit):
            raise exited(error) from error

    def _exchange(self) -> None:
        outgoing: Any = random.getstate(), np.random.mtrand.get_bit_generator(), torch.get_rng_state()
        random.setstate(self._python)
        np.random.mtrand.set_bit_generator(self._numpy)
        torch.set_rng_state(self._torch)
        self._python, self._numpy, self._torch = outgoing
        if self._cuda is not None:
            self._cuda, incoming = torch.cuda.get_rng_state(), self._cuda
            torch.cuda.set_rng_state(incoming)


def exited(error: SystemExit) -> WorkerDied:
    """Left alone, it would end the run with no model, and often with the status of success."""
    return WorkerDied(f"The environment ended the program with sys.exit({error.code!r}), as when its window is closed.")
