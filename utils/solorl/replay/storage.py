"""Storage helpers for a replay and its parts.

A ring is a [row, env, ...] tensor that holds step t in row t % length.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.device import to_array
from solorl.errors import UserError
from solorl.records import Fields
from solorl.system import memory_bytes

CHUNK_BYTES = 2**26  # large enough that freeing one hands it back to the system


@contextmanager
def allocating(transitions: int, needed_bytes: int, device: torch.device) -> Iterator[None]:
    try:
        if device.type == "cpu" and needed_bytes > memory_bytes():
            raise MemoryError  # the system would overcommit, and kill the run hours later
        yield
    except (MemoryError, RuntimeError) as error:
        raise UserError(
            f"A replay buffer of {transitions:,} transitions needs {needed_bytes / 1e9:,.1f} GB, "
            f"which is more memory than the {device.type} device has. Lower --buffer-size."
        ) from error


def chunks_of(ring: Tensor, start: int, stop: int) -> list[Tensor]:
    """Steps `start` to `stop` as a list of chunks, for a checkpoint. On the CPU, nothing is copied."""
    most = max(1, CHUNK_BYTES // (math.prod(ring.shape[1:]) * ring.itemsize))
    chunks = []
    while start < stop:
        rows = ring[start % len(ring) :][: min(most, stop - start)]
        chunks.append(torch.from_numpy(to_array(rows)))  # torch.save would write a slice's whole storage
        start += len(rows)
    return chunks


def refill(ring: Tensor, chunks: list[Tensor], start: int, stop: int) -> None:
    """Copy the newest rows of `chunks` into steps `start` to `stop`. It empties the list, to free memory as it goes."""
    while chunks and stop > start:
        rows = chunks.pop()[-(stop - start) :]
        ring[torch.arange(stop - len(rows), stop) % len(ring)] = rows.to(ring.device)
        stop -= len(rows)
    chunks.clear()


class Part:
    """An extension that stores its own data for each step. A replay calls these methods on each of its `parts`."""

    def add(self, t: int, fields: Fields, rings: dict[str, Tensor]) -> None:
        """Called before vector step `t` is written to `rings`. A part removes the `fields` that it stores itself."""
        raise NotImplementedError

    def windows(self, t: np.ndarray, env: np.ndarray, steps: int, device: torch.device) -> Fields:
        """The fields that this part stores, as [steps, batch, ...], starting at step `t[i]` of environment `env[i]`."""
        return {}

    def save(self, state: dict[str, Any], held: range) -> None:
        """Add this part's data for the `held` steps to the replay's `state`."""
        raise NotImplementedError

    def load(self, state: dict[str, Any], count: int) -> None:
        """Restore what `save` wrote, keeping the newest `count` steps and renumbering them from 0."""
        raise NotImplementedError
