"""Starts a run's environments: chooses the backend, reports the choice, and wraps it in `Envs`."""

from functools import partial

from solorl.args import evaluation_interval
from solorl.budget import Clock
from solorl.envs.backend import Backend, BackendRequest, ExclusiveBackend, IsolatedBackend, SubEnv, choose_backend
from solorl.envs.check import (
    SAME_STARTS,
    RewardSize,
    can_be_open_together,
    describe_reading,
    note_evaluation,
    require_same_spaces,
    subenvs_repeat_each_other,
)
from solorl.envs.make import EnvConfig
from solorl.envs.vector import Envs
from solorl.envs.wrappers import own_time_limit
from solorl.errors import note
from solorl.integrations import integration
from solorl.script import Script, require_fit
from solorl.seeding import Stream, derive_seed, seed_globals
from solorl.system import Signals


def start_envs(
    request: BackendRequest, script: Script, eval_config: EnvConfig, share: range, clock: Clock, signals: Signals
) -> tuple[Envs, str, int]:
    """Return the environments, the backend's name, and the number of cores that it uses during updates.

    `share` holds the indices of the sub-environments that this process steps: all of them, except under torchrun.
    """
    args, config, example = request.args, request.config, request.example
    args_base = {"teams": "TeamArgs", "games": "GameArgs", "search": "GameArgs"}.get(config.adapter, "Args")
    require_fit(script, args.env_id, example.spaces, example.masks == "given", args_base)
    if eval_config is not config:
        require_same_spaces(eval_config, example.spaces)
    name, passed_over = choose_backend(request)
    if 0 in share:
        _introduce(request, name + (f" ({passed_over})" if passed_over else ""), eval_config)
    module = integration(name)

    def start() -> Backend:
        subenvs = [SubEnv(derive_seed(args.seed, Stream.TRAINING, clock.now, i), config.options_of(i)) for i in share]
        starting = partial(module.start, request, subenvs)
        return starting() if config.is_builtin else IsolatedBackend(starting, subenvs[0].seed)

    may_clash = args.num_envs == 1 and evaluation_interval(args) and not config.is_builtin
    if is_exclusive := may_clash and not can_be_open_together(config, eval_config):
        note("Note: the environment cannot be open twice, so each evaluation waits for a training episode to end.")
    seed_globals(derive_seed(args.seed, Stream.GLOBAL))
    adapter = config.adapter or getattr(module, "ADAPTER", "")
    kind: type[Envs] = integration(adapter).ENVS if adapter else Envs
    stats = kind.stats_type(request, share, clock, _reward_check(request, script) if 0 in share else None)
    envs = kind(request, ExclusiveBackend(start) if is_exclusive else start(), stats, signals)
    return envs, name, request.workers(len(share)) if script.overlaps and hasattr(module, "HAS_WORKERS") else 0


def _introduce(request: BackendRequest, backend: str, eval_config: EnvConfig) -> None:
    args, config, example = request.args, request.config, request.example
    masks = ", with action masks" if example.masks == "given" and not example.spaces.agents else ""
    note(f"Environments: {args.num_envs} x {config} on {backend}{masks}")
    for line in describe_reading(example.schema):
        note(line)
    if config.max_episode_steps and (limit := own_time_limit(example.env)) and limit < config.max_episode_steps:
        note(f"Warning: the environment's own TimeLimit ends episodes at {limit:,} steps, before --max-episode-steps.")
    if eval_config is not config:
        note(f"Evaluation: {eval_config}{f' with {eval_config.env_kwargs}' if eval_config.env_kwargs else ''}")
    note_evaluation(eval_config.env_id)
    may_repeat = args.num_envs > 1 and not (config.is_builtin or isinstance(args.reset_options, list))
    if may_repeat and subenvs_repeat_each_other(config):
        note(f"Warning: {SAME_STARTS}")


def _reward_check(request: BackendRequest, script: Script) -> RewardSize | None:
    """A check on the size of rewards, if the environment is the user's and the script does not normalise them."""
    scales = script.scales_rewards
    is_stock = request.config.is_builtin and ":" not in request.config.env_id
    if is_stock or (getattr(request.args, scales, False) if isinstance(scales, str) else scales):
        return None
    return RewardSize(is_clipped=getattr(request.args, "clip_reward", False))
