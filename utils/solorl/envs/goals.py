"""gymnasium-robotics' goal interface: where the goals lie in a row, and what a step would have given for another."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from solorl.system.errors import UserError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
CHECKED_AT_FIRST, CHECKED_EVERY = 20, 200  # batches
INTERFACE = (
    f"Hindsight needs a Dict observation with {ACHIEVED} and {DESIRED} of one shape, and a method "
    f"compute_reward({ACHIEVED}, {DESIRED}, info)."
)


class Goals(NamedTuple):
    space: Any
    achieved: slice
    desired: slice

    @staticmethod
    def of(env: gym.Env) -> "Goals":
        places, spaces, start = {}, {}, 0
        for leaf in getattr(env.observation_space, "solorl_parts", ({}, []))[1]:
            size = gym.spaces.flatdim(leaf.space)
            places[leaf.name], spaces[leaf.name], start = slice(start, start + size), leaf.space, start + size
        if not ({ACHIEVED, DESIRED} <= spaces.keys() and env.has_wrapper_attr("compute_reward")):
            raise UserError(f"{INTERFACE} This environment has no goals; --hindsight-share 0 trains without them.")
        if len({(spaces[name].shape, gym.spaces.flatdim(spaces[name])) for name in (ACHIEVED, DESIRED)}) > 1:
            raise UserError(f"{INTERFACE} These are in {spaces[ACHIEVED]} and {spaces[DESIRED]}.")
        return Goals(spaces[DESIRED], places[ACHIEVED], places[DESIRED])

    def as_given(self, rows: np.ndarray) -> np.ndarray:
        """From flat goals to the environment's own shape and type."""
        if isinstance(self.space, Box | MultiBinary):
            return rows.reshape(-1, *self.space.shape).astype(self.space.dtype)
        return np.array([gym.spaces.unflatten(self.space, row) for row in rows])


class Judge:
    """What steps would have given for other goals, according to the environment that took each."""

    def __init__(self, apply: Callable[[Callable[[gym.Env], Any]], list[Any]]) -> None:
        self._apply, self._names = apply, apply(_name_of)
        self._calls, self._takes_batches = 0, True

    def __call__(self, envs: np.ndarray, *steps: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """`steps` are achieved goals, desired goals and infos. Gives rewards, and terminations if there is a method.

        A method that was written for one step can give a batch wrong values of the right shape. So early batches and
        some later ones are also judged step by step, and once the two differ, all are.
        """
        is_checked = self._calls < CHECKED_AT_FIRST or self._calls % CHECKED_EVERY == 0
        self._calls += 1
        batched = self._ask(envs, steps, at_once=True) if self._takes_batches else None
        if batched is not None and not is_checked:
            answers = batched
        else:
            answers = self._ask(envs, steps, at_once=False)
            self._takes_batches = batched is not None and np.allclose(batched, answers, 1e-4, 0, equal_nan=True)
        return answers[0], answers[1] != 0 if len(answers) > 1 else None

    def _ask(self, envs: np.ndarray, steps: Sequence[np.ndarray], at_once: bool) -> np.ndarray:
        shares = {env: np.flatnonzero(envs == env) for env in np.unique(envs).tolist()}
        work = {self._names[env]: [part[rows] for part in steps] for env, rows in shares.items()}
        if len(self._names) == 1:  # it may have been closed and opened again for an evaluation
            replies = self._apply(partial(_answers, work[self._names[0]], at_once))
        else:
            replies = self._apply(partial(_own_answers, work, at_once))
        return np.hstack([replies[env] for env in shares])[:, np.argsort(np.concatenate([*shares.values()]))]


def _name_of(env: gym.Env) -> str:
    """The same for one environment in every call, whichever process holds it."""
    return vars(env).get("solorl_name") or vars(env).setdefault("solorl_name", uuid.uuid4().hex)


def _own_answers(work: dict[str, list[np.ndarray]], at_once: bool, env: gym.Env) -> np.ndarray | None:
    return _answers(steps, at_once, env) if (steps := work.get(_name_of(env))) else None


def _answers(steps: list[np.ndarray], at_once: bool, env: gym.Env) -> np.ndarray:
    """[reward or terminated, step]"""
    answers = [_for_each(env.get_wrapper_attr("compute_reward"), steps, at_once)]
    if env.has_wrapper_attr("compute_terminated"):
        with suppress(NotImplementedError):  # as the interface's base class leaves it
            answers.append(_for_each(env.get_wrapper_attr("compute_terminated"), steps, at_once))
    return np.array(answers, float)


def _for_each(method: Any, steps: list[np.ndarray], at_once: bool) -> np.ndarray:
    """One that was written for a single step may give a batch one answer, or fail on it."""
    with suppress(AttributeError, IndexError, TypeError, ValueError):
        if at_once and (answers := np.asarray(method(*steps))).shape == (len(steps[0]),):
            return answers
    return np.array([method(*one) for one in zip(*steps, strict=True)]).reshape(len(steps[0]))
