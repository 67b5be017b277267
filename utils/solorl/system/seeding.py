"""Deriving every random stream from one seed, and carrying the global generators through a checkpoint."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch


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
