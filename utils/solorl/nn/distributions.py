"""Turns a network's outputs into actions within the environment's bounds."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from solorl.errors import UserError
from solorl.spaces import UNBOUNDED, Spaces


class ActionScaler(nn.Module):
    """Maps [-1, 1] onto each action dimension's bounds, and clips to them.

    A dimension with an infinite bound is not scaled: 0 maps to the allowed value nearest 0, and the result is clipped.
    With `require_bounds`, such a dimension is an error.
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
                "noise between the bounds, so they must be finite. Set them in action_space, or use PPO."
            )
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.register_buffer("centre", torch.where(bounded, (high + low) / 2, torch.zeros_like(low).clamp(low, high)))
        self.register_buffer("radius", torch.where(bounded, (high - low) / 2, 1.0))

    def forward(self, action: Tensor) -> Tensor:
        return torch.addcmul(self.centre, self.radius, action).clamp(self.low, self.high)


class ActionDistribution(nn.Module):
    """A categorical distribution for each discrete part of an action, and a Gaussian for its continuous dimensions.

    It takes `size` network outputs: the logits of each part, followed by the mean, in units where the bounds are -1 and
    1. The log standard deviation is a parameter, with one row per population member if `members` is given.
    """

    def __init__(self, spaces: Spaces, init_log_std: float = 0.0, members: int | None = None) -> None:
        super().__init__()
        self.choices = list(spaces.action_choices)
        self._dimensions = spaces.action_size - len(self.choices)
        self.size = sum(self.choices) + self._dimensions
        self.to_bounds: Callable[[Tensor], Tensor] = ActionScaler(spaces) if self._dimensions else _unchanged
        if self.choices:
            self.first_logit = nn.Buffer(torch.tensor([0, *self.choices[:-1]]).cumsum(0), persistent=False)
        if self._dimensions:
            self.log_std = nn.Parameter(
                torch.full((members, self._dimensions) if members else (self._dimensions,), float(init_log_std))
            )

    def draw(self, outputs: Tensor, mask: Tensor | None = None, stochastic: bool = False) -> Tensor:
        """Return the most likely action, or a sample if `stochastic`. Apply `to_bounds` to it before `envs.step`."""
        if not self._dimensions:
            return self._choose(outputs, mask, stochastic)
        logits, mean = self._split(outputs)
        action = mean + self.log_std.exp() * torch.randn_like(mean) if stochastic else mean
        return torch.cat([self._choose(logits, mask, stochastic).float(), action], -1) if self.choices else action

    def log_prob_and_entropy(
        self, outputs: Tensor, action: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The action's log-probability and the entropy, each summed over the action's parts and dimensions."""
        if not self._dimensions:
            return self._categorical(outputs, action, mask)
        (logits, mean), (chosen, drawn) = self._split(outputs), self._split(action)
        log_normalizer = (self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)
        log_prob = -0.5 * ((drawn - mean) / self.log_std.exp()).square().sum(-1) - log_normalizer
        entropy = (log_normalizer + 0.5 * self._dimensions).expand_as(log_prob)
        if not self.choices:
            return log_prob, entropy
        more_log_prob, more_entropy = self._categorical(logits, chosen, mask)
        return log_prob + more_log_prob, entropy + more_entropy

    def kl(
        self, outputs: Tensor, other: "ActionDistribution", other_outputs: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """KL(self || other), from `outputs` and `other_outputs`, summed over the action's parts and dimensions."""
        kl = torch.zeros_like(outputs[..., 0])
        if self.choices:
            log_p, log_q = (
                self._each_part(torch.log_softmax, x[..., : sum(self.choices)], mask) for x in (outputs, other_outputs)
            )
            kl = kl + (log_p.exp() * (log_p - log_q)).sum(-1)
        if self._dimensions:
            shift = (outputs - other_outputs)[..., -self._dimensions :] / other.log_std.exp()
            log_ratio = self.log_std - other.log_std
            kl = kl + (0.5 * (shift.square() + (2 * log_ratio).expm1()) - log_ratio).sum(-1)
        return kl

    def _split(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """Split a row into its discrete and continuous entries."""
        return (row[..., : -self._dimensions], row[..., -self._dimensions :]) if self.choices else (row, row)

    def _choose(self, logits: Tensor, mask: Tensor | None, stochastic: bool) -> Tensor:
        if stochastic:  # the Gumbel-max trick, which samples from the softmax
            logits = logits - torch.empty_like(logits).exponential_().clamp_(min=1e-30).log_()  # MPS can draw 0
        return self._each_part(partial(torch.argmax, keepdim=True), logits, mask)

    def _categorical(self, logits: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        log_probs = self._each_part(torch.log_softmax, logits, mask)
        chosen = log_probs.gather(-1, action.long() + self.first_logit)
        return chosen.sum(-1), -(log_probs.exp() * log_probs).sum(-1)

    def _each_part(self, function: Callable[..., Tensor], logits: Tensor, mask: Tensor | None) -> Tensor:
        """Apply `function` to the logits of each part, and put the results side by side."""
        if mask is not None:
            logits = logits.masked_fill(~mask, -1e30)  # with -inf, the entropy's 0 log 0 would be NaN
        if len(self.choices) == 1:  # fast path for the usual case
            return function(logits, dim=-1)
        return torch.cat([function(part, dim=-1) for part in logits.split(self.choices, -1)], -1)


def _unchanged(action: Tensor) -> Tensor:
    return action


def any_allowed(mask: Tensor) -> Tensor:
    """Sample uniformly among each row's allowed actions, as [..., 1]. On MPS, `multinomial` can pick a masked one."""
    # This uses the same random numbers as `multinomial`, so that stored runs resume unchanged.
    waits = torch.empty(mask.shape, device=mask.device).exponential_()
    return (mask / waits.clamp_(min=1e-30)).argmax(-1, keepdim=True)
