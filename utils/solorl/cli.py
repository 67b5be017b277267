"""Parses a command line into a dataclass, and reports expected errors as one message without a traceback."""

import dataclasses
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal, InvalidOperation
from numbers import Real
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from solorl.args import AnyArgs, Args, ResetOptions, check_limits, flag, kinds_in
from solorl.configs import Recipient, by_flag, with_configs
from solorl.errors import (
    CALLER,
    CannotWrite,
    Interrupted,
    NonFiniteError,
    UserError,
    WorkerDied,
    command_line,
)
from solorl.formats import decoded, encoded

Flags = TypeVar("Flags")
DESCRIBE = "_SOLORL_DESCRIBE"  # a tool sets it to a JSON list of flags, to validate them without training
BOOLEAN_WORDS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def main(train: Callable[[AnyArgs], object], args_type: type[AnyArgs]) -> None:
    """Parse the command line into `args_type` and call `train`. User errors are reported without a traceback."""
    with clean_exit():
        if DESCRIBE in os.environ:
            print(json.dumps(_describe(args_type, json.loads(os.environ[DESCRIBE]))))
        else:
            train(parse_args(args_type, sys.argv[1:]))


def parse_args(args_type: type[AnyArgs], words: list[str]) -> AnyArgs:
    """Build `args_type` as if only the flags in `words`, or in a --config file, had been passed to its constructor."""
    recipient = Recipient(args_type.__dataclass_fields__, _name_in_sb3(args_type), args_type.env_id)
    args = parse(args_type, words := with_configs(words, recipient))
    args._given &= {name.partition(".")[0] for name, _ in by_flag(words)}  # the parser passes every flag
    return args


def _name_in_sb3(args_type: type[Args]) -> str:
    return getattr(getattr(sys.modules.get(args_type.__module__), "SCRIPT", None), "sb3", "")


def _describe(args_type: type[Args], words: list[str]) -> dict[str, Any]:
    """For the tools: each of a script's flags with its numeric type, if any, and the first error in `words`."""
    hints, kinds = get_type_hints(args_type), {}
    for name in (field.name for field in dataclasses.fields(args_type) if field.init):
        own = kinds_in(hints[name])
        kinds[flag(name)] = "FLOAT" if float in own else "INT" if int in own else ""
    return {"kinds": kinds, "sb3": _name_in_sb3(args_type), "mistake": _mistake_in(args_type, words)}


def _mistake_in(args_type: type[Args], words: list[str]) -> str:
    for name, own in by_flag(words):
        try:
            with suppress(UserError):  # a flag may be valid only together with others
                parse(args_type, own)
        except SystemExit:
            hint = get_type_hints(args_type).get(name)
            choices = f" It takes {', '.join(map(str, get_args(hint)))}." if get_origin(hint) is Literal else ""
            return f"Error: the script does not take {command_line(*own)}.{choices}"
    try:
        check_limits(parse(args_type, words))
    except UserError as error:
        return f"Error: {error}"
    return ""


@contextmanager
def clean_exit() -> Iterator[None]:
    """Turn an expected failure into a message and an exit status. Any other exception keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # like stderr, for characters that the console lacks
    before, CALLER.is_a_command = CALLER.is_a_command, True
    try:
        yield
    except (UserError, NonFiniteError, WorkerDied, CannotWrite) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Interrupted as interrupt:
        sys.exit(interrupt.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        CALLER.is_a_command = before


def parse(flags_type: type[Flags], words: list[str] | None = None, program: str | None = None) -> Flags:
    registry = ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
        if info.type is int:
            return PrimitiveConstructorSpec(1, "INT", _integer, lambda v: isinstance(v, int), lambda v: [str(v)])
        if info.type is float:  # tyro's own rule confuses a `by_budget` default with a plain one that equals it
            return PrimitiveConstructorSpec(1, "FLOAT", _number, lambda v: isinstance(v, Real), lambda v: [str(v)])
        if info.type in (dict[str, Any], dict[str, Any] | None):
            return PrimitiveConstructorSpec(1, "JSON", _object, lambda v: isinstance(v, dict), _to_json)
        if info.type in (ResetOptions, ResetOptions | None):
            return PrimitiveConstructorSpec(1, "JSON", _objects, lambda v: isinstance(v, dict | list), _to_json)
        return None

    hints = {flag(name): hint for name, hint in get_type_hints(flags_type).items()}
    switches = {name for name, hint in hints.items() if hint in (bool, bool | None)}
    words = _fold_switch_values(sys.argv[1:] if words is None else words, switches)
    words = _join_repeats(words, {n for n in hints if hints[n] in (tuple[str, ...], tuple[str, ...] | None)})
    return tyro.cli(flags_type, prog=program, args=words, registry=registry, config=(tyro.conf.DisallowNone,))


def _fold_switch_values(words: list[str], switches: set[str]) -> list[str]:
    """Rewrite `--track True` as `--track` and `--track=False` as `--no-track`, the only forms that tyro takes."""
    folded: list[str] = []
    for word in words:
        name, equals, value = word.partition("=")
        for part in (name, value) if equals and name.replace("_", "-") in switches else (word,):
            if not (folded and folded[-1].replace("_", "-") in switches and part.lower() in BOOLEAN_WORDS):
                folded.append(part)
            elif not BOOLEAN_WORDS[part.lower()]:
                folded[-1] = "--no-" + folded[-1].removeprefix("--")
    return folded


def _join_repeats(words: list[str], lists: set[str]) -> list[str]:
    """Rewrite `--log-info a --log-info b` as `--log-info a b`, because tyro would drop the first."""
    others: list[str] = []
    joined: dict[str, list[str]] = {}
    current = others
    for word in words:
        name, _, value = word.partition("=")
        if (name := name.replace("_", "-")) in lists:
            current = joined.setdefault(name, [name])
            current += [value] if value else []
        else:
            current = others if word.startswith("-") else current
            current.append(word)
    return others + [word for values in joined.values() for word in values]


def _to_json(value: Any) -> list[str]:
    return [json.dumps(encoded(value, "a flag"))]


def _integer(words: list[str]) -> int:
    try:
        number = Decimal(words[0])
        if number.is_finite() and number.adjusted() < 1000 and number == number.to_integral_value():
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError(f"expected a whole number such as 500000 or 5e5, not {words[0]}")


def _number(words: list[str]) -> float:
    return float(words[0])


def _object(words: list[str]) -> dict[str, Any]:
    try:
        if isinstance(value := decoded(json.loads(words[0])), dict):
            return value
    except json.JSONDecodeError:
        pass
    raise ValueError(f"""expected a JSON object such as '{{"size": 8, "windy": true}}', not {words[0]}""")


def _objects(words: list[str]) -> ResetOptions:
    with suppress(json.JSONDecodeError):
        if (
            isinstance(value := decoded(json.loads(words[0])), list)
            and value
            and all(isinstance(v, dict) for v in value)
        ):
            return value
    return _object(words)
