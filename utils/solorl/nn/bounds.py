"""Bringing continuous actions to their bounds."""

import math

import torch
from torch import Tensor, nn

from solorl.spaces.spaces import UNBOUNDED, Spaces
from solorl.system.errors import UserError


class ActionScaler(nn.Module):
    """Maps [-1, 1] onto each dimension's own bounds and clips to them.

    A dimension that is open on a side is only clipped, or refused under `require_bounds`.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, spaces: Spaces, require_bounds: bool = False) -> None:
        super().__init__()
        free = [math.inf] * len(spaces.action_choices)  # the indices of a mixed action pass through
        low, high = torch.tensor([*(-x for x in free), *spaces.action_low]), torch.tensor([*free, *spaces.action_high])
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        if require_bounds and not bounded.all():
            i = int(bounded.int().argmin())
            raise UserError(
                f"Action dimension {i} runs from {low[i]:g} to {high[i]:g}. This script spreads its actions and its "
                "noise between the bounds, so it needs real ones. Put them in action_space, or use PPO."
            )
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.register_buffer("centre", torch.where(bounded, (high + low) / 2, torch.zeros_like(low).clamp(low, high)))
        self.register_buffer("radius", torch.where(bounded, (high - low) / 2, 1.0))

    def forward(self, action: Tensor) -> Tensor:
        return torch.addcmul(self.centre, self.radius, action).clamp(self.low, self.high)
