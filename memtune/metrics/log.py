"""metrics.jsonl, with a line of figures for each step, and the files of sample answers."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from memtune.config.schema import Config
from memtune.config.sizes import format_size
from memtune.errors import UserError, counted
from memtune.metrics.loggers import LOGGERS
from memtune.runtime.files import replace_text

FILE, SAMPLES_FILE = "metrics.jsonl", "validation_samples.jsonl"
ROLLOUTS_FILE = "rollout_samples.jsonl"


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole lines. A run that was killed may have left part of one."""
    text = path.read_text("utf-8") if path.is_file() else ""
    try:
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} has a line that is not JSON ({error}). Remove that line.") from error


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_lines(folder / FILE)


def training_steps(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Step 0 has only validation's figures."""
    return [line for line in lines if line["step"]]


def keep_lines_up_to(path: Path, steps_done: int) -> list[dict[str, Any]]:
    """Drop those of later steps, which a resumed run takes again. A run that starts afresh takes step 0 again too."""
    lines = [line for line in read_lines(path) if line["step"] <= steps_done and steps_done]
    if path.exists():
        replace_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    return lines


def add_lines(path: Path, lines: list[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def as_figure(name: str, value: Any) -> Any:
    """A tensor's or NumPy's one number as Python's, which JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.item() if math.prod(value.shape) == 1 else value.tolist()
    try:
        json.dumps(value)
    except TypeError:
        raise UserError(
            f"The figure '{name}' is a {type(value).__name__}. Log a number, or a tensor with one."
        ) from None
    return value


def warm_speed(lines: list[dict[str, Any]]) -> float:
    """Tokens a second, leaving out the first step, which compiles."""
    warm = lines[1:] or lines
    return sum(line["tokens"] for line in warm) / sum(line["tokens"] / line["tokens_per_second"] for line in warm)


def summarize(lines: list[dict[str, Any]], peak_memory: int) -> str:
    span = max(1, len(lines) // 5)  # one step's loss says more of its rows than of the run
    has_rewards = all(isinstance(line.get("reward"), float) for line in lines)
    name = "reward" if has_rewards else "loss"
    first, last = (statistics.fmean(line[name] for line in end) for end in (lines[:span], lines[-span:]))
    means = f" (means of {span} steps)" if span > 1 else ""
    return (
        f"{counted(lines[-1]['step'], 'step')}. {name.capitalize()} {first:.3f} -> {last:.3f}{means}, "
        f"{warm_speed(lines):,.0f} tokens/s, peak memory {format_size(peak_memory)}."
    )


class MetricsLog:
    """Appends after `steps_done`."""

    def __init__(self, config: Config, steps_done: int, started: str) -> None:
        folder = Path(config.output_dir)
        self.lines = keep_lines_up_to(folder / FILE, steps_done)
        for name in (SAMPLES_FILE, ROLLOUTS_FILE):
            keep_lines_up_to(folder / name, steps_done)
        self.loggers = [LOGGERS[name](config, steps_done, started) for name in dict.fromkeys(config.log_to)]
        self.file = (folder / FILE).open("a", encoding="utf-8", buffering=1)

    def write(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        self.file.write(json.dumps(line) + "\n")
        figures = {name: value for name, value in line.items() if name != "step" and value is not None}
        for logger in self.loggers:
            logger.write(line["step"], figures)

    def add_to_last_line(self, figures: dict[str, Any]) -> None:
        line = self.lines.pop()
        self.file.truncate(sum(len(json.dumps(earlier)) + 1 for earlier in self.lines))
        self.write(line | figures)

    def __enter__(self) -> "MetricsLog":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.file.close()
        for logger in self.loggers:
            logger.close(failed=kind is not None)
