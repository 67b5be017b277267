"""results/scores.jsonl, which has a line for each finished run of scores.py, and what its returns amount to."""

import ast
import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from statistics import median

from score_tasks import MAIN_SCRIPTS, PEER, PEER_TASKS, TASKS, Problem, Task

from solorl.system import write_bytes

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results/scores.jsonl"


@dataclass
class Score:
    task: str
    seed: int
    mean: float
    """Of the final evaluation's returns."""
    curve: list[float | None] = field(default_factory=list)
    """The mean return in each twentieth of the budget: of training, or of evaluations if it learns from data."""
    code: str = ""
    """What `code_of` gave when it ran."""
    seconds: int | None = None
    """How long it took on whichever machine ran it, as a guide for sizing budgets."""
    warnings: list[str] | None = None
    """Those that the run ended with, if they were recorded."""


Scores = dict[tuple[str, int], Score]


@cache
def code_of(script: str) -> str:
    """Changes with the code of a script and of the package, tools apart, and not with comments, docstrings or help."""
    if script.startswith(PEER):
        return ""
    package = sorted(path for path in (ROOT / "utils/solorl").rglob("*.py") if path.parent.name != "tools")
    return hashlib.sha256("".join(map(_code_in, [ROOT / f"algos/{script}.py", *package])).encode()).hexdigest()[:8]


@cache
def _code_in(path: Path) -> str:
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return re.sub("[\"'\\\\]", "", ast.unparse(tree))  # Python's versions quote f-strings differently


def random_key(problem: Problem) -> tuple[str, int]:
    return f"random {problem.title}", 0


def stored(task: Task, scores: Scores) -> list[Score]:
    """Those of its seeds that have run, on any code."""
    return [scores[task.name, seed] for seed in task.seeds if (task.name, seed) in scores]


def current(task: Task, scores: Scores) -> list[Score]:
    """Those that have run on today's code."""
    return [score for score in stored(task, scores) if score.code == code_of(task.script)]


def normalized(task: Task, scores: Scores) -> list[float]:
    """Each stored seed's return, on a scale where random play is 0 and the best known is 1."""
    if not (own := stored(task, scores)):
        return []
    rivals = (stored(other, scores) for other in TASKS + PEER_TASKS if other.problem == task.problem)
    medians = [median(score.mean for score in runs) for runs in (own, *rivals) if runs]
    best = max(medians if task.problem.best is None else [task.problem.best, *medians])
    random = scores[random_key(task.problem)].mean
    return [(score.mean - random) / (best - random) if best > random else 0.0 for score in own]


def has_learned(task: Task, results: list[float]) -> bool:
    return min(results) >= 0.8 if task.script in MAIN_SCRIPTS else median(results) >= 0.8 and min(results) >= 0.5


def read_scores(path: Path = RESULTS) -> Scores:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return {(score.task, score.seed): score for score in (Score(**json.loads(line)) for line in lines)}


def add_score(score: Score, path: Path = RESULTS) -> None:
    scores = read_scores(path) | {(score.task, score.seed): score}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, "".join(json.dumps(asdict(scores[key])) + "\n" for key in sorted(scores)).encode())
