"""One self-contained HTML page for one or more runs: curves as inline SVG, and the settings that differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from memtune.config import syntax
from memtune.config.sizes import GiB
from memtune.errors import UserError
from memtune.metrics.log import FILE, read_metrics, warm_speed

_CHARTS = (
    ("loss", "Training loss", 1),
    ("val_loss", "Validation loss", 1),
    ("lr", "Learning rate", 1),
    ("tokens_per_second", "Tokens a second", 1),
    ("peak_memory_bytes", "Peak memory, GiB", GiB),
    ("grad_norm", "Gradient norm", 1),
)
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN, _MOST_POINTS = 480, 260, 60, 36, 14, 600
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1080px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.05em; margin: 1.6em 0 .4em }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr)); gap: 0 2.5em }
svg { width: 100% } svg text { font-size: 12px; fill: currentColor; opacity: .75 } svg line { stroke: #8884 }
table { border-collapse: collapse } td { overflow-wrap: anywhere }
th, td { text-align: left; padding: .3em 1.4em .3em 0; border-bottom: 1px solid #8884; vertical-align: top }
"""
Points = list[tuple[float, float]]


@dataclass
class _Run:
    label: str  # HTML
    colour: str
    lines: list[dict[str, Any]]
    settings: dict[str, str]


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": str(value)}
    return flat


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Round values that span `low` to `high`."""
    span = (high - low) or abs(high) or 1
    power = 10 ** math.floor(math.log10(span / 5))
    step = max(least_step, next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6))
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _thinned(points: Points) -> Points:
    """Means over equal runs of steps, when there are more points than pixels."""
    size = -(-len(points) // _MOST_POINTS)
    runs = [points[at : at + size] for at in range(0, len(points), size)]
    return [(sum(x for x, _ in run) / len(run), sum(y for _, y in run) / len(run)) for run in runs]


def _chart(title: str, curves: list[tuple[str, Points]], from_zero: bool) -> str:
    values = [y for _, points in curves for _, y in points]
    xs = _ticks(0, max(x for _, points in curves for x, _ in points), least_step=1)
    ys = _ticks(0 if from_zero else min(values), max(values))

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = x / xs[-1], (y - ys[0]) / (ys[-1] - ys[0])
        return round(_LEFT + across * (_WIDTH - _LEFT - _MARGIN), 1), round(
            _HEIGHT - _BOTTOM - up * (_HEIGHT - _BOTTOM - _MARGIN), 1
        )

    parts = [f'<text x="{_WIDTH - _MARGIN}" y="{_HEIGHT - 2}" text-anchor="end">step</text>']
    for value in ys:
        y = place(0, value)[1]
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _MARGIN}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{value:g}</text>')
    parts += [f'<text x="{place(x, 0)[0]}" y="{_HEIGHT - _BOTTOM + 16}" text-anchor="middle">{x:g}</text>' for x in xs]
    for colour, points in curves:
        placed = [place(*point) for point in points]
        path = " ".join(f"{x},{y}" for x, y in placed)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in placed if len(placed) <= 20]
    return f'<div><h2>{title}</h2><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg></div>'


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"


def _read(folder: Path, name: str, colour: str) -> _Run:
    if not (lines := read_metrics(folder)):
        raise UserError(f"{folder} has no steps in a {FILE}. Name a run's output_dir.")
    settings = _flat(syntax.read_file(folder / "config.yaml")) if (folder / "config.yaml").is_file() else {}
    settings.pop("output_dir", None)
    return _Run(f'<span style="color:{colour}">&#9632;</span> {escape(name)}', colour, lines, settings)


def render(folders: Sequence[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs = [_read(folder, names[i], _COLOURS[i % len(_COLOURS)]) for i, folder in enumerate(folders)]
    summary = []
    for run in runs:
        last, held = run.lines[-1], [line["val_loss"] for line in run.lines if "val_loss" in line]
        figures = f"{last['loss']:.4f}", f"{min(held):.4f}" if held else "", f"{warm_speed(run.lines):,.0f}"
        summary.append(
            [
                run.label,
                str(last["step"]),
                *figures,
                f"{max(line['peak_memory_bytes'] for line in run.lines) / GiB:.2f}",
            ]
        )
    charts = []
    for key, title, unit in _CHARTS:
        curves = [
            (
                run.colour,
                [(x["step"], x[key] / unit) for x in run.lines if x.get(key) is not None and math.isfinite(x[key])],
            )
            for run in runs
        ]
        if curves := [(colour, _thinned(points)) for colour, points in curves if points]:
            charts.append(_chart(title, curves, from_zero="loss" not in key))
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows = [[escape(key), *(escape(run.settings.get(key, "None")) for run in runs)] for key in keys]
    rows = [row for row in rows if (len(set(row[1:])) > 1 if len(runs) > 1 else row[1] not in ("None", "[]"))]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>memtune report</title><style>{_STYLE}</style><h1>memtune report</h1>"
        + _table(["run", "steps", "last loss", "best validation loss", "tokens/s", "peak GiB"], summary)
        + f'<div class="charts">{"".join(charts)}</div><h2>{"Settings that differ" if len(runs) > 1 else "Settings"}</h2>'
        + (_table(["key", *(run.label for run in runs)], rows) if rows else "<p>None.</p>")
        + "</html>"
    )
