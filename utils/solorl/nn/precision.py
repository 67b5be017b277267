"""--precision: faster matrix products for wide networks during updates, without changes to the script."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from solorl.nn.ensemble import StackedLinear

WIDE_SIDE, WIDE_WEIGHTS = 64, 128 * 128  # below these, conversion costs more than the product saves
MANY_INPUTS = 256  # a first layer with fewer inputs stays in float32
TAKE_BFLOAT16 = (nn.ReLU, nn.Flatten, nn.LayerNorm)  # any other layer gets float32
Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the CPU has native bfloat16. Others emulate it, which is slower than float32."""
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_faster_float32(device: torch.device) -> bool:
    """Whether oneDNN's float32 products are faster, and exact. On AMD CPUs they use AVX-512, unlike torch's default."""
    found = torch.cpu.get_capabilities()
    if not (device.type == "cpu" and "AMD" in found.get("cpu_name", "") and found.get("avx512_f")):
        return False
    fine = torch.full((64, 64), 1 + 2**-20)
    return torch.equal(with_faster_float32(torch.mm)(fine, torch.eye(64)), fine)


def with_faster_float32(update: Callable[..., Any]) -> Callable[..., Any]:
    """Send the update's products to oneDNN.

    It rounds them to bf16 only with AMX, which `has_faster_float32` rules out.
    """
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]

    def routed(*args: Any, **kwargs: Any) -> Any:
        before, products.fp32_precision = products.fp32_precision, "bf16"
        try:
            return update(*args, **kwargs)
        finally:
            products.fp32_precision = before

    return routed


def _is_wide(layer: nn.Module) -> bool:
    inputs, outputs = getattr(layer, "in_features", 0), getattr(layer, "out_features", 0)
    return isinstance(layer, nn.Conv2d) or (min(inputs, outputs) >= WIDE_SIDE and inputs * outputs >= WIDE_WEIGHTS)


def lowered_forwards(parts: Iterable[object]) -> Forwards:
    """For each `nn.Sequential` with a wide hidden layer, a bfloat16 `forward` that takes and returns float32."""
    forwards: Forwards = {}
    for network in nn.ModuleList(part for part in parts if isinstance(part, nn.Module)).modules():
        layers = list(network) if type(network) is nn.Sequential else []
        hidden = [layer for layer in layers if isinstance(layer, nn.Linear | StackedLinear | nn.Conv2d)]
        if hidden and not isinstance(layers[-1], nn.ReLU):  # else the output layer is elsewhere
            hidden.pop()
        if hidden and getattr(hidden[0], "in_features", MANY_INPUTS) < MANY_INPUTS:
            hidden.pop(0)  # it is cheap, and observations keep their full precision
        if any(map(_is_wide, hidden)):
            forwards[network] = partial(_forward, [(layer, layer in hidden) for layer in layers])
    return forwards


def _forward(layers: list[tuple[Any, bool]], x: Any) -> Any:
    for layer, is_lowered in layers:
        # Written separately from the product, the sum is fused by the compiler with a neighbouring layer.
        is_apart = type(layer) is StackedLinear and torch.compiler.is_compiling()
        if is_apart and is_lowered:
            x, weight, bias = layer.operands(x.bfloat16())
            x = torch.bmm(x, weight.bfloat16()) + bias.bfloat16()
        elif is_apart and layer.out_features == 1:
            x, weight, bias = layer.operands(x)
            x = (x * weight.mT).sum(-1, keepdim=True) + bias
        elif is_lowered:
            with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
                x = layer(x)
        else:
            x = layer(x if isinstance(layer, TAKE_BFLOAT16) else _restored(x))
    return _restored(x)


def _restored(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype == torch.bfloat16 else x


def with_forwards(update: Callable[..., Any], forwards: Forwards) -> Callable[..., Any]:
    """Use `forwards` only during `update`, so that acting, evaluation and saved models stay in float32."""

    def lowered(*args: Any, **kwargs: Any) -> Any:
        for network, forward in forwards.items():
            vars(network)["forward"] = forward
        try:
            return update(*args, **kwargs)
        finally:
            for network in forwards:
                vars(network).pop("forward", None)

    return lowered
