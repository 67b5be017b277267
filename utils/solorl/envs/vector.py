"""The vector interface that scripts see, whatever the backend."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from solorl.batches import Transition
from solorl.envs.spaces import Codec, Spaces
from solorl.envs.sync import Backend
from solorl.errors import NonFiniteError
from solorl.hardware import to_array, to_tensor


@dataclass
class Step:
    """What one action in each environment led to. Every row is a real transition."""

    obs: Tensor
    """The observation to act on next: a new episode's first, where one has just ended."""
    reached_obs: Tensor
    """The observation that the action really led to."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor

    def transition(self, obs: Tensor, action: Tensor) -> Transition:
        """The record to learn from, given the observation and the action that this step came from."""
        return Transition(obs, action, self.reward, self.reached_obs, self.terminated, self.truncated)


class Envs:
    """Environments that take and give tensors on the training device, one row each, and reset themselves."""

    def __init__(
        self,
        backend: Backend,
        example: gym.Env,
        num_envs: int,
        device: torch.device,
        steps_taken: int,
        before_step: Callable[[], None],
        on_episode: Callable[[int, float, int], None],
    ) -> None:
        self.spaces = Spaces.of(example)
        self.num_envs = num_envs
        self.device = device
        self.steps_taken = steps_taken
        self.latest_obs = np.zeros((num_envs, self.spaces.obs_size), np.float32)
        self._backend = backend
        self._codec = Codec(example)
        self._before_step = before_step
        self._on_episode = on_episode
        self._returns = np.zeros(num_envs)
        self._started = np.full(num_envs, steps_taken)

    def reset(self) -> Tensor:
        """Start a new episode everywhere. Returns [num_envs, obs_size]."""
        self.latest_obs = self._backend.reset()
        self._require_finite(self.latest_obs, "the first observation from")
        self._returns[:] = 0
        self._started[:] = self.steps_taken
        return to_tensor(self.latest_obs, self.device)

    def step(self, action: Tensor) -> Step:
        """Take [num_envs, action_size], as `Spaces` describes it."""
        self._before_step()
        actions = to_array(action)
        if actions.dtype.kind == "f":
            self._require_finite(actions, "the policy's action for")
        obs, reached_obs, reward, terminated, truncated = self._backend.step(self._codec.unflatten(actions))
        self._require_finite(reached_obs, "the observation from")
        self._require_finite(reward, "the reward from")
        self._returns += reward
        steps_after = self.steps_taken + self.num_envs
        ended = (terminated | truncated).nonzero()[0].tolist()
        if ended:
            self._require_finite(obs, "the first observation from")
        for i in ended:
            length = (steps_after - self._started[i]) // self.num_envs
            self._on_episode(self.steps_taken + i + 1, float(self._returns[i]), int(length))
            self._returns[i], self._started[i] = 0, steps_after
        self.steps_taken = steps_after
        self.latest_obs = obs
        fields = (obs, reached_obs, reward.astype(np.float32), terminated, truncated)
        return Step(*[to_tensor(array, self.device) for array in fields])

    def _require_finite(self, rows: np.ndarray, what: str) -> None:
        # The sum of squares is the quickest way to see that all is well.
        if not math.isfinite(np.vdot(rows, rows)) and not np.isfinite(rows).all():
            where = tuple(np.argwhere(~np.isfinite(rows))[0])
            entry = f" in entry {where[1]}" if len(where) > 1 else ""
            step = self.steps_taken + where[0] + 1
            raise NonFiniteError(f"At step {step}, {what} environment {where[0]} has {rows[where]}{entry}.")
