"""Records of tensors: stacking them over time and dealing them into minibatches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Record = TypeVar("Record")


@dataclass
class Transition:
    """Real transitions. All fields share their leading axes: [env], or [time, env] once stacked."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    """Where the action led, also when the episode ended there."""
    terminated: Tensor
    """A real ending: nothing follows `next_obs`."""
    truncated: Tensor
    """The record was cut off, as by a time limit: `next_obs` still has a future, unless `terminated` too."""


def stack(records: Sequence[Record]) -> Record:
    """Join dataclasses of tensors along a new first axis."""
    fields = {name: torch.stack([getattr(record, name) for record in records]) for name in vars(records[0])}
    return type(records[0])(**fields)


def minibatches(batch: Record, count: int) -> Iterator[Record]:
    """Shuffle a dataclass of [time, env, ...] tensors into `count` flat ones, whose sizes differ by one at most."""
    flat = {name: tensor.flatten(0, 1) for name, tensor in vars(batch).items()}
    first = next(iter(flat.values()))
    order = torch.randperm(len(first), device=first.device)
    for parts in zip(*(tensor.index_select(0, order).tensor_split(count) for tensor in flat.values()), strict=True):
        yield type(batch)(**dict(zip(flat, parts, strict=True)))
