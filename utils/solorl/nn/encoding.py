"""From observations with any images and vectors in them to one row of features."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from solorl.nn.scaling import Normalizer
from solorl.spaces.fields import VECTOR
from solorl.spaces.spaces import Spaces


class Encoder(nn.Module):
    """Takes what `ObsNormalizer` gives, and returns [..., size]: each image's features, then the vector."""

    def __init__(self, spaces: Spaces, layer_norm: bool = False) -> None:
        super().__init__()
        self._names, self.size, self.networks = list(spaces.images), spaces.obs_size, nn.ModuleList()
        for field in spaces.images.values():
            from solorl.nn.images import ImageEncoder

            self.networks.append(ImageEncoder(field, layer_norm))
            self.size += ImageEncoder.size

    def __call__(self, x: Any) -> Tensor:
        return super().__call__(x) if self._names else x  # a module's call is slow beside a small network's work

    def forward(self, x: Any) -> Tensor:
        fields = x if isinstance(x, dict) else {"": x}
        features = [network(fields[name]) for name, network in zip(self._names, self.networks, strict=True)]
        return torch.cat([*features, fields[VECTOR]] if VECTOR in fields else features, -1)


class ObsNormalizer(Normalizer):
    """A `Normalizer` for observations. It keeps fields' names, and gives images as [..., channel, height, width]."""

    def __init__(self, spaces: Spaces, enabled: bool = True) -> None:
        super().__init__(spaces.obs_size, enabled=enabled)
        self._names, self.images = list(spaces.images), nn.ModuleList()
        for field in spaces.images.values():
            from solorl.nn.images import ImageNormalizer

            self.images.append(ImageNormalizer(field, enabled))

    def __call__(self, x: Any) -> Any:
        return super().__call__(x) if self._names else super().forward(x)

    def forward(self, x: Any) -> Any:
        fields = x if isinstance(x, dict) else {"": x}
        scaled = {name: own(fields[name]) for name, own in zip(self._names, self.images, strict=True)}
        return scaled.get("", scaled | ({VECTOR: super().forward(x[VECTOR])} if VECTOR in fields else {}))

    def fit(self, batches: Iterable[Any]) -> None:
        """Take the statistics of all the observations in fixed data."""
        for batch in batches:
            self.update(batch)

    def update(self, x: Any) -> None:
        fields = x if isinstance(x, dict) else {"" if self._names else VECTOR: x}
        if VECTOR in fields:
            super().update(fields[VECTOR])
        for name, own in zip(self._names, self.images, strict=True):
            cast(Normalizer, own).update(fields[name])
