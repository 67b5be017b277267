"""Resolve the environment that a dataset names. Like a model file, a dataset must not name code to run."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from solorl.args import ITS_OWN, NO_ENV, flag
from solorl.envs.make import EnvConfig
from solorl.envs.wrappers import load_wrappers
from solorl.errors import UserError, command_line, note
from solorl.seeding import Stream, derive_seed

RECORDED_WITH = "solorl_flags"  # metadata key, for environments that have no gymnasium spec


def task_flags(config: EnvConfig) -> str:
    """Return the flags that make this environment, or "" if it was given in Python."""
    stored, words = config.to_stored(), ["--env-id", config.env_id]
    for name in ("env_kwargs", "reset_options", "max_episode_steps"):
        words += [flag(name), json.dumps(stored[name])] if stored[name] else []
    words += ["--env-wrapper", *config.env_wrapper] if config.env_wrapper else []
    return command_line(*words) if config.given is None else ""


def config_for(recorded: Any, asked: EnvConfig) -> EnvConfig:
    """If `asked` is the dataset's own environment, add the dataset's settings. Explicit flags override them."""
    metadata, spec = recorded.storage.metadata, recorded._eval_env_spec or recorded.env_spec  # it has no public name
    if (flags := metadata.get(RECORDED_WITH)) and asked.env_id != NO_ENV and flags != task_flags(asked):
        note(f"Note: to evaluate in the dataset's own environment, give these flags, if you trust them: {flags}")
    if asked.env_id == ITS_OWN:
        asked = replace(asked, env_id=_safe_id(spec, asked) if spec else NO_ENV)
    if not _is_named(spec, asked):
        return asked
    if not (has_wrappers := _has_its_wrappers(spec, asked)):
        note(f"Warning: the dataset was recorded with other wrappers: {_wrapper_flags(spec) or 'none'}")
    registered = asked.registered()
    kwargs = {k: v for k, v in spec.kwargs.items() if k != "render_mode" and v != registered.kwargs.get(k, ...)}
    limit = spec.max_episode_steps if spec.max_episode_steps != registered.max_episode_steps else None
    own = replace(asked, env_kwargs=kwargs, max_episode_steps=limit)
    config = replace(own, env_kwargs=kwargs | asked.env_kwargs, max_episode_steps=asked.max_episode_steps or limit)
    low, high = (metadata.get(f"ref_{end}_score") for end in ("min", "max"))
    has_references = has_wrappers and config == own and None not in (low, high) and low != high
    return replace(config, reference_returns=(float(low), float(high))) if has_references else config


def warn_of_other_task(recorded: Any, config: EnvConfig) -> None:
    """Warn if the dataset is from another task, since its rewards would share a replay buffer with this one's."""
    if (flags := recorded.storage.metadata.get(RECORDED_WITH)) and task_flags(config) not in ("", flags):
        note(f"Warning: the dataset was recorded with {flags}, which is not this run's environment.")
    if not (spec := recorded.env_spec) or config.given is not None:
        return
    theirs, ours = ({k: v for k, v in own.kwargs.items() if k != "render_mode"} for own in (spec, config.spec()))
    is_same = json.dumps(theirs, sort_keys=True) == json.dumps(ours, sort_keys=True, default=str)
    if not (is_same and _is_named(spec, config) and _has_its_wrappers(spec, config)):
        task = " ".join(filter(None, [spec.id, json.dumps(theirs) * bool(theirs), _wrapper_flags(spec)]))
        note(f"Warning: the dataset was recorded in {task}, which is not this run's environment.")


def refuse_evaluation_episodes(recorded: Any, seed: int) -> None:
    """Refuse a dataset recorded with the evaluation seeds: the policy would be scored on its training episodes."""
    first = recorded.storage.get_episode_metadata(recorded.episode_indices[:1].tolist())
    if any(episode.get("seed") == derive_seed(seed, Stream.EVALUATION, 0) for episode in first):
        raise UserError(f"The dataset contains the evaluation episodes of --seed {seed}. Choose another --seed.")


def _is_named(spec: EnvSpec | None, config: EnvConfig) -> bool:
    """Whether `config` names `spec`. Only gymnasium's ids count, since envpool and JAX arguments can name programs."""
    is_named = spec and config.given is None and config.env_id.rpartition(":")[2] == spec.id
    return bool(is_named) and config.registered().id in gym.registry


def _has_its_wrappers(spec: EnvSpec, config: EnvConfig) -> bool:
    recorded = [(wrapper.name, wrapper.kwargs or {}) for wrapper in spec.additional_wrappers]
    ours = load_wrappers(config.env_wrapper)
    return len(ours) == len(recorded) and all(
        name == wrapper.__name__ and given.items() <= kwargs.items()
        for (name, kwargs), (wrapper, given) in zip(recorded, ours, strict=True)
    )


def _safe_id(spec: EnvSpec, asked: EnvConfig) -> str:
    """Return the id if it is registered here with the same entry point. Code named by the data is never run."""
    with suppress(UserError):
        if re.fullmatch(r"[\w/-]+-v\d+", spec.id) and not (spec.additional_wrappers and not asked.env_wrapper):
            config = replace(asked, env_id=spec.id)
            if _is_named(spec, config) and spec.entry_point in (None, config.registered().entry_point):
                return spec.id
    module = str(spec.entry_point or "MODULE").partition(":")[0]
    env_id = spec.id if module.startswith("gymnasium.") else f"{module}:{spec.id}"
    raise UserError(
        "This dataset's environment is built by code that runs only if you name it. If you trust it, add "
        f"{command_line('--env-id', env_id)} {_wrapper_flags(spec)}".rstrip()
        + ". Any part before a colon in the id must be the module that registers it. "
        f"Or pass --env-id {NO_ENV} to train without evaluation."
    )


def _wrapper_flags(spec: EnvSpec) -> str:
    words = [
        word for w in spec.additional_wrappers for word in (w.entry_point, *[json.dumps(w.kwargs)] * bool(w.kwargs))
    ]
    return command_line("--env-wrapper", *words) if words else ""
