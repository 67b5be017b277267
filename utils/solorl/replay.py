"""Replay storage."""

import math
from typing import Any

import numpy as np
import torch

from solorl.batches import Transition
from solorl.envs.vector import Envs
from solorl.errors import UserError
from solorl.hardware import memory_bytes, to_array, to_tensor


class Replay:
    """The latest `size` transitions. The size is cut to the budget, then down to whole vector steps (one at least).

    They lie in preallocated [time, env] arrays, as NumPy writes and gathers rows several times faster than torch.
    """

    def __init__(self, envs: Envs, size: int, budget: int) -> None:
        self._num_envs = envs.num_envs
        self._device = envs.device
        self._rows = max(1, min(size, budget) // envs.num_envs)
        self._added = 0
        spaces = envs.spaces
        layout: dict[str, tuple[tuple[int, ...], type]] = {
            "obs": ((spaces.obs_size,), np.float32),
            "action": ((spaces.action_size,), np.float32 if spaces.action_kind == "continuous" else np.int64),
            "reward": ((), np.float32),
            "next_obs": ((spaces.obs_size,), np.float32),
            "terminated": ((), np.bool_),
            "truncated": ((), np.bool_),
        }
        capacity = self._rows * envs.num_envs
        needed = capacity * sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())
        try:
            if needed > memory_bytes():
                raise MemoryError  # the system would promise it, and kill the run hours later
            self._flat: dict[str, np.ndarray] = {
                name: np.empty((capacity, *shape), dtype) for name, (shape, dtype) in layout.items()
            }
        except MemoryError as error:
            raise UserError(
                f"A replay buffer of {capacity:,} transitions needs {needed / 1e9:,.1f} GB, "
                "which is more memory than there is. Lower --buffer-size."
            ) from error
        self._fields = {name: flat.reshape(self._rows, -1, *flat.shape[1:]) for name, flat in self._flat.items()}

    def __len__(self) -> int:
        return min(self._added, self._rows) * self._num_envs

    def add(self, transition: Transition) -> None:
        """Store one vector step."""
        row = self._added % self._rows
        for name, array in self._fields.items():
            array[row] = to_array(getattr(transition, name))
        self._added += 1

    def sample(self, batch_size: int, steps: int = 1) -> Transition:
        """Uniformly drawn transitions, each followed by its environment's next ones, as [steps, batch_size, ...].

        An environment's newest transition counts as truncated, since nothing follows it yet. What comes after a
        terminated or truncated entry belongs to some other episode and must be ignored.
        """
        size, stride = len(self), self._num_envs
        index = (torch.randint(size, (batch_size,)).numpy() + np.arange(0, steps * stride, stride)[:, None]) % size
        batch = {name: flat.take(index, axis=0) for name, flat in self._flat.items()}
        batch["truncated"] |= index // stride == (self._added - 1) % self._rows
        return Transition(**{name: to_tensor(array, self._device) for name, array in batch.items()})

    def state_dict(self) -> dict[str, Any]:
        filled = {name: torch.from_numpy(array[: self._added]) for name, array in self._fields.items()}
        return {"fields": filled, "oldest": self._added % self._rows if self._added > self._rows else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Refill from the oldest transition on, which also fits a buffer that a new budget has resized."""
        saved_rows = len(state["fields"]["reward"])
        self._added = min(saved_rows, self._rows)
        if not self._added:
            return
        order = state["oldest"] + np.arange(saved_rows - self._added, saved_rows)
        for name, array in self._fields.items():
            state["fields"][name].numpy().take(order, axis=0, out=array[: self._added], mode="wrap")
        self._fields["truncated"][self._added - 1] = True  # the episodes in flight were lost
