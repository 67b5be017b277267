"""Ray: connect to a cluster or start a private one, and step environments in Ray actors."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from solorl.args import parse_wrappers
from solorl.envs import sync
from solorl.envs.backend import Backend, BackendRequest, SubEnv
from solorl.envs.lookup import module_of
from solorl.envs.subproc import MakeShard, Shard, ShardedBackend
from solorl.errors import UserError, WorkerDied, import_extra, note
from solorl.integrations import envpool
from solorl.system import allotted_cores, usable_cores

SECONDS_BETWEEN_NOTES = 60
OUR_MODULES = ("__main__", "__mp_main__", "algos", "evals", "solorl")
OBJECT_STORE_BYTES = 2**28  # observations only pass through it


def unsupported_reason(request: BackendRequest) -> str:
    return request.lacks_id() and envpool.unsupported_reason(request)


def start(request: BackendRequest, subenvs: Sequence[SubEnv]) -> Backend:
    config, has_envpool_inside = request.config, not envpool.unsupported_reason(request)
    if has_envpool_inside:
        note("Note: each Ray worker steps its environments in envpool.")
    make_shard = envpool.factory(request, threads=1) if has_envpool_inside else sync.factory(request)
    modules = [module_of(config.env_id), *(module_of(name) for name, _ in parse_wrappers(config.env_wrapper))]
    return RayBackend(
        make_shard, subenvs, request.args.env_workers or allotted_cores(), request.args.ray_address, modules
    )


class RayBackend(ShardedBackend):
    def __init__(
        self,
        make_shard: MakeShard,
        subenvs: Sequence[SubEnv],
        workers: int | None,
        address: str | None,
        modules: list[str],
    ) -> None:
        with ExitStack() as cleanup:
            self._ray = ray = cleanup.enter_context(connected(address, users_code(modules)))
            cores = int(ray.cluster_resources().get("CPU", 0))
            super().__init__(make_shard, subenvs, workers or cores or 1)
            # With more workers than cores, they share cores, which suits a simulator that mostly waits.
            actor = ray.remote(num_cpus=min(1, int(100 * cores / len(self.pickled_shards)) / 100) if cores else 1)(
                Shard
            )
            self._actors = [actor.remote(shard) for shard in self.pickled_shards]
            for handle in self._actors:
                cleanup.callback(ray.kill, handle)
            starting = [handle.__ray_ready__.remote() for handle in self._actors]
            while starting := ray.wait(starting, num_returns=len(starting), timeout=SECONDS_BETWEEN_NOTES)[1]:
                note(f"Note: still waiting for Ray to find cores for {len(starting)} workers.")
            self._cleanup = cleanup.pop_all()

    def _post(self, requests: dict[int, bytes]) -> Callable[[], list[bytes]]:
        return partial(self._answers, [self._actors[i].answer.remote(request) for i, request in requests.items()])

    def _answers(self, promised: list[Any]) -> list[bytes]:
        try:
            return self._ray.get(promised)
        except self._ray.exceptions.RayError as error:
            said = " ".join(str(error).split())
            raise WorkerDied(f"A Ray worker died, or could not be reached. Ray says: {said}") from None

    def close(self) -> None:
        with self._cleanup:
            self._ray.wait([handle.close.remote() for handle in self._actors], num_returns=len(self._actors), timeout=5)


def users_code(named: Sequence[str]) -> list[str]:
    """List the imported, non-installed modules and packages in the working directory or next to a `named` module."""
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
    """Yields the connected `ray` module. If the caller has already called ray.init, that connection is kept."""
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
            except Exception as error:  # Ray has no exception class for a timeout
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
    """Keep Ray off the network.

    By default it listens on the network. Even with the dashboard and usage statistics off, it starts the dashboard
    process, which queries cloud providers' metadata addresses.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield
