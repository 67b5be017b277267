"""Converts an environment's observations to named arrays, and the policy's flat actions to the environment's form."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Graph, MultiBinary

from solorl.errors import UserError
from solorl.masks import MaskReader, MaskRule
from solorl.records import Fields
from solorl.sets import WORD, Table
from solorl.spaces import VECTOR, Field, Leaf, Spaces, action_entries, action_leaves, assembled, layout_of, leaves

RAW = "raw"  # the form that flattens the whole observation into one vector, text and images included
FIELDS = "solorl_fields"  # the info key under which an adapter passes all fields other than the observation
AXES = ("hw", "hwc", "chw", "thwc", "tchw")
LARGE_FLOAT, LARGE_INTEGER = 2**4, 2**24  # from here up, float32's spacing is over 1e-6, and over 1
SMALLEST_SIDE, MOST_COLOURS = 5, 4  # of an image
SMALLEST_SIDE_OF_A_MAP = 16  # a smaller float matrix is more likely a table than an image


class Schema:
    """How observations and actions are converted for a policy. `spaces` describes the result.

    With `form` "flat", an observation is one vector. With "images", each image, set and graph is a separate field, and
    the other parts share one vector. With "fields", every part is a separate field. `read_as` holds the values of
    --read-as, in which the parts' names start with `prefix`.
    """

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        form: str = RAW,
        read_as: Sequence[str] = (),
        prefix: tuple[str, ...] = (),
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.own: dict[str, tuple[Leaf, Field]] = {}
        """The parts that are separate fields."""
        self.tables: list[Table] = []
        self.joined: list[Leaf] = []
        """The parts that are concatenated into the vector."""
        self.readings: dict[str, str] = {}
        """For each part that needed a choice, the value of --read-as that applies."""
        self.notes: dict[str, str] = {}
        """For each part, a description of how it is read, to print for the user."""
        actions, asked = action_entries(action_space), asked_of(read_as)
        for leaf in leaves(observation_space):
            named = Leaf((*prefix, *leaf.keys), leaf.space)
            wish = next((asked[name] for name in names_over(named.name) if name in asked), None)
            self.notes[named.name] = self._place(leaf, named, wish, form)
        fields = {name: field for name, (_, field) in self.own.items()}
        fields |= {name: field for table in self.tables for name, field in table.fields.items()}
        if not (fields or self.joined):
            raise UserError(
                f"{observation_space} has nothing to learn from, because text is left out. Encode it as numbers."
            )
        if self.joined and VECTOR in fields:
            raise UserError(f"An image or a set cannot have the name {VECTOR}, which is reserved. Rename it.")
        size, dtype = sum(map(_size, self.joined)), max((leaf.dtype for leaf in self.joined), default="float32")
        fields |= {VECTOR: Field((size,), dtype)} if fields and self.joined else {}
        self.spaces = Spaces(size, layout_of(observation_space), obs_fields=fields, obs_dtype=dtype, **actions)
        self._is_one_box = isinstance(observation_space, Box) and not fields

    def _place(self, leaf: Leaf, named: Leaf, wish: str | None, form: str) -> str:
        """Add a part to `own`, `tables` or `joined`, unless it is skipped. Returns its entry for `notes`."""
        is_plain = isinstance(leaf.space, Box) and len(leaf.space.shape) < 2 and not (leaf.keys or wish)
        if is_plain or form == RAW:
            self.joined.append(leaf)
            return ""
        how = self.readings[named.name] = wish or _usual_reading(named, form)
        if how == "skip":
            return "left out" if wish else "text, left out"
        if WORD.fullmatch(how):
            if form == "flat":
                raise no_encoder(named)
            self.tables.append(Table(leaf, named.name, how))
            return str(self.tables[-1])
        if how in AXES and form != "flat":
            self.own[leaf.name] = leaf, (field := image_field(named, how))
            return describe_image(field)
        leaf, size = replace(leaf, dtype=how) if how == "float64" else leaf, _size(leaf)
        if form == "fields":
            shape = (leaf.space.shape or (1,)) if isinstance(leaf.space, Box) else (size,)
            self.own[leaf.name] = leaf, Field(shape, leaf.dtype)
        else:
            self.joined.append(leaf)
        if how in AXES:
            return f"an image, which this script flattens to {size} numbers"
        return f"a vector of {size}" + ", in float64" * (how == "float64")

    @property
    def parts(self) -> list[Leaf]:
        """All parts that are read, except sets and graphs."""
        return [*(leaf for leaf, _ in self.own.values()), *self.joined]

    def encode(self, obs: Any, rows: tuple[int, ...] = (), xp: Any = np) -> Any:
        """Copy an observation, or a batch with leading axes `rows`, into fields. `xp` is NumPy or a module like it."""
        try:
            if self._is_one_box:
                return xp.array(obs, self.spaces.obs_dtype).reshape(*rows, self.spaces.obs_size)
            fields = {name: _to_field(leaf, field, obs, rows, xp) for name, (leaf, field) in self.own.items()}
            for table in self.tables:
                fields |= table.encode(obs, rows)
            if self.joined:
                fields[VECTOR if fields else ""] = xp.concatenate([x.flat(obs, rows, xp) for x in self.joined], -1)
            return fields.get("", fields)
        except (ValueError, TypeError, IndexError, KeyError) as error:
            raise UserError(
                f"The environment declares observations in {self.spaces.obs_layout} but returned {obs!r}. "
                "Correct its observation_space."
            ) from error

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """Convert [rows, action_size] to a new array that holds one action of the environment's space in each row."""
        if not self.spaces.action_fields:
            return _inside(self.action_space, actions)
        parts = action_leaves(self.action_space)
        columns = np.split(actions, np.cumsum([math.prod(part.space.shape) for part in parts])[:-1], axis=1)
        values = {part.keys: _inside(part.space, own) for part, own in zip(parts, columns, strict=True)}
        rows = (assembled(self.action_space, {keys: x[i] for keys, x in values.items()}) for i in range(len(actions)))
        return np.fromiter(rows, object)

    def require_parts(self, read_as: Sequence[str]) -> None:
        for name in asked_of(read_as).keys() - {name for part in self.notes for name in names_over(part)}:
            known = ", ".join(filter(None, self.notes)) or "a single part, which needs no NAME="
            raise UserError(f"--read-as {name}: the observation has no part of that name. It has {known}.")

    def words_needed(self, obs: Any, read_as: Sequence[str]) -> list[str]:
        """The --read-as values that `obs` calls for: more rows for a large set, and float64 for large numbers."""
        asked, words = asked_of(read_as), list[str]()
        for table in (table for table in self.tables if asked.keys().isdisjoint(names_over(table.leaf.name))):
            with suppress(LookupError, TypeError, ValueError):
                words += table.more_room(obs)
        for leaf in (*self.joined, *(leaf for leaf, field in self.own.values() if not field.axes)):
            is_wide = isinstance(leaf.space, Box) and not np.can_cast(leaf.space.low.dtype, np.float32)
            if is_wide and asked.keys().isdisjoint(names_over(leaf.name)):
                with suppress(LookupError, TypeError, ValueError):  # `encode` will report the error
                    limit = LARGE_FLOAT if leaf.space.low.dtype.kind == "f" else LARGE_INTEGER
                    words += [f"{leaf.name}=float64"] * bool(np.abs(leaf.of(obs)).max() >= limit)
        return words


def schema_of(env: gym.Env, form: str = RAW, read_as: Sequence[str] = ()) -> Schema:
    """The schema that one of solorl's wrappers holds for this observation space, or else a new one."""
    own = env.get_wrapper_attr("solorl_schema") if env.has_wrapper_attr("solorl_schema") else None
    if own and own.observation_space is env.observation_space:
        return own
    return Schema(env.observation_space, env.action_space, form, read_as)


class Reader:
    """Turns one environment's observation and info into the policy's inputs: "obs", and any others such as "mask"."""

    def __init__(self, schema: Schema, masks: MaskRule | None = None, env: gym.Env | None = None) -> None:
        """Pass `env` so that masks from its `action_masks` method are found too."""
        self.schema, self.masks = schema, MaskReader(env or schema, schema.spaces.action_choices, masks)

    def __call__(self, obs: Any, info: dict[str, Any], terminated: bool = False, truncated: bool = False) -> Fields:
        if FIELDS in info:
            return {"obs": self.schema.encode(obs), **info[FIELDS]}
        mask, encoded = self.masks.read(obs, info, terminated, truncated), self.schema.encode(obs)
        return {"obs": encoded} if mask is None else {"obs": encoded, "mask": mask}


def asked_of(read_as: Sequence[str]) -> dict[str, str]:
    asked = {name: how for name, _, how in (word.rpartition("=") for word in read_as)}
    for how in set(asked.values()) - {*AXES, "vector", "float64", "skip"}:
        if not WORD.fullmatch(how):
            kinds = f"{', '.join(AXES)}, vector, float64, set, set:SIZE, graph:NODES:EDGES or skip"
            raise UserError(f"--read-as takes {kinds}, not {how}.")
    return asked


def names_over(name: str) -> list[str]:
    """A part's name, followed by the names of the Dicts and Tuples that contain it, innermost first."""
    return [name.rsplit("/", depth)[0] for depth in range(name.count("/") + 1)]


def _usual_reading(leaf: Leaf, form: str) -> str:
    if getattr(leaf.space.dtype, "kind", "") == "U":
        return "skip"
    if isinstance(leaf.space, Graph | gym.spaces.Sequence):
        return "graph" if isinstance(leaf.space, Graph) else "set"
    if (axes := axes_of(leaf)) is None and form != "flat":
        raise ambiguous(leaf)
    return "hwc" if axes is None else axes or "vector"


def no_encoder(leaf: Leaf) -> UserError:
    way_out = f", or leave it out with --read-as {leaf.name}=skip" if leaf.name else ""
    return UserError(
        f"This script cannot read {leaf.name or 'the observation'}, in {leaf.space}, as a set or a graph. "
        f"Run solorl check to list the scripts that can, or pad it into a Box that is read as a vector{way_out}."
    )


def _size(leaf: Leaf) -> int:
    try:
        return gym.spaces.flatdim(leaf.space)
    except (ValueError, NotImplementedError) as error:
        way_out = f", or leave them out with --read-as {leaf.name}=skip" if leaf.name else ""
        raise UserError(f"Observations in {leaf.space} have no fixed size. Pad them into a Box{way_out}.") from error


def _to_field(leaf: Leaf, field: Field, obs: Any, rows: tuple[int, ...], xp: Any) -> Any:
    if not field.axes:
        return leaf.flat(obs, rows, xp).reshape(*rows, *field.shape).copy()
    given = xp.asarray(leaf.of(obs))
    if xp is not np:  # a traced array's values cannot be checked
        return given.astype(field.dtype).reshape(*rows, *field.shape)
    with np.errstate(invalid="ignore"):
        image = np.array(given, field.dtype, order="C")
    is_changed = field.dtype == "uint8" and given.dtype != np.uint8 and not np.array_equal(image, given)
    if is_changed or image.shape != (*rows, *field.shape) or (not isinstance(leaf.space, Box) and image.max() > 1):
        raise UserError(
            f"The environment declares the image {leaf.name} in {leaf.space}, but returned shape {given.shape} with "
            f"{given.dtype} from {given.min():g} to {given.max():g}. Correct its observation_space."
        )
    return image


def _inside(space: Any, actions: np.ndarray) -> np.ndarray:
    actions = actions.reshape(-1, *space.shape)
    if not hasattr(space, "low"):
        return (actions + getattr(space, "start", 0)).astype(space.dtype, copy=False)
    if space.low.dtype.kind != "f":
        actions = actions.round()
    return np.minimum(np.maximum(actions, space.low), space.high).astype(space.dtype, copy=False)


def axes_of(leaf: Leaf) -> str | None:
    """Infer an image's axes, such as "hwc". Returns "" if it is not an image, and None if the shape is ambiguous."""
    space, shape = leaf.space, list(leaf.space.shape or ())
    if not isinstance(space, Box | MultiBinary) or len(shape) not in (2, 3, 4):
        return ""
    if len(shape) == 2:
        is_even = isinstance(space, MultiBinary) or (np.ptp(_finite(space.low)) == np.ptp(_finite(space.high)) == 0)
        is_map = min(shape) >= SMALLEST_SIDE_OF_A_MAP and is_even and (shape[0] == shape[1] or _is_bounded(space))
        return "hw" if is_map or (min(shape) >= SMALLEST_SIDE and _is_bytes(space)) else ""
    time, (first, middle, last) = "t" * (len(shape) == 4), shape[-3:]
    fitting = {axes for axes, side in {"hwc": first, "chw": last}.items() if min(side, middle) >= SMALLEST_SIDE}
    if len(fitting) == 2:
        if (first == middle) != (middle == last):
            fitting = {"hwc" if first == middle else "chw"}
        elif 2 * last <= min(first, middle) or 2 * first <= min(middle, last):
            fitting = {"hwc" if last < first else "chw"}
    elif min(first, last) > MOST_COLOURS:
        return ""
    return None if len(fitting) == 2 else "".join(time + axes for axes in fitting)


def ambiguous(leaf: Leaf) -> UserError:
    name, time = f"{leaf.name}=" if leaf.name else "", "t" * (len(leaf.space.shape) == 4)
    return UserError(
        f"The observation {leaf.name}{' ' * bool(name)}of shape {leaf.space.shape} could have its channels first or "
        f"last. Add --read-as {name}{time}chw or {name}{time}hwc, or {name}vector if it is not an image."
    )


def image_field(leaf: Leaf, axes: str) -> Field:
    space = leaf.space
    if not isinstance(space, Box | MultiBinary) or len(axes) != len(space.shape):
        raise UserError(f"--read-as {axes} needs a Box with {len(axes)} axes, but {leaf.name or 'it'} is {space}.")
    low, high = (float(space.low.min()), float(space.high.max())) if isinstance(space, Box) else (0.0, 1.0)
    bounds = (low, high) if low < high and _is_bounded(space) else (0.0, 1.0)
    return Field(space.shape, "uint8" if _is_bytes(space) else "float32", axes, *bounds)


def image_shape(field: Field) -> tuple[int, int, int]:
    """Channels, height and width. Stacked frames count as channels."""
    sizes = dict(zip(field.axes, field.shape, strict=True))
    return sizes.get("t", 1) * sizes.get("c", 1), sizes["h"], sizes["w"]


def describe_image(field: Field) -> str:
    words = {"t": "frames", "c": "channels", "h": "height", "w": "width"}
    sizes = ", ".join(f"{words[axis]} {size}" for size, axis in zip(field.shape, field.axes, strict=True))
    return f"an image ({sizes}), scaled from {field.low:g} to {field.high:g}"


def _finite(bound: np.ndarray) -> np.ndarray:
    return np.nan_to_num(bound.astype(float), posinf=1e300, neginf=-1e300)


def _is_bounded(space: Box | MultiBinary) -> bool:
    """Whether the bounds are real ones. Environments often use float32's largest number to mean unbounded."""
    return isinstance(space, MultiBinary) or max(abs(float(space.low.min())), abs(float(space.high.max()))) < 1e38


def _is_bytes(space: Box | MultiBinary) -> bool:
    return isinstance(space, MultiBinary) or (
        space.low.dtype.kind in "biu" and 0 <= space.low.min() <= space.high.max() < 256
    )
