"""The Hugging Face Hub: download a model, or upload one with its model card."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from solorl.args import CONSENT, DERIVED, GIVEN, NO_ENV, Args, flag
from solorl.budget import fit_to_budget
from solorl.configs import words_for
from solorl.errors import UserError, command_line, import_extra
from solorl.evaluation import Evaluation
from solorl.formats import load, to_stored
from solorl.model import fingerprint
from solorl.privacy import PRIVATE, WITHHELD, shareable
from solorl.spaces import Spaces

TAGS = ["reinforcement-learning", "deep-reinforcement-learning"]


def hub_for(needed_by: str) -> Any:
    return import_extra("huggingface_hub", "hub", needed_by)


def download(address: str) -> Path:
    """Download only the model file, into the Hub's cache."""
    if not (found := re.fullmatch(r"hf:[/\\]+([\w.-]+)[/\\]([\w.-]+)(?:@(\w[\w./\\-]*?))?[/\\]?", address)):
        raise UserError(f"A model on the Hub is hf://OWNER/NAME or hf://OWNER/NAME@REVISION, not {address}.")
    api, repo_id = hub_for("hf://").HfApi(), f"{found[1]}/{found[2]}"
    revision = found[3] and found[3].replace("\\", "/")
    with failure_named(f"Cannot download {address}", "Check its name. For a private model, run: hf auth login"):
        return Path(api.hf_hub_download(repo_id, "model.pt", revision=revision))


@contextmanager
def failure_named(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from the Hub, its HTTP client or the file system
        cause = error.__cause__ or error  # the client reports a refused request as a connection error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        why = f"the Hub answered {status}" if status else " ".join(str(cause).split()).rstrip(".")
        raise UserError(f"{what}: {why}. {advice}") from error


def check_can_publish(args: Args) -> None:
    """Called before training, so that a run does not fail only at its end."""
    if not args.save_model:
        raise UserError("--upload-model needs a saved model. Remove --no-save-model.")
    if not hub_for("--upload-model").get_token():
        raise UserError("--upload-model needs a Hugging Face write token. Set HF_TOKEN, or run: hf auth login")


def publish(
    run_dir: Path, args: Args, run_id: str, policy: Any, evaluation: Evaluation | None, video: Path | None
) -> str:
    """Upload in one commit, to a repository for this run only. Returns its address, pinned to that commit."""
    hub, model, defaults = hub_for("--upload-model"), load(run_dir / "model.pt", "model"), _defaults_for(args)
    model["args"] |= {name: defaults[name] for name in PRIVATE}
    model |= {part: shareable(model[part], args.share_env_kwargs) for part in ("args", "env")}
    model["fingerprint"] = fingerprint(policy, Spaces.from_stored(model["spaces"]).blank_obs(1))
    torch.save(model, weights := io.BytesIO())
    files: dict[str, bytes | Path] = {"model.pt": weights.getvalue()}
    extras = {"script.py": run_dir / "script.py", "replay.mp4": video}
    files |= {name: path for name, path in extras.items() if path and path.exists()}
    if evaluation:
        files["eval.json"] = evaluation.to_json().encode()
    # Public and private uploads go to different repositories, so that a public one never exposes private history.
    tag = run_id[:6] if args.hf_public else run_id[6:12]
    words = model["args"]["env_id"].rpartition(":")[2], args.exp_name or model["algorithm"], f"seed{args.seed}", tag
    name = "-".join(re.sub(r"[^A-Za-z0-9]+", "-", word)[:28].strip("-") or "x" for word in words)
    again = command_line("--resume", run_dir, *(flag(name) for name in CONSENT if getattr(args, name)))
    with failure_named("The model was not uploaded", f"The run is saved. To try again, run its script with {again}"):
        api = hub.HfApi()
        repo_id = f"{args.hf_entity or api.whoami()['name']}/{name}"
        files["README.md"] = model_card(repo_id, model, defaults, evaluation, "replay.mp4" in files).encode()
        api.create_repo(repo_id, private=not args.hf_public, exist_ok=True)
        if not (args.hf_public or api.repo_info(repo_id).private):
            raise PermissionError(f"{repo_id} has been made public, but --hf-public was not given")
        additions = [hub.CommitOperationAdd(path, contents) for path, contents in files.items()]
        message = f"Upload the model of {args.budget_unit} {model['step']}"
        return f"hf://{repo_id}@{api.create_commit(repo_id, additions, commit_message=message).oid}"


def model_card(
    repo_id: str, model: dict[str, Any], defaults: dict[str, Any], evaluation: Evaluation | None, has_video: bool
) -> str:
    """`model` is the version that is uploaded. All user-supplied text goes in code blocks."""
    data = hub_for("--upload-model").ModelCardData(library_name="solorl", pipeline_tag=TAGS[0], tags=TAGS)
    parts = [f"---\n{data.to_yaml()}\n---", "# A policy trained with solorl"]
    unit = "updates" if "total_updates" in model["args"] else "steps"
    summary = f"{model['algorithm']}.py, after {model['step']:,} {unit}\n{evaluation or 'It has not been evaluated.'}"
    parts += [_block(summary), *["`replay.mp4` shows its first evaluation episode."] * has_video]
    fetch = [command_line("hf", "download", repo_id, "script.py", "--local-dir", ".")] * model["is_copy"]
    if fetch:
        parts.append("An edited script trained it. The commands below execute `script.py`, so read that first.")
    if GIVEN in model["args"].values():
        parts.append("Its environment was given in Python and is not included. Name yours with `--env-id`.")
    if WITHHELD in repr([model["args"], model["env"]]):
        parts.append(f"Text in its environment's arguments was withheld. Give your own for each `{WITHHELD}`.")
    episodes = len(evaluation.returns) if evaluation else 10
    parts += ["## Replay", _block("\n".join([*fetch, _replay(repo_id, model, episodes)]), "bash")]
    parts += ["## Retrain", _block("\n".join([*fetch, _retrain(model, defaults)]), "bash")]
    return "\n\n".join(
        [*parts, "Files named in the flags are not included, and their paths are cut to the file name.\n"]
    )


def _replay(repo_id: str, model: dict[str, Any], episodes: int) -> str:
    env, words = model["env"], ["python", "-m", "evals", "--model-path", f"hf://{repo_id}"]
    words += ["--eval-episodes", str(episodes), *["--script", "script.py"] * model["is_copy"]]
    for name in ("env_kwargs", "reset_options"):
        words += words_for(name, env[name]) if WITHHELD in repr(env[name]) else ()
    words += ["--env-id", "ID" if env["given"] or env["env_id"] == NO_ENV else env["env_id"]]
    return command_line(*words, *words_for("env_wrapper", env["env_wrapper"] or None))


def _defaults_for(args: Args) -> dict[str, Any]:
    """Return each flag's default, given this run's budget."""
    budget = (defaults := type(args)()).total_timesteps
    defaults.total_timesteps = args.total_timesteps
    fit_to_budget(defaults)
    return to_stored(defaults) | {"total_timesteps": budget}


def _retrain(model: dict[str, Any], defaults: dict[str, Any]) -> str:
    left_out = {"env", "eval_env", *(DERIVED if "total_updates" in model["args"] else ())}
    flags = {name: value for name, value in model["args"].items() if name in defaults.keys() - left_out}
    changed = {name: value for name, value in flags.items() if name == "env_id" or value != defaults[name]}
    program = ["script.py"] if model["is_copy"] else ["-m", f"algos.{model['algorithm']}"]
    return command_line("python", *program, *(word for name in changed for word in words_for(name, changed[name])))


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
