"""Reading a Sequence, a Graph or the rows of a Box into padded tables of a fixed size."""

import re
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Graph, GraphInstance, Sequence

from solorl.errors import UserError
from solorl.spaces import Field, Leaf, layout_of, leaves

WORD = re.compile(r"set(:[1-9]\d{0,5})?|graph(:[1-9]\d{0,5}:[1-9]\d{0,6})?")  # of --read-as
USUAL_ROOM = {"set": 32, "nodes": 32, "edges": 128}


class Table:
    """A set or a graph in an observation. `fields` has one table for a set, and two for a graph.

    `word` is that of --read-as, which may give the most rows of each. `name` is the part's name there.
    """

    def __init__(self, leaf: Leaf, name: str, word: str) -> None:
        self.leaf, self._name, space = leaf, name, leaf.space
        self._kind, *room = word.split(":")
        self._is_stacked, elements = getattr(space, "stack", True), dict[Any, Any]()
        if isinstance(space, Graph) and self._kind == "graph":
            elements, kind = {"nodes": space.node_space, "edges": space.edge_space}, "Graph"
        elif isinstance(space, Sequence) and self._kind == "set":
            elements, kind = {"set": space.feature_space}, "Stack" if space.stack else "Sequence"
        elif isinstance(space, Box) and len(space.shape) > 1 and self._kind == "set":
            elements, kind, room = {"set": Box(-np.inf, np.inf, space.shape[1:], space.dtype)}, "Rows", space.shape[:1]  # type: ignore[assignment]
        else:
            needs = "a Graph" if self._kind == "graph" else "a Sequence, or a Box with rows"
            raise UserError(f"--read-as {self._kind} needs {needs}, but {name or 'the observation'} is {space}.")
        layout = f"{kind}({', '.join(layout_of(own) for own in elements.values() if own is not None)})"
        self._parts, self.fields = [self._parts_of(own) for own in elements.values()], dict[str, Field]()
        for i, (holds, parts) in enumerate(zip(elements, self._parts, strict=True)):
            width = (3 if holds == "edges" else 1) + sum(gym.spaces.flatdim(part.space) for part in parts)
            shape = (int(room[i]) if room else USUAL_ROOM[holds], width)
            dtype = max((part.dtype for part in parts), default="float32")
            key = leaf.name if holds == "set" else f"{leaf.name}/{holds}".removeprefix("/")
            self.fields[key] = Field(shape, dtype, holds=holds, layout=layout)

    def _parts_of(self, element: gym.Space | None) -> list[Leaf]:
        parts = [] if element is None else list(leaves(element))
        if any(part.space.shape is None for part in parts):
            raise UserError(f"The elements of {self._name or 'the observation'} need a fixed size, unlike {element}.")
        wide = [isinstance(part.space, Box) and not np.can_cast(part.space.low.dtype, np.float32) for part in parts]
        return [
            Leaf(x.keys, x.space, "float64" if is_wide else "float32") for x, is_wide in zip(parts, wide, strict=True)
        ]

    def __str__(self) -> str:
        rooms = [f"{field.shape[0]:,} {field.holds.replace('set', 'elements')}" for field in self.fields.values()]
        return f"a {self._kind} of up to {' and '.join(rooms)}, whose order is ignored"

    def encode(self, obs: Any, rows: tuple[int, ...] = ()) -> dict[str, np.ndarray]:
        """With `rows`, the part is a batch: a sequence of values, as gymnasium's vector classes give it."""
        tables = {name: np.zeros((*rows, *field.shape), field.dtype) for name, field in self.fields.items()}
        for row in np.ndindex(*rows):
            filled = self._filled(Leaf(row, None).of(self.leaf.of(obs)))
            for table, (columns, is_present) in zip(tables.values(), filled, strict=True):
                if len(columns) > table.shape[-2]:
                    raise UserError(
                        f"{f'The observation {self._name}'.strip()} has {len(columns):,} rows, and is read as {self}. "
                        f"Train with --read-as {self._word_for(filled)}. --init-from takes a model that had less room."
                    )
                table[row][: len(columns), 0], table[row][: len(columns), 1:] = is_present, columns
        return tables

    def more_room(self, obs: Any) -> list[str]:
        """The word for --read-as, if this observation fills over half of a table."""
        filled = zip(counted := self._filled(self.leaf.of(obs)), self.fields.values(), strict=True)
        is_tight = any(2 * len(columns) > field.shape[0] for (columns, _), field in filled)
        return [self._word_for(counted)] if is_tight and not isinstance(self.leaf.space, Box) else []

    def _word_for(self, filled: list[tuple[np.ndarray, Any]]) -> str:
        pairs = zip(filled, self.fields.values(), strict=True)
        rooms = (str(max(2 * len(columns), field.shape[0])) for (columns, _), field in pairs)
        return f"{self._name}={':'.join([self._kind, *rooms])}".removeprefix("=")

    def is_one(self, value: Any) -> bool:
        """And not a batch of them."""
        if isinstance(self.leaf.space, Graph):
            return isinstance(value, GraphInstance)
        try:
            self._filled(value)
        except (ValueError, TypeError, LookupError):
            return False
        return True

    def _filled(self, value: Any) -> list[tuple[np.ndarray, Any]]:
        """For each table, its rows, and which are present."""
        if not isinstance(self.leaf.space, Graph):
            columns = self._columns(self._parts[0], value)
            # Rows of zeros pad a Box. Nothing is lost if one was real, since the count of the others tells.
            return [(columns, columns.any(1) if isinstance(self.leaf.space, Box) else 1)]
        nodes, edges, links = value
        nodes = self._columns(self._parts[0], nodes)
        links = np.zeros((0, 2)) if links is None or not len(links) else np.asarray(links)
        if links.shape[1:] != (2,) or ((links < 0) | (links >= len(nodes)) | (links % 1 != 0)).any():
            raise UserError(f"A graph of {len(nodes)} nodes needs edge_links that are pairs of their numbers: {links}")
        features = [self._columns(self._parts[1], edges)] if self._parts[1] and len(links) else []
        padding = [np.zeros((0, [*self.fields.values()][1].shape[1] - 3))] * (not len(links))
        return [(nodes, 1), (np.concatenate([links, *features, *padding], 1), 1)]

    def _columns(self, parts: list[Leaf], elements: Any) -> np.ndarray:
        columns = []
        for part in parts:
            values = np.asarray(part.of(elements) if self._is_stacked else [part.of(own) for own in elements])
            if values.ndim == 0 or (len(values) and values.shape[1:] != part.space.shape):
                raise ValueError(values.shape)
            columns.append(Leaf((), part.space, part.dtype).flat(values, (len(values),)))
        return np.concatenate(columns, 1) if len(columns) > 1 else columns[0]
