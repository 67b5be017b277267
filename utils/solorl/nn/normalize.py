"""Running normalisers for vectors, images and whole observations."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from solorl.schema import image_shape
from solorl.spaces import VECTOR, Field, Spaces

LIMIT = 10.0  # in standard deviations; keeps one outlier from wrecking an update
FRESH_COUNT = 10_000  # samples; few enough that statistics taken from one batch soon adapt
PIXELS_ENOUGH = 2**17  # pixels to sample for one update of an image's statistics


class Normalizer(nn.Module):
    """Standardises with running statistics, and clips to +-10. Only `update` changes them, and they are saved.

    It takes float32 or float64, and returns float32. After the first `update`, a vector entry that has never varied is
    normalised to 0.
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
        """Add samples with any leading axes to the statistics, using the pairwise update of Chan et al., 1979."""
        if not (self.enabled and x.numel()):
            return
        samples = x.detach().reshape(-1, *self.mean.shape).to(self.exact_mean.dtype)
        var, mean = torch.var_mean(samples, dim=0, correction=0)
        self._merge(mean, var, len(samples), _precision(x))

    def _merge(self, mean: Tensor, var: Tensor, count: int | Tensor, precision: torch.dtype) -> None:
        if self._is_inherited:
            self._is_inherited = False
            is_foreign = self._would_clip(mean, var)
            self.exact_mean.copy_(mean.where(is_foreign, self.exact_mean))
            self.exact_var.copy_(var.where(is_foreign, self.exact_var))
            self.count.copy_(self.count.clamp(max=FRESH_COUNT).where(is_foreign.any(), self.count))
        share = count / self.count.add_(count).to(mean.dtype).clamp(min=1)
        self.var.copy_(self.exact_var.lerp_(torch.addcmul(var, 1 - share, (mean - self.exact_mean).square()), share))
        self.mean.copy_(self.exact_mean.lerp_(mean, share))
        std, rounding = self.exact_var.sqrt(), self.exact_mean.abs() * torch.finfo(precision).eps
        # Map a constant entry to 0: its weights are untrained, and any change would be many standard deviations.
        self.std.copy_(torch.where(std > rounding, std, math.inf if self.std.ndim else rounding).clamp_(min=1e-30))

    def inherit(self, own: "Normalizer") -> None:
        """After loading another run's statistics, keep only the entries that fit this run's data.

        `own` is this normaliser from before the load. Entries are checked against the data that it has seen, or against
        the next update's if it has seen none.
        """
        self._is_inherited = not own.count
        if own.count:
            is_foreign = self._would_clip(own.exact_mean, own.exact_var) | (own.std * LIMIT < self.std)
            for statistic, fitted in zip(self.statistics, own.statistics, strict=True):
                statistic.copy_(fitted.where(is_foreign, statistic))

    def _would_clip(self, mean: Tensor, var: Tensor) -> Tensor:
        return (var + (mean - self.exact_mean).square()).sqrt() > self.std * (LIMIT / 2)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if fn(self.count).is_mps:  # MPS has no float64
            self.exact_mean, self.exact_var = nn.Buffer(self.exact_mean.float()), nn.Buffer(self.exact_var.float())
        return super()._apply(fn, recurse)


def _precision(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


class ImageNormalizer(Normalizer):
    """Normalises images per channel. Before the first update, or if disabled, it scales the bounds to [0, 1]."""

    def __init__(self, field: Field, enabled: bool) -> None:
        channels, height, width = image_shape(field)
        super().__init__(channels, enabled=enabled)
        self.mean.fill_(field.low)
        self.std.fill_(field.high - field.low)
        self.reach = nn.Buffer(torch.zeros(channels))
        self._order = [field.axes.index(axis) - len(field.axes) for axis in "hwtc" if axis in field.axes]
        self._shape = (height, width, channels)

    def _channels_last(self, x: Tensor) -> Tensor:
        leading = x.ndim - len(self._order)
        return x.permute(*range(leading), *self._order).reshape(*x.shape[:leading], *self._shape)

    def forward(self, x: Tensor) -> Tensor:
        pixels = self._channels_last(x).contiguous().to(torch.float32, copy=True)
        mean, std = (own.expand(self._shape[1:]).contiguous() for own in (self.mean, self.std))  # rows are quicker
        scaled = pixels.sub_(mean).div_(std)
        return (scaled.clamp_(-LIMIT, LIMIT) if self.enabled else scaled).movedim(-1, -3)

    def update(self, x: Tensor) -> None:
        if self.enabled:
            images = x.reshape(-1, *x.shape[-len(self._order) :])
            pixels = self._channels_last(images[:: max(1, min(len(images) // 4, x.numel() // PIXELS_ENOUGH))])
            super().update(pixels)
            # A mostly blank image has a tiny standard deviation, which would clip all bright pixels to one value.
            self.reach.copy_(self.reach.maximum((pixels - self.mean).abs_().amax((0, 1)).amax(0)))
            self.std.copy_(self.std.maximum(self.reach / LIMIT))


class TableNormalizer(Normalizer):
    """For a set, or a graph's nodes or edges. All rows share the statistics, and padding adds nothing to them."""

    def __init__(self, field: Field, enabled: bool) -> None:
        self._kept = 3 if field.holds == "edges" else 1  # leading columns that are not features
        super().__init__(field.shape[1] - self._kept, enabled=enabled)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and not torch.compiler.is_compiling():  # trim the padding, so that it costs no time
            used = (x[..., 0] > 0.5).reshape(-1, x.shape[-2]).any(0).nonzero()
            x = x[..., : int(used[-1]) + 1 if len(used) else 1, :]
        return torch.cat([x[..., : self._kept].float(), super().forward(x[..., self._kept :])], -1)

    def update(self, x: Tensor) -> None:
        if self.enabled and self.mean.numel():
            rows = x.detach().reshape(-1, x.shape[-1]).to(self.exact_mean.dtype)
            is_present, rows = rows[:, :1] > 0.5, rows[:, self._kept :]
            count = is_present.sum()
            mean = (rows * is_present).sum(0) / count.clamp(min=1)
            var = ((rows - mean) * is_present).square().sum(0) / count.clamp(min=1)
            self._merge(mean, var, count, _precision(x))


class ObsNormalizer(Normalizer):
    """A `Normalizer` for observations. It keeps the fields' names, and returns images as [..., channel, height, width].

    With `one_hots=False`, Discrete and MultiDiscrete observations are left unnormalised. Otherwise a rare one-hot entry
    becomes 10, which makes an untrained network overconfident in each new state.
    """

    def __init__(self, spaces: Spaces, enabled: bool = True, one_hots: bool = True) -> None:
        super().__init__(spaces.obs_size, enabled=enabled)
        self._scales_vector = one_hots or not spaces.obs_layout.startswith(("Discrete", "MultiDiscrete"))
        self._names = [*spaces.images, *spaces.tables]
        self.images = nn.ModuleList(ImageNormalizer(field, enabled) for field in spaces.images.values())
        self.tables = nn.ModuleList(TableNormalizer(field, enabled) for field in spaces.tables.values())

    def __call__(self, x: Any) -> Any:
        return super().__call__(x) if self._names else super().forward(x)

    def forward(self, x: Any) -> Any:
        fields = x if isinstance(x, dict) else {"": x}
        scaled = {name: own(fields[name]) for name, own in zip(self._names, [*self.images, *self.tables], strict=True)}
        return scaled.get("", scaled | ({VECTOR: super().forward(x[VECTOR])} if VECTOR in fields else {}))

    def fit(self, batches: Iterable[Any]) -> None:
        """Update the statistics with every batch of observations in a fixed dataset."""
        for batch in batches:
            self.update(batch)

    def update(self, x: Any) -> None:
        fields = x if isinstance(x, dict) else {"" if self._names else VECTOR: x}
        if VECTOR in fields and self._scales_vector:
            super().update(fields[VECTOR])
        for name, own in zip(self._names, [*self.images, *self.tables], strict=True):
            cast(Normalizer, own).update(fields[name])
