"""The innermost spaces of a Dict or a Tuple, and their values."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from solorl.system.errors import UserError


class Leaf(NamedTuple):
    keys: tuple[Any, ...]
    space: Any
    dtype: str = "float32"
    """What its numbers are read as."""

    @property
    def name(self) -> str:
        return "/".join(map(str, self.keys))

    def of(self, value: Any) -> Any:
        for key in self.keys:
            value = value[key]
        return value

    def flat(self, whole: Any) -> np.ndarray:
        """As gymnasium flattens it, which would put a value past its range into some other place."""
        value, space = self.of(whole), self.space
        if isinstance(space, Box):
            return np.asarray(value, self.dtype).reshape(space.low.size)
        if isinstance(space, MultiBinary) and {*(bits := np.ravel(value)).tolist()} <= {0, 1}:
            return bits.astype(np.float32).reshape(math.prod(space.shape))
        if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
            if not space.contains(value):
                raise UserError(f"The observation {self.name} is {value!r}, which is outside {space}.")
            return np.asarray(gym.spaces.flatten(space, value), np.float32)
        counts, start = choices_of(space).ravel(), np.ravel(getattr(space, "start", 0))
        index = (entries := np.reshape(value, len(counts))) - start
        for i in (~((index >= 0) & (index < counts) & (index % 1 == 0))).nonzero()[0]:
            where = " ".join(["The observation", *filter(None, [self.name]), f"has {entries[i]} in entry {i}"])
            first = start[i % len(start)]
            raise UserError(f"{where}, but its space allows the whole numbers from {first} to {first + counts[i] - 1}.")
        row = np.zeros(counts.sum(), np.float32)
        row[counts.cumsum() - counts + index.astype(int)] = 1
        return row


def leaves(space: gym.Space, keys: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    if not isinstance(space, Dict | Tuple):
        yield Leaf(keys, space)
        return
    for key, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
        yield from leaves(part, (*keys, key))


def action_leaves(space: gym.Space) -> list[Leaf]:
    """In the order of an action's row, where the discrete parts come first."""
    return sorted(leaves(space), key=lambda leaf: isinstance(leaf.space, Box))


def assembled(space: gym.Space, values: dict[tuple[Any, ...], Any], keys: tuple[Any, ...] = ()) -> Any:
    """A value of `space`, from those of its leaves."""
    if isinstance(space, Dict):
        return {key: assembled(part, values, (*keys, key)) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(assembled(part, values, (*keys, key)) for key, part in enumerate(space.spaces))
    return values[keys]


def as_value_of(space: gym.Space, value: Any) -> Any:
    """A copy of `value`, whose parts may be any arrays, in the types that `space` holds."""
    parts = {leaf.keys: np.array(leaf.of(value), leaf.space.dtype).reshape(leaf.space.shape) for leaf in leaves(space)}
    scalars = {leaf.keys: parts[leaf.keys][()] for leaf in leaves(space) if isinstance(leaf.space, Discrete)}
    return assembled(space, parts | scalars)


def choices_of(space: Discrete | MultiDiscrete | MultiBinary) -> np.ndarray:
    if isinstance(space, MultiBinary):
        return np.full(space.shape, 2)
    return np.asarray(space.n if isinstance(space, Discrete) else space.nvec)
