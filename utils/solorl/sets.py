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

    A table's columns are: 1 if the row is present; for an edge, its source and target; and then the features.
    `word` is that of --read-as, which may give the most rows of each table. `name` is the part's name there.
    """

    def __init__(self, leaf: Leaf, name: str, word: str) -> None:
        self.leaf, self._name, self._is_stacked = leaf, name, getattr(leaf.space, "stack", True)
        self._kind, *sizes = word.split(":")
        container, elements = self._elements_of(leaf.space)
        if isinstance(leaf.space, Box):
            if sizes and int(sizes[0]) != leaf.space.shape[0]:
                raise UserError(f"{leaf.space} has {leaf.space.shape[0]} rows, so give --read-as set with no size.")
            sizes = [str(leaf.space.shape[0])]
        layout = f"{container}({', '.join(layout_of(own) for own in elements.values() if own is not None)})"
        self._parts, self.fields = [self._parts_of(own) for own in elements.values()], dict[str, Field]()
        for i, (holds, parts) in enumerate(zip(elements, self._parts, strict=True)):
            width = (3 if holds == "edges" else 1) + sum(gym.spaces.flatdim(part.space) for part in parts)
            shape = (int(sizes[i]) if sizes else USUAL_ROOM[holds], width)
            dtype = max((part.dtype for part in parts), default="float32")
            key = leaf.name if holds == "set" else f"{leaf.name}/{holds}".removeprefix("/")
            self.fields[key] = Field(shape, dtype, holds=holds, layout=layout)

    def _elements_of(self, space: gym.Space) -> tuple[str, dict[Any, Any]]:
        """The kind of container, and the space of a row in each of its tables."""
        if isinstance(space, Graph) and self._kind == "graph":
            return "Graph", {"nodes": space.node_space, "edges": space.edge_space}
        if isinstance(space, Sequence) and self._kind == "set":
            return "Stack" if space.stack else "Sequence", {"set": space.feature_space}
        if isinstance(space, Box) and len(space.shape) > 1 and self._kind == "set":
            return "Rows", {"set": Box(-np.inf, np.inf, space.shape[1:], space.dtype)}
        needs = "a Graph" if self._kind == "graph" else "a Sequence, or a Box with rows"
        raise UserError(f"--read-as {self._kind} needs {needs}, but {self._name or 'the observation'} is {space}.")

    def _parts_of(self, element: gym.Space | None) -> list[Leaf]:
        parts = [] if element is None else list(leaves(element))
        if any(part.space.shape is None for part in parts):
            raise UserError(f"The elements of {self._name or 'the observation'} need a fixed size, unlike {element}.")
        wide = [isinstance(part.space, Box) and not np.can_cast(part.space.low.dtype, np.float32) for part in parts]
        return [
            Leaf(x.keys, x.space, "float64" if is_wide else "float32") for x, is_wide in zip(parts, wide, strict=True)
        ]

    def __str__(self) -> str:
        sizes = self._counted([field.shape[0] for field in self.fields.values()])
        return f"a {self._kind} of up to {sizes}, whose order is ignored"

    def _counted(self, counts: list[int]) -> str:
        pairs = zip(counts, self.fields.values(), strict=True)
        return " and ".join(f"{count:,} {field.holds.replace('set', 'elements')}" for count, field in pairs)

    def encode(self, obs: Any, rows: tuple[int, ...] = ()) -> dict[str, np.ndarray]:
        """With `rows`, the part is a batch: a sequence of values, as gymnasium's vector classes give it."""
        tables = {name: np.zeros((*rows, *field.shape), field.dtype) for name, field in self.fields.items()}
        for row in np.ndindex(*rows):
            filled = self._filled(Leaf(row, None).of(self.leaf.of(obs)))
            for table, (columns, is_present) in zip(tables.values(), filled, strict=True):
                if len(columns) > table.shape[-2]:
                    found = self._counted([len(own) for own, _ in filled])
                    raise UserError(
                        f"{f'The observation {self._name}'.strip()} has {found}, and is read as {self}. Train with "
                        f"--read-as {self._word_for(filled)}. --init-from can load a model that had a smaller size."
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
        if not len(links):
            links = np.zeros((0, [*self.fields.values()][1].shape[1] - 1))
        elif self._parts[1]:
            links = np.concatenate([links, self._columns(self._parts[1], edges)], 1)
        return [(nodes, 1), (links, 1)]

    def _columns(self, parts: list[Leaf], elements: Any) -> np.ndarray:
        columns = []
        for part in parts:
            values = np.asarray(part.of(elements) if self._is_stacked else [part.of(own) for own in elements])
            if values.ndim == 0 or (len(values) and values.shape[1:] != part.space.shape):
                raise ValueError(values.shape)
            columns.append(Leaf((), part.space, part.dtype).flat(values, (len(values),)))
        return np.concatenate(columns, 1) if len(columns) > 1 else columns[0]
