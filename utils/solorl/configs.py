"""Expands --config files into command-line arguments."""

import json
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.reader import ReaderError

from solorl.args import CONSENT, DERIVED, GIVEN, LOCATION, flag
from solorl.errors import UserError, near_match, note
from solorl.formats import decoded, encoded, load
from solorl.migrations import implied_flags
from solorl.zoo import flags_of_recipe, is_zoo_file

TASKS = "tasks"


class Recipient(NamedTuple):
    """The script that a file's flags are for."""

    flags: Mapping[str, Any] | None
    """Its flags by name, each with its dataclass field if available. None if the flags are unknown."""
    sb3: str = ""
    """Its algorithm's name in Stable-Baselines3."""
    env_id: str = ""
    """Its default environment, used if the command line names none."""


def by_flag(words: list[str]) -> list[tuple[str, list[str]]]:
    """Group a command line by flag, as pairs of the `Args` field's name and the flag's words."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if re.match("--?[a-zA-Z]", word) or not groups:
            groups.append((word.partition("=")[0].lstrip("-").replace("-", "_").removeprefix("no_"), []))
        groups[-1][1].append(word)
    return groups


def with_configs(words: list[str], recipient: Recipient, without: Collection[str] = ()) -> list[str]:
    """The command line, with each --config replaced by the flags in its file.

    Later files override earlier ones, and the command line overrides them all. Files never set the flags in `without`.
    """
    files: list[tuple[Path, dict[Any, Any]]] = []
    for _, (first, *paths) in (group for group in by_flag(words) if group[0] == "config"):
        if not (paths := [*filter(None, [first.partition("=")[2]]), *paths]):
            raise UserError("--config needs the name of a file.")
        files += [(path, _read(path)) for path in map(Path, paths)]
    beside = [(name, own) for name, own in by_flag(words) if name != "config"]
    general = [
        {} if is_zoo_file(values) else _flags_in(path, {k: v for k, v in values.items() if k != TASKS}, recipient.flags)
        for path, values in files
    ]
    named = [
        flags["env_id"] for flags in (*(() if "--env-id" in without else general), dict(beside)) if "env_id" in flags
    ]
    env_id = _value_in(named[-1]) if named else recipient.env_id
    if (
        (resumed := dict(beside).get("resume"))
        and (config := Path(_value_in(resumed), "config.json")).is_file()
        and files
    ):
        env_id = load(config, "config")["args"]["env_id"]
    from_files: dict[str, list[str]] = {}
    given = {name: _value_in(own) for name, own in beside}
    for (path, values), flags in zip(files, general, strict=True):
        if not env_id and (TASKS in values or is_zoo_file(values)):
            raise UserError(f"{path} has settings for each task, so this command needs exactly one environment.")
        if is_zoo_file(values):
            own = flags_of_recipe(path, values, env_id, recipient.sb3, recipient.flags or (), given)
        else:
            own = _settings_for(env_id, path, values[TASKS]) if TASKS in values else {}
        from_files |= flags | _flags_in(path, own, recipient.flags)
    kept = [(name, own) for name, own in from_files.items() if name not in dict(beside) and flag(name) not in without]
    return [word for _, own in kept + beside for word in own]


def _value_in(words: list[str]) -> str:
    return words[1] if len(words) > 1 else words[0].partition("=")[2]


def _settings_for(env_id: str, path: Path, tasks: Any) -> dict[Any, Any]:
    if not (isinstance(tasks, dict) and all(isinstance(own, dict | None) for own in tasks.values())):
        raise UserError(f"In {path}, {TASKS} needs each environment's id as a key, with its flags under it.")
    for name in (name for name in (env_id, env_id.rpartition(":")[2]) if name in tasks):
        return tasks[name] or {}
    note(f"Note: {path} has nothing under {TASKS} for {env_id}.{near_match(env_id, map(str, tasks))}")
    return {}


def _flags_in(path: Path, values: dict[Any, Any], known: Mapping[str, Any] | None) -> dict[str, list[str]]:
    flags = {}
    if "format_version" in values and isinstance(values.get("args"), dict):
        if GIVEN in values["args"].values():
            raise UserError(f"The run in {path} was given its environment in Python, so a command cannot repeat it.")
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
            hint = (
                near_match(name, takes) or f" The keys must be flags listed by --help, and the only section is {TASKS}."
            )
            raise UserError(f"{path} has {key}, which is not a flag of this script.{hint}")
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
    """Parse as YAML 1.2, where NO and 9:30 are strings, and 010 is ten."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _CoreSchema
    try:
        return reader.load(data)
    except DuplicateKeyError as error:  # its message would suggest turning the check off
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem}") from error


class _CoreSchema(SafeConstructor):
    """YAML 1.2 has no dates."""


_CoreSchema.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
