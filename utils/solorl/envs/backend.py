"""The interface of the backends that step environments. They exchange new NumPy arrays, one row per sub-environment.

A backend is a module that is listed in integrations/__init__.py under its --env-backend name. It defines two functions
of a `BackendRequest`: `unsupported_reason` returns why it cannot serve the request, or "", and `start` returns a
`Backend`. A module that starts local workers sets `HAS_WORKERS`. One whose arrays are not NumPy's names its `ADAPTER`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
import torch

from solorl.args import Args
from solorl.device import CPU
from solorl.envs.infos import Info
from solorl.envs.lookup import BATCHED_BACKENDS
from solorl.envs.make import SUCCESSORS, EnvConfig, EnvProbe
from solorl.errors import UserError
from solorl.integrations import integration
from solorl.records import Fields
from solorl.seeding import ForkedRng
from solorl.system import usable_cores


@dataclass(frozen=True)
class BackendRequest:
    """What a run needs from a backend. `calls_envs` and `overlaps` (stepping during updates) come from the `Script`."""

    args: Args
    config: EnvConfig
    example: EnvProbe
    calls_envs: bool = False
    overlaps: bool = False
    device: torch.device = CPU

    def workers(self, num_envs: int) -> int:
        cores = max(1, usable_cores() // 2) if self.overlaps else usable_cores()
        return min(self.args.env_workers or cores, num_envs)

    def needs_each_env(self) -> str:
        """The first setting that needs a Python object for each sub-environment, or "" if none does."""
        needs: dict[str, Any]
        needs = {"--reset-options": self.config.reset_options, "--env-wrapper": self.config.env_wrapper}
        needs |= {"--action-bounds": self.config.action_bounds, "calls_envs=True": self.calls_envs}
        return next((name for name, given in needs.items() if given), "")

    def lacks_id(self) -> str:
        """The `unsupported_reason` of a backend that builds gymnasium's environments."""
        is_retired = self.config.env_id in SUCCESSORS and self.config.given is None
        return f"gymnasium no longer has {self.config.env_id}" if is_retired else ""


class SubEnv(NamedTuple):
    """The settings that differ between sub-environments."""

    seed: int
    reset_options: dict[str, Any] | None = None


class ResetResult(NamedTuple):
    """The result of a reset. `fields` holds "obs", and any other policy inputs such as "mask"."""

    fields: Fields
    info: Sequence[Info]


class StepResult(NamedTuple):
    """The result of a step, with raw rewards. Where an episode has ended, `fields` already starts the next one."""

    fields: Fields
    """The policy's inputs, as {"obs": ..., "mask": ...}, with a row for each sub-environment."""
    final_fields: Fields
    """The fields that the action led to. They differ from `fields` only where an episode has ended."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Sequence[Info]
    reset_info: Sequence[Info | None]


class Backend(Protocol):
    """Takes actions in the environment's own form, and resets within the step that ends an episode."""

    def reset(self) -> ResetResult: ...
    def close(self) -> None: ...

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        """Step all sub-environments, or only `rows` (ascending). `actions` and the result then have only those rows."""
        raise NotImplementedError

    def send(self, actions: np.ndarray) -> Callable[[], StepResult]:
        """Return a function that gives the step's result. A backend that simulates in the background starts at once."""
        return partial(self.step, actions)

    def apply(self, function: Callable[[gym.Env], Any]) -> list[Any] | None:
        """Call `function` on each sub-environment. Returns None if they are not Python objects."""
        return None

    def when_free(self, job: Callable[[], None]) -> None:
        """Run a job that opens another environment, as soon as possible. Most backends can run it at once."""
        job()


def choose_backend(request: BackendRequest) -> tuple[str, str]:
    """Return the backend's name and, if a faster backend had to be skipped, the reason."""
    name, passed_over = str(request.args.env_backend), ""
    if name == "auto":
        name = BATCHED_BACKENDS.get((spec := request.config.spec()).id, "envpool" if spec.entry_point else "native")
        if (passed_over := integration(name).unsupported_reason(request)) and not request.lacks_id():
            name = "sync"
    if reason := integration(name).unsupported_reason(request):
        successor = SUCCESSORS.get(request.config.env_id)
        way_out = f"--env-id {successor}" if successor else "--env-backend auto, sync or async"
        raise UserError(f"Cannot train on {name}: {reason}. Use {way_out}.")
    if name == "native" and (passed_over := integration(name).reason_for_sync(request)):
        name = "sync"
    return name, passed_over


class IsolatedBackend(Backend):
    """Runs every call to a user's environments with their own global random generators."""

    def __init__(self, start: Callable[[], Backend], seed: int) -> None:
        self._rng = ForkedRng(seed)
        self._backend: Backend = self._isolated(start)

    def _isolated(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._rng:
            return function(*args)

    def reset(self) -> ResetResult:
        return self._isolated(self._backend.reset)

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        return self._isolated(self._backend.step, actions, rows)

    def send(self, actions: np.ndarray) -> Callable[[], StepResult]:
        return partial(self._isolated, self._backend.send(actions))

    def apply(self, function: Callable[[gym.Env], Any]) -> list[Any] | None:
        return self._isolated(self._backend.apply, function)

    def close(self) -> None:
        self._isolated(self._backend.close)


class ExclusiveBackend(Backend):
    """For a simulator that allows only one open instance. It is closed between two episodes to run a `when_free` job.

    This happens inside `step`, which must return the next episode's first observation.
    """

    def __init__(self, start: Callable[[], Backend]) -> None:
        self._start = start
        self._backend: Backend | None = start()
        self._job: Callable[[], None] | None = None

    def when_free(self, job: Callable[[], None]) -> None:
        self._job = job

    def reset(self) -> ResetResult:
        self._backend = self._backend or self._start()
        return self._backend.reset()

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        assert self._backend
        outcome = self._backend.step(actions, rows)
        if not (self._job and (outcome.terminated | outcome.truncated).all()):
            return outcome
        self.close()
        job, self._job = self._job, None
        job()
        fields, infos = self.reset()
        return outcome._replace(fields=fields, reset_info=infos)

    def apply(self, function: Callable[[gym.Env], Any]) -> list[Any] | None:
        return self._backend.apply(function) if self._backend else None

    def close(self) -> None:
        if self._backend:
            self._backend.close()
        self._backend = None
