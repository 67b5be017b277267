"""Replay storage."""

import math
from typing import Any

import torch

from solorl.batches import Transition
from solorl.envs.vector import Envs
from solorl.errors import UserError
from solorl.hardware import memory_bytes


class Replay:
    """The latest `size` transitions, in preallocated [time, env] tensors on the training device.

    The size is cut to the run's budget, then rounded down to whole vector steps (one at least).
    """

    def __init__(self, envs: Envs, size: int, budget: int) -> None:
        self._num_envs = envs.num_envs
        self._device = envs.device
        self._rows = max(1, min(size, budget) // envs.num_envs)
        self._added = 0
        spaces = envs.spaces
        layout = {
            "obs": ((spaces.obs_size,), torch.float32),
            "action": ((spaces.action_size,), torch.float32 if spaces.action_kind == "continuous" else torch.int64),
            "reward": ((), torch.float32),
            "next_obs": ((spaces.obs_size,), torch.float32),
            "terminated": ((), torch.bool),
            "truncated": ((), torch.bool),
        }
        capacity = self._rows * envs.num_envs
        needed = capacity * sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        too_large = UserError(
            f"A replay buffer of {capacity:,} transitions needs {needed / 1e9:,.1f} GB, "
            f"more {envs.device.type} memory than there is. Lower --buffer-size."
        )
        if needed > memory_bytes(envs.device):
            raise too_large
        try:
            self._fields = {
                name: torch.empty(self._rows, envs.num_envs, *shape, dtype=dtype, device=envs.device)
                for name, (shape, dtype) in layout.items()
            }
        except RuntimeError as error:
            raise too_large from error
        self._flat = {name: tensor.flatten(0, 1) for name, tensor in self._fields.items()}

    def __len__(self) -> int:
        return min(self._added, self._rows) * self._num_envs

    def add(self, transition: Transition) -> None:
        """Store one vector step."""
        row = self._added % self._rows
        for name, tensor in self._fields.items():
            tensor[row] = getattr(transition, name).detach()
        self._added += 1

    def sample(self, batch_size: int, steps: int = 1) -> Transition:
        """Uniformly drawn transitions, each followed by its environment's next ones, as [steps, batch_size, ...].

        An environment's newest transition counts as truncated, since nothing follows it yet. What comes after a
        terminated or truncated entry belongs to some other episode and must be ignored.
        """
        stride = self._num_envs
        offsets = torch.arange(0, steps * stride, stride, device=self._device)
        index = (torch.randint(len(self), (batch_size,), device=self._device) + offsets[:, None]) % len(self)
        batch = Transition(**{name: tensor[index] for name, tensor in self._flat.items()})
        batch.truncated |= index // stride == (self._added - 1) % self._rows
        return batch

    def state_dict(self) -> dict[str, Any]:
        # A slice would be saved with all of its storage, filled or not. Through NumPy it gets its own, without a copy.
        filled = {name: torch.from_numpy(t[: self._added].numpy(force=True)) for name, t in self._fields.items()}
        return {"fields": filled, "oldest": self._added % self._rows if self._added > self._rows else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Refill from the oldest transition on, which also fits a buffer that a new budget has resized."""
        saved_rows = len(state["fields"]["reward"])
        self._added = min(saved_rows, self._rows)
        if not self._added:
            return
        first = (state["oldest"] + saved_rows - self._added) % saved_rows
        before_wrap = min(self._added, saved_rows - first)
        for name, tensor in self._fields.items():
            tensor[:before_wrap] = state["fields"][name][first : first + before_wrap]
            tensor[before_wrap : self._added] = state["fields"][name][: self._added - before_wrap]
        self._fields["truncated"][self._added - 1] = True  # the episodes in flight were lost
