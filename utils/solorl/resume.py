"""Starting from a stored run: --resume continues it, and --init-from takes its policy."""

import dataclasses
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from solorl.args import ADJUSTABLE, BUDGET_FLAGS, CONSENT, GIVEN, LOCATION, AnyArgs, Args, flag, given_names
from solorl.budget import OVER
from solorl.envs.make import settle_env_id
from solorl.errors import UserError, command_line, note
from solorl.evaluator import EarlyStopping
from solorl.formats import from_stored, load, to_stored
from solorl.migrations import gives_values, is_stored_as, load_state
from solorl.model import matches_fingerprint, read_model
from solorl.nn.normalize import Normalizer
from solorl.provenance import Code, version_of
from solorl.seeding import seed_globals, set_random_state
from solorl.spaces import Spaces

NETWORK_FLAGS = {
    *("hidden_size", "num_layers", "num_blocks", "image_features"),
    *("norm_first_layer", "activation", "norm_reward"),
}
# With other values of these flags, the weights would load and act as before, but then train incorrectly.
BUILT_INTO_WEIGHTS = {"norm_obs", "v_min", "v_max", "n_atoms"}
REWARDS = "reward_normalizer."


def folder_to_resume(args: Args) -> Path | None:
    if args.resume is not None:
        folder = Path(args.resume)
        if not (folder / "config.json").is_file():
            raise UserError(f"--resume takes a run's folder, the one with its config.json, and {folder} is not one.")
        return folder
    if args.auto_resume and args.run_dir and (Path(args.run_dir) / "config.json").is_file():
        return Path(args.run_dir)
    return None


def _stored_args(args: AnyArgs, folder: Path, stored: dict[str, Any]) -> AnyArgs:
    """The stored arguments of the run in `folder`. Those that are never reused from a stored run come from `args`."""
    for name in ("env", "eval_env"):
        if (was_given := stored.get(name) == GIVEN) != (getattr(args, name) is not None):
            how = f"train(Args(resume={str(folder)!r}, {name}=...))"
            raise UserError(
                f"This run's {name} was given in Python. Give it again: {how}"
                if was_given
                else f"This run has no {name} from Python, and resuming cannot change that. Leave {name} out."
            )
    result = from_stored(type(args), stored | {name: getattr(args, name) for name in (*LOCATION, *CONSENT)})
    vars(result).update({name: getattr(args, name) for name in stored if stored[name] == GIVEN})
    return result


def load_run(folder: Path, args: Args, code: Code) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the config and checkpoint of the run in `folder`, and fill `args` in place with that run's values."""
    config = load(folder / "config.json", "config")
    changed = not code.is_version(version_of(config))
    is_other = code.hashes()["script_sha256"] != config["script_sha256"] and code.name != config["algorithm"]
    if is_other and code.path != (folder / "script.py").resolve():
        command = command_line("python", folder / "script.py", "--resume", folder)
        raise UserError(
            f"{folder} is a run of {config['algorithm']}.py, not {code.name}.py. Resume it with that script, or with: "
            f"{command}"
        )
    _adopt_stored_args(args, folder, config)
    saved, budget_before = _load_checkpoint(folder), config["args"]["total_timesteps"]
    if args.total_timesteps < min(budget_before, saved.get("step", 0)):
        raise UserError(
            f"{folder} has taken {saved['step']:,} {args.budget_unit}s, so its budget cannot shrink to "
            f"{args.total_timesteps:,}. Give at least that many, or start a new run."
        )
    if args.total_timesteps != budget_before:
        note(
            f"Note: the budget changes from {budget_before:,} to {args.total_timesteps:,} {args.budget_unit}s. "
            "Schedules are recomputed for it."
        )
    if (
        changed
        and saved
        and (saved["step"] >= args.total_timesteps or EarlyStopping(args, saved["ending"]).reason())
        and set(saved["phases"].values()) <= {OVER}
    ):
        raise UserError(
            f"{folder} has spent its budget, and the script has changed since, so its results stay as they are. "
            f"Raise {BUDGET_FLAGS[args.budget_unit]} to train it further with the new code."
        )
    if changed:
        note("Note: the script has changed since this run last trained. It resumes with the new code.")
    return config, saved


def _load_checkpoint(folder: Path) -> dict[str, Any]:
    """Load the checkpoint. Returns {} if no progress was saved, so that the run starts from scratch."""
    if (folder / "checkpoint.pt").exists():
        saved = load(folder / "checkpoint.pt", "checkpoint")
        return saved if saved["step"] or any(saved["phases"].values()) else {}
    if (folder / "model.pt").exists() or (folder / "eval.json").exists():
        raise UserError(
            f"{folder} has lost its checkpoint.pt, and starting over would overwrite its results. A new run can start "
            "from its model, with --init-from."
        )
    return {}


def _adopt_stored_args(args: Args, folder: Path, config: dict[str, Any]) -> None:
    stored = _stored_args(args, folder, config["args"])
    if "env_id" in given_names(args):
        settle_env_id(args, stored.env_backend)
    given, before, asked = given_names(args), to_stored(stored), to_stored(args)
    for name in sorted(given & before.keys() - ADJUSTABLE - LOCATION):
        if asked[name] != before[name] and not is_stored_as(config, getattr(args, name), before[name]):
            raise UserError(
                f"This run has {flag(name)} {before[name]}, and resuming cannot change it to {asked[name]}. "
                "Leave the flag out, or start a new run."
            )
    for field in dataclasses.fields(args):
        if field.name not in given:
            setattr(args, field.name, getattr(stored, field.name))
    args.__post_init__()


def require_same_task(checkpoint: dict[str, Any], spaces: Spaces) -> None:
    if (trained_on := Spaces.from_stored(checkpoint["spaces"])) != spaces:
        raise UserError(f"This run trained with {trained_on}, but the environment now has {spaces}. Start a new run.")


def restore_randomness(checkpoint: dict[str, Any], rank: int, processes: int, seed: int) -> None:
    """Restore the global generators. If the number of processes has changed, seed them with `seed` instead."""
    if len(states := checkpoint["random"]) == processes:
        set_random_state(states[rank])
    else:
        seed_globals(seed)


def fit_args_to_model(args: Any) -> None:
    """For --init-from: copy the model's network flags into `args`, unless the user has set them."""
    theirs = (model := read_model(args.init_from))["args"]
    if not gives_values(model):  # only Q-values depend on the units of rewards
        theirs.pop("norm_reward", None)
    if (bounds := theirs.get("action_bounds")) and not args.action_bounds and args.budget_unit == "step":
        args.action_bounds = bounds
        note(f"Note: this run has --action-bounds {bounds[0]:g} {bounds[1]:g}, as {args.init_from} does.")
    for name in sorted((NETWORK_FLAGS - given_names(args) | BUILT_INTO_WEIGHTS) & vars(args).keys() & theirs.keys()):
        ours, value = getattr(args, name), theirs[name]
        if ours == value or {type(ours), type(value)} not in ({type(ours)}, {int, float}):
            continue
        words = flag("no_" * (not value) + name) if isinstance(value, bool) else f"{flag(name)} {value}"
        if name in BUILT_INTO_WEIGHTS and ours != getattr(type(args), name, ours):
            raise UserError(f"The weights of {args.init_from} are valid only with {words}. Leave that flag out.")
        setattr(args, name, value)
        note(f"Note: this run has {words}, as {args.init_from} does.")
    args.__post_init__()


def start_from(path: str, policy: nn.Module, others: Iterable[object], spaces: Spaces) -> None:
    """Load the --init-from weights into `policy`, and into each module of the same class among `others`.

    Those are its target network, population or opponents.
    """
    model = read_model(path)
    if (trained_on := Spaces.from_stored(model["spaces"])) != spaces:
        raise UserError(f"--init-from {path} needs {trained_on}, but this environment has {spaces}.")
    # Reward statistics are never loaded. Observation statistics are, where they fit this run (see `inherit`).
    fresh = {name: deepcopy(part) for name, part in policy.named_modules() if isinstance(part, Normalizer)}
    advice = f"It was trained by {model['algorithm']}.py: use a script and flags that give the same network."
    try:
        # A script may hold the standard deviation and the bounds itself, or in an ActionDistribution.
        own = {name.removeprefix("distribution."): name for name in policy.state_dict()}
        given = {own.get(k.removeprefix("distribution."), k): v for k, v in model["policy"].items() if REWARDS not in k}
        load_state(policy, given | {k: v for k, v in policy.state_dict().items() if REWARDS in k})
    except RuntimeError as error:
        raise UserError(f"The weights of {path} do not fit this policy. {advice}") from error
    if not matches_fingerprint(deepcopy(policy).cpu().eval(), model["fingerprint"]):
        raise UserError(f"With the weights of {path}, this policy gives other outputs than it did. {advice}")
    weights = policy.state_dict()
    if ignored := sum(int(std.isinf().sum()) for name, std in weights.items() if name.endswith("normalizer.std")):
        note(
            f"Warning: {ignored:,} of the observation's numbers never varied in the data of {path}, so their weights "
            "are untrained. If they vary in this run, the policy's behaviour may change at once."
        )
    with torch.no_grad():
        for other in nn.ModuleList(other for other in others if isinstance(other, nn.Module)).modules():
            if isinstance(other, type(policy)):
                for name, tensor in other.state_dict().items():
                    tensor.copy_(weights[name])
                for name, part in fresh.items():
                    cast(Normalizer, other.get_submodule(name)).inherit(part)
