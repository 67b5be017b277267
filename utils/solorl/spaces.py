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

VECTOR = "vector"  # the field that holds every part of an observation except images, sets and graphs
UNBOUNDED = 1e9  # environments often write a huge number where they mean no bound
DISCRETE = (Discrete, MultiDiscrete, MultiBinary)
ActionKind = Literal["continuous", "discrete", "multi_discrete", "mixed"]


@dataclass(frozen=True, eq=False)
class Field:
    """The shape and type of one field of an observation or action, without batch axes."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    axes: str = ""
    """For an image, a letter for each axis: time, channel, height or width."""
    low: float = 0.0
    high: float = 1.0
    """An image's bounds, or 0 and 1 if it is unbounded."""
    holds: Literal["", "set", "nodes", "edges"] = ""
    """Set for a table of unordered rows. Column 0 is 1 in real rows and 0 in padding. In edges, the two ends follow."""
    layout: str = ""
    """A description of the space that the table was read from."""

    def __eq__(self, other: object) -> bool:
        """Ignores a table's maximum number of rows, since no weight depends on it."""
        return isinstance(other, Field) and self._form() == other._form()

    def __hash__(self) -> int:
        return hash(self._form())

    def _form(self) -> tuple[Any, ...]:
        return self.shape[bool(self.holds) :], self.dtype, self.axes, self.low, self.high, self.holds, self.layout


@dataclass(frozen=True)
class Leaf:
    """An innermost space, and the keys that lead to it.

    In the methods, `rows` is the shape of a batch's leading axes.
    """

    keys: tuple[Any, ...]
    space: Any
    dtype: str = "float32"
    """The dtype that its values are converted to."""

    @property
    def name(self) -> str:
        return "/".join(map(str, self.keys))

    def of(self, value: Any) -> Any:
        for key in self.keys:
            value = value[key]
        return value

    def indices(self, whole: Any, rows: tuple[int, ...], xp: Any = np) -> tuple[Any, Any]:
        """For a discrete leaf: its values as indices from 0, and whether each is valid."""
        counts, start, *_ = self._choices
        index = xp.asarray(self.of(whole)).reshape(*rows, len(counts)) - start
        return index, (index >= 0) & (index < counts) & (index % 1 == 0)

    def flat(self, whole: Any, rows: tuple[int, ...] = (), xp: Any = np) -> Any:
        """Flatten as gymnasium does, except that a discrete value out of range raises, or becomes NaN under JAX."""
        if isinstance(self.space, Box):
            return xp.asarray(self.of(whole), self.dtype).reshape(*rows, self.space.low.size)
        if not isinstance(self.space, DISCRETE):
            if not self.space.contains(value := self.of(whole)):
                raise UserError(f"The observation {self.name} is {value!r}, which is outside {self.space}.")
            return np.asarray(gym.spaces.flatten(self.space, value), np.float32)
        if not rows and xp is np and (quick := self._flat_if_simple(self.of(whole))) is not None:
            return quick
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

    def _flat_if_simple(self, value: Any) -> np.ndarray | None:
        """For one valid Discrete or MultiBinary value, this is several times faster than the general path."""
        if isinstance(self.space, MultiBinary) and {*(bits := np.ravel(value)).tolist()} <= {0, 1}:
            return bits.astype(np.float32).reshape(len(self._choices[0]))
        if isinstance(self.space, Discrete) and isinstance(value, int | np.integer):
            one_hot = np.zeros(self.space.n, np.float32)
            if 0 <= (index := int(value) - int(self.space.start)) < len(one_hot):
                one_hot[index] = 1
                return one_hot
        return None

    @cached_property
    def _choices(self) -> tuple[np.ndarray, ...]:
        """For each entry, its number of choices and first value. For each one-hot column, its entry and choice."""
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
    """The leaves in the order of a flat action: discrete parts first."""
    return sorted(leaves(space), key=lambda leaf: isinstance(leaf.space, Box))


def assembled(space: gym.Space, values: dict[tuple[Any, ...], Any], keys: tuple[Any, ...] = ()) -> Any:
    """Build a nested value of `space` from the values of its leaves."""
    if isinstance(space, Dict):
        return {key: assembled(part, values, (*keys, key)) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(assembled(part, values, (*keys, key)) for key, part in enumerate(space.spaces))
    return values[keys]


def as_value_of(space: gym.Space, value: Any) -> Any:
    """A copy of `value`, whose parts may be any array-likes, with the dtypes and shapes that `space` declares."""
    parts = {leaf.keys: np.array(leaf.of(value), leaf.space.dtype).reshape(leaf.space.shape) for leaf in leaves(space)}
    scalars = {leaf.keys: parts[leaf.keys][()] for leaf in leaves(space) if isinstance(leaf.space, Discrete)}
    return assembled(space, parts | scalars)


def choices_of(space: Discrete | MultiDiscrete | MultiBinary) -> np.ndarray:
    if isinstance(space, MultiBinary):
        return np.full(space.shape, 2)
    return np.asarray(space.n if isinstance(space, Discrete) else space.nvec)


@dataclass(frozen=True)
class Spaces:
    """The observation and action spaces as a policy sees them, in plain values that a model file can store.

    An observation is a vector of `obs_size` floats, unless `obs` describes images or named fields. An action has
    `action_size` entries: floats between `action_low` and `action_high`, or one zero-based index for each entry of
    `action_choices`. A mixed action has its indices first, stored as floats. With several `agents`, every field has one
    row per agent, padded to the widest, and all actions are floats.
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
    # Stored spaces are compared with current ones, so a new field needs a default that is right for older files.
    obs_fields: dict[str, Field] = field(default_factory=dict)
    action_fields: dict[str, Field] = field(default_factory=dict)
    """The parts of a Dict or Tuple action, in their order in the flat action."""
    obs_dtype: str = field(default="float32", compare=False)

    @property
    def obs(self) -> Any:
        """The shape and dtype of an observation as a `Field`, or a dict of them by name."""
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
        """The agents grouped by identical spaces, as pairs of the spaces and the agents' row indices."""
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
    """The constructor arguments of `Spaces` that describe this action space."""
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
    """Describe a space's structure. Models store this text, so it must not change or depend on gymnasium's repr."""
    if isinstance(space, Dict):
        return "Dict(" + ", ".join(f"{key}: {layout_of(part)}" for key, part in space.spaces.items()) + ")"
    if isinstance(space, Tuple | OneOf):
        return ("Tuple(" if isinstance(space, Tuple) else "OneOf(") + ", ".join(map(layout_of, space.spaces)) + ")"
    if isinstance(space, Discrete | MultiDiscrete):
        start = f", start={np.asarray(space.start).tolist()}" if np.any(space.start) else ""
        return f"{'Discrete' if isinstance(space, Discrete) else 'MultiDiscrete'}({choices_of(space).tolist()}{start})"
    name = "Box" if isinstance(space, Box) else type(space).__name__
    return f"{name}({', '.join(map(str, space.shape or ()))})"
