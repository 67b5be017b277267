"""From a command line and its config files to a dataclass, and from a user's mistake to one message."""

import dataclasses
import io
import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import tyro
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.reader import ReaderError
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from solorl.args import CONSENT, DERIVED, GIVEN, LOCATION, AnyArgs, Args, ResetOptions, check_limits, flag, kinds_in
from solorl.errors import CannotWrite, Interrupted, NonFiniteError, UserError, WorkerDied, command_line, near_match
from solorl.formats import decoded, encoded
from solorl.migrations import implied_flags

Flags = TypeVar("Flags")
DESCRIBE = "_SOLORL_DESCRIBE"  # a tool sets it to some flags, as JSON, to ask about them and train nothing
BOOLEAN_WORDS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def main(train: Callable[[AnyArgs], object], args_type: type[AnyArgs]) -> None:
    """Call `train` with the command line's flags, and report a mistake in them without a traceback."""
    with clean_exit():
        if DESCRIBE in os.environ:
            print(json.dumps(_describe(args_type, json.loads(os.environ[DESCRIBE]))))
        else:
            train(parse_args(args_type, sys.argv[1:]))


def parse_args(args_type: type[AnyArgs], words: list[str]) -> AnyArgs:
    """What the constructor gives for just the flags that are typed or in a --config."""
    args = parse(args_type, words := with_configs(words, args_type.__dataclass_fields__))
    args._given &= {name.partition(".")[0] for name, _ in by_flag(words)}  # the parser passes every flag
    return args


def _describe(args_type: type[Args], words: list[str]) -> dict[str, Any]:
    """For the tools: a script's flags with the kind of number that each takes, and any mistake in `words`."""
    hints, kinds = get_type_hints(args_type), {}
    for name in (field.name for field in dataclasses.fields(args_type) if field.init):
        own = kinds_in(hints[name])
        kinds[flag(name)] = "FLOAT" if float in own else "INT" if int in own else ""
    return {"kinds": kinds, "mistake": _mistake_in(args_type, words)}


def _mistake_in(args_type: type[Args], words: list[str]) -> str:
    for name, own in by_flag(words):
        try:
            with suppress(UserError):  # it may need the other flags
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


def parse(flags_type: type[Flags], words: list[str] | None = None, program: str | None = None) -> Flags:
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


def by_flag(words: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag's name as Args has it, and its words."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if re.match("--?[a-zA-Z]", word) or not groups:
            groups.append((word.partition("=")[0].lstrip("-").replace("-", "_").removeprefix("no_"), []))
        groups[-1][1].append(word)
    return groups


def with_configs(words: list[str], known: Mapping[str, Any] | None, without: Collection[str] = ()) -> list[str]:
    """The command line, with each --config replaced by the flags in its file that are not given later or beside it.

    `known` has the flags that there are, with any dataclass fields. Files do not set the flags in `without`.
    """
    from_files: dict[str, list[str]] = {}
    for _, (first, *paths) in (group for group in by_flag(words) if group[0] == "config"):
        if not (paths := [*filter(None, [first.partition("=")[2]]), *paths]):
            raise UserError("--config needs the name of a file.")
        for path in map(Path, paths):
            from_files |= _flags_in(path, known)
    beside = [(name, own) for name, own in by_flag(words) if name != "config"]
    kept = [(name, own) for name, own in from_files.items() if name not in dict(beside) and flag(name) not in without]
    return [word for _, own in kept + beside for word in own]


def _flags_in(path: Path, known: Mapping[str, Any] | None) -> dict[str, list[str]]:
    values, flags = _read(path), {}
    if "format_version" in values and isinstance(values.get("args"), dict):
        if GIVEN in values["args"].values():
            raise UserError(f"The run of {path} was given its environment in Python, so no command can repeat it.")
        implied = {name: value for name, value in implied_flags(values).items() if not known or name in known}
        left_out = {*LOCATION, *CONSENT, *(DERIVED if values.get("budget_unit") == "update" else ())}
        values = {name: decoded(value) for name, value in (values["args"] | implied).items() if name not in left_out}
    for key, value in values.items():
        name = str(key).strip().lstrip("-").replace("-", "_")
        if name.startswith("no_") and name not in (known or ()) and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name in ("config", "env", "eval_env") and value is None:
            continue
        if known and name not in (takes := set(known) - {"config", "env", "eval_env"}):
            hint = near_match(name, takes) or " Its keys are the flags of --help, with no sections around them."
            raise UserError(f"{path} has {key}, which is no flag of this script.{hint}")
        if value is None and known and known[name] and known[name].default is not None:
            raise UserError(f"{path} gives {key} no value. Give it one, or leave it out for the default.")
        if name in flags:
            raise UserError(f"{path} gives {flag(name)} twice.")
        flags[name] = list(words_for(name, encoded(value, f"{key} of {path}")))
    return flags


def words_for(name: str, value: Any) -> Iterator[str]:
    def word(entry: Any) -> str:
        return json.dumps(entry) if isinstance(entry, dict | list) else str(entry)

    if isinstance(value, list) and not (value and all(isinstance(entry, dict) for entry in value)):
        yield from (flag(name), *map(word, value))
    elif value is not None:
        yield f"{flag(name)}={word(value)}"


def _read(path: Path) -> dict[Any, Any]:
    readers: dict[str, Any] = {
        ".toml": lambda data: tomllib.loads(data.decode("utf-8-sig")),
        ".json": lambda data: json.loads(data, object_pairs_hook=_without_repeats),
        **dict.fromkeys((".yaml", ".yml"), _read_yaml),
    }
    if path.suffix.lower() not in readers:
        raise UserError(f"--config takes a file that ends in .toml, .yaml or .json, not {path}.")
    try:
        values = readers[path.suffix.lower()](path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeDecodeError, ReaderError) as error:
        raise UserError(f"{path} is not in UTF-8. Save it in that encoding.") from error
    except (ValueError, YAMLError) as error:
        raise UserError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    if not (values and isinstance(values, dict)):
        raise UserError(f"{path} holds no flags. It needs keys with their values, such as total-timesteps.")
    return values


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    keys = [key for key, _ in pairs]
    for key in (key for key in keys if keys.count(key) > 1):
        raise ValueError(f"it gives {key} twice.")
    return dict(pairs)


def _read_yaml(data: bytes) -> Any:
    """As YAML 1.2, where NO and 9:30 are text, and 010 is ten."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _CoreSchema
    try:
        return reader.load(data)
    except DuplicateKeyError as error:  # its own text says how to turn the check off
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem}") from error


class _CoreSchema(SafeConstructor):
    """YAML 1.2 has no dates."""


_CoreSchema.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
