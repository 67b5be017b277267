"""--compile and --precision: making an update faster, with no change to its script."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from solorl.errors import note

TOO_MANY_VARIANTS = (
    "an update has been compiled {} times over, and runs uncompiled from here on. It depends on a Python number or a "
    "shape that keeps changing. Pass numbers as tensors; TORCH_LOGS=recompiles shows which."
)
WIDE_INPUTS, WIDE_OUTPUTS = 256, 64  # on less, converting costs more than the product saves
TAKE_BFLOAT16 = (nn.ReLU, nn.Flatten, nn.LayerNorm)  # any other layer gets float32


def compile_update(update: Callable[..., Any], device: torch.device, kept: dict[str, Any]) -> Callable[..., Any]:
    """One graph for the loss, its gradient and the step. `kept` is all that the step may change in place."""
    from torch._dynamo import config

    # A backward pass that is compiled apart can read running statistics that the forward pass has since overwritten.
    config.trace_autograd_ops = True

    groups = [group for part in kept.values() for group in getattr(part, "param_groups", ())]
    for group in groups:
        group.setdefault("initial_lr", float(group["lr"]))
        # A number would be baked in. A tensor stays the same one, which an update compiled earlier may hold.
        group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=group["params"][0].device)

    def detached(*args: Any, **kwargs: Any) -> Any:
        # A result that still asked for a gradient would split the graph.
        return tree_map_only(Tensor, Tensor.detach, update(*args, **kwargs))

    # torch counts variants by code object, so all updates of all runs in this process would share one allowance.
    detached.__code__ = detached.__code__.replace()
    return within_limit(captured(detached, kept) if device.type == "cuda" else torch.compile(detached), detached)


def within_limit(compiled: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """Say so when torch stops compiling."""
    from torch._dynamo import config
    from torch._dynamo.exc import FailOnRecompileLimitHit

    strictly = config.patch(fail_on_recompile_limit_hit=True)(compiled)

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal strictly
        try:
            return strictly(*args, **kwargs)
        except FailOnRecompileLimitHit:
            note(f"Warning: {TOO_MANY_VARIANTS.format(config.recompile_limit)}")
            strictly = eager
            return eager(*args, **kwargs)

    return call


def captured(update: Callable[..., Any], kept: dict[str, Any]) -> Callable[..., Any]:
    """The compiler does the capture. Unlike a bare CUDA graph, it notices when a Python value in `update` changes."""
    from torch._dynamo import mark_static_address

    # It captures only if all that changes in place is known to stay at its address, as modules' tensors are.
    states = [part.state_dict() if isinstance(part, torch.optim.Optimizer) else part for part in kept.values()]
    rates = [group["lr"] for part in kept.values() for group in getattr(part, "param_groups", ())]
    for tensor in tree_leaves([states, rates]):
        if isinstance(tensor, Tensor):
            mark_static_address(tensor)
    compiled = torch.compile(update, mode="reduce-overhead", dynamic=False)

    def replay(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(Tensor, Tensor.clone, compiled(*args, **kwargs))  # the next launch overwrites them

    return replay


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
