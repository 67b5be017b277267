"""Diagnostics of an environment, which training prints at its start and `solorl check` builds on."""

from contextlib import ExitStack, closing
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from solorl.envs.make import SUCCESSORS, EnvConfig
from solorl.envs.wrappers import core_of
from solorl.errors import UserError, note
from solorl.schema import Schema
from solorl.seeding import ForkedRng, seed_globals
from solorl.spaces import Spaces

SAME_STARTS = (
    "The environment's starts vary, but not with its seed: something outlasts reset(). So all environments and seeds "
    "get the same episodes in the same order. Draw them from self.np_random, after super().reset(seed=seed)."
)
LARGE_REWARD, SMALL_REWARD = 1e3, 1e-3
ENOUGH = 200  # rewards other than 0, before they all count as small


def describe_reading(schema: Schema) -> list[str]:
    """How each part of an observation is read, unless it is a plain vector."""
    return [f"Observation{f' {name}' if name else ''}: {how}" for name, how in schema.notes.items() if how]


def note_evaluation(env_id: str) -> None:
    """Where it is not the task that was asked for, or is no check on the backend."""
    if env_id.startswith("envpool/"):
        note(
            f"Note: {env_id} is not known to match a gymnasium task, so its evaluation is envpool's own. An "
            "independent one needs a gymnasium environment with the same spaces, given to python -m evals as --env-id."
        )
    if env_id in SUCCESSORS:
        note(
            f"Note: gymnasium no longer has {env_id}, so evaluation uses {SUCCESSORS[env_id]}, which behaves the same."
        )


def require_same_spaces(eval_config: EnvConfig, trained: Spaces) -> None:
    try:
        found = eval_config.example().spaces
    except UserError as error:
        raise UserError(f"In the environment for evaluation: {str(error).replace('--env-', '--eval-env-')}") from error
    if found != trained:
        raise UserError(f"Training has {trained}, but the environment for evaluation, {eval_config}, has {found}.")


def subenvs_repeat_each_other(config: EnvConfig) -> bool:
    """As when it fixes its own seed, or walks through its data in order."""

    def starts(seed: int) -> list[Any]:
        seen = []
        with ForkedRng(seed), closing(config.make()) as env:
            for _ in range(2):
                seed_globals(seed)
                seen.append(deepcopy(env.reset(seed=seed, options=config.options_of(0))[0]))
        return seen

    first = starts(0)
    return not data_equivalence(first[0], first[1], exact=True) and data_equivalence(first, starts(1), exact=True)


def can_be_open_together(first: EnvConfig, second: EnvConfig) -> bool:
    """Each is known to work alone."""
    with ForkedRng(0), ExitStack() as cleanup:
        (one := cleanup.enter_context(closing(first.make()))).reset(seed=0, options=first.options_of(0))
        try:
            (other := cleanup.enter_context(closing(second.make()))).reset(seed=0, options=second.options_of(0))
        except Exception:
            return False
        return core_of(one) is not core_of(other)


class RewardSize:
    """Warns of rewards that are too large or too small for a script that takes them as they are."""

    def __init__(self, is_clipped: bool) -> None:
        self._limit, self._largest, self._seen, self._has_warned = np.inf if is_clipped else LARGE_REWARD, 0.0, 0, False

    def add(self, rewards: np.ndarray) -> None:
        self._largest = max(self._largest, np.abs(rewards).max())
        self._seen += int(np.count_nonzero(rewards))
        is_extreme = self._largest > self._limit or (self._largest < SMALL_REWARD and self._seen >= ENOUGH)
        if is_extreme and not self._has_warned:
            self._has_warned = True
            note(
                f"Warning: the largest reward so far has size {self._largest:g}. This script does not normalise "
                "rewards, and learns well only when they are near 1. Rescale them, or turn on any --norm-reward."
            )
