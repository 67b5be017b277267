"""Hindsight relabelling, through gymnasium-robotics' goal interface."""

import json
import math
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from solorl.device import to_array, to_tensor
from solorl.errors import UserError, note
from solorl.records import Fields, Transition
from solorl.replay.buffer import Replay
from solorl.replay.storage import Part, chunks_of, refill
from solorl.schema import schema_of
from solorl.spaces import VECTOR

ARRAY = "solorl_array"
DISAGREES = (
    "compute_reward does not give the rewards that step returned for the same goals, so relabelled steps would teach a "
    "different task. It must not read the current state, and a wrapper that changes rewards or goals needs its own "
    "compute_reward. --hindsight-share 0 trains without relabelling."
)
IGNORES_GOALS = (
    "Warning: no step's reward has changed with its goal, so hindsight teaches nothing or the wrong thing. Check that "
    "compute_reward uses its goal arguments, and not a result in the info, which belongs to the original goal."
)
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
CHECKED_AT_FIRST, CHECKED_EVERY = 20, 200  # batches
INTERFACE = (
    f"Hindsight needs a Dict observation with {ACHIEVED} and {DESIRED} of one shape, and a method "
    f"compute_reward({ACHIEVED}, {DESIRED}, info)."
)


class Hindsight(Part):
    """Hindsight relabelling for a new `replay`, saved along with it. Each record needs its step's `info` as a field.

    With `enabled=False`, the environment needs no goals and nothing is relabelled.
    """

    def __init__(self, replay: Replay, envs: Any, enabled: bool = True) -> None:
        self._replay, self._goals = replay, envs.apply(Goals.of)[0] if enabled else None
        if enabled:
            self._judge = Judge(envs.apply)
        self._last_step = np.zeros((replay.rows, replay.num_envs), np.int64)  # of the step's episode, once it has ended
        self._infos = np.empty(self._last_step.shape, object)  # as JSON, which a checkpoint can load safely
        self._starts, self._newest = np.zeros(replay.num_envs, np.int64), -1
        self._real_rows = self._mismatches = self._unchanged_rows = 0
        self._best_going_on = -math.inf  # the highest reward of a real step that did not terminate
        self._best = -math.inf
        replay.attach(self)

    def add(self, t: int, fields: Fields, rings: dict[str, Tensor]) -> None:
        infos, rows, self._newest = fields.pop("info"), self._replay.rows, t
        self._infos[t % rows] = [sys.intern(_text_of(info)) for info in infos]
        self._last_step[t % rows] = sys.maxsize
        self._see(fields["reward"], fields["terminated"])
        for env in to_array(fields["terminated"] | fields["truncated"]).nonzero()[0]:
            self._last_step[np.arange(max(self._starts[env], t + 1 - rows), t + 1) % rows, env] = t
            self._starts[env] = t + 1

    def _see(self, reward: Tensor, terminated: Tensor) -> None:
        rewards = to_array(reward)
        self._best = rewards.max(initial=self._best)
        self._best_going_on = rewards.max(initial=self._best_going_on, where=~to_array(terminated))

    def steps_left(self, index: Tensor) -> Tensor:
        """For each index into the replay, the number of later steps of the same episode that the replay holds."""
        row, env = np.divmod(to_array(index), self._replay.num_envs)
        t = self._newest - (self._newest - row) % self._replay.rows
        return torch.from_numpy(np.minimum(self._last_step[row, env], self._newest) - t)

    def relabelled(self, index: Tensor, ahead: Tensor, chosen: Tensor) -> Transition:
        """The records at `index`, relabelled where `chosen` is true.

        Their goal becomes the one that was achieved `ahead` steps later, and their reward and termination are
        recomputed.
        """
        batch, goals = self._replay.at(index), self._goals
        if goals is None:
            return batch
        later = _vector(self._replay.at((index + ahead * self._replay.num_envs) % len(self._replay)).next_obs)
        obs, next_obs = _vector(batch.obs), _vector(batch.next_obs)
        ended, chosen = to_array(batch.terminated).nonzero()[0], chosen.to(later.device)
        goal, next_goal = obs[:, goals.desired], next_obs[:, goals.desired]  # views, written below
        real = to_array(next_goal)[ended]
        torch.where(chosen[:, None], later[:, goals.achieved], next_goal, out=next_goal)
        torch.where(chosen[:, None], next_goal, goal, out=goal)

        # Also check terminated steps against their real goals, to find terminations with another cause, such as a fall.
        rows = np.concatenate([np.arange(len(index)), ended])
        achieved, desired = to_array(next_obs)[rows, goals.achieved], np.concatenate([to_array(next_goal), real])
        reward, terminated = self._judged(to_array(index)[rows], goals.as_given(achieved), goals.as_given(desired))
        if terminated is None and self._best > self._best_going_on > -math.inf:
            # The highest rewards have come only with a termination, so reaching a goal ends the episode.
            terminated = reward.astype("f") > self._best_going_on
        reward, given = reward[: len(index)].astype("f"), to_array(batch.reward)
        change, size, has_new_goal = abs(reward - given), abs(given), to_array(chosen)
        # The tolerances differ, so that each check errs on the side of no false alarm.
        self._expect_no_change((change > 1e-4 + 1e-3 * size)[~has_new_goal])
        self._expect_a_change((change > 1e-8 + 1e-5 * size)[has_new_goal])
        batch.reward = to_tensor(np.where(has_new_goal, reward, given), later.device)
        if terminated is not None:
            ends = terminated[: len(index)].astype(bool)
            ends[ended] |= ~terminated[len(index) :].astype(bool)
            batch.terminated = torch.where(chosen, to_tensor(ends, later.device), batch.terminated)
        return batch

    def _judged(self, index: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, Any]:
        """Recompute rewards and terminations, each in the sub-environment that took the step, as those may differ."""
        infos = np.fromiter(map(_info_from, self._infos.ravel()[index]), object)
        reward, terminated = self._judge(index % self._replay.num_envs, achieved, desired, infos)
        if not np.isfinite(reward).all():
            raise UserError("compute_reward gave a reward that is not finite, for a goal that had been achieved.")
        return reward, terminated

    def _expect_no_change(self, is_changed: np.ndarray) -> None:
        """Check that the real goals give the real rewards.

        A few may differ, where float32 rounding crosses a threshold.
        """
        self._real_rows += len(is_changed)
        self._mismatches += int(is_changed.sum())
        if self._mismatches > 10 + self._real_rows / 1000:
            raise UserError(DISAGREES)

    def _expect_a_change(self, is_changed: np.ndarray) -> None:
        if self._unchanged_rows >= 0:
            self._unchanged_rows = -1 if is_changed.any() else self._unchanged_rows + len(is_changed)
            if self._unchanged_rows > 10_000:
                self._unchanged_rows = -1
                note(IGNORES_GOALS)

    def save(self, state: dict[str, Any], held: range) -> None:
        places = torch.arange(self._last_step.size)
        left = self.steps_left(places).view(self._last_step.shape)
        infos = self._infos[np.array(held, int) % self._replay.rows].tolist()
        state |= {"steps_left": chunks_of(left, held.start, held.stop), "infos": infos}

    def load(self, state: dict[str, Any], count: int) -> None:
        """Restore from a checkpoint. Episodes that were in progress end at the newest step."""
        refill(torch.from_numpy(self._last_step), state["steps_left"], 0, count)
        self._last_step[:count] += np.arange(count)[:, None]
        if count:
            self._see(*(torch.cat(state["fields"][name]) for name in ("reward", "terminated")))
            self._infos[:count] = state["infos"][-count:]
        self._starts[:], self._newest = count, count - 1


def _vector(obs: Any) -> Tensor:
    """The observation's vector field, which holds the goals."""
    return obs[VECTOR] if isinstance(obs, dict) else obs


def _plain(value: Any) -> Any:
    """Encode an info value for JSON. Numeric arrays keep their dtype, and other objects become None."""
    is_numbers = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return {ARRAY: [value.tolist(), value.dtype.name]} if is_numbers else None


_text_of = json.JSONEncoder(default=_plain, skipkeys=True).encode


@lru_cache(maxsize=1024)
def _info_from(text: str) -> dict[str, Any]:
    return json.loads(text, object_hook=lambda entries: np.array(*entries[ARRAY])[()] if ARRAY in entries else entries)


class Goals(NamedTuple):
    space: Any
    achieved: slice
    desired: slice

    @staticmethod
    def of(env: gym.Env) -> "Goals":
        if schema_of(env).own.keys() & {ACHIEVED, DESIRED}:
            raise UserError(f"Hindsight takes goals as vectors. Add --read-as {ACHIEVED}=vector {DESIRED}=vector")
        places, spaces, start = {}, {}, 0
        for leaf in schema_of(env).joined:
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
    """Computes the rewards and terminations that steps would have had with other goals, by asking the environments."""

    def __init__(self, apply: Callable[[Callable[[gym.Env], Any]], list[Any]]) -> None:
        self._apply, self._names = apply, apply(_name_of)
        self._calls, self._takes_batches = 0, True

    def __call__(self, envs: np.ndarray, *steps: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the rewards, and the terminations if the environment has `compute_terminated`.

        `steps` are the achieved goals, desired goals and infos. A method written for one step can return wrong values
        of the right shape for a batch. So early batches and some later ones are also computed step by step, and after
        one mismatch all of them are.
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
    """A unique, stable name for this environment object, in whichever process holds it."""
    return vars(env).get("solorl_name") or vars(env).setdefault("solorl_name", uuid.uuid4().hex)


def _own_answers(work: dict[str, list[np.ndarray]], at_once: bool, env: gym.Env) -> np.ndarray | None:
    return _answers(steps, at_once, env) if (steps := work.get(_name_of(env))) else None


def _answers(steps: list[np.ndarray], at_once: bool, env: gym.Env) -> np.ndarray:
    """The rewards, and the terminations if available, as [1 or 2, step]."""
    answers = [_for_each(env.get_wrapper_attr("compute_reward"), steps, at_once)]
    if env.has_wrapper_attr("compute_terminated"):
        with suppress(NotImplementedError):  # as the interface's base class leaves it
            answers.append(_for_each(env.get_wrapper_attr("compute_terminated"), steps, at_once))
    return np.array(answers, float)


def _for_each(method: Any, steps: list[np.ndarray], at_once: bool) -> np.ndarray:
    """Call `method` on the batch if `at_once` and that gives one answer per step, and otherwise step by step."""
    with suppress(AttributeError, IndexError, TypeError, ValueError):
        if at_once and (answers := np.asarray(method(*steps))).shape == (len(steps[0]),):
            return answers
    return np.array([method(*one) for one in zip(*steps, strict=True)]).reshape(len(steps[0]))
