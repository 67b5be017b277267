"""Reading an observation space part by part: as images, as numbers, or not at all."""

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from solorl.spaces.fields import VECTOR, Field
from solorl.spaces.images import AXES, ambiguous, axes_of, describe, image_field
from solorl.spaces.leaves import Leaf, leaves
from solorl.system.errors import UserError

LARGE_FLOAT, LARGE_INTEGER = 2**4, 2**24  # from here on, float32's steps are over a millionth, and over 1


class Read(gym.Wrapper):
    """Changes no observation. Its space tells `Spaces` and `Codec` how to read one."""

    def __init__(self, env: gym.Env, form: str, read_as: Sequence[str]) -> None:
        super().__init__(env)
        self.observation_space = marked(env.observation_space, form, read_as)


def asked_of(read_as: Sequence[str]) -> dict[str, str]:
    asked = {name: how for name, _, how in (word.rpartition("=") for word in read_as)}
    for how in set(asked.values()) - {*AXES, "vector", "float64", "skip"}:
        raise UserError(f"--read-as takes {', '.join(AXES)}, vector, float64 or skip, not {how}.")
    return asked


def names_over(name: str) -> list[str]:
    """A part's name, and then those of the Dicts and Tuples around it."""
    return [name.rsplit("/", depth)[0] for depth in range(name.count("/") + 1)]


def require_parts(read_as: Sequence[str], parts: Collection[str]) -> None:
    for name in asked_of(read_as).keys() - {name for part in parts for name in names_over(part)}:
        known = ", ".join(filter(None, parts)) or "a single part, which needs no NAME="
        raise UserError(f"--read-as {name}: the observation has no part of that name. It has {known}.")


def marked(space: gym.Space, form: str, read_as: Sequence[str], keys: tuple[str, ...] = ()) -> Any:
    """A copy of `space` that carries its reading, as `EnvSource.obs_form` describes. `keys` go before each name."""
    asked, notes = asked_of(read_as), {}
    own: dict[str, tuple[Leaf, Field]] = {}
    joined: list[Leaf] = []
    for leaf in leaves(space):
        named = Leaf((*keys, *leaf.keys), leaf.space)
        wish = next((asked[name] for name in names_over(named.name) if name in asked), None)
        how = _choose(named, wish, form)
        if how in AXES and form != "flat":
            own[leaf.name] = leaf, (field := image_field(named, how))
            notes[named.name] = describe(field)
        elif how == "skip":
            notes[named.name] = "left out" if wish else "text, left out"
        else:
            notes[named.name] = f"a vector of {_size(leaf)}"
            if how == "float64":
                leaf = leaf._replace(dtype=how)
                notes[named.name] += ", in float64"
            elif how != "vector":
                notes[named.name] = f"an image, which this script flattens to {_size(leaf)} numbers"
            if form == "fields":
                shape = (leaf.space.shape or (1,)) if isinstance(leaf.space, Box) else (_size(leaf),)
                own[leaf.name] = leaf, Field(shape, leaf.dtype)
            else:
                joined.append(leaf)
    if not (own or joined):
        raise UserError(f"Nothing in {space} can be learned from, as text is left out. Turn it into numbers.")
    if joined and VECTOR in own:
        raise UserError(f"An image cannot have the name {VECTOR}, which is for the rest of the observation. Rename it.")
    fields, size = {name: field for name, (_, field) in own.items()}, sum(map(_size, joined))
    result: Any = copy.copy(space)
    result.solorl_notes, result.solorl_parts = notes, (own, joined)
    dtype = "float64" if any(leaf.dtype == "float64" for leaf in joined) else "float32"
    result.solorl_details = {
        "obs_size": size,
        "obs_dtype": dtype,
        "obs_fields": fields | ({VECTOR: Field((size,), dtype)} if own and joined else {}),
    }
    if own or len(joined) < len(notes) or dtype == "float64":
        result.solorl_split = partial(_split, own, joined)
    return result


def too_fine_for_float32(space: gym.Space, obs: Any, read_as: Sequence[str]) -> list[str]:
    """The words for --read-as that keep 64 bits in those parts of `obs` where rounding might lose a signal."""
    own, joined = getattr(space, "solorl_parts", ({}, list(leaves(space))))
    asked, words = asked_of(read_as), []
    for leaf in (*joined, *(leaf for leaf, form in own.values() if not form.axes)):
        is_wide = isinstance(leaf.space, Box) and not np.can_cast(leaf.space.low.dtype, np.float32)
        if is_wide and asked.keys().isdisjoint(names_over(leaf.name)):
            with suppress(LookupError, TypeError, ValueError):  # reading it will name the fault
                limit = LARGE_FLOAT if leaf.space.low.dtype.kind == "f" else LARGE_INTEGER
                words += [f"{leaf.name}=float64"] * bool(np.abs(leaf.of(obs)).max() >= limit)
    return words


def _choose(leaf: Leaf, asked: str | None, form: str) -> str:
    if asked:
        return asked
    if getattr(leaf.space.dtype, "kind", "") == "U":
        return "skip"
    if (axes := axes_of(leaf)) is None and form != "flat":
        raise ambiguous(leaf)
    return "hwc" if axes is None else axes or "vector"


def _size(leaf: Leaf) -> int:
    try:
        return gym.spaces.flatdim(leaf.space)
    except (ValueError, NotImplementedError) as error:
        way_out = f", or leave them out with --read-as {leaf.name}=skip" if leaf.name else ""
        raise UserError(f"Observations in {leaf.space} have no fixed size. Pad them into a Box{way_out}.") from error


def _split(own: dict[str, tuple[Leaf, Field]], joined: list[Leaf], obs: Any) -> Any:
    fields = {name: _to_field(leaf, form, obs) for name, (leaf, form) in own.items()}
    if joined:
        fields[VECTOR if own else ""] = np.concatenate([leaf.flat(obs) for leaf in joined])
    return fields.get("", fields)


def _to_field(leaf: Leaf, form: Field, obs: Any) -> np.ndarray:
    if not form.axes:
        return leaf.flat(obs).reshape(form.shape).copy()
    given = np.asarray(leaf.of(obs))
    with np.errstate(invalid="ignore"):
        image = np.array(given, form.dtype, order="C")
    is_changed = form.dtype == "uint8" and given.dtype != np.uint8 and not np.array_equal(image, given)
    if is_changed or image.shape != form.shape or (not isinstance(leaf.space, Box) and image.max() > 1):
        raise UserError(
            f"The environment declares the image {leaf.name} in {leaf.space}, but returned shape {given.shape} with "
            f"{given.dtype} from {given.min():g} to {given.max():g}. Correct its observation_space."
        )
    return image
