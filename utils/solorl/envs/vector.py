"""The vector interface that scripts see, whatever the backend. It checks each step, and counts it in `stats`."""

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

# Of the message about a value that is not finite, by its source. The field's name goes in.
SUBJECTS = {"policy": "the policy's {} for", "step": "the {} from", "reset": "the first {} from"}


@dataclass
class Step:
    """What one action in each environment led to. Every row is a real transition."""

    obs: Tensor
    """The observation to act on next: a new episode's first, where one has just ended."""
    reached_obs: Tensor
    """The observation that the action really led to: gymnasium's final_obs where an episode ended, else `obs`."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Sequence[Info]
    """What each environment said of this transition."""
    reset_info: Sequence[Info | None]
    """What its reset said, where `obs` starts a new episode."""
    acted_mask: Tensor | None = None
    """The mask before the action. `Envs` sets acted_ and reached_ for each field beside the observation."""
    reached_mask: Tensor | None = None

    def transition(self, obs: Tensor, action: Tensor, **more: Any) -> Transition:
        """The record to learn from, given the observation and the action that this step came from."""
        done, masks = (self.terminated, self.truncated), (self.acted_mask, self.reached_mask)
        record = Transition(obs, action, self.reward, self.reached_obs, *done, *masks)
        vars(record).update(more)
        return record


class Envs:
    """Environments that take and give tensors on the training device, one row each, and reset themselves.

    A script gets them as `run.envs`, and can read `spaces` and `num_envs`. `scores.take()` gives each environment's
    mean raw return since the last call, once all of them have finished an episode.
    """

    reset_info: Sequence[Info] = ()
    """What the latest call of `reset` said."""
    clips_rewards = False
    stats_type: Any = EpisodeStatistics

    def __init__(self, request: BackendRequest, backend: Backend, stats: EpisodeStatistics, signals: Signals) -> None:
        example, device = request.example, request.device
        self.spaces, self.num_envs, self.device = example.spaces, len(stats.share), device
        self.has_masks, self.has_time_limit = example.masks == "given", example.has_time_limit
        self.stats, self.scores = stats, stats.scores
        self.latest: Fields = {"obs": example.spaces.blank_obs(self.num_envs)}  # the backend's fields, in NumPy
        self.fields: dict[str, Tensor] = {}  # those but "obs", as tensors
        self.failure: Exception | None = None  # what a step has raised
        self._backend, self._signals, self._schema = backend, signals, example.schema
        self._masks = MaskReader(example.schema, self.spaces.action_choices, None)
        # gymnasium's own tasks check an action's range, and with a single one that would be a fair share of a step.
        checks_itself = type(example.env.unwrapped).__module__.startswith("gymnasium.") and request.args.num_envs == 1
        self._choices = np.array(() if checks_itself else self.spaces.action_choices, np.uint64)
        upload = partial(to_remembering_tensor, device=device)  # a replay of frames wants each step back
        self._to_tensor: Any = torch.from_numpy if device.type == "cpu" else upload
        self._sent: Callable[[], StepResult] | None = None
        self._is_closed = False

    @property
    def mask(self) -> Tensor | None:
        """The choices that the latest observations allow, if the environment gives masks."""
        return self.fields.get("mask")

    @property
    def longest_episode(self) -> int:
        """The steps of the run's longest finished episode, or 0."""
        return self.stats.longest_episode

    def reset(self) -> Tensor:
        """Start a new episode everywhere. Returns [num_envs, *obs_shape]."""
        self._require_idle()
        with self._signals.saves_if_hung:
            self.latest, self.reset_info = self._backend.reset()
        self._require_finite(self.latest, "reset")
        self.stats.restart()
        self.fields = map_fields(self._to_tensor, self.latest)
        return self.fields.pop("obs")

    def step(self, action: Tensor) -> Step:
        """Take [num_envs, action_size], as `Spaces` describes it."""
        return self._as_step(self.step_rows(to_array(action)))

    def send(self, action: Tensor) -> None:
        """Begin a step, which `receive` ends. Environments outside this thread take it while the script goes on."""
        self._sent = self._backend.send(self._to_env_actions(to_array(action)))
        self.stats.mark_sent()

    def receive(self) -> Step:
        """The step that `send` began. It counts from now."""
        return self._as_step(self._run_step(self._take_sent(), None))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Each environment's result of the method `name`, or its value of that attribute."""
        return self.apply(partial(get_attr, name, args, kwargs))

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute that every environment has."""
        self.apply(partial(set_attr, name, value))

    def apply(self, function: Callable[[Any], Any]) -> list[Any]:
        """The result of `function` for each environment, in the process that has it."""
        self._require_idle()
        if (results := self._backend.apply(function)) is None:
            raise UserError("This backend has no Python environments to reach. Give solorl.Script calls_envs=True.")
        return results

    # The rest is for solorl itself.

    def step_rows(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        """Step in NumPy, for populations: only the environments numbered in `rows`. The caller updates `latest`."""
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
        """The policy's actions, checked and in the environment's own form."""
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
        """The script's state is consistent meanwhile, so a signal or a failure may save and stop the run here."""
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
        """Those to learn from, which an adapter may change. The statistics have had the raw ones."""
        return outcome.reward, outcome.terminated, outcome.truncated

    def _require_idle(self) -> None:
        if self._sent:
            raise RuntimeError("A step is under way. Call envs.receive before anything else on the environments.")

    def _require_in_range(self, actions: np.ndarray) -> None:
        """Many environments would take -1 for their last choice."""
        chosen = actions.reshape(len(actions), -1)[:, : len(self.spaces.action_choices)]
        if (chosen.astype(np.int64, copy=False).view(np.uint64) >= self._choices).any():  # unsigned, -1 is huge
            raise UserError(f"The script chose {chosen.tolist()}, outside {self.spaces.action_layout} counted from 0.")

    def _require_allowed(self, actions: np.ndarray, masks: np.ndarray) -> None:
        self._masks.require_allowed(actions, masks)

    def _require_finite(self, fields: Fields, source: str, rows: np.ndarray | None = None) -> None:
        for name, x in fields.items():
            if type(x) is dict:
                self._require_finite(by_path({name: x}), source, rows)
            # The sum of squares is the quickest way to see that all is well.
            elif x.dtype.kind == "f" and not math.isfinite(np.vdot(x, x)) and not np.isfinite(x).all():
                row, *entry = where = tuple(np.argwhere(~np.isfinite(x))[0].tolist())
                found = f"{x[where]} in entry {self._name_of(entry)}" if entry else x[where]
                step = self.stats.step_number(self.stats.clock.now, row)
                env = self.stats.share[row if rows is None else rows[row]]
                what = SUBJECTS[source].format(name.replace("obs", "observation", 1))
                raise NonFiniteError(f"At step {step}, {what} environment {env} has {found}.")

    def _name_of(self, entry: list[int]) -> str:
        return ", ".join(map(str, entry))
