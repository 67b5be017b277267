"""Find the runs of solorl, CleanRL and Stable-Baselines3, and group them into variants."""

import json
import multiprocessing
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, repeat
from pathlib import Path
from typing import Any

import numpy as np

from solorl.args import ADJUSTABLE, BUDGET, GIVEN, LOCATION
from solorl.errors import UserError
from solorl.events import EVALUATION, PATTERN, RETURN, read_events, tags_in
from solorl.formats import load
from solorl.provenance import version_of
from solorl.system import usable_cores
from solorl.tools.metric import not_logged, stops_early

NEARLY_ALL = 0.9  # other libraries log nothing at their very last step
# Flags that do not define a separate variant.
INCIDENTAL = (ADJUSTABLE - BUDGET) | LOCATION | {"seed", "env_id", "exp_name"}
TASK_FLAGS = (
    "env_kwargs",
    "reset_options",
    "env_wrapper",
    "max_episode_steps",
    "action_bounds",
    "sticky_actions",
    "dataset",
    "opponent",
    "eval_env_id",
    "eval_env_kwargs",
    "eval_env",
)
BYTES_WORTH_WORKERS = 50e6
WANDB_FILES = r"/wandb/[^/]*run[^/]*/files/"
SB3_RETURN = "rollout/ep_rew_mean"


@dataclass
class Record:
    folder: Path
    source: str
    algorithm: str
    points: np.ndarray
    """Rows of step, seconds and the value being compared."""
    steps: int
    began: float
    ended: float
    env_id: str = ""
    seed: int | None = None
    sha256: str = ""
    flags: dict[str, str] = field(default_factory=dict)
    is_finished: bool = True
    counts_updates: bool = False
    resumes: int = 0
    evaluation: float | None = None
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """The warnings from the run's final evaluation."""
    variant: str = ""
    evaluations: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    """Like `points`, with the evaluations' mean returns."""

    @property
    def is_held_out(self) -> bool:
        return any(self.flags.get(name, "null") != "null" for name in ("eval_env", "eval_env_id", "eval_env_kwargs"))


def grouped(records: Iterable[Record], key: Callable[[Record], Any]) -> dict[Any, list[Record]]:
    groups: dict[Hashable, list[Record]] = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(sorted(groups.items(), key=lambda item: [_natural(part) for part in re.split(r"(\d+)", str(item[0]))]))


def _natural(part: str) -> str:
    return part.zfill(20) if part.isdigit() else part


def load_records(dirs: Sequence[Path], env_id: str | None, notes: list[str], metric: str = "") -> list[Record]:
    if missing := [path for path in dirs if not path.is_dir()]:
        raise UserError(f"There is no folder {missing[0]}.")
    # W&B keeps links to a run's events, or copies of them, under wandb/<its run>/files.
    found = (path for root in dirs for path in sorted(root.rglob(PATTERN)) if path.is_file())
    paths = {path.resolve(): path for path in found if not re.search(WANDB_FILES, path.absolute().as_posix())}.values()
    folders = list(dict.fromkeys(path.parent for path in paths))
    folders = [path for path in folders if not (path.parent.name == "phases" and path.parent.parent in folders)]
    if sum(path.stat().st_size for path in paths) < BYTES_WORTH_WORKERS:
        results = list(map(_read_run, folders, repeat(metric)))
    else:
        with ProcessPoolExecutor(min(8, usable_cores()), multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(_read_run, folders, repeat(metric)))
    notes += [result for result in results if isinstance(result, str)]
    if not (records := [result for result in results if isinstance(result, Record)]):
        wanted = metric or "an episode return"
        is_absent = metric and folders and metric not in tags_in(folders[0])
        why = not_logged(metric, folders[0]) if is_absent else " ".join(notes)
        raise UserError(f"Found no run with {wanted} under {', '.join(map(str, dirs))}. {why}")
    if metric and len(records) < len(results):
        count = f"{len(results) - len(records)} of {len(results)}"
        notes.insert(0, f"{count} runs are left out. If they are the worse ones, the means are too optimistic.")
    notes += [f"{record.folder}: {remark}" for record in records for remark in record.remarks]
    records = settle_sb3_runs(records, env_id, notes)
    _name_variants(records, notes)
    return _without_repeats(records, notes)


def _read_run(folder: Path, metric: str) -> Record | str:
    """Return the run's record, or a message that says why it is left out."""
    events = read_events(folder, [RETURN, SB3_RETURN, EVALUATION, *([metric] if metric else [])])
    if counts_updates := _counts_updates(folder):  # an offline run has no training episodes
        events.points[RETURN] = events.points[EVALUATION]
    is_sb3 = not len(events.points[RETURN]) and (
        len(events.points[SB3_RETURN]) or not (folder / "config.json").exists()
    )
    if not len(points := events.points[metric or (SB3_RETURN if is_sb3 else RETURN)]):
        return f"{folder} is left out: it has logged no " + (f"{metric}." if metric else "episode return.")
    if why := metric and stops_early(metric, events.points):
        return f"{folder} is left out. {why}"
    steps = max(events.last_step, int(points[:, 0].max()))
    record = Record(folder, "", "", points, steps, events.began, events.ended, counts_updates=counts_updates)
    record.evaluations = events.points[EVALUATION]
    if events.is_damaged:
        record.remarks.append("an event file is damaged, so only the part before the damage is read.")
    if is_sb3:
        record.source, record.algorithm = "Stable-Baselines3", "SB3 " + re.sub(r"_\d+$", "", folder.resolve().name)
    elif (folder / "config.json").exists():
        try:
            _fill_in_from_config(record)
        except (UserError, ValueError, KeyError) as error:
            return f"{folder} is left out: {error}"
    else:
        parts = dict(zip(("env_id", "exp_name", "seed"), folder.resolve().name.split("__"), strict=False))
        if "exp_name" not in (flags := parts | events.flags):
            return f"{folder} is left out: it has no config.json, and is not named like a CleanRL run."
        record.source, record.algorithm, record.env_id = "CleanRL", f"CleanRL {flags['exp_name']}", flags["env_id"]
        record.seed = int(flags["seed"]) if flags.get("seed", "").isdigit() else None
        record.flags = {name: value for name, value in flags.items() if name not in INCIDENTAL}
        record.is_finished = record.steps >= NEARLY_ALL * float(flags.get("total_timesteps", 0))
    return record


def _counts_updates(folder: Path) -> bool:
    with suppress(UserError):
        return load(folder / "config.json", "config").get("budget_unit") == "update"
    return False


def _fill_in_from_config(record: Record) -> None:
    config = load(record.folder / "config.json", "config")
    args, evaluation = config["args"], record.folder / "eval.json"
    record.source, record.algorithm, record.sha256 = "solorl", config["algorithm"], version_of(config)
    record.env_id, record.seed = args["env_id"], args["seed"]
    as_text = {name: value if isinstance(value, str) else json.dumps(value) for name, value in args.items()}
    if record.counts_updates:
        del as_text["total_timesteps"]  # it repeats --total-updates
    as_text = {name: "null" for name in TASK_FLAGS if "eval" in name} | as_text  # older runs lack these flags
    if as_text.get("precision") == "auto":  # it depends on the machine
        as_text["precision"] = config.get("precision", "fp32")
    record.flags = {name: value for name, value in as_text.items() if name not in INCIDENTAL}
    record.resumes = len(config["resumes"])
    try:
        if evaluation.exists():
            final = json.loads(evaluation.read_bytes())
            record.evaluation, record.warnings = float(final["mean"]), list(map(str, final.get("warnings", ())))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError("its eval.json is damaged. Resuming the run writes it again.") from error
    has_ended = record.steps >= args["total_timesteps"] or bool(config.get("ended_early"))
    record.is_finished = evaluation.exists() or (not args["eval_episodes"] and has_ended)
    if "--patience" in config.get("ended_early", "") and (record.folder / "models/best.pt").exists():
        record.remarks.append("its final evaluation is of its best model, not of the model at the end of its curve.")
    if any(record.folder.rglob(f"*-{'[0-9a-f]' * 8}.py")):
        record.remarks.append("its script changed during training, so it is grouped by the last version.")


def _differing(records: Sequence[Record]) -> set[str]:
    """Return the flags whose values differ. Runs that lack a flag are ignored, so a newly added flag does not count."""
    names = {name for record in records for name in record.flags}
    return {name for name in names if len({record.flags[name] for record in records if name in record.flags}) > 1}


def _name_variants(records: list[Record], notes: list[str]) -> None:
    """Name variants by script, by its hash if that varies, and by the flags that vary within any one environment."""
    for algorithm, runs in grouped(records, lambda record: record.algorithm).items():
        varying = set().union(*map(_differing, grouped(runs, lambda record: record.env_id).values()))
        if by_environment := sorted(_differing(runs) - varying):
            notes.append(
                f"{algorithm} is one variant, though it differs by environment in: {', '.join(by_environment)}."
            )
        has_versions = len({record.sha256 for record in runs}) > 1
        for record in runs:
            settings = [f"{name}={record.flags[name]}" for name in sorted(varying & record.flags.keys())]
            record.variant = " ".join([algorithm, *([f"[{record.sha256[:7]}]"] if has_versions else []), *settings])
    for env_id, runs in grouped(records, lambda record: record.env_id).items():
        ours = [record for record in runs if record.source == "solorl"]
        notes += [f"On {env_id}, {text}" for text in _unlike_copies(ours)]
        if offline := sorted({record.algorithm for record in ours if record.counts_updates}):
            notes.append(f"On {env_id}, the steps of {', '.join(offline)} are updates, and the curves are evaluations.")
        if any(record.flags.get("env") == GIVEN for record in ours):
            notes.append(
                f"{env_id} was given in Python, so it is identified only by its name. Name each task with env_id."
            )
        if any(record.is_held_out for record in ours):
            notes.append(f"On {env_id}, evaluations are in a held-out environment.")
        if changed := sorted(_differing(ours) & set(TASK_FLAGS)):
            notes.append(f"On {env_id}, runs differ in {', '.join(changed)}, so their returns may not be comparable.")


def _unlike_copies(records: list[Record]) -> Iterator[str]:
    """Report flags that differ between a script and its copy. Their variant names would not show that difference."""
    for (first, own), (second, other) in combinations(grouped(records, lambda record: record.algorithm).items(), 2):
        names, other_names = own[0].flags.keys(), other[0].flags.keys()
        unseen = _differing(own + other) - _differing(own) - _differing(other)
        if unseen and (names <= other_names or other_names <= names):
            yield f"{first} and {second} also differ in: {', '.join(sorted(unseen))}."


def _without_repeats(records: list[Record], notes: list[str]) -> list[Record]:
    """Keep one run per seed, since a repeated seed is not an independent sample."""
    kept = []
    for runs in grouped(records, lambda r: (r.variant, r.env_id, r.folder if r.seed is None else r.seed)).values():
        kept.append(best := max(runs, key=lambda record: (record.is_finished, record.steps)))
        notes += [f"{run.folder} is left out: it repeats the seed of {best.folder}." for run in runs if run is not best]
    return kept


def settle_sb3_runs(records: list[Record], env_id: str | None, notes: list[str]) -> list[Record]:
    """Assign an environment to the Stable-Baselines3 runs, which are the records that have none."""
    others = [record for record in records if record.env_id]
    known = {record.env_id for record in others}
    if not (theirs := _joined([record for record in records if not record.env_id])):
        return records
    for record in theirs:
        named = [part for part in record.folder.resolve().parts if part in known or re.fullmatch(r"\w+-v\d+", part)]
        if not (named or env_id or len(known) == 1):
            raise UserError(
                f"{record.folder} does not record its environment. "
                "Pass --env-id, or name its parent folder after the environment."
            )
        record.env_id = named[-1] if named else env_id or min(known)
        if not (named or env_id):
            notes.append(f"{record.folder} does not record its environment, which is assumed to be {record.env_id}.")
    for group in grouped(theirs, lambda record: (record.algorithm, record.env_id)).values():
        for record in group:
            record.is_finished = record.steps >= NEARLY_ALL * max(other.steps for other in group)
    notes.append(
        "Stable-Baselines3 stores no flags, so its runs are grouped by folder name and assumed to differ only in "
        "seed: each folder whose steps start from 0 is a run. It logs the mean of its last 100 episodes, "
        "which lags behind."
    )
    return others + theirs


def _joined(records: list[Record]) -> list[Record]:
    """Each call of `learn` makes a new numbered folder. Merge it into the previous run if its steps continue that."""
    runs: list[Record] = []
    for folders in grouped(records, lambda record: (record.folder.resolve().parent, record.algorithm)).values():
        first, *others = (own[0] for own in grouped(folders, lambda record: record.folder.resolve().name).values())
        runs.append(first)
        for record in others:
            run = runs[-1]
            if record.began >= run.ended and len(run.points) > 1 and record.points[0, 0] > run.steps:
                run.points = np.concatenate([run.points, record.points + np.array([0, run.points[-1, 1], 0])])
                run.steps, run.ended, run.resumes = record.steps, record.ended, run.resumes + 1
            else:
                runs.append(record)
    return runs
