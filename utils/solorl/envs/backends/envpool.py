"""The envpool backend."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from solorl.envs.adapters.pools.twins import CAN_FAIL, MINIGRID, SHARED_INFO, is_twin, pool_name
from solorl.envs.backends.choice import Order
from solorl.envs.contract import POOL, Backend, Copy, Outcome, Start
from solorl.envs.info_log import parse_key
from solorl.envs.infos import Info, InfoRows, resets
from solorl.spaces.codec import Codec
from solorl.spaces.fields import Fields, map_fields, put_rows
from solorl.spaces.masks import MaskRule
from solorl.spaces.rows import RowReader
from solorl.spaces.spaces import Pair

HAS_WORKERS = True


def obstacle(order: Order) -> str:
    source, args = order.source, order.args
    if source.given is not None:
        return "it was given in Python"
    if source.spec().id == POOL:
        if source.adapter:
            return f"this script adapts environments one at a time, which sync can do for --env-id {source.env_id}"
        return (needs := order.needs_each_env()) and f"{needs} needs the sync backend, with --env-id {source.env_id}"
    if source.adapter == "pixels":
        from solorl.envs.backends.envpool_atari import is_verified

        verified, shared = is_verified(source), ["lives"]
    else:
        verified = is_twin(source.env_id, source.registered())
        shared = list(SHARED_INFO.get(source.env_id, ()))
    if not verified:
        return f"envpool is not known to match gymnasium on {source.env_id}"
    if needs := "--env-kwargs" if source.env_kwargs else order.needs_each_env():
        return f"{needs} needs gymnasium"
    if not source.adapter and not RowReader(order.example.env.observation_space, np).can_read:
        return "its text is read, and envpool gives none"
    if missing := [key for key in args.log_info if parse_key(key)[0] not in shared]:
        return f"envpool's info has no {missing[0]} for --log-info"
    if not find_spec("envpool"):
        return "envpool is not installed"
    if args.env_backend == "auto" and pool_name(source.env_id) in CAN_FAIL:
        return "envpool reports a failure on the last step as a truncation"
    is_slower = args.env_backend == "auto" and args.num_envs == 1 and not (source.adapter or order.lacks_id())
    return "envpool is slower for one environment" if is_slower else ""


class Task(NamedTuple):
    """What to simulate, and how to read it."""

    name: str
    settings: dict[str, Any]
    time_limit: int | None
    """Kept here, beside any that envpool keeps."""
    spaces: Pair
    masks: MaskRule
    info_keys: Sequence[str] | None
    """Those to pass on, or None for all."""


def task_of(order: Order) -> Task:
    source, env = order.source, order.example.env
    rest = source.spec().max_episode_steps, Pair(env.observation_space, env.action_space), order.example.masks
    if source.spec().id == POOL:
        name, settings = env.get_wrapper_attr("recipe")
        return Task(name, settings, *rest, None)
    settings = {}
    if source.registered().max_episode_steps:  # envpool hides a termination on the step of its own limit
        settings["max_episode_steps"] = 2**31 - 1
    if source.env_id in SHARED_INFO:
        settings["post_constraint"] = False  # computes contact forces, which the walkers do not observe
    return Task(pool_name(source.env_id), settings, *rest, SHARED_INFO.get(source.env_id, ()))


def recipe(order: Order, threads: int) -> Callable[[Sequence[Copy]], Backend]:
    if order.source.adapter == "pixels":
        from solorl.envs.backends.envpool_atari import AtariPoolBackend

        fire_steps = order.example.env.get_wrapper_attr("fire_steps")
        return partial(AtariPoolBackend, order.source.spec(), order.example.spaces.frame_stack, fire_steps, threads)
    return partial(PoolBackend, task_of(order), threads)


def start(order: Order, copies: Sequence[Copy]) -> Backend:
    return recipe(order, order.workers(len(copies)))(copies)


class PoolBackend(Backend):
    def __init__(self, task: Task, threads: int, copies: Sequence[Copy]) -> None:
        from solorl.envs.adapters.pools.single import make_pool

        self.pool = make_pool(task.name, [copy.seed for copy in copies], threads, **task.settings)
        self._task, self._codec = task, Codec(task.spaces, task.masks)
        self._read_rows = RowReader(task.spaces.observation_space, np)
        self._pays_only_at_the_end = task.name in MINIGRID

    def _read(self, obs: Any, info: Info, *endings: np.ndarray) -> Fields:
        """By name, since twins order the parts differently, and envpool's may have more."""
        if self._read_rows.can_read and self._task.masks != "given":
            return {"obs": self._read_rows(obs)}
        infos = enumerate(self._infos(info))
        each = [self._codec.read(map_fields(itemgetter(i), obs), own, *[x[i] for x in endings]) for i, own in infos]
        return map_fields(lambda *rows: np.array(rows), *each)

    def _infos(self, info: Info) -> InfoRows:
        keys = self._task.info_keys
        return InfoRows(info if keys is None else {key: info[key] for key in keys}, len(info["env_id"]))

    def reset(self) -> Start:
        obs, info = self.pool.reset()
        return Start(self._read(obs, info), [{} for _ in info["env_id"]])

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Outcome:
        return self.send(actions, rows)()

    def send(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Callable[[], Outcome]:
        self.pool.send(actions, rows)
        return partial(self._receive, rows)

    def _receive(self, rows: np.ndarray | None) -> Outcome:
        obs, reward, terminated, truncated, info = self.pool.recv()
        if self._task.time_limit:
            truncated = truncated | (info["elapsed_step"] >= self._task.time_limit)
        if self._pays_only_at_the_end:  # its limit is part of its reward, and so stays with envpool
            terminated = terminated | (reward > 0)
        shown = map_fields(np.copy, reached := self._read(obs, info, terminated, truncated))
        if len(ended := (terminated | truncated).nonzero()[0]):
            put_rows(shown, ended, self._read(*self.pool.reset(ended if rows is None else rows[ended])))
        return Outcome(shown, reached, reward, terminated, truncated, self._infos(info), resets(ended, len(reward)))

    def close(self) -> None:
        self.pool.close()
