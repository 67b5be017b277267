"""Compiling an update, with no change to its script."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from solorl.errors import note
from solorl.nn.optim import Optimizer

TOO_MANY_VARIANTS = (
    "an update has been compiled {} times over, and runs uncompiled from here on. It depends on a Python number or a "
    "shape that keeps changing. Pass numbers as tensors; TORCH_LOGS=recompiles shows which."
)
# With torch's own generator, compiling changes only the rounding. Its guards have checked the sizes already.
# tanh is quicker when written with exp.
CPU_OPTIONS: dict[str, Any] = {"fallback_random": True, "size_asserts": False, "cpp.use_decompose_tanh": True}


def compile_update(
    update: Callable[..., Any], device: torch.device, kept: dict[str, Any], gave_up: Callable[[], None] | None = None
) -> Callable[..., Any]:
    """One graph for the loss, its gradient and the step. `kept` is all that the step may change in place.

    With `gave_up`, an update that cannot be compiled whole calls that, and runs as it is.
    """
    from torch._dynamo import config
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    if config.disable:  # by TORCH_COMPILE_DISABLE
        if gave_up:
            gave_up()
        return update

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
        except TorchDynamoException:  # a whole graph fails before any of it has run
            if not gave_up:
                raise
            gave_up()
        current = detached
        return detached(*args, **kwargs)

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
