"""Encodes an observation's images, sets, graphs and vectors into one feature vector."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from solorl.nn.sets import SetEncoder
from solorl.schema import image_shape
from solorl.spaces import VECTOR, Spaces

GAIN = 0.25  # unscaled, these features swamp a short vector, and a new critic's errors swamp rare rewards
PIXELS_IN_CACHE = 2**20  # a whole rollout at once would spend more time allocating than computing


class Encoder(nn.Module):
    """Encodes the output of `ObsNormalizer` as [..., size].

    The result holds `features` values for each image, then the features of each set and graph, and then the vector.

    `image_network(channels, height, width, features)` replaces the default convolutions. It returns a module that takes
    a batch of those images.
    """

    def __init__(
        self,
        spaces: Spaces,
        layer_norm: bool = False,
        features: int = 256,
        image_network: Callable[[int, int, int, int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self._names, self.networks = list(spaces.images), nn.ModuleList()
        for field in spaces.images.values():
            build = image_network or partial(_convolutions, layer_norm=layer_norm)
            self.networks.append(ImageEncoder(build(*image_shape(field), features)))
        self._tables, self.sets = list[tuple[str, ...]](), nn.ModuleList()
        for name, field in spaces.tables.items():
            if field.holds != "edges":
                self._tables.append((name, name.removesuffix("nodes") + "edges") if field.holds == "nodes" else (name,))
                self.sets.append(SetEncoder(spaces.obs_size, *(spaces.tables[own] for own in self._tables[-1])))
        self.size = spaces.obs_size + features * len(self.networks) + SetEncoder.size * len(self.sets)

    def __call__(self, x: Any) -> Tensor:
        # Skip nn.Module's call overhead, which is large next to a small network's work.
        return super().__call__(x) if self._names or self._tables else x

    def forward(self, x: Any) -> Tensor:
        fields = x if isinstance(x, dict) else {"": x}
        features = [network(fields[name]) for name, network in zip(self._names, self.networks, strict=True)]
        for names, network in zip(self._tables, self.sets, strict=True):
            features.append(GAIN * network(fields.get(VECTOR), *(fields[name] for name in names)))
        return torch.cat([*features, fields[VECTOR]] if VECTOR in fields else features, -1)


class ImageEncoder(nn.Module):
    """From [..., channel, height, width] to [..., features]."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, images: Tensor) -> Tensor:
        rows = images.reshape(-1, *images.shape[-3:])
        is_rollout = rows.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_compiling()
        parts = rows.split(PIXELS_IN_CACHE // math.prod(rows.shape[1:]) + 1) if is_rollout else [rows]
        features = torch.cat([self.layers(part) for part in parts]) if len(parts) > 1 else self.layers(rows)
        return GAIN * features.reshape(*images.shape[:-3], features.shape[-1])


class _Flatten(nn.Module):
    """Flattens with the channels last, which is their order in memory."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def _convolutions(channels: int, height: int, width: int, features: int, layer_norm: bool) -> nn.Sequential:
    """The CNN of Mnih et al., 2015, or two small convolutions for an image with a side under 36 pixels."""
    layers: list[nn.Conv2d]
    if (side := min(height, width)) >= 36:
        layers = [nn.Conv2d(channels, 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2), nn.Conv2d(64, 64, 3)]
    else:
        layers = [
            nn.Conv2d(channels, 16, 3, stride=1 + (side > 12), padding=1),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
        ]
    network = nn.Sequential()
    for layer in layers:
        network.extend([layer, *[nn.GroupNorm(1, layer.out_channels)] * layer_norm, nn.ReLU(inplace=True)])
    last = nn.Linear(network(torch.zeros(1, channels, height, width)).numel(), features)
    network.extend([_Flatten(), last, *[nn.LayerNorm(features)] * layer_norm, nn.ReLU()])
    for weighted in (*layers, last):
        nn.init.orthogonal_(cast(Tensor, weighted.weight), gain=math.sqrt(2))
        nn.init.zeros_(cast(Tensor, weighted.bias))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
