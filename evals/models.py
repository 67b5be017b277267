"""Load a model file and evaluate its policy."""

import itertools
import json
import os
import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from evals.scripts import import_script, shipped_script
from solorl.args import NO_ENV, ResetOptions, flag, words_of
from solorl.envs.check import note_evaluation
from solorl.envs.lookup import accepted_kwargs, name_of
from solorl.envs.make import EnvConfig
from solorl.errors import UserError, command_line, note
from solorl.evaluation import ORIGIN, Arena, Evaluation, with_origin
from solorl.formats import decoded, from_stored
from solorl.integrations.minari_recording import recording
from solorl.integrations.video import prepare_to_film, require_frames
from solorl.migrations import load_state
from solorl.model import matches_fingerprint, model_file, read_model
from solorl.privacy import completed, require_values
from solorl.schema import schema_of
from solorl.seeding import ForkedRng, Stream, generators_kept
from solorl.spaces import Spaces

UNKNOWN_ORIGIN: dict[str, Any] = {
    "algorithm": "policy",
    "args": {"env_id": NO_ENV, "seed": 1, "log_info": ()},
    "env": EnvConfig(NO_ENV).to_stored(),
    "spaces": None,
    "longest_episode": 0,
    "is_own": True,
}


def load_policy(path: str | Path, *, script: str | Path | None = None) -> Any:
    """Load the `Policy` from a model file or run folder, on the CPU.

    If an edited copy of a script trained the model, pass that file as `script`.
    """
    return _build_policy(read_model(path), model_file(path), script)


def _build_policy(model: dict[str, Any], path: Path, script: str | Path | None) -> Any:
    advice = "Pass the script that trained it with --script, which executes that file."
    run_dir = path.parent.parent if path.parent.name == "models" else path.parent
    if (kept := run_dir / "script.py").exists():
        advice += f" The run kept a copy: {command_line('--script', kept)}"
    module = import_script(Path(script)) if script else shipped_script(model["algorithm"])
    if module is None:
        raise UserError(f"{path} comes from {model['algorithm']}.py, which is not one of solorl's scripts. {advice}")
    mismatch = f"{script or 'algos/' + model['algorithm'] + '.py'} is not the code that trained {path}"
    with torch.random.fork_rng(devices=[]):  # building the network draws random initial weights
        try:
            policy = module.Policy(Spaces.from_stored(model["spaces"]), from_stored(module.Args, model["args"])).eval()
            load_state(policy, model["policy"])
        except (RuntimeError, IndexError) as error:
            raise UserError(f"{mismatch}: the weights do not fit its network. {advice}") from error
        if not matches_fingerprint(policy, model["fingerprint"]):
            raise UserError(f"{mismatch}: it gives other outputs for the same observations. {advice}")
    if model["is_copy"] and not script:
        note(
            f"Note: an edited copy trained {path}. solorl's original script gives the same outputs, but may sample "
            "actions differently. Pass --script to use the copy."
        )
    return with_origin(policy, model, is_own=False)


@generators_kept()
def evaluate(
    path: Any,
    *,
    eval_episodes: int = 10,
    seed: int | None = None,
    script: str | Path | None = None,
    env_id: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    reset_options: ResetOptions | None = None,
    env_wrapper: Sequence[str] | None = None,
    log_info: Sequence[str] | None = None,
    max_episode_steps: int | None = None,
    sticky_actions: float | None = None,
    capture_video: bool = False,
    stochastic: bool | None = None,
    epsilon: float = 0.0,
    env: Any = None,
    opponent: str | None = None,
    save_dataset: str | None = None,
    simulations: int | None = None,
) -> Evaluation:
    """Evaluate a model file or run folder, and return an `Evaluation`.

    The keyword arguments are the flags of `python -m evals` and of the family modules, such as `evals.ppo_eval`. `path`
    can also be `result.policy`, the result of `load` or `load_policy`, or a function from an observation to an action.
    `env` replaces the model's environment: pass an environment or a function that makes one.
    """
    if eval_episodes < 1:
        raise UserError(f"--eval-episodes must be at least 1, not {eval_episodes}.")
    if capture_video:
        prepare_to_film()
    is_file = isinstance(path, str | os.PathLike)
    policy = load_policy(path, script=script) if is_file else _policy_in_memory(path, stochastic)
    if not hasattr(policy, ORIGIN) and env is None and env_id is None:
        raise UserError("This policy has no stored environment. Give env or env_id.")
    model = getattr(policy, ORIGIN, UNKNOWN_ORIGIN)
    if epsilon and not (model["spaces"] and model["spaces"]["action_kind"].endswith("discrete")):
        raise UserError("--epsilon works only for single-agent models with discrete actions. Leave it out.")

    if simulations is not None:
        if simulations < 0 or not hasattr(policy, "simulations"):
            raise UserError("--simulations must be at least 0, and works only for models that use tree search.")
        policy.simulations = simulations

    overrides: dict[str, Any] = {
        "env_id": env_id,
        "env_kwargs": env_kwargs,
        "reset_options": reset_options,
        "max_episode_steps": max_episode_steps,
        "env_wrapper": env_wrapper,
        "sticky_actions": sticky_actions,
        "opponent": opponent,
    }
    env_config = _env_config_of(model, overrides, env, model["is_own"])
    note_evaluation(env_config.env_id)
    if capture_video:
        require_frames(env_config)
    if model["spaces"]:
        _require_spaces(model, env_config)
    env_config.require_playable(policy)

    seed = model["args"]["seed"] if seed is None else seed
    video = _unused_video_path(model_file(path).parent if is_file else Path()) if capture_video else None
    keys = words_of(model["args"]["log_info"] if log_info is None else log_info)
    with (
        recording(save_dataset, env_config, model["algorithm"]) if save_dataset is not None else nullcontext() as record
    ):
        stream = Stream.RECORDING if record else Stream.EVALUATION
        arena = Arena(env_config, seed, stream, keys, model["longest_episode"])
        with arena.opened(policy, bool(video), record):
            outcomes = [arena.play(policy, k, stochastic, epsilon, None if k else video) for k in range(eval_episodes)]
        result = arena.summary(model["algorithm"], outcomes)
    if video:
        note(f"Video: {video}")
    return result


def _policy_in_memory(given: Any, stochastic: bool | None) -> Any:
    """Copy a network, so that one that is still training keeps its device and its train/eval mode."""
    policy = given if callable(given) else getattr(given, "policy", None)
    if isinstance(policy, torch.nn.Module) and hasattr(policy, "act"):
        return deepcopy(policy).cpu().eval()
    if isinstance(policy, torch.nn.Module) or not callable(policy):
        raise UserError(
            "evaluate takes a path, a solorl policy or a function from an observation to an action, not a "
            f"{type(given).__name__}."
        )
    if stochastic:
        raise UserError("--stochastic does not apply to a plain function. Sample actions inside the function.")
    return policy


def _require_spaces(model: dict[str, Any], env_config: EnvConfig) -> None:
    with ForkedRng(0), closing(env_config.make()) as made:
        if (found := schema_of(made).spaces) != (trained := Spaces.from_stored(model["spaces"])):
            raise UserError(
                f"The model needs {trained}, but {env_config.env_id} has {found}. It was trained on "
                f"{model['args']['env_id']}: check --env-id, --env-kwargs and --env-wrapper."
            )


def make_env(
    path: str | Path,
    *,
    render: bool = False,
    env_id: str | None = None,
    env_wrapper: Sequence[str] | None = None,
    env: Any = None,
    env_kwargs: dict[str, Any] | None = None,
    reset_options: ResetOptions | None = None,
) -> gym.Env:
    """Make the model's environment, with the preprocessing that its policy expects.

    With `render=True`, its render mode is `rgb_array`. The other arguments are as for `evaluate`.
    """
    overrides = {"env_id": env_id, "env_kwargs": env_kwargs, "reset_options": reset_options, "env_wrapper": env_wrapper}
    return _env_config_of(read_model(path), overrides, env).make(render)


def _env_config_of(model: dict[str, Any], flags: dict[str, Any], env: Any, is_own: bool = False) -> EnvConfig:
    trained, overrides = model["env"], {name: value for name, value in flags.items() if value is not None}
    args = model["args"]
    is_held_out = any(args.get(name) for name in ("eval_env", "eval_env_id", "eval_env_kwargs"))
    if "env_wrapper" in overrides:
        overrides["env_wrapper"] = words_of(overrides["env_wrapper"])
    if "sticky_actions" in overrides.keys() - trained.keys():
        raise UserError("--sticky-actions is for the models of the Atari scripts. Leave it out.")
    if "opponent" in overrides.keys() - trained.keys():
        raise UserError("--opponent is for the models of turn-based games. Leave it out.")
    if env is not None:
        trained = trained | {"env_kwargs": accepted_kwargs(env, trained["env_kwargs"]) if trained.get("given") else {}}
        overrides = {"env_id": name_of(env)} | overrides
    elif trained["env_id"] == NO_ENV and "env_id" not in overrides:
        raise UserError("This model was trained on a dataset and has no environment. Name one with --env-id.")
    elif trained.get("given") and "env_id" not in overrides:
        raise UserError(
            f"This model's environment, {trained['env_id']}, was given in Python, so it is not stored. Pass it again, "
            "as in evals.evaluate(path, env=...), or name one with --env-id."
        )
    elif overrides.get("env_id") == args["env_id"] != trained["env_id"]:  # the training one, not the held-out one
        trained = trained | {"env_kwargs": args["env_kwargs"]}
    elif is_held_out and overrides.get("env_id", trained["env_id"]) == trained["env_id"]:
        kwargs = f", with {decoded(trained['env_kwargs'])}" if trained["env_kwargs"] else ""
        if "env_kwargs" not in overrides:
            note(
                f"Note: this is the run's held-out environment{kwargs}. "
                "Use --env-id and --env-kwargs to choose another."
            )
    env_config = EnvConfig.from_stored(trained)
    overrides = {name: completed(getattr(env_config, name), value) for name, value in overrides.items()}
    env_config = replace(env_config, **overrides, given=env)
    require_values(env_config.to_stored())
    if env_config.reference_returns and env_config.to_stored() != model["env"]:
        env_config = replace(env_config, reference_returns=())
    stored = {name: trained[name] for name in ("env_kwargs", "reset_options", "max_episode_steps") if trained[name]}
    if trained.get("sticky_actions") is not None:
        stored["sticky_actions"] = trained["sticky_actions"]
    if overrides.keys() & {"env_id", "env_kwargs"}:
        for name in sorted(stored.keys() - overrides.keys()):
            note(f"Note: {command_line(flag(name), json.dumps(stored[name]))} carries over from the run.")
    names_code = "env_wrapper" not in overrides and env_config.env_wrapper
    if not is_own and (names_code or ("env_id" not in overrides and env_config.id_runs_code(sys.modules))):
        raise UserError(
            "This model's environment is built by code that runs only if you name it again. If you trust it, add: "
            + command_line(*env_config.flags_that_run_code())
        )
    if tuple(env_config.env_wrapper) != tuple(trained["env_wrapper"]):
        note(f"Note: the model was trained with other wrappers: {command_line(*trained['env_wrapper']) or 'none'}")
    return env_config


def _unused_video_path(folder: Path) -> Path:
    names = (folder / "videos" / f"eval-{number}.mp4" for number in itertools.count(1))
    return next(name for name in names if not name.exists())
