"""The teacher in distillation: a frozen model in an engine of its own, which may be quantised or streamed."""

import itertools

import torch
from torch import nn

from memtune.data.batching.batch import IGNORED, PackedBatch
from memtune.engine.engine import Engine
from memtune.engine.layout import layout_here
from memtune.errors import UserError, notice
from memtune.methods.annotator import BatchAnnotator, Batches, Job
from memtune.methods.same_tokenizer import check_same_tokenizer
from memtune.methods.step_prompts import check_positions, places_and_ids
from memtune.models.head import Head
from memtune.runtime.seeds import derive_seed


def _hidden_at_trained_positions(hidden: torch.Tensor, head: nn.Module, batch: PackedBatch) -> torch.Tensor:
    return hidden.index_select(0, batch.trained_rows)


class Teacher(BatchAnnotator):
    """Adds the column `teacher`, with its final hidden state for each trained token. Logits would be many times the
    size, so its head stays on the device, for the loss to apply a chunk at a time.

    With `distillation.on_policy` it is given batches of prompts, and returns them with the answers that the student writes now.
    """

    def load(self, job: Job) -> Engine:
        if job.data.has_images:
            raise UserError("The data has images, and a teacher is shown none. Add model.vision=false to use its text.")
        is_on_disk = job.config.distillation and job.config.distillation.offload_teacher == "disk"
        if is_on_disk and layout_here(job.config).is_sharded:
            raise UserError(
                "distillation.offload_teacher=disk cannot hold shards. Use host, or data_parallel=replicate."
            )
        if job.config.dataset.special_tokens:
            notice("The teacher has never seen dataset.special_tokens, so it teaches badly where they occur.")
        assert job.second_model is not None and job.config.distillation is not None
        self._settings = settings = job.config.distillation
        if settings.on_policy:
            longest = int(job.data.training.corpus.lengths.max()) + settings.max_new_tokens
            check_positions(job, longest, "distillation.max_new_tokens")
        check_same_tokenizer(job.data.tokenizer, job.second_model.config.model, "distillation.teacher")
        self.frozen = job.frozen_engine(job.second_model.config)
        return super().load(job)

    def _with_answers(self, batches: Batches, step: int) -> Batches:
        """An answer's draws follow from its row and the step, so they are the same for any micro-batches and ranks."""
        by_batch = [list(places_and_ids(batch)) for batch in batches]
        asked = list(itertools.chain(*by_batch))
        seeds = [derive_seed(self.job.config.seed, step, *place) for place, _ in asked]
        answers = iter(self.engine.generate([ids for _, ids in asked], self._settings.max_new_tokens, 1.0, seeds))
        answered = []
        for prompts in by_batch:
            pairs = zip(prompts, answers, strict=False)
            examples = [(ids + answer, [IGNORED] * len(ids) + answer) for (_, ids), answer in pairs]
            answered.append(
                PackedBatch.from_examples(examples or [([0, 0], [0, 0])]).with_fields(is_padding=not examples)
            )
        return answered

    def __call__(self, batches: Batches) -> Batches:
        return self._annotated(batches, self.engine.steps_taken)

    def for_scoring(self, batches: Batches) -> Batches:
        return self._annotated(batches, step=0)

    def _annotated(self, batches: Batches, step: int) -> Batches:
        assert self.frozen is not None
        if self._settings.on_policy:
            batches = self._with_answers(batches, step)
        states = self.frozen.forward(batches, _hidden_at_trained_positions, only_trained_rows=True)
        self._head = self.frozen.head()
        return [batch.with_columns(by_token={"teacher": hidden}) for batch, hidden in zip(batches, states, strict=True)]

    def head(self) -> Head:
        return self._head
