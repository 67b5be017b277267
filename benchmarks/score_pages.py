"""The manual's tables and pictures of results/scores.jsonl. docs/generate.py puts them in its pages."""

import math
from pathlib import Path
from statistics import fmean

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from score_results import Score, is_current, read_scores
from score_tasks import SEEDS, TABLES, TASKS, ZOO, Task

from solorl.tools.figures import COLOURS, STYLE

HEADER = "| Script | Task | Budget | Mean | By seed | Floor | Published |\n|---|---|--:|--:|---|--:|---|\n"
SHARES = {"is_success": "success", "win": "wins", "loss": "losses"}
PANELS_IN_A_ROW = 3


def scores_of(task: Task) -> list[Score]:
    scores = read_scores()
    return [scores[task.name, seed] for seed in SEEDS if (task.name, seed) in scores]


def rounded(score: float) -> str:
    return f"{score:,.{0 if abs(score) >= 50 else 1 if abs(score) > 1 else 2}f}"


def title(task: Task) -> str:
    return task.env_id.rpartition(":")[2].removeprefix("mpe2.")


def row(task: Task, scores: list[Score]) -> str:
    mean = fmean(score.mean for score in scores)
    keys = [key for key in SHARES if all(key in score.infos for score in scores)]
    shares = ", ".join(f"{fmean(score.infos[key] for score in scores):.1%} {SHARES[key]}" for key in keys)
    is_missed = task.floor is not None and mean < task.floor
    cells = [
        task.script.upper() if task.script.startswith(ZOO) else f"`{task.script}`",
        title(task) + " †" * task.is_held_out,
        EngFormatter(sep="")(task.budget),
        f"**{rounded(mean)}**" + f" ({shares})" * bool(shares),
        " / ".join(rounded(score.mean) + "°" * (not is_current(task.script, score)) for score in scores),
        "" if task.floor is None else f"{task.floor:,}" + ", **missed**" * is_missed,
        task.published,
    ]
    return f"| {' | '.join(cells)} |\n"


def table(name: str) -> str:
    """A task that has no score yet has no row."""
    return HEADER + "".join(row(task, scores) for task in TABLES[name] if (scores := scores_of(task)))


def tasks_with_curves(scripts: list[str]) -> list[Task]:
    return [task for task in TASKS if task.script in scripts and any(score.curve for score in scores_of(task))]


def draw_curves(scripts: list[str], path: Path) -> None:
    tasks = tasks_with_curves(scripts)
    titles = [*dict.fromkeys(map(title, tasks))]
    columns, rows = min(len(titles), PANELS_IN_A_ROW), math.ceil(len(titles) / PANELS_IN_A_ROW)
    with mpl.rc_context(STYLE):
        figure = Figure((3 * columns, 2.2 * rows + 0.3), layout="constrained")
        panels = {name: figure.add_subplot(rows, columns, i, title=name) for i, name in enumerate(titles, 1)}
        lines = {}
        for task in tasks:
            panel, colour = panels[title(task)], COLOURS[scripts.index(task.script)]
            for curve in (np.array(score.curve, float) for score in scores_of(task) if score.curve):
                steps, known = (np.arange(len(curve)) + 0.5) * task.budget / len(curve), np.isfinite(curve)
                (lines[task.script],) = panel.plot(steps[known], curve[known], color=colour, linewidth=1)
            panel.set(xlabel="Updates" if task.has_data else "Steps", ylabel="Return")
            panel.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
        figure.savefig(path, dpi=90, metadata={"Software": None})
