"""Annotators, which add the columns that a method's loss reads to a step's batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from memtune.config import Config
from memtune.data.batching.batch import PackedBatch
from memtune.data.loader import StepLoader
from memtune.engine.engine import Engine
from memtune.loading.model import ModelSpec, with_vision
from memtune.loading.task import Task
from memtune.methods.second_model import SecondModel
from memtune.reporting.log import MetricsLog

Batches = Sequence[PackedBatch]


class KeptFile(Protocol):
    """A file in the run's folder, for what a method would otherwise have to compute again after a resume."""

    def read(self) -> bytes | None: ...

    def write(self, content: bytes) -> None: ...


class Job(NamedTuple):
    """A run or an evaluation, before its weights load."""

    config: Config
    model: ModelSpec
    data: StepLoader
    load_engine: Callable[[], Engine]
    second_model: SecondModel | None
    steps: Callable[[], Iterable[Batches]]  # yields every step's batches that the annotator will be given
    start: Config | None  # describes the model that training starts from, if that is known
    is_untrained: bool  # `model` still has the weights that training starts from
    kept: KeptFile | None

    def frozen_engine(self, config: Config) -> Engine:
        """An engine that runs another model on this job's batches."""
        config = with_vision(config) if self.data.has_images else config
        model = ModelSpec(config, Task(), self.data.vocabulary, frozen=True)
        return Engine(model, config, max_tokens=self.data.max_tokens)


class BatchAnnotator:
    """Calling it gives a step's batches the columns that the method's loss reads. All ranks must call it together.

    This base class adds none. A recipe makes it with no arguments, and `Run.load` gives it the job.
    """

    frozen: Engine | None = None  # the engine of a second model, if it holds one

    def load(self, job: Job) -> Engine:
        """Load the job's engine. Before that, a subclass refuses what cannot work, and does what needs an empty device."""
        self.job, self.engine = job, job.load_engine()
        return self.engine

    def __call__(self, batches: Batches) -> Batches:
        return batches

    def for_scoring(self, batches: Batches) -> Batches:
        """The same for held-out batches. Whatever is drawn at random for them is the same at every step."""
        return self(batches)

    def write_files(self, log: MetricsLog) -> None:
        """Put what is new in the run's folder. The first rank calls it after each step, when the folder is this run's."""

    def close(self) -> None:
        if self.frozen:
            self.frozen.close()
        self.frozen = None
