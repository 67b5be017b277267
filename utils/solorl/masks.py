"""Finding an action mask wherever the environment puts it."""

from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple

from solorl.errors import UserError
from solorl.spaces import Leaf, choices_of, leaves

MASK_KEY = "action_mask"
WAY_OUT = "--no-action-mask trains without masks."
# "ignored" under --no-action-mask. Otherwise, whether the environment's first reset gave a mask.
MaskRule = Literal["ignored", "absent", "given"]


class MaskReader:
    """Reads the action mask as one boolean vector, with an entry for each choice of each action part, or None.

    If there are masks in several places (info, observation, method), an action must be allowed by all of them. If
    `rule` is None, the first reading sets it.
    """

    def __init__(self, env: Any, choices: tuple[int, ...], rule: MaskRule | None) -> None:
        self.rule, self.size, self._choices = rule, sum(choices), choices
        self._action_space = env.action_space
        self._starts = np.cumsum([0, *choices[:-1]])
        self._in_obs = isinstance(space := env.observation_space, gym.spaces.Dict) and MASK_KEY in space.spaces
        has_method = isinstance(env, gym.Env) and env.has_wrapper_attr("action_masks")
        self.method = env.get_wrapper_attr("action_masks") if has_method else None

    def found(self, obs: Any, info: dict[str, Any]) -> list[Any]:
        # A wrapper may have stacked the observation's mask, which changes its size.
        in_obs = self._in_obs and not (MASK_KEY in info and np.size(obs[MASK_KEY]) != self.size)
        places = (
            info.get(MASK_KEY),
            obs[MASK_KEY] if in_obs else None,
            self.method() if callable(self.method) else None,
        )
        return [mask for mask in places if mask is not None]

    def read(
        self, obs: Any, info: dict[str, Any], terminated: bool = False, truncated: bool = False
    ) -> np.ndarray | None:
        if self.rule == "ignored":
            return None
        if terminated:  # no action follows, so the mask is not used
            return np.ones(self.size, bool) if self.rule == "given" else None
        found = self.found(obs, info)
        self.rule = self.rule or ("given" if found else "absent")
        if bool(found) != (self.rule == "given"):
            raise UserError(
                "The environment gives an action mask with some observations and not with others. "
                f"Give one from every reset and every step. {WAY_OUT}"
            )
        return self.checked(found, truncated) if found else None

    def checked(self, found: list[Any], truncated: bool) -> np.ndarray:
        """The logical AND of the masks. Each action part must keep a choice, unless the episode is truncated."""
        mask = self._to_row(found[0])
        for other in found[1:]:
            mask &= self._to_row(other)
        if not (has_choice := np.logical_or.reduceat(mask, self._starts)).all():
            if not truncated:
                raise UserError(
                    "An action mask allows nothing, but the episode has not ended. Allow at least one action, or end "
                    "the episode."
                )
            mask |= np.repeat(~has_choice, self._choices)  # an empty mask here only marks the end, so allow all
        return mask

    def require_allowed(self, actions: np.ndarray, masks: np.ndarray) -> None:
        chosen = actions.reshape(len(masks), -1)[:, : len(self._choices)].astype(int)
        if not np.take_along_axis(masks, chosen + self._starts, 1).all():
            raise UserError("The script chose an action that its mask forbids. Give envs.mask to the policy.")

    def _to_row(self, given: Any) -> np.ndarray:
        if isinstance(given, np.ndarray) and given.size == self.size:
            row = given.ravel()
        else:
            row = as_row(given, self._action_space)
        mask = row.astype(bool)
        if len(row) != self.size or not (mask == row).all():
            raise UserError(
                f"An action mask needs {self.size} entries, 1 or True for each allowed choice and 0 or False "
                f"for the others, but the environment gave {given!r}. {WAY_OUT}"
            )
        return mask


def as_row(given: Any, space: gym.Space) -> np.ndarray:
    """Flatten a mask, which may be nested like the space and have one flag per bit. The caller checks the length."""
    parts = [leaf for leaf in leaves(space) if not isinstance(leaf.space, Box)]
    is_nested = isinstance(space, Dict) and isinstance(given, dict)
    if is_nested or (isinstance(space, Tuple) and _is_split(given) and len(given) == len(space)):
        _refuse_unknown_keys(given, space)
        return np.concatenate([_of_part(_entry(given, part), part) for part in parts])
    row = _joined(given)
    sizes = [np.prod(p.space.shape) if isinstance(p.space, MultiBinary) else choices_of(p.space).sum() for p in parts]
    if len(row) != sum(sizes):
        return row
    return np.concatenate([_of_part(*pair) for pair in zip(np.split(row, np.cumsum(sizes)[:-1]), parts, strict=True)])


def _is_split(given: Any) -> bool:
    return isinstance(given, tuple | list) and not all(map(np.isscalar, given))


def _joined(given: Any) -> np.ndarray:
    return np.concatenate([_joined(part) for part in given]) if _is_split(given) else np.ravel(given)


def _entry(given: Any, part: Leaf) -> Any:
    for key in part.keys:
        given = given.get(key) if isinstance(given, dict) else None if given is None else given[key]
    return given


def _refuse_unknown_keys(given: Any, space: gym.Space) -> None:
    """A part without a mask is unrestricted, so a misspelt key would otherwise go unnoticed."""
    for key, entry in given.items() if isinstance(given, dict) else ():
        if not (isinstance(space, Dict) and key in space.spaces):
            raise UserError(f"The action mask has the key {key!r}, which is not in the action space {space}.")
        _refuse_unknown_keys(entry, space[key])


def _of_part(given: Any, part: Leaf) -> np.ndarray:
    size = choices_of(part.space).sum()
    row = np.ones(size) if given is None else _joined(given)
    if isinstance(part.space, MultiBinary) and 2 * len(row) == size:  # each flag says whether its bit may be on
        row = np.stack([np.ones_like(row), row], 1).ravel()
    if len(row) != size:
        raise UserError(f"The action mask of {part.name} needs {size} entries, but the environment gave {given!r}.")
    return row
