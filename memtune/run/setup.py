"""Setting a run up: from a model and its data to a loaded engine. All that can be refused is, before any weight loads."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch

from memtune.checkpoint import resume
from memtune.checkpoint.saved import Checkpoint, Progress
from memtune.config import Config
from memtune.config.loading import with_python_rows
from memtune.config.schema import PYTHON_ROWS
from memtune.config.sizes import format_size
from memtune.data import summary
from memtune.data.loader import Data
from memtune.engine.engine import Engine
from memtune.engine.savers import shares_prefixes
from memtune.errors import notice
from memtune.hub import download
from memtune.loading.model import Model
from memtune.losses.loss import LossFunction, as_loss, reads_only_trained_rows
from memtune.methods.targets import Batches, Job
from memtune.plan.budget import within_budget
from memtune.plan.estimate import Planner
from memtune.run import preflight
from memtune.runtime import ranks
from memtune.runtime.device import device_name


def out_of_patience(config: Config, progress: Progress) -> bool:
    patience = config.validation.patience if config.validation else None
    return patience is not None and progress.validations_since_best >= patience


def _as_recorded(config: Config) -> Config:
    """The config that the run saves. Whoever runs that again must not remove this run, or get a newer base model."""
    if config.model.revision and not download.is_hub_id(config.model.source):
        notice("model.revision does nothing here: the model is a folder.")
    model = dataclasses.replace(config.model, revision=download.commit_of(config.model))
    return dataclasses.replace(config, model=model, overwrite=False, resume_with_changed_data=False)


def _starting_progress(config: Config, model: Model, data: Data, checkpoint: Checkpoint | None) -> Progress:
    progress = Progress()
    if checkpoint:
        resume.check_settings(checkpoint, config, ranks.world_size())
        resume.check_base(checkpoint, model.with_trained(checkpoint))
        progress = resume.progress_to_go_on_from(checkpoint, config, data)
        notice(f"Resuming from {checkpoint.folder}.")
    if config.resume_with_changed_data and not (checkpoint and checkpoint.progress.data != data.fingerprint):
        notice("resume_with_changed_data does nothing here: the run is not resumed with other tokens.")
    return dataclasses.replace(
        progress,
        data=data.fingerprint,
        data_origins=data.origins,
        validation_data=data.validation_fingerprint,
        rows_per_epoch=data.rows_per_epoch,
        vocabulary=data.vocabulary,
        end_token=data.end_token,
        trained_on_chat=bool(data.tally.counts["chat"]),
        best_by=resume.best_by(config),
    )


class Setup:
    """What is settled before the weights load: the `config` as it will run, its `progress`, and the `planner`.

    The data is told where to go on from, what size of micro-batch a memory budget has chosen, and whether
    prefixes are shared.
    """

    def __init__(
        self,
        config: Config,
        device: torch.device,
        model: Model,
        data: Data,
        loss: LossFunction | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        if data.config.dataset.source == PYTHON_ROWS:
            config = with_python_rows(config)
        if data.has_images and not model.sees:
            model = model.seeing()
            config = dataclasses.replace(config, model=dataclasses.replace(config.model, vision=True))
        if data.labels:
            model = model.with_labels(data.labels)
            config = dataclasses.replace(config, classification=model.config.classification)
        self.progress = progress = _starting_progress(config, model, data, checkpoint)
        if checkpoint:
            model = model.holding(checkpoint.weights)
        config, count = _as_recorded(config), ranks.world_size()
        notice(f"Device: {device_name(device)}" + (f", {count} ranks." if count > 1 else "."))
        data.continue_from(progress.step, progress.rows_done, ended=out_of_patience(config, progress))
        for line in summary.describe(data):
            notice(line)
        criterion, sequences_per_row = as_loss(loss) if loss else None, data.longest_row / config.dataset.max_seq_len
        # Any other loss may depend on which examples are in a micro-batch, or take memory for each of their tokens.
        regroups = criterion is not None and reads_only_trained_rows(criterion) and not config.grpo
        data.set_sharing(shares_prefixes(config, model.decoder), regroups)
        growth = data.training.growth if data.regroups else 1
        self.planner = Planner(model, device, count, ranks.is_distributed(), criterion, sequences_per_row, growth)
        self.config = within_budget(self.planner, config)
        if self.config.batch_size != config.batch_size:
            data.set_batch_size(self.config.batch_size)
        self.data, self.checkpoint = data, checkpoint
        self.model = model.with_config(self.config).with_trained(checkpoint or model.trained)
        self._check()
        self._record_base()

    def _record_base(self) -> None:
        model = self.model
        if not self.progress.base and model.needs_base_weights and model.base.identity:
            self.progress.base = list(model.base.identity)
        if (
            model.adapter
            and not self.checkpoint
            and (difference := model.base.difference_from(model.adapter.base_identity))
        ):
            notice(f"The adapter in lora.init_from may not fit: {difference}.")

    def _check(self) -> None:
        config, planner, data = self.config, self.planner, self.data
        estimate = planner.estimate(config, data.max_tokens)
        preflight.check_memory(planner, config, estimate, data.max_tokens)
        preflight.offer_spare_memory(planner, config, estimate, data.max_tokens)
        preflight.check_disk(planner, config, estimate)
        preflight.check_end_token(self.model, data)
        if config.profile_step and not data.steps_done < config.profile_step <= len(data):
            notice(f"profile_step={config.profile_step} does nothing: the run does not take that step.")

    def job(self) -> Job:
        """For the method's `Targets`."""
        data = self.data

        def steps() -> Iterator[Batches]:
            yield from data.validation()
            yield from (step.batches for step in data)

        is_untrained = self.model.trained is None
        return Job(self.config, self.model, data, steps, self.config, is_untrained, Path(self.config.output_dir))

    def load_engine(self) -> Engine:
        stop_ids = self.model.stop_ids(self.data.tokenizer, self.data.end_token)
        engine = Engine(self.model, self.config, max_tokens=self.data.max_tokens, stop_ids=stop_ids)
        if self.data.shares_prefixes and not engine.shares_prefixes:  # the model's check with its weights said no
            self.data.set_sharing(False, False)
            engine.max_tokens = self.data.max_tokens
            peak = self.planner.estimate(self.config, engine.max_tokens).device.total
            notice(f"Without shared prefixes, the predicted peak is {format_size(peak)}.")
        if self.checkpoint:
            updates = self.progress.step * (self.config.grpo.iterations if self.config.grpo else 1)
            engine.load_state(self.checkpoint.saved_pieces, updates)
        return engine
