"""--upload-model: what goes to the Hugging Face Hub, and what stays."""

import io
import re
from pathlib import Path
from typing import Any

import torch

from solorl.flags.args import Args, to_stored
from solorl.flags.privacy import PRIVATE, shareable
from solorl.flags.ranges import flag
from solorl.flags.stored import CONSENT
from solorl.models.card import model_card
from solorl.models.evaluation import Evaluation
from solorl.models.hub import failure_named, hub_for
from solorl.models.model import fingerprint
from solorl.models.reading import load
from solorl.spaces.spaces import Spaces
from solorl.system.errors import UserError, command_line


def check_can_publish(args: Args) -> None:
    """Before any training is spent."""
    if not args.save_model:
        raise UserError("--upload-model needs the model that --no-save-model leaves out.")
    if not hub_for("--upload-model").get_token():
        raise UserError("--upload-model needs a Hugging Face token that can write. Set HF_TOKEN, or run: hf auth login")


def publish(
    run_dir: Path, args: Args, run_id: str, policy: Any, evaluation: Evaluation | None, video: Path | None
) -> str:
    """In one commit, to a repository that is this run's alone. Gives its address, pinned to that commit."""
    hub, model, defaults = hub_for("--upload-model"), load(run_dir / "model.pt", "model"), to_stored(type(args)())
    model["args"] |= {name: defaults[name] for name in PRIVATE}
    model |= {part: shareable(model[part], args.share_env_kwargs) for part in ("args", "env")}
    model["fingerprint"] = fingerprint(policy, Spaces.from_stored(model["spaces"]).blank_obs(1))
    torch.save(model, weights := io.BytesIO())
    files: dict[str, bytes | Path] = {"model.pt": weights.getvalue()}
    extras = {"script.py": run_dir / "script.py", "replay.mp4": video}
    files |= {name: path for name, path in extras.items() if path and path.exists()}
    if evaluation:
        files["eval.json"] = evaluation.to_json().encode()
    # A public repository is another one, so it neither shows the history of private uploads nor receives one.
    tag = run_id[:6] if args.hf_public else run_id[6:12]
    words = model["args"]["env_id"].rpartition(":")[2], args.exp_name or model["algorithm"], f"seed{args.seed}", tag
    name = "-".join(re.sub(r"[^A-Za-z0-9]+", "-", word)[:28].strip("-") or "x" for word in words)
    again = command_line("--resume", run_dir, *(flag(name) for name in CONSENT if getattr(args, name)))
    with failure_named("The model was not uploaded", f"The run is whole. To try again, run its script with {again}"):
        api = hub.HfApi()
        repo_id = f"{args.hf_entity or api.whoami()['name']}/{name}"
        files["README.md"] = model_card(repo_id, model, defaults, evaluation, "replay.mp4" in files).encode()
        api.create_repo(repo_id, private=not args.hf_public, exist_ok=True)
        if not (args.hf_public or api.repo_info(repo_id).private):
            raise PermissionError(f"{repo_id} has been made public, and this upload has no --hf-public")
        additions = [hub.CommitOperationAdd(path, contents) for path, contents in files.items()]
        message = f"Upload the model of {args.budget_unit} {model['step']}"
        return f"hf://{repo_id}@{api.create_commit(repo_id, additions, commit_message=message).oid}"
