"""Making runs of Stable-Baselines3's folders, which say neither the environment, the seed nor the budget."""

import re

import numpy as np

from solorl.system.errors import UserError
from solorl.tools.record import NEARLY_ALL, Record, grouped

KEPT_SHARE = 2 / 3  # of what a run had gained, which a new model would not start with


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
        first, *later = (own[0] for own in grouped(folders, lambda record: record.folder.resolve().name).values())
        runs.append(first)
        for record in later:
            if not _continues(record, run := runs[-1]):
                runs.append(record)
                continue
            shift = np.array([0 if record.returns[0, 0] > run.steps else run.steps, run.returns[-1, 1], 0])
            run.points = np.concatenate([run.points, record.points + shift])
            run.returns = np.concatenate([run.returns, record.returns + shift])
            run.steps, run.resumes, run.ended = int(record.steps + shift[0]), run.resumes + 1, record.ended
            notes.append(
                f"{record.folder} starts where {run.folder} had got to, and is counted as a part of that run. "
                "If it is a seed of its own, move it to another folder."
            )
    return runs


def _continues(record: Record, run: Record) -> bool:
    """Its steps go on, or they start again and its returns do not."""
    if record.began < run.ended or not (len(record.returns) and len(run.returns) > 1):
        return False
    if record.returns[0, 0] > run.steps:
        return True
    start, (untrained, *_, trained) = record.returns[0, 2], run.returns[:, 2]
    has_learned = abs(trained - untrained) > 3 * np.median(np.abs(np.diff(run.returns[:, 2])))
    return bool(has_learned and (start - untrained) / (trained - untrained) > KEPT_SHARE)
