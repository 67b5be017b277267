"""The ray backend: actors on a cluster, each stepping its share of the environments."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from solorl.envs.backends import envpool, sync
from solorl.envs.backends.choice import Order
from solorl.envs.backends.shards import MakeShard, Shard, ShardedBackend
from solorl.envs.contract import Backend, Copy
from solorl.envs.lookup import module_of
from solorl.system import cluster
from solorl.system.errors import WorkerDied, note
from solorl.system.machine import allotted_cores

SECONDS_BETWEEN_NOTES = 60


def obstacle(order: Order) -> str:
    return order.lacks_id() and envpool.obstacle(order)


def start(order: Order, copies: Sequence[Copy]) -> Backend:
    source, has_envpool_inside = order.source, not envpool.obstacle(order)
    if has_envpool_inside:
        note("Note: each Ray worker steps its environments in envpool.")
    make_shard = envpool.recipe(order, threads=1) if has_envpool_inside else sync.recipe(order)
    modules = [module_of(source.env_id), *(word.partition(":")[0] for word in source.env_wrapper)]
    return RayBackend(make_shard, copies, order.args.env_workers or allotted_cores(), order.args.ray_address, modules)


class RayBackend(ShardedBackend):
    def __init__(
        self,
        make_shard: MakeShard,
        copies: Sequence[Copy],
        workers: int | None,
        address: str | None,
        modules: list[str],
    ) -> None:
        with ExitStack() as cleanup:
            self._ray = ray = cleanup.enter_context(cluster.connected(address, cluster.users_code(modules)))
            cores = int(ray.cluster_resources().get("CPU", 0))
            super().__init__(make_shard, copies, workers or cores or 1)
            # More workers than cores share them, as suits a simulator that waits.
            actor = ray.remote(num_cpus=min(1, int(100 * cores / len(self.recipes)) / 100) if cores else 1)(Shard)
            self._actors = [actor.remote(recipe) for recipe in self.recipes]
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
