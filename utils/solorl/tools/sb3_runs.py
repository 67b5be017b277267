"""Making runs of Stable-Baselines3's folders, which say neither the environment, the seed nor the budget."""

import re

import numpy as np

from solorl.system.errors import UserError
from solorl.tools.record import NEARLY_ALL, Record, grouped

RETURN = "rollout/ep_rew_mean"


def settled(records: list[Record], env_id: str | None, notes: list[str]) -> list[Record]:
    """`records`, in which those without an environment are Stable-Baselines3's."""
    others = [record for record in records if record.env_id]
    known = {record.env_id for record in others}
    if not (theirs := _joined([record for record in records if not record.env_id])):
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
        "seed alone: each folder whose steps start from 0 is a run. It charts the mean of its last 100 episodes, "
        "which lags behind."
    )
    return others + theirs


def _joined(records: list[Record]) -> list[Record]:
    """Each call of `learn` makes a folder with the next number. It is a new run unless its steps go on."""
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
