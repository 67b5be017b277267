"""Stack the agents' observations along an agent axis, and select agents from the stack."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import Tensor

from solorl.envs.make import EnvConfig
from solorl.errors import UserError
from solorl.records import Fields, map_fields
from solorl.schema import RAW, Schema, no_encoder
from solorl.spaces import VECTOR, Field, Spaces

IMAGE = "image"  # the field name of an image that is an agent's entire observation


class TeamSchema(Schema):
    """Vectors are padded to the widest. Each image field has a row per agent, blank for agents without that image.

    `members` maps each agent to its observation space and action space.
    """

    def __init__(self, members: dict[str, tuple[gym.Space, gym.Space]], config: EnvConfig) -> None:
        form = "images" if config.obs_form == "fields" else config.obs_form
        self.members = [Schema(*spaces, form, config.read_as) for spaces in members.values()]
        for table in (table for own in self.members for table in own.tables):
            raise no_encoder(table.leaf)
        self.agents = {name: own.spaces for name, own in zip(members, self.members, strict=True)}
        size, images = max(own.obs_size for own in self.agents.values()), dict[str, Field]()
        for name, field in (pair for own in self.agents.values() for pair in own.images.items()):
            if images.setdefault(name or IMAGE, field) != field:
                raise UserError(
                    f"The agents' images {name} differ in shape or type. Give each kind its own key in a Dict."
                )
        self._dtype = max(own.obs_dtype for own in self.agents.values())
        own_fields = images | {VECTOR if images else "": Field((size,), self._dtype)}
        self._fields = {name: replace(f, shape=(len(members), *f.shape)) for name, f in own_fields.items()}
        boxes: dict[str, gym.Space] = {
            name: Box(0, 255, f.shape, np.uint8) if f.dtype == "uint8" else Box(-np.inf, np.inf, f.shape)
            for name, f in self._fields.items()
        }
        action_size = max(own.action_size for own in self.agents.values())
        super().__init__(Dict(boxes) if images else boxes[""], Box(-np.inf, np.inf, (len(members), action_size)))
        whole = Spaces(size, ", ".join(self.agents), "continuous", action_size, "", agents=self.agents)
        self.spaces = replace(whole, obs_dtype=self._dtype, obs_fields=self._fields if images else {})
        self.notes = {name: how for own in self.members for name, how in _notes_beyond_vectors(own).items()}

    def encode(self, obs: Any, rows: tuple[int, ...] = (), xp: Any = np) -> Any:
        """Nothing to do: `Team` has already encoded its agents' observations into new arrays."""
        return obs

    def blank(self) -> Fields:
        return {name: np.zeros(field.shape, field.dtype) for name, field in self._fields.items()}

    def put(self, rows: Fields, i: int, obs: Any) -> None:
        own = self.members[i].spaces
        for name, field in (obs if isinstance(obs, dict) else {IMAGE if own.images else VECTOR: obs}).items():
            rows[name if name in rows else ""][i, : len(field)] = field

    def join(self, rows: Fields) -> Any:
        """Join all agents' observations into one: images are keyed by agent name, and vectors are concatenated."""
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
    """Select the agents in `rows` from a team's observation, as [..., agent, *obs_shape]. They must share `spaces`."""
    fields, own = obs if isinstance(obs, dict) else {VECTOR: obs}, {}
    for name, form in (spaces.obs_fields or {"": spaces.obs}).items():
        field = fields[(name or IMAGE) if form.axes else VECTOR].index_select(-1 - len(form.shape), rows)
        own[name] = field if form.axes else field[..., : spaces.obs_size]
    return own.get("", own)


class State:
    """The global state: the environment's state(), or else the joined observations.

    `spaces` and `notes` are final only after the first `read`.
    """

    def __init__(self, env: Any, layout: TeamSchema, config: EnvConfig) -> None:
        self._env, self._layout, self._config = env, layout, config
        self.spaces, self.notes = layout.joined_spaces(), dict[str, str]()
        self._schema: Schema | None = None
        self._has_own, self._form = "state=skip" not in config.read_as, None
        self.notes |= {} if self._has_own else {"state": "skipped; the joined observations are used instead"}

    def read(self, rows: Fields, is_needed: bool) -> Any:
        if not is_needed:
            return map_fields(lambda field: field[0], self.spaces.blank_obs(1))
        if (state := self._own()) is None:
            return self._layout.join(rows)
        schema = self._schema = self._schema or self._schema_for(state)
        if self._form not in (None, form := _form_of(state)):
            raise UserError(f"state() needs a fixed shape, but it changed from {self._form} to {form}. Pad it.")
        try:
            return schema.encode(state)
        except UserError as error:
            raise UserError(f"state() needs a fixed shape that matches its state_space: {error}") from error

    def _own(self) -> Any:
        # Many environments use `state` as a plain attribute, which may be set only at the first reset.
        if self._has_own and callable(getattr(self._env.unwrapped, "state", None)):
            try:
                return self._env.state()
            except NotImplementedError:
                pass
            except Exception as error:
                if not self._env.agents:
                    error.add_note("After a truncation, state() is called with no agent left, to bootstrap the value.")
                raise
        self._has_own = False
        return None

    def _schema_for(self, state: Any) -> Schema:
        space = getattr(self._env, "state_space", None)
        if not isinstance(space, gym.Space) or (isinstance(space, Box) and space.shape != np.shape(state)):
            space, self._form = _space_of(state), _form_of(state)
        form = "images" if self._config.obs_form in ("images", "fields") else RAW
        schema = Schema(space, Discrete(1), form, self._config.read_as, ("state",))
        self.spaces, self.notes = schema.spaces, _notes_beyond_vectors(schema)
        return schema


def _notes_beyond_vectors(schema: Schema) -> dict[str, str]:
    return schema.notes | {name: "" for name, how in schema.readings.items() if how in ("vector", "float64")}


def _form_of(value: Any) -> Any:
    """Return keys and shapes, which are faster to compare than spaces."""
    if isinstance(value, dict):
        return {key: _form_of(part) for key, part in value.items()}
    return [_form_of(part) for part in value] if isinstance(value, tuple | list) else np.shape(value)


def _space_of(value: Any) -> gym.Space:
    if isinstance(value, dict):
        return Dict([(key, _space_of(part)) for key, part in value.items()])
    if isinstance(value, tuple | list) and not all(isinstance(part, int | float | np.number) for part in value):
        return Tuple([_space_of(part) for part in value])
    if isinstance(value, str):
        return gym.spaces.Text(1)
    array = np.asarray(value)
    return Box(0, 255, array.shape, np.uint8) if array.dtype == np.uint8 else Box(-np.inf, np.inf, array.shape)
