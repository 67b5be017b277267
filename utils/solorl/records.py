"""Records: dicts or dataclasses of named arrays or tensors. A bare array counts as a record with one field."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from solorl.errors import UserError

Fields = dict[str, Any]
Record = TypeVar("Record")


def map_fields(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to each field of `first`, and the same field of each of `others`. None fields stay None."""
    if isinstance(first, dict):
        if not others and len(first) == 1 and hasattr(obs := first.get("obs"), "shape"):  # fast path for most steps
            return {"obs": function(obs)}
        return {name: map_fields(function, part, *[other[name] for other in others]) for name, part in first.items()}
    if hasattr(first, "__dataclass_fields__"):
        return record_of(type(first), map_fields(function, vars(first), *map(vars, others)))
    return None if first is None else function(first, *others)


def put_rows(fields: Any, rows: Any, values: Any) -> None:
    map_fields(lambda field, value: field.__setitem__(rows, value), fields, values)


def record_of(kind: type[Record], fields: Fields) -> Record:
    """Build a dataclass from `fields`. Unlike the constructor, this accepts fields that the class does not declare."""
    record = kind.__new__(kind)
    vars(record).update(fields)
    return record


def by_path(fields: Fields) -> Fields:
    """From {"obs": {"speed": x}} to {"obs.speed": x}, without the fields that are None."""
    paths = {}
    for name, field in fields.items():
        if isinstance(field, dict):
            paths.update({f"{name}.{key}": part for key, part in field.items()})
        elif field is not None:
            paths[name] = field
    return paths


def nested(paths: Fields) -> Fields:
    """Undo `by_path`."""
    fields: Fields = {}
    for path, field in paths.items():
        if "." in path:
            name, _, key = path.partition(".")
            fields.setdefault(name, {})[key] = field
        else:
            fields[path] = field
    return fields


@dataclass
class Transition:
    """A batch of transitions. All fields share their leading axes: [env], or [time, env] once stacked.

    Any other tensor that you set as an attribute becomes a field too, which `stack`, `minibatches` and `Replay` keep.
    """

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    """The observation that the action led to. If the episode ended, this is its final observation."""
    terminated: Tensor
    """The episode reached a terminal state, so do not bootstrap from `next_obs`."""
    truncated: Tensor
    """The episode was cut off, for example by a time limit.

    Bootstrap from `next_obs`, unless `terminated` is set too.
    """
    mask: Tensor | None = None
    """The actions allowed in `obs`, if the environment provides masks."""
    next_mask: Tensor | None = None


def stack(records: Sequence[Record]) -> Record:
    """Stack dataclasses of tensors along a new first axis.

    None fields stay None, and non-tensor fields become lists.
    """
    fields: dict[str, Any] = {}
    for name, first in vars(records[0]).items():
        values = [getattr(record, name) for record in records]
        parts = by_path({name: first}).values()
        if parts and all(isinstance(part, Tensor) for part in parts):
            fields[name] = map_fields(lambda *rows: torch.stack(rows), *values)
        else:
            fields[name] = None if first is None else values
    return record_of(type(records[0]), fields)


def minibatches(batch: Record, count: int) -> Iterator[Record]:
    """Flatten and shuffle a dataclass of [time, env, ...] tensors, and yield `count` minibatches of near-equal size."""
    first = next(iter(by_path(vars(batch)).values()))
    if count > (rows := first.shape[0] * first.shape[1]):
        raise UserError(f"A rollout of {rows:,} steps cannot fill {count:,} minibatches. Lower --num-minibatches.")
    order = torch.randperm(rows, device=first.device)
    parts = map_fields(lambda field: field.flatten(0, 1).index_select(0, order).tensor_split(count), vars(batch))
    for i in range(count):
        yield record_of(type(batch), map_fields(itemgetter(i), parts))
