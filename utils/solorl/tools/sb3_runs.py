"""Making runs of Stable-Baselines3's folders, which say neither the environment, the seed nor the budget."""

import re
from itertools import pairwise

import numpy as np

from solorl.system.errors import UserError
from solorl.tools.record import NEARLY_ALL, Record, grouped

RETURN = "rollout/ep_rew_mean"
# A new model starts each of these afresh. The losses and the temperature are far less noisy than the return.
TRACES = (RETURN, "train/entropy_loss", "train/ent_coef", "train/actor_loss")
KEPT_SHARE = 2 / 3  # of how far a chart had moved
CLEAR_MOVE = 2  # times the chart's largest step from one point to the next


def settled(records: list[Record], env_id: str | None, notes: list[str]) -> list[Record]:
    """`records`, in which those without an environment are Stable-Baselines3's."""
    others = [record for record in records if record.env_id]
    known = {record.env_id for record in others}
    if not (theirs := _joined([record for record in records if not record.env_id], notes)):
        return records
    for record in theirs:
        named = [part for part in record.folder.resolve().parts if part in known or re.fullmatch(r"\w+-v\d+", part)]
        if not (named or env_id or len(known) == 1):
            raise UserError(f"{record.folder} does not say its environment. Pass --env-id, or name its parent for it.")
        record.env_id = named[-1] if named else env_id or min(known)
        if not (named or env_id):
            notes.append(f"{record.folder} does not say its environment, and is taken to be of {record.env_id}.")
    for group in grouped(theirs, lambda record: (record.algorithm, record.env_id)).values():
        for record in group:
            record.is_finished = record.steps >= NEARLY_ALL * max(other.steps for other in group)
    notes.append(
        "Stable-Baselines3 stores no flags, so its runs are grouped by their folders' names and taken to differ in "
        "seed alone. It charts the mean of its last 100 episodes, which lags behind."
    )
    return others + theirs


def _joined(records: list[Record], notes: list[str]) -> list[Record]:
    """Each call of `learn` makes a folder with the next number, whether its model is new or has trained before."""
    runs: list[Record] = []
    for folders in grouped(records, lambda record: (record.folder.resolve().parent, record.algorithm)).values():
        parts = [own[0] for own in grouped(folders, lambda record: record.folder.resolve().name).values()]
        verdicts = [_continues(parts[0], *pair) for pair in pairwise(parts)]
        is_one_run = set(verdicts) - {None} == {True}  # which settles those that cannot tell
        runs.append(parts[0])
        for record, verdict in zip(parts[1:], verdicts, strict=True):
            if verdict or is_one_run:
                _extend(runs[-1], record)
                notes.append(
                    f"{record.folder} starts where {runs[-1].folder} had got to, and is counted as a part of that run. "
                    "If it is a seed of its own, move it to another folder."
                )
            else:
                runs.append(record)
        if set(verdicts) == {None}:
            notes.append(
                f"{parts[0].folder} to {parts[-1].folder.name} are counted as seeds, but charted too little to tell. "
                "If they are one model, keep only the last."
            )
    return runs


def _continues(first: Record, previous: Record, record: Record) -> bool | None:
    """Whether its steps go on, or all charts that have clearly moved since `first` began do. None if none has."""
    if record.began < previous.ended:
        return False
    if len(previous.points) > 1 and record.points[0, 0] > previous.steps:
        return True
    kept = []
    for opening, before, after in ([part.traces[tag] for part in (first, previous, record)] for tag in TRACES):
        if len(opening) > 1 and len(before) and len(after):
            moved = before[-1] - opening[0]
            if abs(moved) > CLEAR_MOVE * np.abs(np.diff(opening)).max():
                kept.append((after[0] - opening[0]) / moved)
    return bool(min(kept) > KEPT_SHARE) if kept else None


def _extend(run: Record, record: Record) -> None:
    shift = np.array([0 if record.points[0, 0] > run.steps else run.steps, run.points[-1, 1], 0])
    run.points = np.concatenate([run.points, record.points + shift])
    run.steps, run.resumes = int(record.steps + shift[0]), run.resumes + 1
