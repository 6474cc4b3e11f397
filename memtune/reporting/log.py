"""metrics.jsonl, with a line of figures for each step, and the files of sample answers."""

import contextlib
import json
import math
import os
import statistics
from pathlib import Path
from typing import Any

from memtune.config.schema import Config
from memtune.config.sizes import format_size
from memtune.errors import UserError, counted, notice
from memtune.reporting.delivery import Delivery
from memtune.reporting.loggers import LOGGERS
from memtune.runtime.checksums import span_checksum
from memtune.runtime.files import replace_bytes, sync

FILE, SAMPLES_FILE = "metrics.jsonl", "validation_samples.jsonl"
ROLLOUTS_FILE = "rollout_samples.jsonl"
LOG_FILES = (FILE, SAMPLES_FILE, ROLLOUTS_FILE)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Returns a file's intact JSON lines. A killed run may have left part of one, and a power cut may have left zeros."""
    lines = []
    for text in (path.read_bytes() if path.is_file() else b"").split(b"\n")[:-1]:
        line = None
        with contextlib.suppress(ValueError):
            line = json.loads(text)
        if isinstance(line, dict):
            lines.append(line)
        elif text.strip():
            notice(f"{path} has a damaged line, which is left out.")
    return lines


def _with_steps(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [line for line in lines if isinstance(line.get("step"), int)]


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return _with_steps(read_lines(folder / FILE))


def training_steps(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the lines without that of step 0, which has only validation's figures."""
    return [line for line in lines if line["step"]]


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
    """Tokens a second, leaving out the first step, which compiles, and any that had nothing to train on."""
    warm = [line for line in lines[1:] or lines if line["tokens"]]
    if not warm:
        return 0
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


def _encoded(lines: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


class _LogFile:
    """A file of lines that goes on after `steps_done`. Lines that a full disk refuses wait for the next write."""

    def __init__(self, path: Path, steps_done: int) -> None:
        # A resumed run takes the later steps again. One that starts afresh takes step 0 again too.
        self.lines = [line for line in _with_steps(read_lines(path)) if line["step"] <= steps_done and steps_done]
        content = _encoded(self.lines)
        if path.exists():
            replace_bytes(path, content)
        self.path, self.size, self.unwritten = path, len(content), b""

    def add(self, lines: list[dict[str, Any]]) -> None:
        self.lines += lines
        self.unwritten += _encoded(lines)
        if not self.unwritten:
            return
        try:
            with self.path.open("ab") as file:
                os.ftruncate(file.fileno(), self.size)  # a failed write may have left a part
                file.write(self.unwritten)
            self.size, self.unwritten = self.size + len(self.unwritten), b""
        except OSError as error:
            notice(f"Cannot write {self.path}: {error.strerror}. Training goes on, and the lines follow if they can.")

    def take_last(self) -> dict[str, Any]:
        """Remove the last line, which an earlier attempt wrote."""
        self.size -= len(_encoded(self.lines[-1:]))
        return self.lines.pop()


def check_logs(folder: Path, recorded: dict[str, list[Any]]) -> None:
    """Give a notice for each log that differs from what `MetricsLog.checksums` recorded. No weight depends on them."""
    for name, (size, expected) in recorded.items():
        if not (folder / name).is_file() or span_checksum(folder / name, 0, size) != expected:
            notice(
                f"{folder / name} has changed since the checkpoint was saved, so it may be wrong about earlier steps."
            )


class MetricsLog:
    """A run's log files and loggers. Lines from after `steps_done` are dropped, and new ones are appended."""

    def __init__(self, config: Config, steps_done: int, started: str) -> None:
        self.files = {name: _LogFile(Path(config.output_dir) / name, steps_done) for name in LOG_FILES}
        self.lines = self.files[FILE].lines
        self.deliveries = [
            Delivery(name, LOGGERS[name](config, steps_done, started), list(self.lines))
            for name in dict.fromkeys(config.log_to)
        ]

    def write(self, line: dict[str, Any]) -> None:
        self.files[FILE].add([line])
        for delivery in self.deliveries:
            delivery.send(line)

    def add_to_line(self, step: int, figures: dict[str, Any]) -> None:
        if self.lines and self.lines[-1]["step"] == step:
            self.write(self.files[FILE].take_last() | figures)

    def add_samples(self, name: str, lines: list[dict[str, Any]]) -> None:
        self.files[name].add(lines)
        self.files[name].lines.clear()

    def checksums(self) -> dict[str, list[Any]]:
        """Sync the files, and return their sizes and checksums. The last closing brace is left out, since that line may grow."""
        by_name = {}
        for name, file in self.files.items():
            with contextlib.suppress(OSError):
                sync(file.path)
                size = max(0, file.size - len("}\n"))
                by_name[name] = [size, span_checksum(file.path, 0, size)]
        return by_name

    def __enter__(self) -> "MetricsLog":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for file in self.files.values():
            file.add([])
        for delivery in self.deliveries:
            delivery.finish(failed=kind is not None)
        for delivery in self.deliveries:
            delivery.wait()
