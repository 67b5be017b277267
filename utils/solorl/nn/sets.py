"""Features of a set or a graph that depend on neither order nor padding."""

import math

import torch
from torch import Tensor, nn

from solorl.spaces import Field

WIDTH, ROUNDS = 32, 3


def _layer(inputs: int) -> nn.Sequential:
    linear = nn.Linear(inputs, WIDTH)
    nn.init.orthogonal_(linear.weight, gain=math.sqrt(2))
    return nn.Sequential(linear, nn.ReLU())


def _pooled(h: Tensor, is_present: Tensor) -> Tensor:
    """The maximum, the sum over the root of the count, and the count. `h` is not negative, so an empty set gives 0."""
    h, count = h * is_present, is_present.sum(-2)
    return torch.cat([h.amax(-2), h.sum(-2) / count.clamp(min=1).sqrt(), count.log1p()], -1)


def _beside(rows: Tensor, shared: Tensor) -> Tensor:
    return torch.cat([rows, shared[..., None, :].expand(*rows.shape[:-1], -1)], -1)


class SetEncoder(nn.Module):
    """Deep Sets (Zaheer et al., 2017). Each element is read beside the vector, then beside the pooled set, and pooled.

    A graph's nodes first pass messages (Gilmer et al., 2017), so each learns of those up to ROUNDS edges away.
    """

    size = 2 * WIDTH + 1

    def __init__(self, vector_size: int, elements: Field, edges: Field | None = None) -> None:
        super().__init__()
        self.embed, self.mix = _layer(elements.shape[1] - 1 + vector_size), _layer(WIDTH + self.size)
        self.rounds = nn.ModuleList([MessagePassing(edges.shape[1] - 3) for _ in range(ROUNDS)] if edges else [])

    def forward(self, vector: Tensor | None, elements: Tensor, edges: Tensor | None = None) -> Tensor:
        is_present, x = (elements[..., :1] > 0.5).float(), elements[..., 1:]
        h = self.embed(x if vector is None else _beside(x, vector))
        for passing in self.rounds:
            h = passing(h, edges)
        return _pooled(self.mix(_beside(h, _pooled(h, is_present))), is_present)


class MessagePassing(nn.Module):
    """Each edge sends one message to its target and another to its source, and each node adds up what it gets."""

    def __init__(self, edge_size: int) -> None:
        super().__init__()
        self.messages = nn.Sequential(nn.Linear(2 * WIDTH + edge_size, 2 * WIDTH), nn.ReLU())
        self.update = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU())

    def forward(self, h: Tensor, edges: Tensor) -> Tensor:
        ends = edges[..., 1:3].long().clamp(0, h.shape[-2] - 1)
        source, target = (end[..., None].expand(*end.shape, WIDTH) for end in ends.unbind(-1))
        inputs = torch.cat([h.gather(-2, source), h.gather(-2, target), edges[..., 3:]], -1)
        forwards, backwards = (self.messages(inputs) * (edges[..., :1] > 0.5)).chunk(2, -1)
        received = torch.zeros_like(h).scatter_add(-2, target, forwards).scatter_add(-2, source, backwards)
        return h + self.update(torch.cat([h, received], -1))
