"""Checking a run's environment, and starting its copies."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from solorl.envs.backends.choice import Order, backend, choose_backend
from solorl.envs.contract import Backend, Copy
from solorl.envs.guard import own_time_limit
from solorl.envs.info_log import InfoLog, Totals
from solorl.envs.insulation import Insulated
from solorl.envs.source import STAND_INS, EnvSource, Example
from solorl.envs.tally import Tally
from solorl.envs.vector import Envs
from solorl.flags.args import Args, evaluation_interval
from solorl.scripts.script import Script
from solorl.system.errors import note
from solorl.system.seeding import Stream, derive_seed, seed_globals


class Started(NamedTuple):
    envs: Envs
    backend_name: str
    backend: Backend
    close: Callable[[], None]
    """Frees the environments before the `with` block ends."""
    busy_cores: int
    """Those that the environments use while the script updates."""
    example: Example


@contextmanager
def started_envs(
    args: Args,
    script: Script,
    source: EnvSource,
    example: Example,
    device: torch.device,
    tally: Tally,
    before_step: Callable[[], None],
    evaluated_in: EnvSource | None = None,
) -> Iterator[Started]:
    order = Order(args, source, example, script.calls_envs, script.overlaps, device)
    require_fit(script, args.env_id, example, {"teams": "TeamArgs", "games": "GameArgs"}.get(source.adapter, "Args"))
    if evaluated_in and evaluated_in is not source:
        from solorl.envs.held_out import require_same_spaces

        require_same_spaces(evaluated_in, example.spaces)
    name, reason = choose_backend(order)
    if 0 in tally.share:
        _introduce(order, name + (f" ({reason})" if reason else ""), evaluated_in or source)
        _watch(order, script, tally)
    if args.log_info:
        log, tally.totals = InfoLog(args.log_info), Totals(args.log_info, len(tally.share))
        tally.from_info.append(lambda info: {f"info/{k}": v for k, v in log.values(source.last_infos(info)).items()})

    def start() -> Backend:
        seeds = {i: derive_seed(args.seed, Stream.TRAINING, tally.counter.now, i) for i in tally.share}
        starting = partial(backend(name).start, order, [Copy(seed, source.options_of(i)) for i, seed in seeds.items()])
        return starting() if source.is_builtin else Insulated(starting, seeds[tally.share.start])

    started: Any = start
    if args.num_envs == 1 and evaluated_in and evaluation_interval(args) and not source.is_builtin:
        from solorl.envs.turns import TakesTurns, can_be_open_together

        if not can_be_open_together(source, evaluated_in):
            note("Note: the environment cannot be open twice, so each evaluation waits for a training episode to end.")
            started = partial(TakesTurns, start)
    seed_globals(derive_seed(args.seed, Stream.GLOBAL))
    adapter = source.adapter or getattr(backend(name), "ADAPTER", "")
    kind = importlib.import_module(f"solorl.envs.adapters.{adapter}.vector").Adapted if adapter else Envs
    with ExitStack() as stop:
        running = stop.enter_context(closing(started()))
        busy = order.workers(len(tally.share)) if script.overlaps and hasattr(backend(name), "HAS_WORKERS") else 0
        envs = kind(running, example, args, device, tally, before_step)
        yield Started(envs, name, running, stop.close, busy, example)


def require_fit(script: Script, name: str, example: Example, args_base: str) -> None:
    if not script.fits(example.spaces, has_masks := example.masks == "given"):
        from solorl.scripts.catalog import refusal

        raise refusal(script, name, example.spaces, has_masks, args_base)


def _introduce(order: Order, backend_name: str, evaluated_in: EnvSource) -> None:
    source, example = order.source, order.example
    masks = ", with action masks" if example.masks == "given" and not example.spaces.agents else ""
    note(f"Environments: {order.args.num_envs} x {source} on {backend_name}{masks}")
    for line in reading_of(example):
        note(line)
    if source.max_episode_steps and (limit := own_time_limit(example.env)) and limit < source.max_episode_steps:
        note(f"Warning: the environment's own TimeLimit ends episodes at {limit:,} steps, before --max-episode-steps.")
    if evaluated_in is not source:
        note(f"Evaluation: {evaluated_in}{f' with {evaluated_in.env_kwargs}' if evaluated_in.env_kwargs else ''}")
    note_evaluation(evaluated_in.env_id)


def reading_of(example: Example) -> list[str]:
    """How each part of an observation is read, unless it is a plain vector."""
    notes = getattr(example.env.observation_space, "solorl_notes", {})
    return [f"Observation{f' {name}' if name else ''}: {how}" for name, how in notes.items() if how]


def _watch(order: Order, script: Script, tally: Tally) -> None:
    scales = script.scales_rewards
    is_stock = order.source.is_builtin and ":" not in order.source.env_id
    if not (is_stock or (getattr(order.args, scales, False) if isinstance(scales, str) else scales)):
        from solorl.envs.reward_size import RewardSize

        tally.on_rewards = RewardSize(is_clipped=getattr(order.args, "clip_reward", False)).add
    if order.args.num_envs > 1 and not (order.source.is_builtin or isinstance(order.args.reset_options, list)):
        from solorl.envs.sameness import SAME_COPIES, copies_repeat_each_other

        if copies_repeat_each_other(order.source):
            note(f"Warning: {SAME_COPIES}")


def note_evaluation(env_id: str) -> None:
    """Where it is not the task that was asked for, or is no check on the backend."""
    if env_id.startswith("envpool/"):
        note(
            f"Note: {env_id} is not known to match a gymnasium task, so its evaluation is envpool's own. An "
            "independent one needs a gymnasium environment with the same spaces, given to python -m evals as --env-id."
        )
    if env_id in STAND_INS:
        note(f"Note: gymnasium no longer has {env_id}, so evaluation uses {STAND_INS[env_id]}, which behaves the same.")
