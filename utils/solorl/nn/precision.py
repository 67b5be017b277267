"""Running the wide layers of an update in bfloat16, with no change to the networks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

WIDE_INPUTS, WIDE_OUTPUTS = 256, 64  # on less, converting costs more than the product saves
TAKE_BFLOAT16 = (nn.ReLU, nn.Flatten, nn.LayerNorm)  # any other layer gets float32


def has_fast_bfloat16(device: torch.device) -> bool:
    """Other processors emulate it, more slowly than float32."""
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _is_wide(layer: nn.Module) -> bool:
    inputs, outputs = getattr(layer, "in_features", 0), getattr(layer, "out_features", 0)
    return isinstance(layer, nn.Conv2d) or (inputs >= WIDE_INPUTS and outputs >= WIDE_OUTPUTS)


def lowered_forwards(parts: Iterable[object]) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """For each `nn.Sequential` with wide layers before its last one, a `forward` that takes and gives float32."""
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for network in nn.ModuleList(part for part in parts if isinstance(part, nn.Module)).modules():
        layers = list(network) if type(network) is nn.Sequential else []
        if any(wide := [_is_wide(layer) for layer in layers[:-1]]):
            forwards[network] = partial(_forward, list(zip(layers, [*wide, False], strict=True)))
    return forwards


def _forward(layers: list[tuple[nn.Module, bool]], x: Any) -> Any:
    for layer, is_wide in layers:
        if is_wide:
            with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
                x = layer(x)
        else:
            x = layer(x if isinstance(layer, TAKE_BFLOAT16) else _restored(x))
    return _restored(x)


def _restored(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype == torch.bfloat16 else x


def with_forwards(update: Callable[..., Any], forwards: dict[nn.Module, Any]) -> Callable[..., Any]:
    """The networks have these only during `update`, so acting, evaluation and saved models never meet them."""

    def lowered(*args: Any, **kwargs: Any) -> Any:
        for network, forward in forwards.items():
            vars(network)["forward"] = forward
        try:
            return update(*args, **kwargs)
        finally:
            for network in forwards:
                vars(network).pop("forward", None)

    return lowered
