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
    "The environment's initial states vary, but not with the seed: some state outlasts reset(). So all environments "
    "and seeds get the same episodes in the same order. Draw initial states from self.np_random, after "
    "super().reset(seed=seed)."
)
LARGE_REWARD, SMALL_REWARD = 1e3, 1e-3
ENOUGH = 200  # non-zero rewards to see before warning that all are small


def describe_reading(schema: Schema) -> list[str]:
    """Lines that say how each part of the observation is read. A plain vector gets none."""
    return [f"Observation{f' {name}' if name else ''}: {how}" for name, how in schema.notes.items() if how]


def note_evaluation(env_id: str) -> None:
    """Tell the user if evaluation uses another id than training, or is not independent of the training backend."""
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
    """Whether all copies would play the same episodes, as when the environment seeds itself or reads data in order."""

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
    """Whether both environments can be open at once. Each is already known to work alone."""
    with ForkedRng(0), ExitStack() as cleanup:
        (one := cleanup.enter_context(closing(first.make()))).reset(seed=0, options=first.options_of(0))
        try:
            (other := cleanup.enter_context(closing(second.make()))).reset(seed=0, options=second.options_of(0))
        except Exception:
            return False
        return core_of(one) is not core_of(other)


class RewardSize:
    """Warns once if rewards are too large or too small for a script that does not normalise them."""

    def __init__(self, is_clipped: bool) -> None:
        self._limit, self._largest, self._seen, self._has_warned = np.inf if is_clipped else LARGE_REWARD, 0.0, 0, False

    def add(self, rewards: np.ndarray) -> None:
        self._largest = max(self._largest, np.abs(rewards).max())
        self._seen += int(np.count_nonzero(rewards))
        is_extreme = self._largest > self._limit or (self._largest < SMALL_REWARD and self._seen >= ENOUGH)
        if is_extreme and not self._has_warned:
            self._has_warned = True
            note(
                f"Warning: the largest reward so far has magnitude {self._largest:g}. This script does not normalise "
                "rewards, and learns well only when they are near 1. Rescale them, or use --norm-reward if the script "
                "has it."
            )
