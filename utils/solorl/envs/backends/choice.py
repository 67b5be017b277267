"""Choosing a backend and starting it.

A backend is a module here and its name among the choices of --env-backend. It has two functions of an `Order`:
`obstacle` says why it cannot take it, if so, and `start` gives a `Backend` for some copies. One that starts
`Order.workers` on this machine says so with `HAS_WORKERS`. One that gives no NumPy arrays names the `ADAPTER` that has
its `Envs`.
"""

import importlib
import keyword
from dataclasses import dataclass
from typing import Any

import torch

from solorl.envs.contract import HOMES
from solorl.envs.source import STAND_INS, EnvSource, Example
from solorl.flags.args import Args
from solorl.system.errors import UserError
from solorl.system.hardware import CPU
from solorl.system.machine import usable_cores


@dataclass(frozen=True)
class Order:
    """What a run asks of a backend."""

    args: Args
    source: EnvSource
    example: Example
    calls_envs: bool = False
    overlaps: bool = False
    device: torch.device = CPU

    def workers(self, copies: int) -> int:
        cores = max(1, usable_cores() // 2) if self.overlaps else usable_cores()
        return min(self.args.env_workers or cores, copies)

    def needs_each_env(self) -> str:
        """What only a backend that holds a Python object for each environment can give."""
        needs: dict[str, Any]
        needs = {"--reset-options": self.source.reset_options, "--env-wrapper": self.source.env_wrapper}
        return next((name for name, given in (needs | {"calls_envs=True": self.calls_envs}).items() if given), "")

    def lacks_id(self) -> str:
        """The obstacle for a backend that builds gymnasium's environments."""
        is_retired = self.source.env_id in STAND_INS and self.source.given is None
        return f"gymnasium no longer has {self.source.env_id}" if is_retired else ""


def backend(name: str) -> Any:
    return importlib.import_module(f"solorl.envs.backends.{name}{'_' * keyword.iskeyword(name)}")


def choose_backend(order: Order) -> tuple[str, str]:
    """The backend's name, and the reason when `auto` passes a quicker one over."""
    name, passed_over = str(order.args.env_backend), ""
    if name == "auto":
        name = HOMES.get((spec := order.source.spec()).id, "envpool" if spec.entry_point else "native")
        if (passed_over := backend(name).obstacle(order)) and not order.lacks_id():
            name = "sync"
    if obstacle := backend(name).obstacle(order):
        stand_in = STAND_INS.get(order.source.env_id)
        way_out = f"--env-id {stand_in}" if stand_in else "--env-backend auto, sync or async"
        raise UserError(f"Cannot train on {name}: {obstacle}. Use {way_out}.")
    return name, passed_over
