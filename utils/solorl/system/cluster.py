"""Joining a Ray cluster or starting a private one, and sending the user's code along."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from solorl.system.errors import UserError, import_extra
from solorl.system.machine import usable_cores

OUR_MODULES = ("__main__", "__mp_main__", "algos", "evals", "solorl")
OBJECT_STORE_BYTES = 2**28  # observations pass through it and do not stay


def users_code(named: Sequence[str]) -> list[str]:
    """The imported files and packages that lie in the working directory or beside a `named` one, unless installed."""
    paths = {}
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
        if spec and "." not in name and name not in OUR_MODULES:
            path = Path([*(spec.submodule_search_locations or ()), spec.origin or ""][0])
            if path.is_absolute() and not {"site-packages", "dist-packages"} & set(path.parts):
                paths[name] = path
    homes = {Path.cwd(), *(paths[root].parent for name in named if (root := name.partition(".")[0]) in paths)}
    return [str(path) for path in paths.values() if path.parent in homes]


@contextmanager
def connected(address: str | None, code: Sequence[str] = ()) -> Iterator[Any]:
    """The `ray` module, ready for use. A program that has called ray.init itself keeps its own connection."""
    ray = import_extra("ray", "ray", "Ray")
    if ray.is_initialized():
        yield ray
        return
    options = {"runtime_env": {"py_modules": list(code)} if code else None, "logging_level": logging.ERROR}
    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        if address and address != "local":
            try:
                ray.init(address, **options)
            except Exception as error:  # Ray has no class for a time-out
                raise UserError(f"Cannot join Ray at {address}: {error}") from error
        else:
            cleanup.enter_context(_kept_private())
            local = {"num_cpus": usable_cores(), "object_store_memory": OBJECT_STORE_BYTES, "include_dashboard": False}
            try:
                ray.init("local", **local, **options)
            except Exception as error:
                raise UserError(f"Ray did not start: {error} Try again when the machine is less busy.") from error
        yield ray


@contextmanager
def _kept_private() -> Iterator[None]:
    """Left to itself, Ray listens on the network. Even with the dashboard and usage statistics off, it starts the
    dashboard's process, which asks the cloud providers' metadata addresses where it is running."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield
