"""Baselines for the final evaluation: random and zero actions, played on the same episodes within a time limit."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.errors import note
from solorl.evaluation import Arena, Outcome
from solorl.spaces import UNBOUNDED, Spaces

MOST_EPISODES = 100
Contender = Callable[[int], Outcome]  # plays the episode with that number


def random_actions(spaces: Spaces, count: int, mask: np.ndarray | None, generator: np.random.Generator) -> np.ndarray:
    if spaces.agents:
        actions = np.zeros((count, len(spaces.agents), spaces.action_size))
        for i, own in enumerate(spaces.agents.values()):
            own_mask = None if mask is None else mask[:, i, : sum(own.action_choices)]
            actions[:, i, : own.action_size] = random_actions(own, count, own_mask, generator)
        return actions
    columns = []
    if spaces.action_choices:
        scores = generator.random((count, sum(spaces.action_choices))) + (0 if mask is None else mask)
        columns += [part.argmax(1)[:, None] for part in np.split(scores, np.cumsum(spaces.action_choices)[:-1], 1)]
    if spaces.action_low:
        low, high = np.array(spaces.action_low), np.array(spaces.action_high)
        low = np.where(low > -UNBOUNDED, low, np.minimum(-1, high - 2))
        columns.append(generator.uniform(low, np.where(high < UNBOUNDED, high, low + 2), (count, len(low))))
    return np.concatenate(columns, 1)


class Baseline:
    """A policy that acts at random if it has a `generator`, and otherwise takes the zero action."""

    def __init__(self, spaces: Spaces, generator: np.random.Generator | None = None) -> None:
        self._spaces, self._generator = spaces, generator
        self._zero = np.zeros((1, len(spaces.agents), spaces.action_size) if spaces.agents else (1, spaces.action_size))

    def act(self, obs: Any, state: None, mask: Tensor | None, stochastic: bool) -> tuple[Tensor, None]:
        if self._generator is None:
            return torch.from_numpy(self._zero), None
        drawn = random_actions(self._spaces, 1, None if mask is None else mask.numpy(), self._generator)
        return torch.from_numpy(drawn), None


def baselines_of(spaces: Spaces, arena: Arena) -> dict[str, Contender]:
    policies = {"random": Baseline(spaces, np.random.default_rng(arena.seed))}
    each = spaces.agents.values() or [spaces]
    if not any(own.action_choices or max(own.action_low) > 0 or min(own.action_high) < 0 for own in each):
        policies["zero"] = Baseline(spaces)
    return {name: partial(arena.play, policy) for name, policy in policies.items()}


class _OutOfTime(BaseException):
    pass


def play_within(
    seconds: float, arena: Arena, contenders: dict[str, Contender], episodes: int
) -> dict[str, list[Outcome]]:
    """Play the contenders' episodes, interleaved, for `seconds` at most. One that finishes no episode is left out."""
    deadline, each_step = time.monotonic() + seconds, arena.each_step
    played: dict[str, list[Outcome]] = {name: [] for name in contenders}

    def each_step_in_time() -> None:
        each_step()
        if time.monotonic() > deadline:
            raise _OutOfTime

    arena.each_step = each_step_in_time
    with suppress(_OutOfTime):
        try:
            for k in range(min(episodes, MOST_EPISODES)):
                for name, play in contenders.items():
                    played[name].append(play(k))
        except Exception as error:  # the run already has its score, so a baseline must not fail it
            note(f"Note: the baselines ended early, as the environment failed under {name} actions: {error!r}")
    arena.each_step = each_step
    return {name: outcomes for name, outcomes in played.items() if outcomes}
