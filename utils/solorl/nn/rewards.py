"""Reward normalisation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from solorl.device import to_array, to_tensor
from solorl.nn.normalize import LIMIT, Normalizer
from solorl.nn.optim import Average
from solorl.records import Transition

LARGEST = 3.0  # in standard deviations of returns; without this cap, a rare reward's tiny variance would blow it up
LONGEST_HORIZON = 1e6  # steps, where gamma is 1 and nothing terminates
ROUNDING = torch.finfo(torch.float32).eps


class RewardNormalizer(nn.Module):
    """Centres and scales rewards, so that learning does not depend on their units. The optimal policy is unchanged.

    It returns (r + gamma b (1 - terminated) - b) / s, which turns each value V into (V - b) / s. The offset b makes the
    mean reward zero. The scale s gives returns a standard deviation of the order of `size`, but never gives rewards one
    above 1. Both are running statistics over all the batches that it is called on.

    For a population, `gamma` can be a tensor of [member], matching the rewards' last axis, and may change in place.
    """

    def __init__(self, gamma: float | Tensor, enabled: bool = True, size: float = 1.0) -> None:
        super().__init__()
        self.gamma, self.enabled, self.size = gamma, enabled, size

        def statistic(start: Tensor) -> Tensor:
            return nn.Buffer(start, persistent=enabled)

        self.count = statistic(torch.zeros((), dtype=torch.int64))
        # Joint statistics of the reward and the termination flag. They give the centred reward's, for any offset.
        self.mean, self.covariance = (statistic(torch.zeros(shape, dtype=torch.float64)) for shape in (2, (2, 2)))
        self.largest = statistic(torch.zeros(np.shape(gamma), dtype=torch.float64))
        self.offset, self.scale = (statistic(torch.full(np.shape(gamma), start)) for start in (0.0, 1.0))

    def forward(self, batch: Transition, average: Average | None = None) -> Tensor:
        """Update the statistics with transitions that have any leading axes, and return their normalised rewards.

        Under torchrun, pass `average=run.average` to keep the statistics the same in every process.
        """
        if not self.enabled:
            return batch.reward
        pooled = (lambda own: average([own])[0]) if average else lambda own: own
        reward, terminated = batch.reward.to(self.mean.dtype), batch.terminated.to(self.mean.dtype)
        samples = torch.stack([reward, terminated]).view(2, -1).T
        share = len(samples) / self.count.add_(len(samples)).to(samples.dtype)
        deviations = samples - self.mean
        self.mean.lerp_(pooled(samples.mean(0)), share)
        self.covariance.lerp_(pooled(deviations.T @ (samples - self.mean)) / len(samples), share)

        (mean, termination_rate), (variance, covariance, _, termination_variance) = self.mean, self.covariance.view(4)
        gamma = self.gamma.to(mean.dtype) if isinstance(self.gamma, Tensor) else self.gamma
        horizon = (1 - gamma + gamma * termination_rate).reciprocal().clamp(max=LONGEST_HORIZON)
        offset = mean * horizon
        lost = gamma * offset  # the offset that a termination forfeits
        centred = reward - (offset - lost) - lost * terminated
        variance = variance + lost * (lost * termination_variance - 2 * covariance)
        # Through a view, as torch.compile drops a change to a float64 scalar if nothing uses the call's result.
        self.largest.view(-1).clamp_(min=pooled(centred.abs().reshape(-1, *self.largest.shape).amax(0)))
        floor = torch.maximum(self.largest / LARGEST, ROUNDING * mean.abs()).clamp(min=1e-30)
        spread = (variance.abs() * horizon).sqrt()
        # While rewards hardly vary, shift values below a new network's zero, so that unvisited states look better.
        optimism = (floor - spread).clamp(min=0)
        scale = (spread + optimism) / horizon.sqrt().clamp(max=self.size)
        self.offset.copy_(offset + optimism)
        self.scale.copy_(scale)
        return ((centred - optimism * (1 - gamma + gamma * terminated)) / scale).float()

    def denormalize(self, value: Tensor) -> Tensor:
        """Convert a value that was learned from normalised rewards back to the environment's units."""
        return torch.addcmul(self.offset, self.scale, value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if fn(self.count).is_mps:  # MPS has no float64
            self.mean, self.covariance, self.largest = (x.float() for x in (self.mean, self.covariance, self.largest))
        return super()._apply(fn, recurse)


class RewardScaler(nn.Module):
    """Divides a rollout's rewards by the running standard deviation of the discounted sum of rewards so far.

    Unlike `RewardNormalizer`, it keeps their sign. The curiosity papers scale their bonus this way. For a population,
    `gamma` can be a tensor of [member], which may change in place. Each member, along the rewards' last axis, is then
    scaled separately.
    """

    def __init__(self, gamma: float | Tensor, enabled: bool = True) -> None:
        super().__init__()
        self.gamma = gamma
        self.returns = Normalizer(*np.shape(gamma), enabled=enabled)
        self.restart()  # the sums so far are not saved, as a resumed run starts new episodes

    def restart(self) -> None:
        """Reset the discounted sums. Call it after `envs.reset()` has cut all episodes short."""
        self._carried = np.zeros(1, np.float32)

    def forward(self, rollout: Transition) -> Tensor:
        if not self.returns.enabled:
            return rollout.reward
        returns = to_array(rollout.reward).copy()
        decay = to_array(self.gamma * ~(rollout.terminated | rollout.truncated))
        for t in range(len(returns)):
            returns[t] += self._carried
            self._carried = returns[t] * decay[t]
        self.returns.update(to_tensor(returns, rollout.reward.device))
        # Returns that barely vary would otherwise be blown up beyond what a critic can reach.
        std = self.returns.std.nan_to_num(posinf=1e-30)
        return rollout.reward / torch.maximum(std, self.returns.mean.abs() / LIMIT)
