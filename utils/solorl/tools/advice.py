"""What solorl check prints: its findings, each backend's speed, and a command to start with."""

import textwrap
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, get_args, get_type_hints

import numpy as np

from solorl.args import Args, ResetOptions, flag
from solorl.cli import by_flag, parse, with_configs
from solorl.envs.backend import BackendRequest, SubEnv
from solorl.envs.check import can_be_open_together, require_same_spaces
from solorl.envs.make import EnvConfig, settle_env_id
from solorl.envs.wrappers import OLD_API
from solorl.errors import UserError, WrongScript, command_line, near_match
from solorl.evaluator import prepare_evaluation
from solorl.integrations import integration
from solorl.integrations.atari import PixelArgs
from solorl.integrations.games import GameArgs
from solorl.integrations.teams import TeamArgs
from solorl.script import Entry, catalog, listed, scripts_that_fit
from solorl.seeding import ForkedRng
from solorl.spaces import Spaces
from solorl.tools.findings import LEVELS, Findings, examine
from solorl.tools.random_play import random_actions

KINDS = Args, TeamArgs, GameArgs, PixelArgs
# Ray is left out, since it would start a cluster.
BACKENDS = [name for name in get_args(get_type_hints(Args)["env_backend"]) if name not in ("auto", "ray")]
COPIES, SECONDS = 16, 1.0
WORTH_WORKERS = 1.3  # learning shares the cores with them, so a small lead would not last


@dataclass
class Options:
    reset_options: ResetOptions = field(default_factory=dict)


def check(words: list[str], episodes: int) -> int:
    """`words` are a script's command line."""
    findings = Findings()
    known = {name for kind in KINDS for name in kind.__dataclass_fields__}.union(*(entry.flags for entry in catalog()))
    flags = by_flag(with_configs(words, dict.fromkeys(known)))
    for name in dict(flags).keys() - known:
        raise UserError(f"No script has {flag(name)}.{near_match(flag(name), map(flag, known))}")
    try:
        args, config = _config_of(flags)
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
            print(textwrap.fill(f"{level}: {text}", 120, subsequent_indent="  ", break_long_words=False))
    if problems := len(findings.of_level("Problem")):
        print(f"\nFix {'that problem' if problems == 1 else f'those {problems} problems'} before training.")
    else:
        print("Nothing found that would break training.")
    if findings.can_be_stepped:
        _advise(words, dict(flags), args, config)
    return int(bool(problems))


def _config_of(flags: list[tuple[str, list[str]]]) -> tuple[Args, EnvConfig]:
    """As the kind of script that takes this environment and these flags would build it."""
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
        settle_env_id(args)
        try:
            prepare_evaluation(args, config := EnvConfig.of(args, "images"))
            config.make().close()
            break
        except WrongScript:
            if kind is PixelArgs:
                raise
    return args, config


def _advise(words: list[str], flags: dict[str, list[str]], args: Args, config: EnvConfig) -> None:
    is_alone = not can_be_open_together(config, config)
    subenvs = args.num_envs if "num_envs" in flags else 1 if is_alone else COPIES
    request = BackendRequest(Args(num_envs=subenvs, env_workers=args.env_workers), config, example := config.example())
    spaces, has_masks, speeds = example.spaces, example.masks == "given", {}
    print(f"\nSteps per second, with {subenvs} environments and random actions:")
    for name in BACKENDS:
        try:
            module = integration(name)
            if reason := module.unsupported_reason(request) or (name == "native" and module.reason_for_sync(request)):
                raise UserError(reason)
            speeds[name] = _speed(name, request)
            print(f"  {name:8}{speeds[name]:>10,.0f}")
        except (UserError, RuntimeError) as error:
            print(f"  {name:8}{'-':>10}  {str(error).strip().splitlines()[-1]}")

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
    more: dict[str, Any] = {"num_envs": args.num_envs if is_alone or isinstance(args.reset_options, list) else None}
    best = max(speeds, key=lambda name: speeds[name] / (WORTH_WORKERS if name == "async" else 1))
    more["env_backend"] = best if best in ("async", "native") else None
    added = [word for name, value in more.items() if value and name not in flags for word in (flag(name), value)]
    command = command_line("python", "-m", f"algos.{scripts[0]}", *words, *added)
    print(f"\nStart with {scripts[0]}.py, as {_reason(entries[scripts[0]], spaces, has_masks)}:\n  {command}")
    if len(scripts) > 1:
        print(textwrap.fill(f"Others that fit: {listed(scripts[1:])}.", 120))


def _reason(entry: Entry, spaces: Spaces, has_masks: bool) -> str:
    if entry.script.goals:
        return "the observations have goals, and it learns from those that it misses"
    if entry.args_base != "Args":
        made_for = {"TeamArgs": "agents that act at once", "GameArgs": "players who take turns", "PixelArgs": "frames"}
        return f"it is made for {made_for[entry.args_base]}"
    task = f"{spaces.action_kind.replace('_', '-')} actions"
    task += " with masks" * has_masks + " from images" * bool(spaces.images)
    return f"it is the first choice for {task}" if entry.script.first_choice else f"it takes {task} and your flags"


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
