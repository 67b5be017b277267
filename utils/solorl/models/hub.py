"""Fetching a model from the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from solorl.system.errors import UserError, import_extra


def hub_for(needed_by: str) -> Any:
    return import_extra("huggingface_hub", "hub", needed_by)


def download(address: str) -> Path:
    """The model file alone, in the Hub's cache."""
    if not (found := re.fullmatch(r"hf:[/\\]+([\w.-]+)[/\\]([\w.-]+)(?:@(\w[\w./\\-]*?))?[/\\]?", address)):
        raise UserError(f"A model on the Hub is hf://OWNER/NAME or hf://OWNER/NAME@REVISION, not {address}.")
    api, repo_id = hub_for("hf://").HfApi(), f"{found[1]}/{found[2]}"
    revision = found[3] and found[3].replace("\\", "/")
    with failure_named(f"Cannot download {address}", "Check its name. A private one needs: hf auth login"):
        return Path(api.hf_hub_download(repo_id, "model.pt", revision=revision))


@contextmanager
def failure_named(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's own, its HTTP client's or the file system's
        cause = error.__cause__ or error  # the client reports a refusal as a bad connection
        status = getattr(getattr(cause, "response", None), "status_code", None)
        why = f"the Hub answered {status}" if status else " ".join(str(cause).split()).rstrip(".")
        raise UserError(f"{what}: {why}. {advice}") from error
