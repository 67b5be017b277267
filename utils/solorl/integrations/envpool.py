"""The envpool backend: for its equivalents of gymnasium's tasks ("twins"), its own tasks, and Atari games."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box

from solorl.envs.backend import Backend, BackendRequest, ResetResult, StepResult, SubEnv
from solorl.envs.frames import first_stack, next_stack
from solorl.envs.infos import Info, InfoRows, empty_reset_infos, parse_key
from solorl.envs.lookup import ENVPOOL, module_of
from solorl.envs.make import EnvConfig
from solorl.errors import UserError
from solorl.integrations.atari import FIRE, is_game
from solorl.integrations.envpool_tasks import CAN_FAIL, MINIGRID, NO_LIMIT, SHARED_INFO, is_twin, make_pool, pool_name
from solorl.masks import MaskRule
from solorl.records import Fields, map_fields, put_rows
from solorl.schema import Reader, Schema
from solorl.spaces import DISCRETE

HAS_WORKERS = True
# Games whose frames or scores differ between envpool and ale-py (see tests/test_atari.py),
# and Backgammon, which has no NOOP to start with.
DIFFERING_GAMES = (
    *("adventure", "air_raid", "backgammon", "carnival", "journey_escape", "keystone_kapers", "king_kong", "klax"),
    *("laser_gates", "mr_do", "pacman", "pooyan", "sir_lancelot", "space_war", "video_checkers"),
)


def unsupported_reason(request: BackendRequest) -> str:
    config, args = request.config, request.args
    if config.given is not None:
        return "it was given in Python"
    if config.spec().id == ENVPOOL:
        if config.adapter:
            return f"this script wraps each environment, which needs the sync backend with --env-id {config.env_id}"
        return (needs := request.needs_each_env()) and f"{needs} needs the sync backend, with --env-id {config.env_id}"
    if config.adapter == "pixels":
        verified, shared = is_verified_game(config), ["lives"]
    else:
        verified = is_twin(config.env_id, config.registered())
        shared = list(SHARED_INFO.get(config.env_id, ()))
    if not verified:
        return f"envpool is not known to match gymnasium on {config.env_id}"
    if needs := "--env-kwargs" if config.env_kwargs else request.needs_each_env():
        return f"{needs} needs gymnasium"
    if not all(isinstance(leaf.space, (Box, *DISCRETE)) for leaf in request.example.schema.parts):
        return "the observation has a text part, which envpool does not provide"
    if missing := [key for key in args.log_info if parse_key(key)[0] not in shared]:
        return f"envpool's info has no {missing[0]} for --log-info"
    if not find_spec("envpool"):
        return "envpool is not installed"
    if args.env_backend == "auto" and pool_name(config.env_id) in CAN_FAIL:
        return "envpool reports a failure on the last step as a truncation"
    is_slower = args.env_backend == "auto" and args.num_envs == 1 and not (config.adapter or request.lacks_id())
    return "envpool is slower for one environment" if is_slower else ""


class Task(NamedTuple):
    """Which envpool task to run, and how to read its observations and infos."""

    name: str
    settings: dict[str, Any]
    time_limit: int | None
    """Enforced by this backend, in addition to any limit of envpool's own."""
    schema: Schema
    masks: MaskRule
    info_keys: Sequence[str] | None
    """The info keys to pass on, or None for all."""


def task_of(request: BackendRequest) -> Task:
    config, env = request.config, request.example.env
    rest = config.spec().max_episode_steps, request.example.schema, request.example.masks
    if config.spec().id == ENVPOOL:
        name, settings = env.get_wrapper_attr("name_and_kwargs")
        return Task(name, settings, *rest, None)
    settings = {}
    if config.registered().max_episode_steps:  # envpool hides a termination that falls on its own time limit
        settings["max_episode_steps"] = NO_LIMIT
    if config.env_id in SHARED_INFO:
        settings["post_constraint"] = False  # skips contact forces, which the walkers do not observe
    return Task(pool_name(config.env_id), settings, *rest, SHARED_INFO.get(config.env_id, ()))


def factory(request: BackendRequest, threads: int) -> Callable[[Sequence[SubEnv]], Backend]:
    if request.config.adapter == "pixels":
        fire_steps = request.example.env.get_wrapper_attr("fire_steps")
        return partial(AtariPoolBackend, request.config.spec(), request.example.spaces.frame_stack, fire_steps, threads)
    return partial(PoolBackend, task_of(request), threads)


def start(request: BackendRequest, subenvs: Sequence[SubEnv]) -> Backend:
    return factory(request, request.workers(len(subenvs)))(subenvs)


class PoolBackend(Backend):
    def __init__(self, task: Task, threads: int, subenvs: Sequence[SubEnv]) -> None:
        self.pool = make_pool(task.name, [subenv.seed for subenv in subenvs], threads, **task.settings)
        self._task, self._reader = task, Reader(task.schema, task.masks)
        self._rewards_only_success = task.name in MINIGRID

    def _read(self, obs: Any, info: Info, *done: np.ndarray) -> Fields:
        """Match parts by name, because envpool may order them differently from gymnasium, or have extra ones."""
        if self._task.masks != "given":
            return {"obs": self._task.schema.encode(obs, (len(info["env_id"]),))}
        infos = enumerate(self._infos(info))
        each = [self._reader(map_fields(itemgetter(i), obs), own, *[x[i] for x in done]) for i, own in infos]
        return map_fields(lambda *rows: np.array(rows), *each)

    def _infos(self, info: Info) -> InfoRows:
        keys = self._task.info_keys
        return InfoRows(info if keys is None else {key: info[key] for key in keys}, len(info["env_id"]))

    def reset(self) -> ResetResult:
        obs, info = self.pool.reset()
        return ResetResult(self._read(obs, info), [{} for _ in info["env_id"]])

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        return self.send(actions, rows)()

    def send(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Callable[[], StepResult]:
        self.pool.send(actions, rows)
        return partial(self._receive, rows)

    def _receive(self, rows: np.ndarray | None) -> StepResult:
        obs, reward, terminated, truncated, info = self.pool.recv()
        if self._task.time_limit:
            truncated = truncated | (info["elapsed_step"] >= self._task.time_limit)
        if self._rewards_only_success:  # MiniGrid's reward depends on the time limit, so envpool keeps that limit
            terminated = terminated | (reward > 0)
        fields = map_fields(np.copy, final := self._read(obs, info, terminated, truncated))
        if len(ended := (terminated | truncated).nonzero()[0]):
            put_rows(fields, ended, self._read(*self.pool.reset(ended if rows is None else rows[ended])))
        return StepResult(
            fields, final, reward, terminated, truncated, self._infos(info), empty_reset_infos(ended, len(reward))
        )

    def close(self) -> None:
        self.pool.close()


def is_verified_game(config: EnvConfig) -> bool:
    """Excludes ids from a user's module, which may register a game with different settings."""
    spec = config.spec()
    return is_game(spec) and not module_of(config.env_id) and spec.kwargs["game"] not in DIFFERING_GAMES


class AtariPoolBackend(Backend):
    """Matches atari.py exactly. envpool's episodic life is off, because it drops the reward scored between lives."""

    def __init__(
        self, spec: EnvSpec, frame_stack: int, fire_steps: int, threads: int, subenvs: Sequence[SubEnv]
    ) -> None:
        import envpool

        seeds = [subenv.seed for subenv in subenvs]
        self._pool = envpool.make_gymnasium(
            "Pong-v5",  # `task` chooses the game
            task=spec.kwargs["game"],
            num_envs=len(seeds),
            num_threads=threads,
            seed=seeds,
            repeat_action_probability=spec.kwargs["sticky_actions"],
            noop_max=spec.kwargs["noop_max"],
            img_height=spec.kwargs["frame_size"],
            img_width=spec.kwargs["frame_size"],
            stack_num=1,
            use_fire_reset=False,
            max_episode_steps=2**30,
        )
        self._frame_stack, self._fire_steps, self._time_limit = frame_stack, fire_steps, spec.max_episode_steps
        self._lives = np.zeros(len(seeds), int)
        self._elapsed = np.zeros(len(seeds), int)

    def _new_games(self, ids: np.ndarray) -> np.ndarray:
        frame, info = self._pool.reset(ids)
        for _ in range(self._fire_steps):
            frame, *_, info = self._pool.step(np.full(len(ids), FIRE), ids)
        self._lives[ids], self._elapsed[ids] = info["lives"], 0
        return first_stack(frame, self._frame_stack)

    def reset(self) -> ResetResult:
        self._obs = self._new_games(np.arange(len(self._lives)))
        return ResetResult({"obs": self._obs}, [{} for _ in self._obs])

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        if rows is not None:
            raise UserError("On envpool, all Atari games are stepped together. Use --env-backend async.")
        frame, reward, game_over, _, info = self._pool.step(actions)
        lives = info["lives"]
        life_lost = (lives > 0) & (lives < self._lives)
        for _ in range(self._fire_steps):
            if len(ids := (life_lost & ~game_over).nonzero()[0]):
                frame[ids], more, game_over[ids], _, info = self._pool.step(np.full(len(ids), FIRE), ids)
                reward[ids] += more
                lives[ids] = info["lives"]
        self._lives[:] = lives
        self._elapsed += 1
        truncated = self._elapsed == self._time_limit
        self._obs = final = next_stack(self._obs, frame)
        if len(ended := (game_over | truncated).nonzero()[0]):
            self._obs = final.copy()
            self._obs[ended] = self._new_games(ended)
        infos = InfoRows({"lives": lives, "life_lost": life_lost}, len(lives)), empty_reset_infos(ended, len(lives))
        return StepResult({"obs": self._obs}, {"obs": final}, reward, game_over, truncated, *infos)

    def close(self) -> None:
        self._pool.close()
