"""Compiles an update function with torch.compile, without changes to the script."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from solorl.errors import note
from solorl.nn.optim import Optimizer

TOO_MANY_VARIANTS = (
    "an update has been compiled {} times, and runs uncompiled from here on. It depends on a Python number or a "
    "shape that keeps changing. Pass numbers as tensors; TORCH_LOGS=recompiles shows which."
)
# With torch's own generator, compiling changes only the rounding. The guards have checked the sizes already, and tanh
# is faster when written with exp.
CPU_OPTIONS: dict[str, Any] = {"fallback_random": True, "size_asserts": False, "cpp.use_decompose_tanh": True}


def compile_update(
    update: Callable[..., Any], device: torch.device, kept: dict[str, Any], gave_up: Callable[[], None] | None = None
) -> Callable[..., Any]:
    """Compile the loss, its gradient and the optimiser step as one graph. `kept` is all that may change in place.

    If `gave_up` is given and the update does not compile as one graph, it is called and the update runs uncompiled.
    """
    from torch._dynamo import config
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    if config.disable:  # by TORCH_COMPILE_DISABLE
        if gave_up:
            gave_up()
        return update

    # A separately compiled backward pass can read running statistics that the forward pass has since overwritten.
    config.trace_autograd_ops = True

    groups = [group for part in kept.values() for group in getattr(part, "param_groups", ())]
    for group in groups:
        group.setdefault("initial_lr", float(group["lr"]))
        # A float would be baked into the graph. An existing tensor is reused, as an earlier graph may refer to it.
        group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=group["params"][0].device)

    def detached(*args: Any, **kwargs: Any) -> Any:
        # A result that requires a gradient would split the graph.
        return tree_map_only(Tensor, Tensor.detach, update(*args, **kwargs))

    # torch counts recompiles per code object, so without a copy all updates in this process would share one limit.
    detached.__code__ = detached.__code__.replace()
    if device.type == "cuda":
        current = captured(detached, kept)
    else:
        current = torch.compile(detached, fullgraph=bool(gave_up), options=CPU_OPTIONS)
    if not gave_up:  # else fullgraph does the same
        current = config.patch(fail_on_recompile_limit_hit=True)(current)

    optimizers = [part for part in kept.values() if isinstance(part, Optimizer)]

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal current
        try:
            result = current(*args, **kwargs)
            for optimizer in optimizers:
                optimizer.after_step()
            return result
        except FailOnRecompileLimitHit:
            note(f"Warning: {TOO_MANY_VARIANTS.format(config.recompile_limit)}")
        except TorchDynamoException:  # with fullgraph, it fails before any of the update has run
            if not gave_up:
                raise
            gave_up()
        current = detached
        return detached(*args, **kwargs)

    return call


def captured(update: Callable[..., Any], kept: dict[str, Any]) -> Callable[..., Any]:
    """Capture a CUDA graph through torch.compile, which unlike a bare graph notices when a Python value changes."""
    from torch._dynamo import mark_static_address

    # Capture needs every tensor that changes in place to have a static address, as modules' tensors do.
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
