"""The output of solorl check: findings, each backend's speed, and a suggested training command."""

import textwrap
import time
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, get_args, get_type_hints

import numpy as np

from solorl.args import Args, CostArgs, ResetOptions, flag, given_names
from solorl.baselines import random_actions
from solorl.cli import parse, parse_args
from solorl.configs import Recipient, by_flag, with_configs, words_for
from solorl.envs.backend import BackendRequest, SubEnv
from solorl.envs.check import can_be_open_together, require_same_spaces
from solorl.envs.make import EnvConfig, fit_args_to_env, settle_env_id
from solorl.envs.wrappers import OLD_API
from solorl.errors import CALLER, UserError, WrongScript, command_line, in_callers_words, near_match
from solorl.evaluator import prepare_evaluation
from solorl.formats import encoded
from solorl.integrations import integration
from solorl.integrations.atari import PixelArgs
from solorl.integrations.games import GameArgs
from solorl.integrations.search import why_unsearchable
from solorl.integrations.teams import TeamArgs
from solorl.script import Entry, advice, catalog, listed, scripts_that_fit
from solorl.seeding import ForkedRng, generators_kept
from solorl.tools.findings import LEVELS, Findings, examine
from solorl.tools.hidden_state import gain_from_history
from solorl.tools.planning import Task, choose, duration, flags_for_speed
from solorl.tools.random_play import play

KINDS = Args, TeamArgs, GameArgs, PixelArgs
# Ray is skipped, because it would start a cluster.
BACKENDS = [name for name in get_args(get_type_hints(Args)["env_backend"]) if name not in ("auto", "ray")]
COPIES, SECONDS = 16, 1.0
WORTH_WORKERS = 1.3  # async must be this much faster, because its workers share the cores with learning


@dataclass
class Options:
    reset_options: ResetOptions = field(default_factory=dict)


def check(env: Any, *, episodes: int = 10, **settings: Any) -> Findings:
    """Run `solorl check` on an environment, a function that makes one, or an id, and print the report.

    `settings` can be any fields of a script's `Args`, such as `total_timesteps`. The result has `problems`, a list of
    messages, which is empty if nothing would break training.
    """
    if episodes < 1:
        raise UserError(f"--episodes must be at least 1, not {episodes}.")
    settings = ({"env_id": env} if isinstance(env, str) else {}) | settings
    words = [word for name, value in settings.items() for word in words_for(name, encoded(value, name))]
    return check_command(words, episodes, None if isinstance(env, str) else env)


@generators_kept()
def check_command(words: list[str], episodes: int, env: Any = None) -> Findings:
    """`words` are the command-line arguments for a script."""
    findings = Findings()
    known = {name for kind in KINDS for name in kind.__dataclass_fields__}.union(*(entry.flags for entry in catalog()))
    flags = by_flag(with_configs(words, Recipient(dict.fromkeys(known))))
    for name in dict(flags).keys() - known:
        raise UserError(f"No script has {flag(name)}.{near_match(flag(name), map(flag, known))}")
    try:
        args, config = _config_of(flags, env)
        with ForkedRng(args.seed):
            examine(config, episodes, args.seed, findings)
        if (eval_config := prepare_evaluation(args, config)) != config:
            require_same_spaces(eval_config, config.example().spaces)
    except UserError as error:
        if not findings.has_begun and str(error) != OLD_API:
            raise  # the mistake is in the flags
        findings.add("Problem", "refused", str(error))
    for level in LEVELS:
        for text in findings.of_level(level):
            _say(f"{level}: {text}", indent="  ")
    if problems := len(findings.problems):
        print(f"\nFix {'that problem' if problems == 1 else f'those {problems} problems'} before training.")
    else:
        print("Nothing found that would break training.")
    if findings.can_be_stepped:
        _advise(words, dict(flags), args, config, is_sound=not problems)
    return findings


def _say(text: str, indent: str = "") -> None:
    print(
        textwrap.fill(
            in_callers_words(text), 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    )


def _config_of(flags: list[tuple[str, list[str]]], env: Any) -> tuple[Args, EnvConfig]:
    """Find the `Args` class that accepts this environment and these flags, and build the config with it."""
    of_pixels = dict(flags).keys() & PixelArgs.__dataclass_fields__.keys() - Args.__dataclass_fields__.keys()
    for kind in (PixelArgs,) if of_pixels else KINDS:
        words = [word for name, own in flags if name in kind.__dataclass_fields__ for word in own]
        options = parse(Options, words=[word for name, own in flags if name == "reset_options" for word in own])
        args = parse(
            kind,
            words=["--num-envs", str(len(options.reset_options)), *words]
            if isinstance(options.reset_options, list)
            else words,
            program="solorl check",
        )
        args._given &= dict(flags).keys()  # the parser passes every flag, typed or not
        args.env = env
        fit_args_to_env(args) if env is not None else settle_env_id(args)
        try:
            prepare_evaluation(args, config := EnvConfig.of(args, "images"))
            config.make().close()
            break
        except WrongScript:
            if kind is PixelArgs:
                raise
    return args, config


def _advise(words: list[str], flags: dict[str, list[str]], args: Args, config: EnvConfig, is_sound: bool) -> None:
    is_alone = not can_be_open_together(config, config)
    subenvs = args.num_envs if "num_envs" in flags else 1 if is_alone else COPIES
    request = BackendRequest(Args(num_envs=subenvs, env_workers=args.env_workers), config, example := config.example())
    spaces, has_masks, speeds = example.spaces, example.masks == "given", {}
    print(f"\nSteps per second, with {subenvs} environment{'s' * (subenvs > 1)} and random actions:")
    for name in BACKENDS:
        try:
            if name == "async" and not CALLER.is_a_command:
                raise UserError("not timed from Python, where its workers would rerun a script with no __main__ guard")
            module = integration(name)
            if reason := module.unsupported_reason(request) or (name == "native" and module.reason_for_sync(request)):
                raise UserError(reason)
            speeds[name] = _speed(name, request)
            print(f"  {name:8}{speeds[name]:>10,.0f}")
        except (UserError, RuntimeError) as error:
            print(f"  {name:8}{'-':>10}  {in_callers_words(str(error).strip().splitlines()[-1])}")

    base, own = type(args).__name__, flags.keys() - args.__dataclass_fields__.keys()
    fitting = scripts_that_fit(base, spaces, has_masks)
    entries = {entry.name: entry for entry in catalog()}
    scripts = [name for name in fitting if own <= entries[name].flags]
    if fitting and not scripts:
        raise UserError(
            f"None of the scripts that fit, {listed(fitting)}, has all of: {', '.join(map(flag, sorted(own)))}."
        )
    if not (scripts and speeds):
        return
    best = max(speeds, key=lambda name: speeds[name] / (WORTH_WORKERS if name == "async" else 1))
    budgets = [args.total_timesteps] * ("total_timesteps" in flags) + [
        speeds[best] * x for x in [args.max_seconds] if x
    ]
    history = gain_from_history(config, args.seed) if is_sound else ("", 0.0)
    task = Task(spaces, has_masks, speeds[best], min(budgets, default=None), history)
    entry, reason = choose([entries[name] for name in scripts], task)
    more: dict[str, Any] = {"num_envs": args.num_envs if is_alone or isinstance(args.reset_options, list) else None}
    more |= {"env_backend": best if best in ("async", "native") else None} | flags_for_speed(entry, task)
    words = words + [str(x) for name, value in more.items() if value and name not in flags for x in (flag(name), value)]
    planned = parse_args(entry.module().Args, words)
    print()
    _say(f"Start with {entry.name}.py, as {reason}:")
    print(textwrap.indent(_way_to_start(entry, words, planned, args.env is not None), "  "))
    if is_sound:
        planned.env = args.env
        _say(duration(entry, planned, task))
    if task.hidden_state and not entry.script.memory:
        _say(
            f"In random play {task.hidden_state}. "
            "Add the missing state to the observation, or stack several observations."
        )
    if base == "GameArgs" and spaces.action_kind == "discrete" and not why_unsearchable(config):
        _say(
            "Random play shows no chance or hidden information, so tree search can play it better. "
            f"{advice('SearchArgs')}"
        )
    if base == "Args" and is_sound and _reports_a_cost(config):
        _say(
            "The environment's info has a cost, which that script ignores. "
            f"Do you need to keep it under a limit? {advice('CostArgs')}"
        )
    if len(scripts) > 1:
        _say(f"Others that fit: {listed(name for name in scripts if name != entry.name)}.")


def _reports_a_cost(config: EnvConfig) -> bool:
    with closing(config.make()) as env:
        return any(CostArgs.cost_key in moment.info for moment in islice(play(env, config, 0, 0), 1, 2))


def _way_to_start(entry: Entry, words: list[str], args: Args, has_env: bool) -> str:
    if CALLER.is_a_command and not has_env:
        return command_line("python", "-m", f"algos.{entry.name}", *words)
    given = ["env=env"] * has_env + [f"{name}={getattr(args, name)!r}" for name in sorted(given_names(args))]
    return f"from algos import {entry.name}\nresult = {entry.name}.train({entry.name}.Args({', '.join(given)}))"


def _speed(name: str, request: BackendRequest) -> float:
    count = request.args.num_envs
    subenvs = [SubEnv(i, request.config.options_of(i)) for i in range(count)]
    schema, generator = request.example.schema, np.random.default_rng(0)
    with closing(integration(name).start(request, subenvs)) as envs:
        fields, steps, seconds = envs.reset().fields, -count, 0.0
        while seconds < SECONDS:
            actions = schema.decode(random_actions(schema.spaces, count, fields.get("mask"), generator))
            started = time.perf_counter()
            fields = envs.step(actions).fields
            steps += count
            seconds += time.perf_counter() - started if steps else 0  # the first step may compile
    return steps / seconds
