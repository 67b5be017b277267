"""The figure by which runs are judged."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from solorl.system.errors import near_match
from solorl.tools.events import tags_in

LAST_SHARE = 0.1


@dataclass(kw_only=True)
class MetricFlags:
    metric: str | None = None
    """a chart to go by in place of the return, such as eval/info/is_success or info/cost"""
    minimize: bool = False
    """lower is better"""


def latest_value(tag: str, points: np.ndarray, step: float) -> float:
    """Of rows of step, time and value: the last evaluation by `step`, or any other chart's mean over its last tenth."""
    steps, _, values = points[points[:, 0] <= step].T
    if tag.startswith("eval/"):
        return float(values[-1])
    return float(values[steps >= min(steps.max(), (1 - LAST_SHARE) * step)].mean())


def not_charted(tag: str, folder: Path) -> str:
    tags = tags_in(folder)
    hint = " Charts under info/ need --log-info." if "info/" in tag else near_match(tag, tags)
    return f"{folder} has no chart {tag}.{hint} It has: {', '.join(tags) or 'none'}."
