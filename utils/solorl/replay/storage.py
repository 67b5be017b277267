"""What a replay and its parts share. A ring is a tensor of [row, env, ...], with step t at t modulo its length."""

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
            raise MemoryError  # the system would promise it, and kill the run hours later
        yield
    except (MemoryError, RuntimeError) as error:
        raise UserError(
            f"A replay buffer of {transitions:,} transitions needs {needed_bytes / 1e9:,.1f} GB, "
            f"which is more memory than the {device.type} device has. Lower --buffer-size."
        ) from error


def chunks_of(ring: Tensor, start: int, stop: int) -> list[Tensor]:
    """Steps `start` to `stop`, for a checkpoint. On the CPU, nothing is copied."""
    most = max(1, CHUNK_BYTES // (math.prod(ring.shape[1:]) * ring.itemsize))
    chunks = []
    while start < stop:
        rows = ring[start % len(ring) :][: min(most, stop - start)]
        chunks.append(torch.from_numpy(to_array(rows)))  # saving a tensor's own slice would write all the rest too
        start += len(rows)
    return chunks


def refill(ring: Tensor, chunks: list[Tensor], start: int, stop: int) -> None:
    """Make the newest rows of `chunks` rows `start` to `stop`. It empties the list, so none is held twice."""
    while chunks and stop > start:
        rows = chunks.pop()[-(stop - start) :]
        ring[torch.arange(stop - len(rows), stop) % len(ring)] = rows.to(ring.device)
        stop -= len(rows)
    chunks.clear()


class Part:
    """Keeps something of its own for each step. A replay calls every one in its `parts`."""

    def add(self, t: int, fields: Fields, rings: dict[str, Tensor]) -> None:
        """Vector step `t` is about to go into the replay's `rings`. A part takes out the `fields` that it stores."""
        raise NotImplementedError

    def windows(self, t: np.ndarray, env: np.ndarray, steps: int, device: torch.device) -> Fields:
        """Those fields again, as [steps, batch, ...], from step `t[i]` of `env[i]` on."""
        return {}

    def save(self, state: dict[str, Any], held: range) -> None:
        """Add to the replay's `state` what belongs to the steps that are `held`."""
        raise NotImplementedError

    def load(self, state: dict[str, Any], count: int) -> None:
        """Read that back. The newest `count` steps are kept, and are counted from 0."""
        raise NotImplementedError
