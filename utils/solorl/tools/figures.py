"""The report's figures."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from solorl.errors import note
from solorl.tools.estimates import Estimate

Curves = dict[str, dict[str, tuple[np.ndarray, Estimate]]]  # by environment, then by variant
# Okabe and Ito's colour-blind-safe palette.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
DASHES = ("-", "--", ":", "-.")
STYLE: dict[Any, Any] = {
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "text.parse_math": False,  # print dollar signs in names literally
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "solorl",
}


class Layout(NamedTuple):
    variants: Sequence[str]
    """In the order of their colours."""
    size: tuple[float, float] | None = None
    font_size: float = 9

    def wrapped(self, text: str, inches: float) -> str:
        return textwrap.fill(text, max(8, int(inches * 72 / (0.55 * self.font_size))))


def _look(variant: str, variants: Sequence[str]) -> dict:
    lap, place = divmod(variants.index(variant), len(COLOURS))
    return {"color": COLOURS[place], "linestyle": DASHES[lap % len(DASHES)]}


def _as_files(figure: Figure, layout: Layout) -> dict[str, bytes]:
    contents, margins = {}, None if layout.size else "tight"
    for kind, metadata in (("png", None), ("svg", {"Date": None}), ("pdf", {"CreationDate": None})):
        with warnings.catch_warnings(record=True) as said:
            figure.savefig(file := io.BytesIO(), format=kind, dpi=200, metadata=metadata, bbox_inches=margins)
        contents[kind] = file.getvalue()
    if said:
        hint = " A larger --size or a smaller --font-size may help." * bool(layout.size)
        note(f"Warning: a figure may be cropped or missing characters. matplotlib says: {said[0].message}{hint}")
    return contents


@mpl.rc_context(STYLE)
def draw_curves(curves: Curves, layout: Layout, against_time: bool, label: str = "Episode return") -> dict[str, bytes]:
    variants, mpl.rcParams["font.size"] = layout.variants, layout.font_size
    columns = len(curves) if len(curves) <= 3 else 2 if len(curves) == 4 else 3
    rows, longest = math.ceil(len(curves) / columns), max(min(len(variant), 60) for variant in variants)
    width, height = layout.size or (max(4.6, 3.3 * columns), 0)
    legend_columns = max(1, min(len(variants), int(width / (0.6 + 0.07 * longest) * 9 / layout.font_size)))
    height = height or 2.7 * rows + 0.22 * math.ceil(len(variants) / legend_columns)
    figure = Figure((width, height), layout="constrained")
    for place, (env_id, own) in enumerate(curves.items()):
        axes, end = figure.add_subplot(rows, columns, place + 1), max(x[-1] for x, _ in own.values())
        unit, size = ("hours", 3600) if end > 3 * 3600 else ("minutes", 60) if end > 180 else ("seconds", 1)
        for variant, (x, curve) in own.items():
            x, look = x / size if against_time else x, _look(variant, variants)
            axes.plot(x, curve.value, linewidth=1.5, marker="o" if len(x) == 1 else "", **look)
            if curve.low is not None:
                axes.fill_between(x, curve.low, curve.high, color=look["color"], alpha=0.18, linewidth=0)
        axes.set(
            title=layout.wrapped(env_id, 0.75 * width / columns),
            xlabel=f"Training time, {unit}" if against_time else "Environment steps",
        )
        axes.set(ylabel="" if place % columns else layout.wrapped(label, height / rows - 0.7), xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10]))
        if not against_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    handles = [Line2D([], [], linewidth=2, **_look(variant, variants)) for variant in variants]
    labels = [layout.wrapped(variant, min(4.2, width - 0.6)) for variant in variants]
    figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    return _as_files(figure, layout)


@mpl.rc_context(STYLE)
def draw_intervals(
    rows: dict[str, tuple[str, Estimate]], layout: Layout, label: str, even: float | None = None
) -> dict[str, bytes]:
    """`rows` maps each row's label to the variant that sets its colour, and its estimate."""
    variants, mpl.rcParams["font.size"] = layout.variants, layout.font_size
    width, _ = layout.size or (6.4, 0)
    texts, label = [layout.wrapped(text, 0.5 * width) for text in rows], layout.wrapped(label, 0.5 * width)
    figure = Figure(
        (width, 0.7 + 0.15 * label.count("\n") + len(rows) * (0.15 + 0.17 * max(t.count("\n") + 1 for t in texts))),
        layout="constrained",
    )
    axes = figure.add_subplot()
    for place, (variant, estimate) in enumerate(rows.values()):
        colour = _look(variant, variants)["color"]
        if estimate.low is not None:
            axes.plot([estimate.low, estimate.high], [place] * 2, color=colour, alpha=0.45, lw=9, solid_capstyle="butt")
        axes.plot(estimate.value, place, "|", color=colour, markersize=13, markeredgewidth=2)
    if even is not None:
        axes.axvline(even, color="#666666", linewidth=0.8, linestyle="--")
        axes.set_xlim(-0.02, 1.02)
    axes.set_yticks(range(len(rows)), texts)
    axes.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    axes.spines.left.set_visible(False)
    axes.grid(False, axis="y")
    return _as_files(figure, layout)
