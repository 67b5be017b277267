"""Writing config.json, model.pt and checkpoint.pt."""

import json
from pathlib import Path
from typing import Any

from solorl.system.files import replacing

FORMAT_VERSION = 3  # a new one comes with a step in migrations.py


def save(path: Path, kind: str, contents: dict[str, Any]) -> None:
    contents = {"format_version": FORMAT_VERSION, "kind": kind, **contents}
    with replacing(path) as file:
        if kind == "config":
            file.write(json.dumps(contents, indent=2).encode() + b"\n")
        else:
            import torch  # not for a config, which is all that the tools read

            torch.save(contents, file)
