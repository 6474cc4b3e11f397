"""metrics.jsonl, and the loggers that get the same figures."""

import dataclasses
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from memtune.config.schema import Config
from memtune.errors import UserError
from memtune.runtime.device import derive_seed

FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole lines. A run that was killed may have left part of one."""
    text = (folder / FILE).read_text("utf-8") if (folder / FILE).is_file() else ""
    try:
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except ValueError as error:
        raise UserError(f"{folder / FILE} has a line that is not JSON ({error}). Remove that line.") from error


def warm_speed(lines: list[dict[str, Any]]) -> float:
    """Tokens a second, leaving out the first step, which compiles."""
    warm = lines[1:] or lines
    return sum(line["tokens"] for line in warm) / sum(line["tokens"] / line["tokens_per_second"] for line in warm)


def check_loggers(config: Config) -> None:
    for name in config.log_to:
        if not find_spec(name):
            raise UserError(f"log_to has {name}, which is not installed. Run: pip install {name}")


class MetricsLog:
    """Appends after `steps_done`, dropping lines of later steps, which a resumed run takes again."""

    def __init__(self, config: Config, steps_done: int, started: str) -> None:
        folder = Path(config.output_dir)
        self.lines = [line for line in read_metrics(folder) if line["step"] <= steps_done]
        partial = folder / f"{FILE}.partial"
        partial.write_text("".join(json.dumps(line) + "\n" for line in self.lines), "utf-8")
        self.file = partial.replace(folder / FILE).open("a", encoding="utf-8", buffering=1)
        self.board: Any = None
        self.wandb: Any = None
        if "tensorboard" in config.log_to:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)
        if "wandb" in config.log_to:
            import wandb

            identity = f"{derive_seed(started):08x}"
            settings = dataclasses.asdict(config)
            self.wandb = wandb.init(dir=folder, name=folder.name, id=identity, resume="allow", config=settings)

    def write(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        self.file.write(json.dumps(line) + "\n")
        figures = {name: value for name, value in line.items() if name != "step" and value is not None}
        for name, value in figures.items() if self.board else ():
            self.board.add_scalar(name, value, line["step"])
        if self.wandb:
            self.wandb.log(figures, step=line["step"])

    def close(self) -> None:
        self.file.close()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()
