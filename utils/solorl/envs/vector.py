"""The vector environment that scripts see, whatever the backend. It validates each step, and records it in `stats`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.device import to_array, to_remembering_tensor
from solorl.envs.backend import Backend, BackendRequest, StepResult
from solorl.envs.infos import Info
from solorl.envs.stats import EpisodeStatistics
from solorl.envs.wrappers import get_attr, set_attr
from solorl.errors import NonFiniteError, UserError
from solorl.masks import MaskReader
from solorl.records import Fields, Transition, by_path, map_fields
from solorl.system import Signals

# Phrases for the error about a non-finite value, by its source. {} is the field's name.
SUBJECTS = {"policy": "the policy's {} for", "step": "the {} from", "reset": "the first {} from"}


@dataclass
class Step:
    """The result of one action in each environment. Every row is a real transition, never an autoreset step."""

    obs: Tensor
    """The observation to act on next. Where an episode has just ended, it is the first of the new episode."""
    reached_obs: Tensor
    """The observation that the action led to: gymnasium's final_obs where an episode ended, and `obs` elsewhere."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Sequence[Info]
    """Each environment's info for this step."""
    reset_info: Sequence[Info | None]
    """Each environment's reset info where `obs` starts a new episode, and None elsewhere."""
    acted_mask: Tensor | None = None
    """The mask before the action. `Envs` sets acted_NAME and reached_NAME for every field but the observation."""
    reached_mask: Tensor | None = None

    def transition(self, obs: Tensor, action: Tensor, **more: Any) -> Transition:
        """Build the `Transition`, given the observation and action that led to this step. `more` adds fields."""
        done, masks = (self.terminated, self.truncated), (self.acted_mask, self.reached_mask)
        record = Transition(obs, action, self.reward, self.reached_obs, *done, *masks)
        vars(record).update(more)
        return record


class Envs:
    """A vector environment that resets automatically. It takes and returns tensors on the training device.

    A script gets it as `run.envs`, and can read `spaces` and `num_envs`. Every tensor has one row per environment.
    `scores.take()` returns each environment's mean raw return since the last result, or None until all of them have
    finished an episode.
    """

    reset_info: Sequence[Info] = ()
    """Each environment's info from the latest call of `reset`."""
    clips_rewards = False
    stats_type: Any = EpisodeStatistics

    def __init__(self, request: BackendRequest, backend: Backend, stats: EpisodeStatistics, signals: Signals) -> None:
        example, device = request.example, request.device
        self.spaces, self.num_envs, self.device = example.spaces, len(stats.share), device
        self.has_masks, self.has_time_limit = example.masks == "given", example.has_time_limit
        self.stats, self.scores = stats, stats.scores
        self.latest: Fields = {"obs": example.spaces.blank_obs(self.num_envs)}  # the backend's fields, in NumPy
        self.fields: dict[str, Tensor] = {}  # the same as tensors, without "obs"
        self.failure: Exception | None = None  # the exception that a step raised, if any
        self._backend, self._signals, self._schema = backend, signals, example.schema
        self._masks = MaskReader(example.schema, self.spaces.action_choices, None)
        # gymnasium's own tasks check the action's range. With one environment, a second check is a noticeable cost.
        checks_itself = type(example.env.unwrapped).__module__.startswith("gymnasium.") and request.args.num_envs == 1
        self._choices = np.array(() if checks_itself else self.spaces.action_choices, np.uint64)
        upload = partial(to_remembering_tensor, device=device)  # a frame replay reads each step back to the CPU
        self._to_tensor: Any = torch.from_numpy if device.type == "cpu" else upload
        self._sent: Callable[[], StepResult] | None = None
        self._is_closed = False

    @property
    def mask(self) -> Tensor | None:
        """The action mask for the latest observations, or None if the environment provides no masks."""
        return self.fields.get("mask")

    @property
    def longest_episode(self) -> int:
        """The length of the run's longest finished episode, or 0 if none has finished."""
        return self.stats.longest_episode

    def reset(self) -> Tensor:
        """Start a new episode in every environment, and return the observations as [num_envs, *obs_shape]."""
        self._require_idle()
        with self._signals.saves_if_hung:
            self.latest, self.reset_info = self._backend.reset()
        self._require_finite(self.latest, "reset")
        self.stats.restart()
        self.fields = map_fields(self._to_tensor, self.latest)
        return self.fields.pop("obs")

    def step(self, action: Tensor) -> Step:
        """Step every environment. `action` is [num_envs, action_size], in the form that `Spaces` describes."""
        return self._as_step(self.step_rows(to_array(action)))

    def send(self, action: Tensor) -> None:
        """Start a step, which `receive` finishes. A backend that simulates outside this thread runs it meanwhile."""
        self._sent = self._backend.send(self._to_env_actions(to_array(action)))
        self.stats.mark_sent()

    def receive(self) -> Step:
        """Wait for the step that `send` started, and return it. Only now does it count towards the budget."""
        return self._as_step(self._run_step(self._take_sent(), None))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method `name` on each environment, or read that attribute, and return the results."""
        return self.apply(partial(get_attr, name, args, kwargs))

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute on every environment."""
        self.apply(partial(set_attr, name, value))

    def apply(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call `function(env)` on each environment, in the process that holds it, and return the results."""
        self._require_idle()
        if (results := self._backend.apply(function)) is None:
            raise UserError("This backend has no Python environments to call. Set calls_envs=True in solorl.Script.")
        return results

    # The methods below are internal to solorl.

    def step_rows(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        """Step only the environments in `rows`, with NumPy arrays. For populations; the caller updates `latest`."""
        return self._run_step(partial(self._backend.step, self._to_env_actions(actions, rows), rows), rows)

    @property
    def example_obs(self) -> Any:
        return self.latest["obs"]

    def when_free(self, job: Callable[[], None]) -> None:
        self._backend.when_free(job)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._backend.close()

    def _take_sent(self) -> Callable[[], Any]:
        if not (get_result := self._sent):
            raise RuntimeError("Call envs.send before each envs.receive.")
        self._sent = None
        return get_result

    def _to_env_actions(self, actions: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Validate the policy's actions, and convert them to the environment's form."""
        self._require_idle()
        self._require_finite({"action": actions}, "policy", rows)
        if len(self._choices):
            self._require_in_range(actions)
        if "mask" in self.latest:
            self._require_allowed(actions, self.latest["mask"] if rows is None else self.latest["mask"][rows])
        return self._schema.decode(actions)

    def _run_step(self, get_result: Callable[[], StepResult], rows: np.ndarray | None) -> StepResult:
        """Take or finish the backend's step, check it and count it."""
        outcome: StepResult = self._wait_for(get_result)
        self._require_finite({**outcome.final_fields, "reward": outcome.reward}, "step", rows)
        if len(ended := (outcome.terminated | outcome.truncated).nonzero()[0]):
            self._require_finite(outcome.fields, "reset", rows)
        step_before = self.stats.advance_clock(len(outcome.reward))
        self.stats.add(step_before, rows, outcome.reward, ended, outcome.info)
        return outcome

    def _wait_for(self, get_result: Callable[[], Any]) -> Any:
        """Wait for the backend. The script's state is consistent here, so a signal or a failure may save the run."""
        self._signals.check()
        try:
            with self._signals.saves_if_hung:
                return get_result()
        except Exception as error:
            self.failure = error
            raise

    def _as_step(self, outcome: StepResult) -> Step:
        self.latest, before, to_tensor = outcome.fields, self.fields, self._to_tensor
        self.fields, final = map_fields(to_tensor, outcome.fields), map_fields(to_tensor, outcome.final_fields)
        reward, terminated, truncated = self._reward_and_done(outcome)
        rest = to_tensor(reward.astype("f")), to_tensor(terminated), to_tensor(truncated)
        step = Step(self.fields.pop("obs"), final.pop("obs"), *rest, outcome.info, outcome.reset_info)
        for name in final:  # acted_mask and reached_mask, and the same pair for each field of an adapter
            vars(step).update({f"acted_{name}": before[name], f"reached_{name}": final[name]})
        return step

    def _reward_and_done(self, outcome: StepResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The reward and flags to learn from, which an adapter may change. The statistics get the raw ones."""
        return outcome.reward, outcome.terminated, outcome.truncated

    def _require_idle(self) -> None:
        if self._sent:
            raise RuntimeError("A step is under way. Call envs.receive before any other use of the environments.")

    def _require_in_range(self, actions: np.ndarray) -> None:
        """Check discrete actions, since many environments would silently treat -1 as their last choice."""
        chosen = actions.reshape(len(actions), -1)[:, : len(self.spaces.action_choices)]
        if (chosen.astype(np.int64, copy=False).view(np.uint64) >= self._choices).any():  # unsigned, -1 is huge
            raise UserError(
                f"The script chose the actions {chosen.tolist()}, which are not valid zero-based indices for "
                f"{self.spaces.action_layout}."
            )

    def _require_allowed(self, actions: np.ndarray, masks: np.ndarray) -> None:
        self._masks.require_allowed(actions, masks)

    def _require_finite(self, fields: Fields, source: str, rows: np.ndarray | None = None) -> None:
        for name, x in fields.items():
            if type(x) is dict:
                self._require_finite(by_path({name: x}), source, rows)
            # A finite sum of squares is the fastest proof that all entries are finite.
            elif x.dtype.kind == "f" and not math.isfinite(np.vdot(x, x)) and not np.isfinite(x).all():
                row, *entry = where = tuple(np.argwhere(~np.isfinite(x))[0].tolist())
                found = f"{x[where]} in entry {self._name_of(entry)}" if entry else x[where]
                step = self.stats.step_number(self.stats.clock.now, row)
                env = self.stats.share[row if rows is None else rows[row]]
                what = SUBJECTS[source].format(name.replace("obs", "observation", 1))
                raise NonFiniteError(f"At step {step}, {what} environment {env} has {found}.")

    def _name_of(self, entry: list[int]) -> str:
        return ", ".join(map(str, entry))
