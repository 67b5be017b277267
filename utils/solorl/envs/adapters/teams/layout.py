"""Laying the agents' observations side by side, and taking some of them out again."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from torch import Tensor

from solorl.envs.source import EnvSource
from solorl.flags.args import FORMAT_1
from solorl.spaces.codec import Codec
from solorl.spaces.fields import VECTOR, Field, Fields
from solorl.spaces.reading import marked
from solorl.spaces.spaces import Pair, Spaces
from solorl.system.errors import UserError

IMAGE = "image"  # the name of one that is an agent's whole observation


class Layout:
    """The vectors are padded to the widest. Each image has a row for every agent, which is blank for one without it."""

    def __init__(self, members: dict[str, Pair], source: EnvSource) -> None:
        form = "images" if source.obs_form == "fields" else source.obs_form
        read = [pair[0] if form == FORMAT_1 else marked(pair[0], form, source.read_as) for pair in members.values()]
        self.read = dict(zip(members, read, strict=True))
        self.codecs = [Codec(Pair(space, pair[1])) for space, pair in zip(read, members.values(), strict=True)]
        self.agents = {name: codec.spaces for name, codec in zip(members, self.codecs, strict=True)}
        self._notes = {name: how for space in read for name, how in getattr(space, "solorl_notes", {}).items()}
        self._size, images = max(own.obs_size for own in self.agents.values()), dict[str, Field]()
        for name, field in (pair for own in self.agents.values() for pair in own.images.items()):
            if images.setdefault(name or IMAGE, field) != field:
                raise UserError(f"The agents' images {name} differ in form. Give each form its own key in a Dict.")
        self._dtype = max(own.obs_dtype for own in self.agents.values())
        own_fields = images | {VECTOR if images else "": Field((self._size,), self._dtype)}
        self._fields = {name: replace(f, shape=(len(members), *f.shape)) for name, f in own_fields.items()}

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        count, action_size = len(self.agents), max(own.action_size for own in self.agents.values())
        boxes = {
            n: Box(0, 255, f.shape, np.uint8) if f.dtype == "uint8" else Box(-np.inf, np.inf, f.shape)
            for n, f in self._fields.items()
        }
        obs: Any = boxes[""] if "" in boxes else Dict(dict(boxes))
        whole = Spaces(self._size, ", ".join(self.agents), "continuous", action_size, "", agents=self.agents)
        whole = replace(whole, obs_dtype=self._dtype)
        if "" not in boxes:
            whole, obs.solorl_split = replace(whole, obs_fields=self._fields), dict
        obs.solorl_details = vars(whole)
        obs.solorl_notes = {name: "" if how.startswith("a vector") else how for name, how in self._notes.items()}
        return obs, Box(-np.inf, np.inf, (count, action_size))

    def blank(self) -> Fields:
        return {name: np.zeros(field.shape, field.dtype) for name, field in self._fields.items()}

    def put(self, rows: Fields, i: int, obs: Any) -> None:
        own = self.codecs[i].spaces
        for name, field in (obs if isinstance(obs, dict) else {IMAGE if own.images else VECTOR: obs}).items():
            rows[name if name in rows else ""][i, : len(field)] = field

    def joined(self, rows: Fields) -> Any:
        """All observations as one: each image by its agent's name, and the vectors end to end."""
        agents = list(enumerate(self.agents.items()))
        vector = np.concatenate([rows["" if "" in rows else VECTOR][i, : own.obs_size] for i, (_, own) in agents])
        images = {f"{agent}/{name}": rows[name or IMAGE][i] for i, (agent, own) in agents for name in own.images}
        return images | ({VECTOR: vector} if len(vector) else {}) if images else vector

    def joined_spaces(self) -> Spaces:
        size = sum(own.obs_size for own in self.agents.values())
        images = {f"{agent}/{name}": f for agent, own in self.agents.items() for name, f in own.images.items()}
        fields = images | ({VECTOR: Field((size,), self._dtype)} if images and size else {})
        return Spaces(size, "", "continuous", 0, "", obs_fields=fields, obs_dtype=self._dtype)


def agents_obs(obs: Any, spaces: Spaces, rows: Tensor) -> Any:
    """Out of a team's observation, that of the agents in `rows`, who share `spaces`, as [..., agent, *its shape]."""
    fields, own = obs if isinstance(obs, dict) else {VECTOR: obs}, {}
    for name, form in (spaces.obs_fields or {"": spaces.obs}).items():
        field = fields[(name or IMAGE) if form.axes else VECTOR].index_select(-1 - len(form.shape), rows)
        own[name] = field if form.axes else field[..., : spaces.obs_size]
    return own.get("", own)
