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
from memtune.metrics.charts import Curve, draw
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
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1080px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.05em; margin: 1.6em 0 .4em }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr)); gap: 0 2.5em }
svg { width: 100%; height: auto }
table { border-collapse: collapse } td { overflow-wrap: anywhere }
th, td { text-align: left; padding: .3em 1.4em .3em 0; border-bottom: 1px solid #8884; vertical-align: top }
"""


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


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"


def _read(folder: Path, name: str, colour: str) -> _Run:
    if not (lines := read_metrics(folder)):
        raise UserError(f"{folder} has no steps in a {FILE}. Name a run's output_dir.")
    settings = _flat(syntax.read_file(folder / "config.yaml")) if (folder / "config.yaml").is_file() else {}
    settings.pop("output_dir", None)
    return _Run(f'<span style="color:{colour}">&#9632;</span> {escape(name)}', colour, lines, settings)


def _summary(run: _Run) -> list[str]:
    last, val_losses = run.lines[-1], [line["val_loss"] for line in run.lines if "val_loss" in line]
    best = f"{min(val_losses):.4f}" if val_losses else ""
    peak = max(line["peak_memory_bytes"] for line in run.lines) / GiB
    return [run.label, str(last["step"]), f"{last['loss']:.4f}", best, f"{warm_speed(run.lines):,.0f}", f"{peak:.2f}"]


def _chart(runs: Sequence[_Run], key: str, title: str, unit: int) -> str:
    curves = []
    for run in runs:
        lines = [line for line in run.lines if isinstance(line.get(key), int | float) and math.isfinite(line[key])]
        if lines:
            curves.append(Curve(run.colour, [(line["step"], line[key] / unit) for line in lines]))
    if not curves:
        return ""
    from_zero = key in ("lr", "tokens_per_second", "peak_memory_bytes", "grad_norm")
    return f'<div><h2>{title}</h2><div role="img" aria-label="{title}">{draw(curves, from_zero)}</div></div>'


def _charts(runs: Sequence[_Run]) -> str:
    """The usual figures, and then those that a recipe or its loss logged."""
    usual = {"step", "tokens", "peak_reserved_bytes", *(key for key, _, _ in _CHARTS)}
    own = dict.fromkeys(key for run in runs for line in run.lines for key in line if key not in usual)
    return "".join(_chart(runs, *chart) for chart in (*_CHARTS, *((key, escape(key), 1) for key in own)))


def _settings(runs: Sequence[_Run]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key, "None") for run in runs] for key in keys}
    if len(runs) > 1:
        title, shown = "Settings that differ", [key for key in keys if len(set(values[key])) > 1]
    else:
        title, shown = "Settings", [key for key in keys if values[key] not in (["None"], ["[]"])]
    rows = [[escape(key), *map(escape, values[key])] for key in shown]
    return f"<h2>{title}</h2>" + (_table(["key", *(run.label for run in runs)], rows) if rows else "<p>None.</p>")


def render(folders: Sequence[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs = [_read(folder, names[i], _COLOURS[i % len(_COLOURS)]) for i, folder in enumerate(folders)]
    header = ["run", "steps", "last loss", "best validation loss", "tokens/s", "peak GiB"]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>memtune report</title><style>{_STYLE}</style><h1>memtune report</h1>"
        f"{_table(header, [_summary(run) for run in runs])}"
        f'<div class="charts">{_charts(runs)}</div>{_settings(runs)}</html>'
    )
