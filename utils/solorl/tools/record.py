"""What a report knows of one run."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

NEARLY_ALL = 0.9  # other programs chart nothing at their last step


@dataclass
class Record:
    folder: Path
    source: str
    algorithm: str
    points: np.ndarray
    """Rows of step, seconds and the figure that is compared."""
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
    variant: str = ""
    evaluations: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    """As `points`, of the evaluations' mean returns."""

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
