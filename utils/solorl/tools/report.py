"""solorl report: curves, final scores and comparisons from run folders."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import tyro

from solorl.errors import UserError, import_extra, note, rounded
from solorl.system import write_bytes
from solorl.tools.metric import MetricFlags, ScoreRanges, given_ranges, latest_value
from solorl.tools.pages import Document
from solorl.tools.presentation import Presentation, PresentationFlags
from solorl.tools.records import NEARLY_ALL, Record, grouped, load_records

if TYPE_CHECKING:
    from solorl.tools.estimates import Estimate

ENOUGH_SEEDS = 5
FEWEST_POINTS = 5  # evaluations needed to draw a curve
MOST_PAIRS = 28  # all pairs of eight variants
SOMETIMES_WRITTEN = ("scores.*", "iqm.*", "improvement.*")
Scores = dict[str, dict[str, np.ndarray]]  # by variant, then by environment


@dataclass(kw_only=True)
class Flags(PresentationFlags, MetricFlags):
    """Plot and compare the runs of solorl, CleanRL and Stable-Baselines3.

    Runs are grouped into variants by script and by the flags that differ. The report has learning curves, final scores,
    interquartile means and probabilities of improvement.
    """

    dirs: tyro.conf.Positional[tuple[Path, ...]]
    """folders to search for runs, at any depth"""
    out: Path
    """the folder for report.html, report.md, the figures (PNG, SVG, PDF) and the tables (CSV, LaTeX)"""
    score: Literal["auto", "eval", "train"] = "auto"
    """what curves and scores are based on: evaluations or training episodes;
    eval scores a run by its final evaluation, and train by its mean return over the last tenth of its steps;
    auto is eval if every finished run has at least 5 evaluations, or if any uses a held-out environment;
    a finished run without a final evaluation makes it train"""
    score_ranges: ScoreRanges = ()
    """ENV_ID LOW HIGH for every environment: the scores normalised to 0 and 1; defaults to its worst and best run"""
    env_id: str | None = None
    """the environment of any Stable-Baselines3 runs whose path does not name one"""


def main(flags: Flags) -> int:
    for module in ("matplotlib", "scipy"):
        import_extra(module, "report", "solorl report")
    if not flags.dirs:
        raise UserError("Name at least one folder of runs, as in: solorl report runs --out report")
    if (metric := flags.metric or "") and flags.score != "auto":
        raise UserError("--metric already chooses what to score by, so leave --score out.")
    notes: list[str] = []
    records = load_records(flags.dirs, flags.env_id, notes, metric)
    ranges = given_ranges(flags.score_ranges, sorted({record.env_id for record in records if record.is_finished}))
    records = (shown := Presentation(flags, records)).records
    finished = [record for record in records if record.is_finished]
    notes += [f"{r.folder} is unfinished, at step {r.steps:,}, and has no score." for r in records if not r.is_finished]
    ranges = {shown.titles.get(env_id, env_id): ends for env_id, ends in ranges.items()}
    use_eval = not metric and _goes_by_evaluations(flags.score, finished)

    def score_of(record: Record) -> float:
        return _score(record, use_eval, metric)

    basis = f"its mean {metric or 'training return'} over its last tenth of steps"
    if use_eval or metric.startswith("eval/"):
        basis = f"its last {metric}" if metric else "the mean of its final evaluation"

    variants, document = shown.variants, Document("Comparison of runs")
    cells = shown.cells(lambda record: record.is_finished)
    scores: Scores = {}
    for (env_id, variant), runs in cells.items():
        scores.setdefault(variant, {})[env_id] = np.array([score_of(record) for record in runs])
    warnings = _warnings(cells) + ([] if metric else [*_disagreements(cells, use_eval, flags.minimize)])
    document.paragraph(
        f"Runs: {len(records)}. Variants: {len(variants)}. Environments: {len({r.env_id for r in records})}."
    )
    if warnings:
        document.bullets(warnings)
    _add_curves(document, shown, metric, use_eval)
    if finished:
        _add_scores(document, cells, scores, basis, flags.minimize)
        document.latex("scores", _scores_side_by_side(scores, shown))
        scores = dict(sorted(scores.items(), key=lambda item: variants.index(item[0])))
        _add_aggregates(document, scores, ranges, shown, flags.minimize)
    if troubled := [record for record in records if record.warnings]:
        document.heading("Runs with warnings")
        document.bullets([f"{record.folder}: {' '.join(record.warnings)}" for record in troubled])
    if notes:
        document.heading("Notes")
        document.bullets(notes)
    each_run = [
        {"Environment": r.env_id, "Variant": r.variant, "Seed": r.seed, "Steps": r.steps, "Resumes": r.resumes}
        | {"Seconds": r.points[-1, 1], "Score": score_of(r) if r.is_finished else None, "Folder": str(r.folder)}
        | {"Warnings": " ".join(r.warnings)}
        for r in records
    ]
    document.data("runs", each_run)
    _write(flags.out, document.finished())
    for text in (*warnings, *notes):
        note(f"Note: {text}")
    print(f"Report: {flags.out / 'report.html'}")
    return 0


def _goes_by_evaluations(asked: str, finished: list[Record]) -> bool:
    if lacking := [record.folder for record in finished if record.evaluation is None]:
        if asked == "eval":
            raise UserError(f"{lacking[0]} has no eval.json, which --score eval needs. Use --score train.")
        return False
    has_curves = bool(finished) and all(len(record.evaluations) >= FEWEST_POINTS for record in finished)
    return asked == "eval" or (asked == "auto" and (has_curves or any(record.is_held_out for record in finished)))


def _score(record: Record, use_eval: bool, metric: str = "") -> float:
    if use_eval and record.evaluation is not None:
        return record.evaluation
    return latest_value(metric, record.points, record.steps)


def _disagreements(cells: dict[tuple[str, str], list[Record]], use_eval: bool, minimize: bool) -> Iterator[str]:
    """Warn where evaluations and training episodes rank two variants in opposite orders."""
    means = {
        key: [fmean(_score(run, by_eval) for run in runs) for by_eval in (use_eval, not use_eval)]
        for key, runs in cells.items()
        if all(run.evaluation is not None for run in runs)
    }
    used, other = ("evaluations", "training episodes")[:: 1 if use_eval else -1]
    said = set()
    ranked = sorted(means.items(), key=lambda item: item[1][0], reverse=not minimize)
    for ((env_id, x), ours), ((same, y), theirs) in itertools.combinations(ranked, 2):
        if env_id == same and env_id not in said and (ours[0] - theirs[0]) * (ours[1] - theirs[1]) < 0:
            said.add(env_id)
            yield (
                f"On {env_id}, the measures disagree. This report uses {used}, where {x} is ahead of {y}. By "
                f"{other} it is behind, with {rounded(ours[1])} against {rounded(theirs[1])}: see --score "
                f"{'train' if use_eval else 'eval'}."
            )


def _warnings(cells: dict[tuple[str, str], list[Record]]) -> list[str]:
    warnings = []
    if (fewest := min(map(len, cells.values()), default=ENOUGH_SEEDS)) < ENOUGH_SEEDS:
        warnings.append(
            f"There are too few seeds to conclude: as few as {fewest} for a variant on an environment. Below "
            f"{ENOUGH_SEEDS}, bootstrap intervals are too narrow to trust, and 10 is better."
        )
    for (env_id, variant), runs in cells.items():
        if count := sum(bool(run.warnings) for run in runs):
            warnings.append(f"On {env_id}, {count} of {len(runs)} runs of {variant} ended with a warning.")
    for env_id, runs in grouped(itertools.chain(*cells.values()), lambda record: record.env_id).items():
        if (least := min(run.steps for run in runs)) < NEARLY_ALL * (most := max(run.steps for run in runs)):
            warnings.append(f"On {env_id}, final scores come after unequal training: from {least:,} to {most:,} steps.")
    return warnings


def _add_curves(document: Document, shown: Presentation, metric: str, use_eval: bool) -> None:
    from solorl.tools.estimates import mean_at_points, mean_curve
    from solorl.tools.figures import Curves, draw_curves

    document.heading("Learning curves")
    measure = "Evaluations" if use_eval else f"{metric or 'The returns of training episodes'}, averaged within bins"
    if smoothing := shown.flags.smoothing:
        measure += f", and smoothed by a centred moving average over {100 * smoothing:g}% of each curve"
    document.paragraph(
        f"{measure}. "
        "A line is the mean over seeds, over the range that they all cover, "
        "and its band is a 95% bootstrap interval. Unfinished runs are drawn only where a variant has no finished one. "
        "Time counts from each run's first event, without the gaps between resumes. "
        "It is comparable only on similar machines."
    )
    rows: list[dict[str, Any]] = []
    for column, axis in enumerate(("steps", "seconds")):
        curves: Curves = {}
        for (env_id, variant), runs in shown.cells().items():
            drawn = [run.evaluations if use_eval else run.points for run in [r for r in runs if r.is_finished] or runs]
            if not (drawn := [points for points in drawn if len(points)]):
                continue
            x, curve = (mean_at_points if use_eval else mean_curve)(
                [(points[:, column], points[:, 2]) for points in drawn], smoothing
            )
            curves.setdefault(env_id, {})[variant] = x, curve
            for point in zip(x, *(part if part is not None else [None] * len(x) for part in curve), strict=True):
                names = ("Environment", "Variant", "Axis", "X", "Mean", "Low", "High")
                rows.append(dict(zip(names, (env_id, variant, axis, *point), strict=True)))
        picture = draw_curves(
            curves, shown.layout, bool(column), metric or f"{'Evaluation' if use_eval else 'Training'} return"
        )
        document.figure(f"curves-{axis}", f"{'The metric' if metric else 'Return'} against {axis}", picture)
    document.data("curves", rows)


def _columns(name: str, estimate: "Estimate") -> dict[str, Any]:
    return dict(zip((name, "95% low", "95% high"), (x if x is None else float(x) for x in estimate), strict=True))


def _add_scores(
    document: Document, cells: dict[tuple[str, str], list[Record]], scores: Scores, basis: str, minimize: bool
) -> None:
    from solorl.tools.estimates import mean_score

    document.heading("Final scores")
    better = ", and lower is better" if minimize else ""
    document.paragraph(
        f"A run's score is {basis}{better}. The interval is Student's t interval for the mean over seeds."
    )
    rows = [
        {"Environment": env_id, "Variant": variant, "Seeds": len(runs), "Steps": min(run.steps for run in runs)}
        | _columns("Mean", mean_score(own := scores[variant][env_id]))
        | dict(zip(("Worst", "Best"), sorted([float(own.min()), float(own.max())], reverse=minimize), strict=True))
        for (env_id, variant), runs in cells.items()
    ]
    document.table("scores", rows)


def _scores_side_by_side(scores: Scores, shown: Presentation) -> list[dict[str, Any]]:
    """Build a paper-style table: one column per variant, with each mean and the half-width of its interval."""
    from solorl.tools.estimates import mean_score

    counts_differ = len({len(own) for by_env in scores.values() for own in by_env.values()}) > 1

    def cell(own: np.ndarray | None) -> list[Any] | None:
        if own is None:
            return None
        mean, _, high = mean_score(own)
        return [float(mean), *([] if high is None else [float(high - mean)]), len(own) * counts_differ]

    columns = [variant for variant in shown.variants if variant in scores]
    return [
        {"(Seeds)" * counts_differ: env_id} | {name: cell(scores[name].get(env_id)) for name in columns}
        for env_id in shown.env_ids
    ]


def _add_aggregates(
    document: Document, scores: Scores, ranges: dict[str, tuple[float, float]], shown: Presentation, minimize: bool
) -> None:
    from solorl.tools.estimates import interquartile_mean
    from solorl.tools.figures import draw_intervals

    env_ids = [env_id for env_id in shown.env_ids if any(env_id in own for own in scores.values())]
    basis = (
        "the ranges that were given"
        if ranges
        else "the worst and the best run here, so they change with the runs included"
    )
    if not ranges:
        pooled = {env_id: np.concatenate([own.get(env_id, []) for own in scores.values()]) for env_id in env_ids}
        ranges = {env_id: (values.min(), values.max()) for env_id, values in pooled.items()}
        if tied := [env_id for env_id, (low, high) in ranges.items() if low == high]:
            document.paragraph(f"All runs tie on {', '.join(tied)}, which is left out of any comparison below.")
        if not (env_ids := [env_id for env_id in env_ids if env_id not in tied]):
            return
        scores = {name: {key: own[key] for key in own if key in env_ids} for name, own in scores.items()}
    if minimize:  # 1 is always the best
        ranges = {env_id: (high, low) for env_id, (low, high) in ranges.items()}
    listed = "; ".join(f"{env_id}: {ranges[env_id][0]:,.6g} to {ranges[env_id][1]:,.6g}" for env_id in env_ids)
    document.heading("Across environments")
    document.paragraph(
        f"Scores are normalised to run from 0 to 1 over {basis} ({listed}). The interquartile mean is the mean of the "
        "middle half of a variant's runs, pooled over environments. Intervals are 95% percentile intervals from a "
        "bootstrap over seeds, stratified by environment (Agarwal et al., 2021)."
    )
    means = {}
    for variant, own in scores.items():
        if missing := [env_id for env_id in env_ids if env_id not in own]:
            document.paragraph(f"{variant} has no interquartile mean, as it has no score on {', '.join(missing)}.")
            continue
        means[variant] = interquartile_mean([_normalised(own[env_id], *ranges[env_id]) for env_id in env_ids])
        if len({len(values) for values in own.values()}) > 1:
            document.paragraph(f"{variant} has more seeds on some environments, and those weigh more.")
    if means:
        rows = {variant: (variant, mean) for variant, mean in means.items()}
        document.figure(
            "iqm", "Interquartile means", draw_intervals(rows, shown.layout, "Interquartile mean of normalised scores")
        )
        document.table(
            "iqm", [{"Variant": name} | _columns("Interquartile mean", mean) for name, mean in means.items()]
        )
    sign = -1 if minimize else 1
    gains = {variant: {env_id: sign * values for env_id, values in own.items()} for variant, own in scores.items()}
    _add_comparisons(document, gains, shown)


def _normalised(scores: np.ndarray, low: float, high: float) -> np.ndarray:
    return (scores - low) / (high - low)


def _add_comparisons(document: Document, scores: Scores, shown: Presentation) -> None:
    from solorl.tools.estimates import probability_of_improvement
    from solorl.tools.figures import draw_intervals

    pairs = [(x, y) for y, x in itertools.combinations(scores, 2) if scores[x].keys() & scores[y].keys()]
    if not pairs:
        return
    document.heading("Does one variant beat another?")
    document.paragraph(
        "The probability that a run of X scores better than a run of Y, on an environment drawn at random from those "
        "that both have. A tie counts as half, and scores are not normalised. The intervals are 95% score intervals "
        "(Newcombe, 2006), not corrected for multiple comparisons: "
        "among many pairs, expect about one in twenty to mislead."
    )
    if len(pairs) > MOST_PAIRS:
        pairs = [(x, y) for x, y in pairs if y == pairs[0][1]]
        document.paragraph(f"With so many variants, each is compared only with {pairs[0][1]}.")
    rows, drawn = [], {}
    for x, y in pairs:
        shared = sorted(scores[x].keys() & scores[y].keys())
        ours, theirs = ([scores[variant][env_id] for env_id in shared] for variant in (x, y))
        chance = probability_of_improvement(ours, theirs)
        if chance.value < 0.5:  # the likelier winner goes first
            x, y, chance = y, x, probability_of_improvement(theirs, ours)
        if min(map(len, ours + theirs)) < ENOUGH_SEEDS:
            verdict = "too few seeds"
        else:
            verdict = "X is better" if chance.low > 0.5 else "no clear difference"
        rows.append({"X": x, "Y": y, "Environments": len(shared)} | _columns("P(X > Y)", chance) | {"Verdict": verdict})
        drawn[f"{x}  >  {y}"] = (x, chance)
    label = "Probability" + " (too few seeds to conclude)" * any(row["Verdict"] == "too few seeds" for row in rows)
    document.figure("improvement", "Probabilities of improvement", draw_intervals(drawn, shown.layout, label, 0.5))
    document.table("improvement", rows)


def _write(out: Path, contents: dict[str, bytes]) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        is_a_report = (out / "report.html").exists() and (out / "runs.csv").exists()
        if not is_a_report and (taken := [name for name in contents if (out / name).exists()]):
            raise UserError(f"{out} holds a {taken[0]} that is not from a report. Choose another --out.")
        for path in (path for pattern in SOMETIMES_WRITTEN for path in out.glob(pattern) if is_a_report):
            if path.suffix in (".csv", ".png", ".svg", ".pdf", ".tex"):
                path.unlink()  # a stale file would look like part of this report
        for name, data in contents.items():
            write_bytes(out / name, data)
    except OSError as error:
        raise UserError(f"Cannot write in {out}: {error.strerror}. Choose another --out.") from error
