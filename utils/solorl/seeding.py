"""Derives all random streams from one seed, and isolates the learner's global generators from the environments'."""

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
    # Episodes that select a model, or that it may train on, must differ from those of the final evaluation.
    VALIDATION = 4
    RECORDING = 5


def derive_seed(seed: int, stream: Stream, *position: int) -> int:
    """Hash the arguments into a seed. `seed + i` would give runs with adjacent seeds nearly the same streams."""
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
    """Restore the global generators on exit, so that a run does not reseed the code that called it."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


class ForkedRng:
    """A context with its own global random generators, and with gradients enabled as in a new process."""

    def __init__(self, seed: int) -> None:
        self._python, self._numpy = random.Random(seed).getstate(), np.random.MT19937(seed)
        self._torch = torch.Generator().manual_seed(seed).get_state()
        self._cuda = torch.Generator("cuda").manual_seed(seed).get_state() if torch.cuda.is_initialized() else None

    def __enter__(self) -> None:
        self._exchange()
        self._mode = torch.inference_mode(False)  # this also enables gradients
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
    """The error for a sys.exit in an environment, which would otherwise end the run silently with no model."""
    return WorkerDied(f"The environment called sys.exit({error.code!r}), as some do when their window is closed.")
