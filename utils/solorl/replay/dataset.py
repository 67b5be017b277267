"""An offline dataset, held in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from solorl.records import Transition, map_fields
from solorl.spaces import Spaces

CHUNK = 1024  # steps that are gathered at a time


@dataclass(frozen=True)
class Dataset:
    """An offline dataset.

    It returns `Transition`s in the form of online training, with continuous actions in [-1, 1].
    """

    spaces: Spaces
    returns: Tensor
    """The return of each episode."""
    lengths: Tensor
    _rows: dict[str, Any]
    """One row per observation, so that none is stored twice. An episode's last row has only its final observation."""
    _steps: Tensor
    """The indices of the rows that are steps."""
    has_masks: bool

    @property
    def example_obs(self) -> Any:
        return self.spaces.blank_obs(1)  # no row of the data goes into a model file

    @property
    def longest_episode(self) -> int:
        return int(self.lengths.max())

    def __len__(self) -> int:
        return len(self._steps)

    def sample(self, batch_size: int) -> Transition:
        """Sample transitions uniformly, as [batch_size, ...]."""
        return self._at(self._steps[torch.randint(len(self), (batch_size,), device=self._steps.device)])

    def batches(self) -> Iterator[Transition]:
        """Iterate over all transitions once, in order, in batches."""
        return map(self._at, self._steps.split(CHUNK))

    def rollouts(self, num_envs: int) -> Iterator[Transition]:
        """Iterate over the data in consecutive [time, env] chunks, as if `num_envs` environments had produced it.

        Each environment gets one contiguous stretch of the data, whose last step is marked as truncated unless it
        terminated. To make the stretches equally long, the last one wraps around to the first steps.
        """
        length = -(-len(self) // num_envs)
        places = torch.arange(length * num_envs, device=self._steps.device).view(num_envs, length).T % len(self)
        for i, part in enumerate(parts := self._steps[places].split(max(1, CHUNK // num_envs))):
            rollout = self._at(part)
            if i == len(parts) - 1:
                rollout.truncated[-1] |= ~rollout.terminated[-1]
            yield rollout

    def split(self, share: float, seed: int) -> tuple[Self, Self]:
        """Split the episodes at random, and return the rest and a held-out fraction `share`.

        Each side gets at least one episode, unless `share` is 0 or there is only one episode.
        """
        count = len(self.lengths)
        held = min(max(round(share * count), share > 0), count - 1)
        is_held = torch.randperm(count, generator=torch.Generator().manual_seed(seed % 2**63)) < held
        return self._only(~is_held), self._only(is_held)

    def with_clipped_rewards(self) -> Self:
        return replace(self, _rows=self._rows | {"reward": self._rows["reward"].clamp(-1, 1)})

    def _only(self, episodes: Tensor) -> Self:
        steps = self._steps[episodes.repeat_interleave(self.lengths).to(self._steps.device)]
        return replace(self, returns=self.returns[episodes], lengths=self.lengths[episodes], _steps=steps)

    def _at(self, rows: Tensor) -> Transition:
        seen = {name: self._rows[name] for name in ("obs", "mask") if name in self._rows}
        now, final = map_fields(partial(_take, rows), self._rows), map_fields(partial(_take, rows + 1), seen)
        return Transition(**now, next_obs=final["obs"], next_mask=final.get("mask"))


def _take(rows: Tensor, field: Tensor) -> Tensor:
    return torch.embedding(field, rows) if field.ndim == 2 else field[rows]  # several times faster than indexing
