"""A chart of figures over steps, as SVG that can stand inside an HTML page."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MAX_POINTS, _MAX_MARKED_POINTS = 600, 20
_GREY = "#888888"  # it shows on a light page and on a dark one
_STYLE = {
    "svg.fonttype": "none",  # labels stay text, and no font is embedded
    "font.size": 9,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.alpha": 0.3,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), _GREY
    ),
}


class Curve(NamedTuple):
    colour: str
    points: Sequence[tuple[float, float]]


def _thinned(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """Means over equal runs of steps, when there are more points than pixels."""
    runs = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
    return np.array([run.mean(0) for run in runs])


def draw(curves: Sequence[Curve], from_zero: bool) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.2, 2.8), layout="constrained")
        axes = figure.subplots()
        for colour, points in curves:
            axes.plot(*_thinned(points).T, color=colour, marker="." if len(points) <= _MAX_MARKED_POINTS else "")
        axes.set_xlabel("step", loc="right")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if from_zero:
            axes.set_ylim(0, 1.08 * max(value for curve in curves for _, value in curve.points) or 1)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]
