"""The envpool backend."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import numpy as np

from solorl.envs.backends.choice import Order
from solorl.envs.contract import Backend, Copy, Outcome, Start
from solorl.envs.infos import InfoRows, resets

HAS_WORKERS = True
# The ids on which tests/test_envpool.py holds envpool to gymnasium, step by step.
VERIFIED_IDS = (
    "Acrobot-v1",
    "CartPole-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "InvertedPendulum-v4",
    "InvertedPendulum-v5",
    *(f"{name}-v{version}" for name in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d") for version in (3, 4, 5)),
)
# The entries of a step's info on which that test finds them alike too. The others are left out.
SHARED_INFO = dict.fromkeys(("HalfCheetah", "Hopper", "Swimmer", "Walker2d"), ("x_position", "x_velocity"))


def obstacle(order: Order) -> str:
    source, args = order.source, order.args
    if source.adapter == "pixels":
        from solorl.envs.backends.envpool_atari import is_verified

        verified, shared = is_verified(source), ["lives"]
    else:  # a user can register a task of their own under a standard id
        verified = source.env_id in VERIFIED_IDS and str(source.spec().entry_point).startswith("gymnasium.")
        shared = list(SHARED_INFO.get(source.env_id.partition("-")[0], ()))
    if source.given is not None:
        return "it was given in Python"
    if not verified:
        return f"envpool is not known to match gymnasium on {source.env_id}"
    if needs := "--env-kwargs" if source.env_kwargs else "--read-as" if source.read_as else order.needs_each_env():
        return f"{needs} needs gymnasium"
    if missing := [key for key in args.log_info if key not in shared]:
        return f"envpool's info has no {missing[0]} for --log-info"
    if not find_spec("envpool"):
        return "envpool is not installed"
    is_slower = args.env_backend == "auto" and args.num_envs == 1 and not (source.adapter or order.lacks_id())
    return "envpool is slower for one environment" if is_slower else ""


def recipe(order: Order, threads: int) -> Callable[[Sequence[Copy]], Backend]:
    if order.source.adapter == "pixels":
        from solorl.envs.backends.envpool_atari import AtariPoolBackend

        fire_steps = order.example.env.get_wrapper_attr("fire_steps")
        return partial(AtariPoolBackend, order.source.spec(), order.example.spaces.frame_stack, fire_steps, threads)
    return partial(PoolBackend, order.source.env_id, order.source.spec().max_episode_steps or 0, threads)


def start(order: Order, copies: Sequence[Copy]) -> Backend:
    return recipe(order, order.workers(len(copies)))(copies)


class PoolBackend(Backend):
    def __init__(self, env_id: str, time_limit: int, threads: int, copies: Sequence[Copy]) -> None:
        import envpool

        seeds = [copy.seed for copy in copies]
        # envpool hides a real ending on the step of its time limit, so the limit is kept here instead.
        options = {"max_episode_steps": 2**31 - 1}
        if "post_constraint" in envpool.make_spec(env_id).config._fields:
            options["post_constraint"] = False  # computes contact forces, which no verified task observes
        self._pool = envpool.make_gymnasium(env_id, num_envs=len(seeds), num_threads=threads, seed=seeds, **options)
        self._time_limit = time_limit
        self._info_keys = SHARED_INFO.get(env_id.partition("-")[0], ())
        with warnings.catch_warnings(action="ignore"):
            _ = self._pool.observation_space  # built on first use, with warnings about bounds that nothing here reads

    def reset(self) -> Start:
        obs = self._pool.reset()[0].astype(np.float32)
        return Start({"obs": obs}, [{} for _ in obs])

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Outcome:
        return self.send(actions, rows)()

    def send(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Callable[[], Outcome]:
        self._pool.send(actions, rows)
        return partial(self._receive, rows)

    def _receive(self, rows: np.ndarray | None) -> Outcome:
        obs, reward, terminated, _, info = self._pool.recv()
        obs, reached = obs.astype(np.float32), obs.astype(np.float32)
        truncated = info["elapsed_step"] >= self._time_limit
        infos = InfoRows({key: info[key] for key in self._info_keys}, len(obs))
        ended = (terminated | truncated).nonzero()[0]
        if len(ended):
            obs[ended] = self._pool.reset(ended if rows is None else rows[ended])[0]
        return Outcome({"obs": obs}, {"obs": reached}, reward, terminated, truncated, infos, resets(ended, len(obs)))

    def close(self) -> None:
        self._pool.close()
