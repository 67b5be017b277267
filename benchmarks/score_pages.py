"""The manual's tables and pictures of results/scores.jsonl. docs/generate.py puts them in its pages."""

import math
from pathlib import Path
from statistics import median

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from score_results import Score, Scores, current, normalized, read_scores, stored
from score_tasks import TABLES, TASKS, Task, peer_of

from solorl.tools.figures import COLOURS, STYLE

PANELS_IN_A_ROW = 4


def scores_of(task: Task) -> list[Score]:
    return stored(task, read_scores())


def rounded(score: float) -> str:
    return f"{score:,.{0 if abs(score) >= 50 else 1 if abs(score) > 1 else 2}f}"


def row(task: Task, scores: Scores, has_peer: bool) -> list[str]:
    results = normalized(task, scores)
    cells = [
        f"`{task.script}`",
        task.problem.title + " †" * task.problem.is_held_out,
        EngFormatter(sep="")(task.budget),
    ]
    cells += [f"**{min(results):.2f}**", f"{median(results):.2f}"]
    if has_peer:
        cells.append(" / ".join(f"{result:.2f}" for result in normalized(peer_of(task), scores)))
    returns = (rounded(score.mean) + "°" * (score not in current(task, scores)) for score in stored(task, scores))
    return [*cells, " / ".join(returns)]


def table(name: str) -> str:
    """A task that has no score has no row."""
    scores, has_peer = read_scores(), name == "Main scripts"
    header = ["Script", "Task", "Budget", "Worst", "Median", *["SB3"] * has_peer, "Returns, by seed"]
    rows = [header, ["---", "---", *["--:"] * (len(header) - 3), "---"]]
    rows += [row(task, scores, has_peer) for task in TABLES[name] if stored(task, scores)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def tasks_with_curves(scripts: list[str]) -> list[Task]:
    return [task for task in TASKS if task.script in scripts and any(score.curve for score in scores_of(task))]


def draw_curves(scripts: list[str], path: Path) -> None:
    tasks = tasks_with_curves(scripts)
    titles = [*dict.fromkeys(task.problem.title for task in tasks)]
    columns, rows = min(len(titles), PANELS_IN_A_ROW), math.ceil(len(titles) / PANELS_IN_A_ROW)
    with mpl.rc_context(STYLE):
        figure = Figure((3 * columns, 2.2 * rows + 0.3), layout="constrained")
        panels = {name: figure.add_subplot(rows, columns, i, title=name) for i, name in enumerate(titles, 1)}
        lines = {}
        for task in tasks:
            panel, colour = panels[task.problem.title], COLOURS[scripts.index(task.script)]
            for curve in (np.array(score.curve, float) for score in scores_of(task) if score.curve):
                steps, known = (np.arange(len(curve)) + 0.5) * task.budget / len(curve), np.isfinite(curve)
                (lines[task.script],) = panel.plot(steps[known], curve[known], color=colour, linewidth=1)
            panel.set(xlabel="Updates" if task.skilled else "Steps", ylabel="Return")
            panel.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
        figure.savefig(path, dpi=90, metadata={"Software": None})
