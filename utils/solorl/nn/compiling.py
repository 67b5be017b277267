"""Turning an update into one compiled graph, and on CUDA into one launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from solorl.system.errors import note

TOO_MANY_VARIANTS = (
    "an update has been compiled {} times over, and runs uncompiled from here on. It depends on a Python number or a "
    "shape that keeps changing. Pass numbers as tensors; TORCH_LOGS=recompiles shows which."
)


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
