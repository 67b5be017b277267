"""Turning a command line into a dataclass, and a user's mistake into one message."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar, get_type_hints

from solorl.flags.args import ResetOptions
from solorl.flags.ranges import flag
from solorl.flags.values import decoded, encoded
from solorl.system.errors import CannotWrite, Interrupted, NonFiniteError, UserError, WorkerDied

Flags = TypeVar("Flags")
BOOLEAN_WORDS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@contextmanager
def clean_exit() -> Iterator[None]:
    """End an expected failure with a message and a status. Anything else keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for letters that a console lacks
    try:
        yield
    except (UserError, NonFiniteError, WorkerDied, CannotWrite) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Interrupted as interrupt:
        sys.exit(interrupt.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)


def parse(
    flags_type: type[Flags], default: Flags | None = None, words: list[str] | None = None, program: str | None = None
) -> Flags:
    import tyro
    from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

    registry = ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
        if info.type is int:
            return PrimitiveConstructorSpec(1, "INT", _integer, lambda v: isinstance(v, int), lambda v: [str(v)])
        if info.type in (dict[str, Any], dict[str, Any] | None):
            return PrimitiveConstructorSpec(1, "JSON", _object, lambda v: isinstance(v, dict), _to_json)
        if info.type in (ResetOptions, ResetOptions | None):
            return PrimitiveConstructorSpec(1, "JSON", _objects, lambda v: isinstance(v, dict | list), _to_json)
        return None

    hints = {flag(name): hint for name, hint in get_type_hints(flags_type).items()}
    words = _fold_switch_values(sys.argv[1:] if words is None else words, {n for n in hints if hints[n] is bool})
    words = _join_repeats(words, {n for n in hints if hints[n] in (tuple[str, ...], tuple[str, ...] | None)})
    base: Any = tyro.MISSING_NONPROP if default is None else default
    return tyro.cli(
        flags_type, prog=program, args=words, default=base, registry=registry, config=(tyro.conf.DisallowNone,)
    )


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
    """Rewrite `--log-info a --log-info b` as `--log-info a b`, where tyro would drop the first."""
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
