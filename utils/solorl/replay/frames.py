"""The replay part that stores each frame of a frame stack only once."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.device import CPU, to_array, to_tensor
from solorl.errors import UserError
from solorl.records import Fields
from solorl.replay.storage import Part, allocating, chunks_of, refill

FRAMES_IN_A_BLOCK = 256


class FrameQueue:
    """Stores numbered frames in large blocks. One small array per frame would fragment memory."""

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}
        self._count = 0

    def append(self, frame: np.ndarray) -> int:
        number, self._count = self._count, self._count + 1
        if not number % FRAMES_IN_A_BLOCK:
            self._blocks[number // FRAMES_IN_A_BLOCK] = np.empty((FRAMES_IN_A_BLOCK, *frame.shape), np.uint8)
        self[number][:] = frame
        return number

    def __getitem__(self, number: int) -> np.ndarray:
        return self._blocks[number // FRAMES_IN_A_BLOCK][number % FRAMES_IN_A_BLOCK]

    def forget_before(self, number: int) -> None:
        self._blocks.pop(number // FRAMES_IN_A_BLOCK - 1, None)


class SharedFrames(Part):
    """Stores `obs` and `next_obs`. The stacks that it returns are overlapping views, so do not modify them in place.

    Vector step t stores only its new frame. An episode's first frame, which no step adds, is stored separately. A
    step's age is the number of steps since that first frame, capped at the stack size.
    """

    def __init__(self, rows: int, num_envs: int, stack: int, frame_shape: tuple[int, ...]) -> None:
        self._rows, self._stack, self._channels = rows, stack, frame_shape[0]
        with allocating(rows * num_envs, rows * num_envs * math.prod(frame_shape), CPU):
            # The oldest step's observation reaches back a whole stack before it.
            self._frames = np.zeros((rows + stack, num_envs, *frame_shape), np.uint8)
        self._ages = np.zeros((rows, num_envs), np.int32)
        self._first_frames: dict[int, dict[int, int]] = {}  # their numbers in the queue, by step and environment
        self._queue = FrameQueue()
        self._latest: np.ndarray | None = None

    def add(self, t: int, fields: Fields, rings: dict[str, Tensor]) -> None:
        channels, before = self._channels, (t - 1) % self._rows
        obs, next_obs = to_array(fields.pop("obs")), to_array(fields.pop("next_obs"))
        goes_on = np.zeros(len(obs), bool) if self._latest is None else (obs == self._latest).all((1, 2, 3))
        if not t:  # a dataset may begin mid-episode, so store the very first stacks in full
            self._frames[-self._stack :] = obs.reshape(len(obs), self._stack, *self._frames.shape[2:]).swapaxes(0, 1)
            goes_on[:], self._ages[before] = True, self._stack
        firsts = {i: obs[i, -channels:] for i in (~goes_on).nonzero()[0].tolist()}
        starts_fit = all(np.array_equal(obs[i], np.tile(first, (self._stack, 1, 1))) for i, first in firsts.items())
        if not (starts_fit and np.array_equal(obs[:, channels:], next_obs[:, :-channels])):
            raise UserError(
                "A frame replay needs every step, in order, with its frames unchanged. Modify frames after sampling."
            )
        if firsts:
            self._first_frames[t] = {i: self._queue.append(frame) for i, frame in firsts.items()}
        if firsts and "truncated" in rings:  # where a reset cut the episode off
            rings["truncated"][before] |= torch.from_numpy(~goes_on) & ~rings["terminated"][before]
        for number in self._first_frames.pop(t - len(self._frames), {}).values():
            self._queue.forget_before(number)
        self._frames[t % len(self._frames)] = next_obs[:, -channels:]
        self._ages[t % self._rows] = goes_on * np.minimum(self._ages[before] + 1, self._stack)
        self._latest = next_obs.copy()

    def windows(self, t: np.ndarray, env: np.ndarray, steps: int, device: torch.device) -> Fields:
        frames = self._frames[(t[:, None] + np.arange(-self._stack, steps)) % len(self._frames), env[:, None]]
        age = self._ages[t % self._rows, env]
        for i in (age < self._stack).nonzero()[0]:
            frames[i, : self._stack - age[i]] = self._queue[self._first_frames[t[i] - age[i]][env[i]]]
        # Transfer each frame once. The stacks are sliding windows along the channels.
        channels = to_tensor(frames, device).flatten(1, 2)
        stacks = channels.unfold(1, self._stack * self._channels, self._channels).permute(1, 0, 4, 2, 3)
        return {"obs": stacks[:-1], "next_obs": stacks[1:]}

    def save(self, state: dict[str, Any], held: range) -> None:
        state["frames"] = chunks_of(torch.from_numpy(self._frames), held.start - self._stack, held.stop)
        state["ages"] = chunks_of(torch.from_numpy(self._ages), held.start, held.stop)
        state["first_frames"] = {
            t: {i: torch.from_numpy(self._queue[number]) for i, number in firsts.items()}
            for t, firsts in self._first_frames.items()
        }

    def load(self, state: dict[str, Any], count: int) -> None:
        refill(torch.from_numpy(self._frames), state["frames"], -self._stack, count)
        refill(torch.from_numpy(self._ages), state["ages"], 0, count)
        dropped = state["added"] - count
        self._first_frames = {
            t - dropped: {i: self._queue.append(frame.numpy()) for i, frame in firsts.items()}
            for t, firsts in state["first_frames"].items()
            if t - dropped >= -self._stack
        }
        self._latest = None
