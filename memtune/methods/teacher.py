"""The teacher in distillation: a frozen model in an engine of its own, which may be quantised or streamed."""

import torch
from torch import nn

from memtune.data.batch import PackedBatch
from memtune.engine.engine import Engine
from memtune.errors import UserError, notice
from memtune.methods.same_tokenizer import check_same_tokenizer
from memtune.methods.targets import Batches, Job, Targets, second_model
from memtune.models.head import Head
from memtune.runtime import ranks


def _trained_rows(hidden: torch.Tensor, head: nn.Module, batch: PackedBatch) -> torch.Tensor:
    return hidden.index_select(0, batch.trained_rows)


class Teacher(Targets):
    """Adds the column `teacher`, with its final hidden state for each trained token. Logits would be many times the
    size, so its head stays on the device, for the loss to apply a chunk at a time."""

    frozen: Engine | None = None

    def before_loading(self, job: Job) -> None:
        super().before_loading(job)
        if job.data.has_images:
            raise UserError("The data has images, and a teacher is shown none. Add model.vision=false to use its text.")
        if ranks.is_distributed() and job.config.distillation and job.config.distillation.offload_teacher == "disk":
            raise UserError("distillation.offload_teacher=disk works on one device. With several, use host.")
        if job.config.dataset.special_tokens:
            notice("The teacher has never seen dataset.special_tokens, so it teaches badly where they occur.")
        model = second_model(job)
        assert model is not None
        check_same_tokenizer(job.data.tokenizer, model.config.model, "distillation.teacher")
        self.frozen = Engine(model, model.config, max_tokens=job.data.max_tokens)

    def __call__(self, batches: Batches) -> Batches:
        assert self.frozen is not None
        with self.frozen.keeping_head():
            states = self.frozen.forward_for_loss(batches, _trained_rows, adapters=True, only_trained_rows=True)
        return [batch.with_columns(by_token={"teacher": hidden}) for batch, hidden in zip(batches, states, strict=True)]

    def head(self) -> Head:
        assert self.frozen is not None
        return self.frozen.model.decoder.head()

    def close(self) -> None:
        if self.frozen:
            self.frozen.close()
        self.frozen = None
