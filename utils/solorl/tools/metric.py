"""The metric by which the tools judge runs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from solorl.errors import near_match
from solorl.events import EVALUATION, RETURN, tags_in

LAST_SHARE = 0.1


@dataclass(kw_only=True)
class MetricFlags:
    metric: str | None = None
    """a chart to go by in place of the return, such as eval/info/is_success or info/cost"""
    minimize: bool = False
    """take lower values of the metric as better"""


def latest_value(tag: str, points: np.ndarray, step: float) -> float:
    """Of rows of step, time and value: the last evaluation by `step`, or any other chart's mean over its last tenth."""
    steps, _, values = points[points[:, 0] <= step].T
    if tag.startswith("eval/"):
        return float(values[-1])
    return float(values[steps >= min(steps.max(), (1 - LAST_SHARE) * step)].mean())


def stops_early(tag: str, points: dict[str, np.ndarray]) -> str:
    """A sentence if the chart ends before the returns do. Its latest value would then be of an older policy."""
    returns, share = (points[EVALUATION], 1.0) if tag.startswith("eval/") else (points[RETURN], 1 - LAST_SHARE)
    if len(returns) and (last := points[tag][-1, 0]) < share * returns[-1, 0]:
        return f"Its {tag} has no finite value after step {last:,.0f} of {returns[-1, 0]:,.0f}."
    return ""


def not_charted(tag: str, folder: Path) -> str:
    tags = tags_in(folder)
    alike = [other for other in tags if ("info/" in other) == ("info/" in tag)]
    hint = near_match(tag, alike) or " Charts under info/ need --log-info." * ("info/" in tag)
    return f"{folder} has no chart {tag}.{hint} It has: {', '.join(tags) or 'none'}."
