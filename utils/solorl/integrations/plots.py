"""One run's metrics as a matplotlib figure."""

import io
from typing import Any

import numpy as np

from solorl.errors import import_extra
from solorl.evaluation import BASELINES

BINS = 60
Curve = tuple[np.ndarray, np.ndarray]


def draw_run(panels: dict[str, dict[str, Curve]], baselines: dict[str, float]) -> Any:
    """Draw one panel per title, with one curve per label. It does not use pyplot, so it opens no window."""
    figure = import_extra("matplotlib.figure", "report", "plot").Figure(
        (7, 1 + 2.6 * len(panels)), layout="constrained"
    )
    for axes, (title, curves) in zip(
        figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], panels.items(), strict=True
    ):
        for color, (label, (steps, values)) in enumerate(curves.items()):
            if len(steps) > 2 * BINS:
                axes.plot(steps, values, ".", color=f"C{color}", markersize=2, alpha=0.25, rasterized=True)
                steps, values = (np.array([part.mean() for part in np.array_split(x, BINS)]) for x in (steps, values))
            axes.plot(steps, values, "o-" if len(steps) < BINS / 2 else "-", color=f"C{color}", label=label)
        for (name, value), style in zip(baselines.items(), ("--", ":"), strict=False):
            axes.axhline(value, color="grey", linestyle=style, label=BASELINES[name])
        axes.set_ylabel(title, parse_math=False)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    axes.set_xlabel("Step")

    def as_png() -> bytes:
        figure.savefig(data := io.BytesIO(), format="png")
        return data.getvalue()

    figure._repr_png_ = as_png  # notebooks display figures automatically only after pyplot is imported
    return figure
