"""results/scores.jsonl, which has a line for each finished run of scores.py."""

import ast
import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path

from score_tasks import ZOO

from solorl.system.files import write_bytes

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results/scores.jsonl"


@dataclass
class Score:
    task: str
    seed: int
    mean: float
    """Of the closing evaluation's returns."""
    infos: dict[str, float] = field(default_factory=dict)
    """Its means of is_success and the like."""
    curve: list[float | None] = field(default_factory=list)
    """The mean return in each twentieth of the budget: of training, or of evaluations if it learns from data."""
    code: str = ""
    """What `code_of` gave when it ran."""
    seconds: int | None = None
    """How long it took on whichever machine ran it, as a guide for sizing budgets."""


@cache
def code_of(script: str) -> str:
    """Changes with a script's code, and not with its comments, docstrings or help."""
    if script.startswith(ZOO):
        return f"rl_zoo3 {version('rl_zoo3')}"
    tree = ast.parse((ROOT / f"algos/{script}.py").read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    # Python 3.12 chooses other quotes around f-strings than 3.11 does.
    return hashlib.sha256(ast.unparse(tree).replace('"', "'").encode()).hexdigest()[:8]


def is_current(script: str, score: Score | None) -> bool:
    return score is not None and (script.startswith(ZOO) or score.code == code_of(script))


def read_scores(path: Path = RESULTS) -> dict[tuple[str, int], Score]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return {(score.task, score.seed): score for score in (Score(**json.loads(line)) for line in lines)}


def add_score(score: Score, path: Path = RESULTS) -> None:
    scores = read_scores(path) | {(score.task, score.seed): score}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, "".join(json.dumps(asdict(scores[key])) + "\n" for key in sorted(scores)).encode())
