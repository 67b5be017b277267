"""Data-parallel training of one model across the processes that torchrun starts."""

import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed, nn

from solorl.device import ProcessGroup
from solorl.errors import UserError
from solorl.seeding import seed_globals

Value = TypeVar("Value")
PATIENCE = timedelta(days=1)  # other ranks wait while rank 0 evaluates; torchrun stops them all if one dies


class Silent:
    """A no-op placeholder, on the other ranks, for objects that only rank 0 has."""

    def __getattr__(self, name: str) -> Self:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None


class Ranks(ProcessGroup):
    def __init__(self) -> None:
        self.rank, self.count, self._local_rank = (int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))

    def on_rank_0(self, function: Callable[..., Any], *args: Any) -> Any:
        return Silent() if self.rank else function(*args)

    def share(self, num_envs: int) -> range:
        """The environments that this process steps."""
        each, left_over = divmod(num_envs, self.count)
        if left_over:
            raise UserError(
                f"--num-envs {num_envs} cannot be shared equally among {self.count} processes. "
                f"Use a multiple of {self.count}."
            )
        return range(self.rank * each, (self.rank + 1) * each)

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if device.type == "mps":
            raise UserError("Processes cannot share their gradients on MPS. Use --device cpu, or run without torchrun.")
        if device.type == "cuda":
            if self._local_rank >= torch.cuda.device_count():
                raise UserError(
                    f"Each process needs its own GPU, and this machine has {torch.cuda.device_count()}. "
                    "Lower --nproc-per-node."
                )
            torch.cuda.set_device(self._local_rank)
        has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # Windows has none
        distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=PATIENCE)
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        distributed.all_gather_object(values, value)
        return values

    def agree(self, episodes: list[Any], signal: int | None, save_is_due: bool) -> tuple[list[Any], int | None, bool]:
        """Return all ranks' episodes in order, any signal that a rank received, and rank 0's decision to save."""
        by_rank, signals, due = zip(*self.gather((episodes, signal, save_is_due)), strict=True)
        return list(heapq.merge(*by_rank)), next(filter(None, signals), None), due[0]

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        total = torch.cat([tensor.detach().flatten() for tensor in tensors])  # one all-reduce for all tensors
        distributed.all_reduce(total)
        parts = (total / self.count).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def align(self, parts: Iterable[object], seed: int) -> None:
        """Broadcast rank 0's weights, since a seed's weights can depend on the hardware. Reseed the other ranks."""
        for weights in nn.ModuleList(part for part in parts if isinstance(part, nn.Module)).parameters():
            distributed.broadcast(received := weights.detach().contiguous(), src=0)
            weights.detach().copy_(received)
        if self.rank:
            seed_globals(seed)

    def require_equal(self, policy: nn.Module) -> None:
        """Catch a copied script that forgets to average gradients: it would train separate models and save only one."""
        mine, *others = map(torch.tensor, self.gather([p.detach().norm().item() for p in policy.parameters()]))
        if not all(torch.allclose(mine, theirs, rtol=1e-4, equal_nan=True) for theirs in others):
            raise UserError("The processes' weights have drifted apart. Pass average=run.average to solorl.minimize.")
