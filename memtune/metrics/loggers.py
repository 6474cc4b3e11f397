"""The loggers of `log_to`, which get the same figures as metrics.jsonl."""

import dataclasses
import numbers
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from memtune.config.fields import flatten
from memtune.config.schema import Config
from memtune.errors import UserError, first_line
from memtune.runtime.seeds import derive_seed


def _numeric(figures: dict[str, Any]) -> dict[str, float]:
    """A recipe may also log texts and lists, which TensorBoard and MLflow do not take."""
    return {name: float(value) for name, value in figures.items() if isinstance(value, numbers.Real)}


class Logger:
    """`started` is the time of the run's first start. A resume has the same, and so finds its earlier figures."""

    def __init__(self, config: Config, steps_done: int, started: str) -> None:
        raise NotImplementedError

    @staticmethod
    def check() -> None:
        """Refuse now, before any weight is loaded, if the logger cannot work."""

    def write(self, step: int, figures: dict[str, Any]) -> None:
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        raise NotImplementedError


class TensorBoard(Logger):
    def __init__(self, config: Config, steps_done: int, started: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first_step = steps_done + 1 if steps_done else 0  # an earlier attempt's figures are hidden from this step on
        self.writer = SummaryWriter(str(Path(config.output_dir) / "tensorboard"), purge_step=first_step)

    def write(self, step: int, figures: dict[str, Any]) -> None:
        for name, value in _numeric(figures).items():
            self.writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self.writer.close()


class WeightsAndBiases(Logger):
    def __init__(self, config: Config, steps_done: int, started: str) -> None:
        import wandb

        folder, identity = Path(config.output_dir), f"{derive_seed(started):08x}"
        self.run = wandb.init(
            dir=folder, name=folder.name, id=identity, resume="allow", config=dataclasses.asdict(config)
        )

    def write(self, step: int, figures: dict[str, Any]) -> None:
        self.run.log(figures, step=step)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=1 if failed else 0)


class MLflow(Logger):
    """MLflow's own settings choose the server and the experiment. Inside a run of the user's, this one is its child."""

    def __init__(self, config: Config, steps_done: int, started: str) -> None:
        import mlflow

        self.mlflow, parent = mlflow, mlflow.active_run()
        experiment, is_child = parent.info.experiment_id if parent else None, parent is not None
        same_start = f"tags.memtune_started = '{started}'"
        if earlier := mlflow.search_runs([experiment] if parent else None, same_start, output_format="list"):
            self.run_id = mlflow.start_run(earlier[0].info.run_id, nested=is_child).info.run_id
        else:
            name, tags = Path(config.output_dir).name, {"memtune_started": started}
            self.run_id = mlflow.start_run(None, experiment, name, nested=is_child, tags=tags).info.run_id
            mlflow.log_params(flatten(config))  # MLflow lets no parameter change, so a resume leaves them

    @staticmethod
    def check() -> None:
        import mlflow

        try:
            mlflow.search_experiments(max_results=1)
        except Exception as error:
            raise UserError(f"MLflow cannot be reached: {first_line(error)} Set MLFLOW_TRACKING_URI.") from error

    def write(self, step: int, figures: dict[str, Any]) -> None:
        self.mlflow.log_metrics(_numeric(figures), step=step, run_id=self.run_id, synchronous=False)

    def close(self, failed: bool) -> None:
        self.mlflow.flush_async_logging()
        self.mlflow.end_run("FAILED" if failed else "FINISHED")


LOGGERS: dict[str, type[Logger]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}


def check_loggers(config: Config) -> None:
    for name in config.log_to:
        if not find_spec(name):
            raise UserError(f"log_to has {name}, which is not installed. Run: pip install {name}")
        LOGGERS[name].check()
