"""The metric that the tools use to score runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from solorl.errors import UserError, near_match
from solorl.events import EVALUATION, RETURN, tags_in

ScoreRanges = tuple[tuple[str, float, float], ...]
LAST_SHARE = 0.1


@dataclass(kw_only=True)
class MetricFlags:
    metric: str | None = None
    """a logged metric to score runs by instead of the return, such as eval/info/is_success or info/cost;
    an eval/ metric counts by its last value, and any other by its mean over the last tenth of the steps;
    info metrics need --log-info in the runs"""
    minimize: bool = False
    """treat lower values of the metric as better"""


def given_ranges(ranges: ScoreRanges, env_ids: Sequence[str]) -> dict[str, tuple[float, float]]:
    by_env = {env_id: (low, high) for env_id, low, high in ranges}
    if by_env and (missing := [env_id for env_id in env_ids if env_id not in by_env]):
        raise UserError(f"--score-ranges needs an entry for every environment, and has none for {missing[0]}.")
    if not all(-math.inf < low < high < math.inf for low, high in by_env.values()):
        raise UserError("--score-ranges takes ENV_ID LOW HIGH, with LOW below HIGH.")
    return by_env


def latest_value(tag: str, points: np.ndarray, step: float) -> float:
    """Return an eval/ metric's last value up to `step`, or any other metric's mean over the last tenth of those steps.

    `points` has rows of step, time and value.
    """
    steps, _, values = points[points[:, 0] <= step].T
    if tag.startswith("eval/"):
        return float(values[-1])
    return float(values[steps >= min(steps.max(), (1 - LAST_SHARE) * step)].mean())


def stops_early(tag: str, points: dict[str, np.ndarray]) -> str:
    """Return a message if the metric ends before the returns do, since its last value is then from an older policy."""
    returns, share = (points[EVALUATION], 1.0) if tag.startswith("eval/") else (points[RETURN], 1 - LAST_SHARE)
    if len(returns) and (last := points[tag][-1, 0]) < share * returns[-1, 0]:
        return f"Its {tag} has no finite value after step {last:,.0f} of {returns[-1, 0]:,.0f}."
    return ""


def not_logged(tag: str, folder: Path) -> str:
    tags = tags_in(folder)
    alike = [other for other in tags if ("info/" in other) == ("info/" in tag)]
    hint = near_match(tag, alike) or " Metrics under info/ need --log-info." * ("info/" in tag)
    return f"{folder} has no metric {tag}.{hint} It has: {', '.join(tags) or 'none'}."
