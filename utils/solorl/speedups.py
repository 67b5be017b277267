"""Implements `run.compile`: applies --compile and --precision to a script's updates."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from solorl.args import Args
from solorl.budget import Clock
from solorl.device import what_compiling_lacks
from solorl.logger import PendingMetrics
from solorl.nn.compile import compile_update
from solorl.nn.optim import Optimizer
from solorl.nn.precision import (
    has_fast_bfloat16,
    has_faster_float32,
    lowered_forwards,
    with_faster_float32,
    with_forwards,
)
from solorl.nn.sets import SetEncoder

Update = Callable[..., Any]

# Fixed estimates, not measured times or the cache's state, so that the same command always makes the same choice.
SECONDS_TO_COMPILE, SAVED_PER_CALL, SAVED_PER_NUMBER = 15.0, 1e-3, 3e-9
COMPILING = "Note: compiling the updates, which can take a minute the first time. --no-compile skips it."


@dataclass
class Speedups:
    args: Args
    device: torch.device
    kept: dict[str, Any]
    pending: PendingMetrics
    """Used for its clock, which is the one that the loop currently follows."""
    allows_bfloat16: bool
    may_compile: bool
    """Whether compiling may be chosen automatically, without --compile."""
    compiled: list[str]
    """The names of the compiled updates. A resumed run compiles them at once, to round as an uninterrupted run does."""
    say: Callable[[str], None]
    record: Callable[..., None]
    """Updates entries of the run's config."""
    precision: str = field(init=False, default="fp32")
    _is_used: bool = field(init=False, default=False)

    def apply(self, update: Update) -> Update:
        self._is_used, asked = True, self.args.precision
        if self.args.compile:
            update = compile_update(update, self.device, self.kept)
        # Convolutions would gain nothing, and a compiled update would work through a set's padding too.
        elif self.args.compile is None and self.may_compile and not self._has(nn.Conv2d, SetEncoder):
            update = self._compiled_if_it_pays(update)
        if not (wide := lowered_forwards(self.kept.values())):
            return update
        if asked == "bf16" or (asked == "auto" and self.allows_bfloat16 and has_fast_bfloat16(self.device)):
            self.precision, update = "bf16", with_forwards(update, wide)
        return with_faster_float32(update) if has_faster_float32(self.device) else update

    def settle(self, cleanup: ExitStack) -> dict[str, Any]:
        """Call it once the script has built everything. Returns the entries for the run's config."""
        if self.args.compile and not self._is_used:
            self.say("Warning: --compile does nothing in this script.")
        if self.args.precision == "bf16" and self.precision == "fp32":
            why = "no update goes through a wide layer in an nn.Sequential"
            self.say(f"Warning: --precision bf16 does nothing here: {why}.")
        if self.device.type == "cuda" and self.precision == "fp32":
            cudnn = torch.backends.cudnn
            if self.args.precision == "fp32":
                cleanup.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
            elif cudnn.allow_tf32 and self._has(nn.Conv2d, nn.RNNBase):
                self.precision = "tf32"
        return {"precision": self.precision, "compiled": self.compiled}

    def _has(self, *kinds: type) -> bool:
        return any(isinstance(layer, kinds) for layer in _networks(self.kept).modules())

    def _compiled_if_it_pays(self, update: Update) -> Update:
        args, name = self.args, getattr(update, "__name__", "update")
        may_end_early = any(limit is not None for limit in (args.stop_at_return, args.patience, args.max_seconds))
        forecast, was_compiled = Forecast(self.kept, may_end_early), name in self.compiled

        current: Update
        trains = was_compiled  # compile only what steps an optimiser; other results may need their gradient

        def counted(*inputs: Any, **named: Any) -> Any:
            nonlocal current, trains
            pays = was_compiled or forecast.seconds_saved(self.pending.clock, [inputs, named]) >= SECONDS_TO_COMPILE
            if pays and trains:
                current = self._compiled(update, name)
                return current(*inputs, **named)
            before = self._changes() if not trains else 0
            result = update(*inputs, **named)
            trains = trains or self._changes() > before
            return result

        current = counted
        return lambda *inputs, **named: current(*inputs, **named)

    def _changes(self) -> int:
        """A counter that increases with every optimiser step."""
        optimizers = [part for part in self.kept.values() if isinstance(part, torch.optim.Optimizer)]
        weights = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        counts = [optimizer._count for optimizer in optimizers if isinstance(optimizer, Optimizer)]  # fused steps
        return sum(tensor._version for tensor in (*weights, *counts))

    def _compiled(self, update: Update, name: str) -> Update:
        if lacking := what_compiling_lacks("cpu"):
            self.say(f"Note: compiling would make these updates 1.3 to 2.5 times as fast. That needs {lacking}.")
            return update

        def record(names: set[str]) -> None:
            self.compiled = sorted(names)
            self.record(compiled=self.compiled)

        def gave_up() -> None:
            self.say(f"Note: torch cannot compile {name} as one graph, so it runs uncompiled.")
            record({*self.compiled} - {name})

        self.say(COMPILING)
        record({*self.compiled, name})
        try:
            return compile_update(update, self.device, self.kept, gave_up)
        except OSError:  # the cache folder cannot be used
            gave_up()
            return update


class Forecast:
    """Counts the calls of an update, to estimate the time that compiling it would save over the rest of the run.

    If the run `may_end_early`, it is assumed to make at most as many more calls as it has made so far.
    """

    def __init__(self, kept: dict[str, Any], may_end_early: bool) -> None:
        self._kept, self._may_end_early = kept, may_end_early
        self._clock: Clock | None = None

    def seconds_saved(self, clock: Clock, inputs: Any) -> float:
        if clock is not self._clock:
            self._clock, self._first, self._latest, self._calls = clock, clock.now, clock.now, 0
            self._per_call = SAVED_PER_CALL + SAVED_PER_NUMBER * self._numbers_in(inputs)
        made, self._calls = self._calls, self._calls + 1
        if clock.now == self._latest:  # the call rate is only known after a full iteration
            return 0.0
        self._latest = clock.now
        to_come = made / (clock.now - self._first) * (clock.total - clock.now)
        return self._per_call * (min(made, to_come) if self._may_end_early else to_come)

    def _numbers_in(self, inputs: Any) -> int:
        """Estimate the activations per call: batch size, taken from the smallest input, times the number of units."""
        opened = [vars(x) if hasattr(x, "__dataclass_fields__") else x for x in tree_leaves(inputs)]
        sizes = [x.numel() for x in tree_leaves(opened) if isinstance(x, Tensor) and x.ndim]
        units = sum(bias.numel() for name, bias in _networks(self._kept).named_parameters() if name.endswith("bias"))
        return min(sizes, default=0) * units


def _networks(kept: dict[str, Any]) -> nn.Module:
    return nn.ModuleList(part for part in kept.values() if isinstance(part, nn.Module))
