"""A published model's README."""

import re
from typing import Any

from solorl.flags.args import GIVEN, NO_ENV
from solorl.flags.config import words_for
from solorl.flags.offline import DERIVED
from solorl.flags.privacy import WITHHELD
from solorl.models.evaluation import Evaluation
from solorl.system.errors import command_line

FRONT_MATTER = """---
library_name: solorl
pipeline_tag: reinforcement-learning
tags:
- reinforcement-learning
- deep-reinforcement-learning
---"""


def model_card(
    repo_id: str, model: dict[str, Any], defaults: dict[str, Any], evaluation: Evaluation | None, has_video: bool
) -> str:
    """`model` is as it is uploaded. Whatever a user has named stands in a code block."""
    parts = [FRONT_MATTER, "# A policy trained with solorl"]
    unit = "updates" if "total_updates" in model["args"] else "steps"
    summary = f"{model['algorithm']}.py, after {model['step']:,} {unit}\n{evaluation or 'It has not been evaluated.'}"
    parts += [_block(summary), *["`replay.mp4` shows its first evaluation episode."] * has_video]
    fetch = [command_line("hf", "download", repo_id, "script.py", "--local-dir", ".")] * model["is_copy"]
    if fetch:
        parts.append("An edited script trained it. These commands run `script.py`, so read that first.")
    if GIVEN in model["args"].values():
        parts.append("Its environment was given in Python, and is not here. Name yours with `--env-id`.")
    if WITHHELD in repr([model["args"], model["env"]]):
        parts.append(f"Text in its environment's arguments is not here. Give your own for each `{WITHHELD}`.")
    episodes = len(evaluation.returns) if evaluation else 10
    parts += ["## Replay", _block("\n".join([*fetch, _replay(repo_id, model, episodes)]), "bash")]
    parts += ["## Retrain", _block("\n".join([*fetch, _retrain(model, defaults)]), "bash")]
    return "\n\n".join([*parts, "Files that the flags name are not here, and their folders are left out.\n"])


def _replay(repo_id: str, model: dict[str, Any], episodes: int) -> str:
    env, words = model["env"], ["python", "-m", "evals", "--model-path", f"hf://{repo_id}"]
    words += ["--eval-episodes", str(episodes), *["--script", "script.py"] * model["is_copy"]]
    for name in ("env_kwargs", "reset_options"):
        words += words_for(name, env[name]) if WITHHELD in repr(env[name]) else ()
    words += ["--env-id", "ID" if env["given"] or env["env_id"] == NO_ENV else env["env_id"]]
    return command_line(*words, *words_for("env_wrapper", env["env_wrapper"] or None))


def _retrain(model: dict[str, Any], defaults: dict[str, Any]) -> str:
    left_out = {"env", "eval_env", *(DERIVED if "total_updates" in model["args"] else ())}
    flags = {name: value for name, value in model["args"].items() if name in defaults.keys() - left_out}
    changed = {name: value for name, value in flags.items() if name == "env_id" or value != defaults[name]}
    program = ["script.py"] if model["is_copy"] else ["-m", f"algos.{model['algorithm']}"]
    return command_line("python", *program, *(word for name in changed for word in words_for(name, changed[name])))


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
