"""An environment's spaces, as a policy sees them."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Tuple

from solorl.spaces.fields import Field
from solorl.spaces.leaves import action_leaves, choices_of
from solorl.system.errors import UserError

UNBOUNDED = 1e9  # environments often write a huge number where they mean no bound
ActionKind = Literal["continuous", "discrete", "multi_discrete", "mixed"]


class Pair(NamedTuple):
    """The spaces of something that is no environment itself: an agent, or a row of a vector."""

    observation_space: gym.Space
    action_space: gym.Space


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
    def images(self) -> dict[str, Field]:
        return {name: form for name, form in self.obs_fields.items() if form.axes}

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

    @classmethod
    def of(cls, env: gym.Env | Pair) -> Self:
        obs, seen = env.observation_space, _actions(env.action_space)
        details = getattr(obs, "solorl_details", {})  # a space that has been read says how it differs from a flat row
        try:
            seen["obs_size"] = details["obs_size"] if "obs_size" in details else gym.spaces.flatdim(obs)
        except (ValueError, NotImplementedError) as error:
            raise UserError(f"Observations in {obs} have no fixed size. Pad them into a Box.") from error
        seen["obs_layout"] = _layout(obs)
        return cls(**seen | details)

    def __str__(self) -> str:
        if self.agents:
            names = list(self.agents)
            return "; ".join(f"{own} for {', '.join(names[row] for row in rows)}" for own, rows in self.groups)
        bounds = f" from {list(self.action_low)} to {list(self.action_high)}" if self.action_low else ""
        images = ", ".join(f"{name or 'it'} read as a {f.axes} image" for name, f in self.images.items())
        images = images and f" (with {images})"
        return f"observations in {self.obs_layout}{images} and actions in {self.action_layout}{bounds}"


def _actions(action: gym.Space) -> dict[str, Any]:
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
        "action_layout": _layout(action),
        "action_low": tuple(low),
        "action_high": tuple(high),
        "action_choices": tuple(choices),
        "action_shape": lone.shape,
        "action_start": () if isinstance(action, MultiBinary) else tuple(starts),
        "action_is_whole": lone.dtype == "int64",
        "action_fields": fields,
    }


def _layout(space: gym.Space) -> str:
    """What each flat position means. Models store this text, so it may not change, nor lean on gymnasium's repr."""
    if isinstance(space, Dict):
        return "Dict(" + ", ".join(f"{key}: {_layout(part)}" for key, part in space.spaces.items()) + ")"
    if isinstance(space, Tuple | OneOf):
        return ("Tuple(" if isinstance(space, Tuple) else "OneOf(") + ", ".join(map(_layout, space.spaces)) + ")"
    if isinstance(space, Discrete | MultiDiscrete):
        start = f", start={np.asarray(space.start).tolist()}" if np.any(space.start) else ""
        return f"{'Discrete' if isinstance(space, Discrete) else 'MultiDiscrete'}({choices_of(space).tolist()}{start})"
    name = "Box" if isinstance(space, Box) else type(space).__name__
    return f"{name}({', '.join(map(str, space.shape or ()))})"
