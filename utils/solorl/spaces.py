"""An environment's spaces as a policy sees them, and the leaves of a Dict or Tuple space."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Tuple

from solorl.errors import UserError

VECTOR = "vector"  # the field that holds all of an observation but its images, sets and graphs
UNBOUNDED = 1e9  # environments often write a huge number where they mean no bound
DISCRETE = (Discrete, MultiDiscrete, MultiBinary)
ActionKind = Literal["continuous", "discrete", "multi_discrete", "mixed"]


@dataclass(frozen=True, eq=False)
class Field:
    """The form of one row of a field."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    axes: str = ""
    """For an image, a letter for each axis: time, channel, height or width."""
    low: float = 0.0
    high: float = 1.0
    """An image's bounds, or 0 and 1 if it has none."""
    holds: Literal["", "set", "nodes", "edges"] = ""
    """For a table whose rows are in no order. Its first column is 1, or 0 in padding. An edge's ends follow that."""
    layout: str = ""
    """What such a table was read from."""

    def __eq__(self, other: object) -> bool:
        """No weight depends on the room in a table."""
        return isinstance(other, Field) and self._form() == other._form()

    def __hash__(self) -> int:
        return hash(self._form())

    def _form(self) -> tuple[Any, ...]:
        return self.shape[bool(self.holds) :], self.dtype, self.axes, self.low, self.high, self.holds, self.layout


@dataclass(frozen=True)
class Leaf:
    """An innermost space, and the keys that lead to it. `rows` are the leading axes of a batch of values."""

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

    def indices(self, whole: Any, rows: tuple[int, ...], xp: Any = np) -> tuple[Any, Any]:
        """A discrete leaf's entries counted from 0, and whether each is one of its choices."""
        counts, start, *_ = self._choices
        index = xp.asarray(self.of(whole)).reshape(*rows, len(counts)) - start
        return index, (index >= 0) & (index < counts) & (index % 1 == 0)

    def flat(self, whole: Any, rows: tuple[int, ...] = (), xp: Any = np) -> Any:
        """As gymnasium flattens it, except that a value past its range is an error, or NaN if `xp` cannot raise."""
        if isinstance(self.space, Box):
            return xp.asarray(self.of(whole), self.dtype).reshape(*rows, self.space.low.size)
        if not isinstance(self.space, DISCRETE):
            if not self.space.contains(value := self.of(whole)):
                raise UserError(f"The observation {self.name} is {value!r}, which is outside {self.space}.")
            return np.asarray(gym.spaces.flatten(self.space, value), np.float32)
        if (
            isinstance(self.space, MultiBinary)
            and not rows
            and {*(bits := np.ravel(self.of(whole))).tolist()} <= {0, 1}
        ):
            return bits.astype(np.float32).reshape(len(self._choices[0]))  # several times quicker than what follows
        (index, is_valid), (counts, start, entry, choice) = self.indices(whole, rows, xp), self._choices
        columns = index if isinstance(self.space, MultiBinary) else index[..., entry] == choice
        if xp is not np:
            return xp.where(is_valid.all(-1, keepdims=True), columns, math.nan)
        if not is_valid.all():
            *_, i = where = tuple(np.argwhere(~is_valid)[0])
            raise UserError(
                f"{f'The observation {self.name}'.strip()} has {index[where] + start[i]} in entry {i}, but its space "
                f"allows the whole numbers from {start[i]} to {start[i] + counts[i] - 1}."
            )
        return columns.astype(np.float32)

    @cached_property
    def _choices(self) -> tuple[np.ndarray, ...]:
        """Each entry's number of choices and its first, and each one-hot column's entry and choice."""
        counts = choices_of(self.space).ravel()
        start = np.broadcast_to(getattr(self.space, "start", 0), self.space.shape).ravel().astype(int)
        return counts, start, np.arange(len(counts)).repeat(counts), np.concatenate([*map(np.arange, counts)])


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


@dataclass(frozen=True)
class Spaces:
    """An environment as a policy sees it, in plain values that a model file can hold.

    An observation is a row of `obs_size` floats, unless `obs` says otherwise. An action is a row of `action_size`
    floats between `action_low` and `action_high`, or of one index for each entry of `action_choices`, counted from 0.
    A mixed action has its indices first, as floats too.
    If there are `agents`, each has a row of every field, padded to the widest, and all actions travel as floats.
    """

    obs_size: int
    obs_layout: str
    action_kind: ActionKind
    action_size: int
    action_layout: str
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    action_choices: tuple[int, ...] = ()
    frame_stack: int = 0
    frame_shape: tuple[int, ...] = ()
    agents: dict[str, "Spaces"] = field(default_factory=dict)
    # For export, which has no environment to ask.
    action_shape: tuple[int, ...] = ()
    action_start: tuple[int, ...] = ()
    action_is_whole: bool = False
    # Stored spaces are compared with today's, so a further field needs a default that older files would have had.
    obs_fields: dict[str, Field] = field(default_factory=dict)
    action_fields: dict[str, Field] = field(default_factory=dict)
    """The parts of a Dict or Tuple action, in the order of its row."""
    obs_dtype: str = field(default="float32", compare=False)

    @property
    def obs(self) -> Any:
        """The `Field` of an observation, or a dict of them by name."""
        if self.obs_fields:
            return self.obs_fields.get("", self.obs_fields)
        if self.frame_stack:
            return Field((self.frame_stack * self.frame_shape[0], *self.frame_shape[1:]), "uint8")
        return Field((len(self.agents), self.obs_size) if self.agents else (self.obs_size,), self.obs_dtype)

    @property
    def obs_shape(self) -> tuple[int, ...]:
        return self.obs.shape

    @property
    def obs_bytes(self) -> int:
        forms = (self.obs_fields or {"": self.obs}).values()
        return sum(math.prod(form.shape) * np.dtype(form.dtype).itemsize for form in forms)

    @property
    def images(self) -> dict[str, Field]:
        return {name: form for name, form in self.obs_fields.items() if form.axes}

    @property
    def tables(self) -> dict[str, Field]:
        """Sets, and the nodes and edges of graphs."""
        return {name: form for name, form in self.obs_fields.items() if form.holds}

    @property
    def needs_encoder(self) -> bool:
        return bool(self.images or self.tables or self.frame_stack)

    def blank_obs(self, rows: int) -> Any:
        blank = {name: np.zeros((rows, *f.shape), f.dtype) for name, f in (self.obs_fields or {"": self.obs}).items()}
        return blank.get("", blank)

    @property
    def groups(self) -> list[tuple["Spaces", list[int]]]:
        """Each distinct set of spaces among the agents, and the rows of the agents that have it."""
        each = list(self.agents.values())
        distinct = [spaces for row, spaces in enumerate(each) if spaces not in each[:row]]
        return [(spaces, [row for row, own in enumerate(each) if own == spaces]) for spaces in distinct]

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        agents = {name: Spaces.from_stored(own) for name, own in stored["agents"].items()}
        obs, action = (
            {n: Field(**form) for n, form in stored.get(f"{k}_fields", {}).items()} for k in ("obs", "action")
        )
        return replace(cls(**stored), agents=agents, obs_fields=obs, action_fields=action)

    def __str__(self) -> str:
        if self.agents:
            names = list(self.agents)
            return "; ".join(f"{own} for {', '.join(names[row] for row in rows)}" for own, rows in self.groups)
        bounds = f" from {list(self.action_low)} to {list(self.action_high)}" if self.action_low else ""
        parts = [f"{name or 'it'} read as a {f.axes} image" for name, f in self.images.items()]
        parts += [f"{name or 'it'} read from {f.layout}" for name, f in self.tables.items() if f.holds != "edges"]
        read = f" (with {', '.join(parts)})" if parts else ""
        return f"observations in {self.obs_layout}{read} and actions in {self.action_layout}{bounds}"


def action_entries(action: gym.Space) -> dict[str, Any]:
    """Those of `Spaces` that describe its actions."""
    parts = action_leaves(action)
    if not (parts and all(isinstance(part.space, Box | Discrete | MultiDiscrete | MultiBinary) for part in parts)):
        raise UserError(f"No script acts in {action}. Use Box, Discrete, MultiDiscrete or MultiBinary, nested or not.")
    low, high, choices, starts, fields = [], [], [], [], {}
    for part in parts:
        if isinstance(space := part.space, Box):
            low += space.low.astype(float).ravel().tolist()
            high += space.high.astype(float).ravel().tolist()
        else:
            choices += choices_of(space).ravel().tolist()
            starts += np.broadcast_to(getattr(space, "start", 0), space.shape).ravel().tolist()
        fields[part.name] = Field(space.shape, "int64" if np.issubdtype(space.dtype, np.integer) else "float32")
    kind = "mixed" if low and choices else "continuous" if low else "multi_discrete"
    lone = fields.pop("", Field(()))
    return {
        "action_kind": "discrete" if isinstance(action, Discrete) else kind,
        "action_size": len(choices) + len(low),
        "action_layout": layout_of(action),
        "action_low": tuple(low),
        "action_high": tuple(high),
        "action_choices": tuple(choices),
        "action_shape": lone.shape,
        "action_start": () if isinstance(action, MultiBinary) else tuple(starts),
        "action_is_whole": lone.dtype == "int64",
        "action_fields": fields,
    }


def layout_of(space: gym.Space) -> str:
    """What each flat position means. Models store this text, so it may not change, nor lean on gymnasium's repr."""
    if isinstance(space, Dict):
        return "Dict(" + ", ".join(f"{key}: {layout_of(part)}" for key, part in space.spaces.items()) + ")"
    if isinstance(space, Tuple | OneOf):
        return ("Tuple(" if isinstance(space, Tuple) else "OneOf(") + ", ".join(map(layout_of, space.spaces)) + ")"
    if isinstance(space, Discrete | MultiDiscrete):
        start = f", start={np.asarray(space.start).tolist()}" if np.any(space.start) else ""
        return f"{'Discrete' if isinstance(space, Discrete) else 'MultiDiscrete'}({choices_of(space).tolist()}{start})"
    name = "Box" if isinstance(space, Box) else type(space).__name__
    return f"{name}({', '.join(map(str, space.shape or ()))})"
