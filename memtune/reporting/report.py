"""One self-contained HTML page for one or more runs: curves as inline SVG, sample answers, and the settings that differ."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from memtune.config import syntax
from memtune.config.sizes import GiB
from memtune.errors import UserError
from memtune.reporting.charts import Curve, draw
from memtune.reporting.log import (
    FILE,
    ROLLOUTS_FILE,
    SAMPLES_FILE,
    read_lines,
    read_metrics,
    training_steps,
    warm_speed,
)
from memtune.reporting.transcript import transcript


class _Chart(NamedTuple):
    title: str
    unit: int = 1
    from_zero: bool = True


_CHARTS = {
    "loss": _Chart("Training loss", from_zero=False),
    "val_loss": _Chart("Validation loss", from_zero=False),
    "lr": _Chart("Learning rate"),
    "grad_norm": _Chart("Gradient norm"),
    "tokens": _Chart("Tokens in a step"),
    "tokens_per_second": _Chart("Tokens a second"),
    "peak_memory_bytes": _Chart("Peak memory, GiB", GiB),
    "peak_reserved_bytes": _Chart("Peak reserved memory, GiB", GiB),
}
_WIDEST_CELL = 32
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")


class _Table(NamedTuple):
    """A cell is a text, or a run, which is shown by its colour and name."""

    header: list[Any]
    rows: list[list[Any]]


@dataclass
class _Run:
    name: str
    colour: str
    lines: list[dict[str, Any]]
    samples: list[dict[str, Any]]
    settings: dict[str, str]
    rollouts: list[dict[str, Any]]


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": str(value)}
    return flat


def _read(folder: Path, name: str, colour: str) -> _Run:
    if not training_steps(lines := read_metrics(folder)):
        raise UserError(f"{folder} has no steps in a {FILE}. Name a run's output_dir.")
    settings = _flat(syntax.read_file(folder / "config.yaml")) if (folder / "config.yaml").is_file() else {}
    settings.pop("output_dir", None)
    return _Run(name, colour, lines, read_lines(folder / SAMPLES_FILE), settings, read_lines(folder / ROLLOUTS_FILE))


def _points(run: _Run, key: str) -> list[tuple[int, float]]:
    values = [(line["step"], line.get(key)) for line in run.lines]
    return [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]


def _custom_keys(runs: Sequence[_Run]) -> list[str]:
    """Returns the keys that a metric, a recipe or its loss logged, which have no standard chart."""
    keys = dict.fromkeys(key for run in runs for line in run.lines for key in line)
    return [key for key in keys if key != "step" and key not in _CHARTS]


def _title(key: str) -> str:
    return f"Validation {key.removeprefix('val_')}" if key.startswith("val_") else key


def _summary(runs: Sequence[_Run]) -> _Table:
    scores, rows = [key for key in _custom_keys(runs) if key.startswith("val_")], []
    for run in runs:
        steps, val_losses = training_steps(run.lines), [value for _, value in _points(run, "val_loss")]
        row = [
            run,
            str(steps[-1]["step"]),
            f"{steps[-1]['loss']:.4f}",
            f"{min(val_losses):.4f}" if val_losses else "",
        ]
        row += [f"{points[-1][1]:.3f}" if (points := _points(run, key)) else "" for key in scores]
        peak = max(line["peak_memory_bytes"] for line in steps) / GiB
        rows.append([*row, f"{warm_speed(steps):,.0f}", f"{peak:.2f}"])
    last_scores = [f"last {key.removeprefix('val_')}" for key in scores]
    return _Table(["run", "steps", "last loss", "best validation loss", *last_scores, "tokens/s", "peak GiB"], rows)


def _charts(runs: Sequence[_Run]) -> Iterator[tuple[str, str]]:
    """Each chart's title and SVG: the losses, then the run's own figures, and then how it ran."""
    custom = {key: _Chart(_title(key), from_zero=False) for key in _custom_keys(runs)}
    for key, chart in ({key: _CHARTS[key] for key in ("loss", "val_loss")} | custom | _CHARTS).items():
        curves = [Curve(run.colour, [(step, value / chart.unit) for step, value in _points(run, key)]) for run in runs]
        if curves := [curve for curve in curves if curve.points]:
            yield chart.title, draw(curves, chart.from_zero, last_step=max(run.lines[-1]["step"] for run in runs))


def _samples(run: _Run) -> _Table:
    """The first answer to each question, beside its last."""
    steps = sorted({run.samples[0]["step"], run.samples[-1]["step"]})
    first_answers = {sample["question"]: sample["answer"] for sample in run.samples if sample["step"] == steps[0]}
    rows = []
    for sample in run.samples:
        if sample["step"] == steps[-1]:
            before = [first_answers.get(sample["question"], "")] if len(steps) > 1 else []
            rows.append([sample["question"], sample["reference"], *before, sample["answer"]])
    answers = [f"answer at step {step}" if step else "before training" for step in steps]
    return _Table(["question", "reference", *answers], rows)


def _rollouts(run: _Run) -> _Table:
    """What the model wrote in the first step and in the last. An agent's episodes are shown whole."""
    steps, rows = (run.rollouts[0]["step"], run.rollouts[-1]["step"]), []
    for sample in (sample for sample in run.rollouts if sample["step"] in steps):
        episode = (
            transcript(sample["messages"])
            if "messages" in sample
            else f"[user] {sample['question']}\n{sample['answer']}"
        )
        rows.append([str(sample["step"]), "" if sample["reward"] is None else f"{sample['reward']:.3g}", episode])
    return _Table(["step", "reward", "episode"], rows)


def _settings(runs: Sequence[_Run]) -> _Table:
    """Returns a table of the settings that differ between the runs, or for one run of those that have a value."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key, "None") for run in runs] for key in keys}
    if len(runs) > 1:
        shown = [key for key in keys if len(set(values[key])) > 1]
    else:
        shown = [key for key in keys if values[key] not in (["None"], ["[]"])]
    return _Table(["key", *runs], [[key, *values[key]] for key in shown])


def _read_all(folders: Sequence[Path]) -> list[_Run]:
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    return [_read(folder, names[i], _COLOURS[i % len(_COLOURS)]) for i, folder in enumerate(folders)]


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Returns the folders, with a folder of runs replaced by those of its runs that have taken a step."""
    found = []
    for folder in (folder.expanduser() for folder in folders):
        inside = [] if (folder / FILE).is_file() else sorted(path.parent for path in folder.glob(f"*/{FILE}"))
        found += [run for run in inside if training_steps(read_metrics(run))] or [folder]
    return found


def render(folders: Sequence[Path]) -> str:
    runs = _read_all(folders)
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    samples = [(run, _samples(run)) for run in runs if run.samples]
    rollouts = [(run, _rollouts(run)) for run in runs if run.rollouts]
    return template.render(
        runs=runs,
        rollouts=rollouts,
        summary=_summary(runs),
        charts=_charts(runs),
        samples=samples,
        settings=_settings(runs),
    )


def render_inline(folder: Path) -> str:
    """Returns a run's page in a frame, so that its styles do not reach the notebook around it."""
    page = html.escape(render([folder]))
    return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 32em; border: 0"></iframe>'


def table(folders: Sequence[Path]) -> str:
    """Returns a line of text for each run, with its scores and the settings in which the runs differ."""
    runs = _read_all(folders)
    summary, settings = _summary(runs), _settings(runs).rows if len(runs) > 1 else []
    rows = [[*summary.header, *(key for key, *_ in settings)]]
    for number, (run, *figures) in enumerate(summary.rows, 1):
        rows.append([run.name, *figures, *(_brief(values[number]) for values in settings)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _brief(value: str) -> str:
    """Paths differ at their ends, so that is what is kept of a long value."""
    value = "".join(char if char.isprintable() else " " for char in value)
    return value if len(value) <= _WIDEST_CELL else f"...{value[3 - _WIDEST_CELL :]}"
