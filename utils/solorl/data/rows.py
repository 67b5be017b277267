"""From a recorded episode to the fields that `Codec` would have given for each of its steps."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from solorl.spaces.fields import VECTOR, Field
from solorl.spaces.leaves import Leaf, action_leaves, choices_of, leaves
from solorl.spaces.masks import KEY
from solorl.spaces.spaces import Pair, Spaces
from solorl.system.errors import UserError


class Flaw(Exception):
    """What is wrong with an episode, as the end of a sentence about it."""


class EpisodeReader:
    """`env` has the spaces that a policy sees, with any marks of how they are read."""

    def __init__(self, env: gym.Env | Pair) -> None:
        self.spaces, space = Spaces.of(env), env.observation_space
        parts: Any = getattr(space, "solorl_parts", ({}, list(leaves(space))))
        self._own, self._joined = parts
        self._actions = action_leaves(env.action_space)
        self._mask_is_observed = isinstance(space, Dict) and KEY in space.spaces

    def require_parts(self, recorded: Pair, name: str) -> None:
        """Parts are matched by name. The data may have more of an observation, and may lack what is left out."""
        seen, acted = [*(leaf for leaf, _ in self._own.values()), *self._joined], list(leaves(recorded.action_space))
        observed = {leaf.keys: _form(leaf.space) for leaf in leaves(recorded.observation_space)}
        fits = all(observed.get(leaf.keys) == _form(leaf.space) for leaf in seen)
        if not fits or _bounded_forms(acted) != _bounded_forms(self._actions):
            raise UserError(
                f"The dataset {name} does not match the environment. It has observations in "
                f"{recorded.observation_space} and actions in {recorded.action_space}, but the environment has "
                f"{self.spaces}. Check --env-id, --env-kwargs and --env-wrapper."
            )

    def obs(self, observations: Any, count: int) -> Any:
        fields = {name: _field(leaf, form, observations, count) for name, (leaf, form) in self._own.items()}
        if self._joined:
            fields[VECTOR if fields else ""] = np.hstack([_flat(leaf, observations, count) for leaf in self._joined])
        return fields.get("", fields)

    def actions(self, actions: Any, count: int) -> np.ndarray:
        """Indices from 0, and then continuous dimensions in the environment's units."""
        read = (_numbers if isinstance(leaf.space, Box) else _indices for leaf in self._actions)
        return np.hstack([how(leaf, actions, count, "action") for how, leaf in zip(read, self._actions, strict=True)])

    def masks(self, episode: Any, count: int) -> np.ndarray | None:
        in_info, choices = (episode.infos or {}).get(KEY), self.spaces.action_choices
        given = episode.observations[KEY] if in_info is None and self._mask_is_observed else in_info
        if given is None or not choices:
            return None
        if np.shape(given)[:1] != (count,) or np.size(given) != count * sum(choices):
            raise Flaw(f"needs a mask of {sum(choices)} entries for each observation, and has {np.shape(given)}")
        masks = np.array(given, bool).reshape(count, -1)
        has_choice = np.logical_or.reduceat(masks[-1], np.cumsum([0, *choices[:-1]]))
        masks[-1] |= np.repeat(~has_choice, choices) | bool(episode.terminations[-1])  # as `MaskReader` does
        return masks


def _form(space: Any) -> tuple[Any, ...]:
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return type(space), choices_of(space).tolist(), np.ravel(getattr(space, "start", 0)).tolist()
    return Box if isinstance(space, Box) else type(space), space.shape


def _bounded_forms(parts: list[Leaf]) -> dict[Any, Any]:
    def bounds(space: Any) -> list[Any]:
        return np.array([space.low, space.high], np.float32).tolist() if isinstance(space, Box) else []

    return {leaf.keys: (_form(leaf.space), bounds(leaf.space)) for leaf in parts}


def _values(leaf: Leaf, whole: Any, count: int, what: str) -> np.ndarray:
    if not isinstance(leaf.space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise UserError(f"A dataset's {what}s cannot be in {leaf.space}. Leave that part out with --read-as.")
    if len(values := np.asarray(leaf.of(whole))) != count:
        hint = ". It needs one more observation than actions: the one that the last action led to"
        raise Flaw(f"has {len(values)} {what}s where {count} belong{hint * (what == 'observation')}")
    if values.size != count * np.prod(shape := leaf.space.shape or ()) or (
        len(shape) > 1 and values.shape[1:] != shape
    ):
        raise Flaw(f"has {what}s of shape {values.shape[1:]}, but their space has {shape}")
    return values.reshape(count, -1)


def finite(values: np.ndarray, what: str, dtype: str = "float32") -> np.ndarray:
    with np.errstate(over="ignore"):
        numbers = np.asarray(values, dtype)
    if not np.isfinite(numbers).all():
        where = tuple(np.argwhere(~np.isfinite(numbers))[0])
        raise Flaw(f"has {values[where]} in the {what} of step {where[0]}")
    return numbers


def _numbers(leaf: Leaf, whole: Any, count: int, what: str) -> np.ndarray:
    return finite(_values(leaf, whole, count, what), f"{what} {leaf.name}".strip(), leaf.dtype)


def _indices(leaf: Leaf, whole: Any, count: int, what: str) -> np.ndarray:
    values = _values(leaf, whole, count, what)
    index = values - np.ravel(getattr(leaf.space, "start", 0))
    for where in np.argwhere(~((index >= 0) & (index < choices_of(leaf.space).ravel()) & (index % 1 == 0))):
        raise Flaw(f"has {values[tuple(where)]} in the {what} of step {where[0]}, which is outside {leaf.space}")
    return index.astype(np.int64)


def _flat(leaf: Leaf, whole: Any, count: int) -> np.ndarray:
    if isinstance(leaf.space, Box):
        return _numbers(leaf, whole, count, "observation")
    index = _indices(leaf, whole, count, "observation")
    if isinstance(leaf.space, MultiBinary):
        return index.astype(np.float32)
    counts = choices_of(leaf.space).ravel()
    np.put_along_axis(rows := np.zeros((count, counts.sum()), np.float32), counts.cumsum() - counts + index, 1, 1)
    return rows


def _field(leaf: Leaf, form: Field, whole: Any, count: int) -> np.ndarray:
    if not form.axes:
        return _flat(leaf, whole, count).reshape(count, *form.shape)
    given = _values(leaf, whole, count, "observation")
    with np.errstate(invalid="ignore"):
        images = given.astype("uint8", copy=False) if form.dtype == "uint8" else finite(given, "image")
    if form.dtype == "uint8" and images is not given and not np.array_equal(images, given):
        raise Flaw(f"has an image with {given.dtype} from {given.min():g} to {given.max():g}, where bytes belong")
    return images.reshape(count, *form.shape)
