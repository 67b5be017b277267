"""Rebuild an environment's spaces from the description that a model file stores."""

import math
import re
from ast import literal_eval
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, OneOf, Sequence, Text, Tuple

from solorl.errors import UserError
from solorl.schema import Schema, asked_of, names_over
from solorl.spaces import Field, Spaces, action_leaves, assembled, leaves

KIND = re.compile(r"(\w+)\(")
KEY = re.compile(r"(.*?): (?=[A-Z]\w*\()", re.DOTALL)


def schema_for(spaces: Spaces, form: str, read_as: list[str]) -> Schema:
    """Build a schema that encodes observations and decodes actions as in the model's training."""
    if spaces.frame_stack:
        return Schema(Box(0, 255, spaces.obs_shape, np.uint8), _action_space(spaces), "images", ["chw"])
    whole, asked, words, parts = _parsed(spaces.obs_layout)[0], asked_of(read_as), [], {}
    for leaf in leaves(whole):
        parts[leaf.keys] = leaf.space
        if image := spaces.images.get(leaf.name):
            dtype: Any = np.dtype(image.dtype).type
            parts[leaf.keys] = Box(image.low, image.high, image.shape, dtype)
            words.append(f"{leaf.name}={image.axes}")
        elif tables := _tables_of(spaces, leaf.name):
            parts[leaf.keys] = _unordered_space(tables)
            word = "graph" if len(tables) > 1 else "set"
            words.append(f"{leaf.name}={':'.join([word, *(str(table.shape[0]) for table in tables)])}")
        elif not isinstance(leaf.space, Text):
            wish = next((asked[name] for name in names_over(leaf.name) if name in asked), "")
            words.append(f"{leaf.name}={wish if wish in ('skip', 'float64') else 'vector'}")
    return Schema(_as_space(assembled(whole, parts)), _action_space(spaces), form, words)


def _tables_of(spaces: Spaces, name: str) -> list[Field]:
    names = name, *(f"{name}/{part}".removeprefix("/") for part in ("nodes", "edges"))
    return [spaces.tables[own] for own in names if own in spaces.tables]


def _unordered_space(tables: list[Field]) -> gym.Space:
    kind, _, inside = tables[0].layout.partition("(")
    elements: Any = [*_parsed(f"Tuple({inside}")[0]]  # type: ignore[misc]
    for element, table in zip(elements, tables, strict=False):
        for leaf in (leaf for leaf in leaves(element) if isinstance(leaf.space, Box)):
            leaf.space.low = leaf.space.low.astype(table.dtype)
    if kind == "Graph":
        return Graph(elements[0], elements[1] if elements[1:] else None)
    if kind == "Rows":
        dtype: Any = np.dtype(tables[0].dtype).type
        return Box(-np.inf, np.inf, (tables[0].shape[0], *elements[0].shape), dtype)
    return Sequence(elements[0], stack=kind == "Stack")


def _action_space(spaces: Spaces) -> gym.Space:
    whole, parts, bounds = _parsed(spaces.action_layout)[0], {}, np.array([spaces.action_low, spaces.action_high])
    for leaf in action_leaves(whole):
        parts[leaf.keys] = leaf.space
        if isinstance(leaf.space, Box):
            own, bounds = np.split(bounds, [math.prod(leaf.space.shape)], axis=1)
            field = spaces.action_fields.get(leaf.name)
            dtype: Any = np.int64 if (field.dtype == "int64" if field else spaces.action_is_whole) else np.float32
            low, high = (np.array(x, dtype) for x in own.reshape(2, *leaf.space.shape))
            parts[leaf.keys] = Box(low, high, dtype=dtype)
    return _as_space(assembled(whole, parts))


def _as_space(parts: Any) -> gym.Space:
    if isinstance(parts, dict):
        return Dict([(key, _as_space(part)) for key, part in parts.items()])
    return Tuple(map(_as_space, parts)) if isinstance(parts, tuple) else parts


def _parsed(layout: str) -> tuple[gym.Space, str]:
    """Invert `layout_of` for the first space in `layout`. Also returns the remaining text. A Box is unbounded."""
    if not (found := KIND.match(layout)):
        raise UserError(f"predict cannot read the model's space at {layout!r}. Use solorl.Player instead.")
    kind, rest = found[1], layout[found.end() :]
    if kind in ("Dict", "Tuple", "OneOf"):
        keys, parts = [], []
        while not rest.startswith(")"):
            if kind == "Dict" and (key := KEY.match(rest)):
                keys.append(key[1])
                rest = rest[key.end() :]
            part, rest = _parsed(rest)
            parts.append(part)
            rest = rest.removeprefix(", ")
        whole = (
            Dict([*zip(keys, parts, strict=True)]) if kind == "Dict" else (Tuple if kind == "Tuple" else OneOf)(parts)
        )
        return whole, rest[1:]
    inside, _, rest = rest.partition(")")
    numbers = literal_eval(f"[{inside.replace('start=', '')}]")
    if kind == "Discrete":
        return Discrete(numbers[0], start=sum(numbers[1:])), rest
    if kind == "MultiDiscrete":
        return MultiDiscrete(numbers[0], start=(numbers[1:] or [None])[0]), rest
    if kind == "MultiBinary":
        return MultiBinary(numbers), rest
    return Box(-np.inf, np.inf, numbers) if kind == "Box" else Text(1), rest  # a placeholder: other kinds are ignored
