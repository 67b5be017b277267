"""Runs several networks of the same architecture as one batched network. It is faster and computes the same.

A stacked layer maps [k, batch, inputs] to [k, batch, outputs] using its first k members. An input of [batch, inputs]
goes to every member.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from solorl.errors import UserError


def stacked(networks: Sequence[nn.Sequential]) -> nn.Sequential:
    """Combine `networks` into one batched network. Their current weights are copied, so initialise them first.

    It maps [batch, inputs] or [member, batch, inputs] to [member, batch, outputs].
    """
    return nn.Sequential(*map(_stacked_layer, zip(*networks, strict=True)))


def _stacked_layer(layers: Sequence[Any]) -> nn.Module:
    first, kind = layers[0], type(layers[0])
    if any(repr(layer) != repr(first) or layer._forward_pre_hooks or layer._forward_hooks for layer in layers):
        raise UserError(f"stacked needs networks with the same architecture and no hooks, but got {list(layers)}.")
    if not all(weights.requires_grad for weights in first.parameters()):
        return _EachInTurn(layers)
    if kind is nn.Sequential:
        return stacked(layers)
    if kind is nn.Linear and first.bias is not None:
        return StackedLinear(len(layers), first.in_features, first.out_features, layers)
    if kind is nn.LayerNorm and first.bias is not None and first.bias.ndim == 1:
        return _StackedLayerNorm(layers)
    if kind is nn.LayerNorm and first.weight is None and len(first.normalized_shape) == 1:
        return first
    is_elementwise = kind.__module__ == nn.ReLU.__module__ and not (first.state_dict() or hasattr(first, "dim"))
    return first if is_elementwise else _EachInTurn(layers)


class StackedLinear(nn.Module):
    """`count` independent `nn.Linear` layers as one batched matrix product. They are new, or copied from `layers`.

    `weight` is [count, inputs, outputs], so torch's initialisers get its fan-in wrong. Initialise `layers` instead.
    """

    def __init__(self, count: int, inputs: int, outputs: int, layers: Sequence[nn.Linear] = ()) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        layers = layers or [nn.Linear(inputs, outputs) for _ in range(count)]
        weight = torch.stack([layer.weight for layer in layers]).mT
        # Match the gradient's memory layout, except with one output, where the transposed product is much faster.
        self.weight = nn.Parameter(weight if outputs == 1 else weight.contiguous())
        self.bias = nn.Parameter(torch.stack([layer.bias for layer in layers])[:, None])

    def forward(self, x: Tensor) -> Tensor:
        x, weight, bias = self.operands(x)
        return torch.baddbmm(bias, x, weight)

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The input, weight and bias for the batched product, each with one row per member in use."""
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        count = weight.shape[0]
        if x.ndim == 2:
            x = x.expand(count, -1, -1)
        elif x.shape[0] < count:
            weight, bias = weight[: len(x)], bias[: len(x)]
        return x, weight, bias


class _StackedLayerNorm(nn.Module):
    def __init__(self, layers: Sequence[nn.LayerNorm]) -> None:
        super().__init__()
        self.eps = layers[0].eps
        self.weight = nn.Parameter(torch.stack([layer.weight for layer in layers])[:, None])
        self.bias = nn.Parameter(torch.stack([layer.bias for layer in layers])[:, None])

    def forward(self, x: Tensor) -> Tensor:
        members = slice(len(x) if x.ndim == 3 else None)
        standardised = nn.functional.layer_norm(x, x.shape[-1:], eps=self.eps)
        return torch.addcmul(self.bias[members], standardised, self.weight[members])


class _EachInTurn(nn.Module):
    """The fallback for other layers: a loop over the members. Its tensors are stacked by member like the rest."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.count, self.layer = len(layers), copy.deepcopy(layers[0])
        for name, tensor in _tensors_of(self.layer).items():
            tensor.data = torch.stack([_tensors_of(layer)[name].detach() for layer in layers])

    def forward(self, x: Tensor) -> Tensor:
        tensors, outputs = _tensors_of(self.layer), []
        for i, rows in enumerate(x.expand(self.count, -1, -1) if x.ndim == 2 else x):
            outputs.append(torch.func.functional_call(self.layer, {name: t[i] for name, t in tensors.items()}, rows))
        return torch.stack(outputs)


def _tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    return dict([*layer.named_parameters(), *layer.named_buffers()])


def member_weights(network: nn.Module) -> Tensor:
    """A copy of the weights of a stacked network, as [member, weight]."""
    return torch.cat([weights.detach().flatten(1) for weights in network.parameters()], 1)


@torch.no_grad()
def set_member_weights(network: nn.Module, rows: Tensor) -> None:
    """The inverse of `member_weights`."""
    parameters = list(network.parameters())
    for weights, part in zip(parameters, rows.split([p[0].numel() for p in parameters], 1), strict=True):
        weights.copy_(part.reshape(weights.shape))
