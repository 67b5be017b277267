"""Bringing observations to the scale that networks like."""

import math
from typing import Any

import torch
from torch import Tensor, nn

LIMIT = 10.0  # in standard deviations; keeps one outlier from wrecking an update
FRESH_COUNT = 10_000  # samples; few enough that statistics taken from one batch soon move on


class Normalizer(nn.Module):
    """Standardises, and clips to +-10. The statistics change in `update` only, and are in the state dict.

    It takes float32 or float64, and gives float32. An entry of a vector reads as 0 until `update` has seen it vary.
    """

    def __init__(self, *shape: int, enabled: bool = True) -> None:
        super().__init__()
        self.enabled, self._is_inherited = enabled, False
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean, self.var, self.std = (nn.Buffer(torch.full(shape, start)) for start in (0.0, 1.0, 1.0))
        # float32 cannot hold the square of every value, nor a late sample's tiny share of the mean.
        self.exact_mean, self.exact_var = nn.Buffer(self.mean.double()), nn.Buffer(self.var.double())

    @property
    def statistics(self) -> list[Tensor]:
        return [self.mean, self.var, self.std, self.exact_mean, self.exact_var]

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float64:
            return (((x - self.exact_mean) / self.std).clamp(-LIMIT, LIMIT) if self.enabled else x).float()
        return ((x - self.mean) / self.std).clamp(-LIMIT, LIMIT) if self.enabled else x

    def update(self, x: Tensor) -> None:
        """Add samples, which may have any leading axes (the pairwise update of Chan et al., 1979)."""
        if not (self.enabled and x.numel()):
            return
        samples = x.detach().reshape(-1, *self.mean.shape).to(self.exact_mean.dtype)
        var, mean = torch.var_mean(samples, dim=0, correction=0)
        if self._is_inherited:
            self._is_inherited = False
            is_foreign = self._would_clip(mean, var)
            self.exact_mean.copy_(mean.where(is_foreign, self.exact_mean))
            self.exact_var.copy_(var.where(is_foreign, self.exact_var))
            self.count.copy_(self.count.clamp(max=FRESH_COUNT).where(is_foreign.any(), self.count))
        share = len(samples) / self.count.add_(len(samples)).to(samples.dtype)
        self.var.copy_(self.exact_var.lerp_(torch.addcmul(var, 1 - share, (mean - self.exact_mean).square()), share))
        self.mean.copy_(self.exact_mean.lerp_(mean, share))
        std, rounding = self.exact_var.sqrt(), self.exact_mean.abs() * torch.finfo(_precision(x)).eps
        # A constant entry's weights are never trained, and the least change in it would count as many deviations.
        self.std.copy_(torch.where(std > rounding, std, math.inf if self.std.ndim else rounding).clamp_(min=1e-30))

    def inherit(self, own: "Normalizer") -> None:
        """These statistics came with another run's weights, in place of `own`. They stay only if they fit this run.

        Each entry is judged by the data that `own` has seen, or else by that of the next update.
        """
        self._is_inherited = not own.count
        if own.count:
            is_foreign = self._would_clip(own.exact_mean, own.exact_var) | (own.std * LIMIT < self.std)
            for statistic, fitted in zip(self.statistics, own.statistics, strict=True):
                statistic.copy_(fitted.where(is_foreign, statistic))

    def _would_clip(self, mean: Tensor, var: Tensor) -> Tensor:
        return (var + (mean - self.exact_mean).square()).sqrt() > self.std * (LIMIT / 2)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *given: Any) -> None:
        """Format 1 has no exact statistics, and a script that has gained a normaliser since has it turned off."""
        for name, buffer in self.named_buffers(recurse=False):
            if (
                found := state_dict.get(prefix + name.removeprefix("exact_"), None if self.enabled else buffer)
            ) is not None:
                state_dict.setdefault(prefix + name, found)
        super()._load_from_state_dict(state_dict, prefix, *given)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if fn(self.count).is_mps:  # it has no float64
            self.exact_mean, self.exact_var = nn.Buffer(self.exact_mean.float()), nn.Buffer(self.exact_var.float())
        return super()._apply(fn, recurse)


def _precision(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
