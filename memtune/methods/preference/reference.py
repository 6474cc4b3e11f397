"""Reference log-probabilities for preference training, with no second model in memory.

Under plain LoRA they are found at each step, with the adapters off. Otherwise they are all found before the first step,
and kept in the run's folder. If a resumed run lacks some, it loads the starting model for them before its own weights.
"""

import contextlib
import gc
import itertools
from collections.abc import Iterator

import torch
import xxhash
from safetensors.torch import load, save

from memtune.config import Config
from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import examples_of
from memtune.engine.engine import Engine
from memtune.errors import UserError, notice
from memtune.losses.logprobs import sequence_logprobs
from memtune.methods.annotator import BatchAnnotator, Batches, Job
from memtune.methods.preference.mismatched import mismatched_batches
from memtune.methods.preference.variants import needs_reference
from memtune.methods.same_tokenizer import check_same_tokenizer
from memtune.methods.second_model import reference_config
from memtune.peft.lora import trained_in_full
from memtune.reporting.log import MetricsLog
from memtune.runtime import ranks
from memtune.runtime.progress import progress_bar
from memtune.runtime.tensors import as_bytes


def _keys(batch: PackedBatch) -> list[int]:
    """Returns a hash for each sequence, of its tokens, of which of them are trained, and of its images."""
    trained, keys = batch.positions[batch.trained_rows].split(batch.cu_trained.diff().tolist()), []
    for ids, positions, images in zip(examples_of(batch), trained, batch.images or itertools.repeat({}), strict=False):
        digest = xxhash.xxh3_64(ids.tobytes() + positions.numpy().tobytes())
        for tensor in images.values():
            digest.update(as_bytes(tensor.contiguous()).numpy().data)
        keys.append(digest.intdigest() >> 1)
    return keys


def _logprobs(engine: Engine, batches: Batches, adapters: bool = True) -> list[torch.Tensor]:
    return engine.forward(batches, sequence_logprobs, adapters, only_trained_rows=True)


class Reference(BatchAnnotator):
    """Adds the column `reference` for DPO, IPO and KTO, and `baseline` for KTO. ORPO and SimPO need neither."""

    def load(self, job: Job) -> Engine:
        assert job.config.preference is not None
        self.job, self.settings, self.known = job, job.config.preference, dict[int, float]()
        if self.settings.loss == "kto" and job.data.has_images:
            raise UserError(
                "KTO puts answers after other rows' prompts, which cannot be done with images. Use pairs, and DPO."
            )
        self.uses_adapters = not self.settings.reference and self._starts_from_base()
        finds_all_first = needs_reference(self.settings) and not self.uses_adapters
        if finds_all_first and job.kept and not job.is_untrained and (content := job.kept.read()):
            saved = load(content)
            self.known = dict(zip(saved["keys"].tolist(), saved["values"].tolist(), strict=True))
        self.saved = len(self.known)  # how many of the known log-probabilities the run's folder has
        is_another_model = self.settings.reference or not job.is_untrained
        if finds_all_first and is_another_model and any(map(self._lacks, self._all_batches())):
            with contextlib.closing(job.frozen_engine(self._reference_config())) as engine:
                self._find_all(engine)
            del engine
            gc.collect()
        engine = super().load(job)
        if finds_all_first and job.is_untrained and not self.known:
            self._find_all(engine)
        return engine

    def _starts_from_base(self) -> bool:
        start, model = self.job.start, self.job.model
        if start is None or (start.lora and start.lora.init_from):
            return False
        return bool(model.lora) and not trained_in_full(model.decoder)

    def _reference_config(self) -> Config:
        job = self.job
        if job.second_model:
            check_same_tokenizer(job.data.tokenizer, job.second_model.config.model, "preference.reference")
            return job.second_model.config
        if job.start is None:
            raise UserError("The model that this was tuned from is not known. Name it with preference.reference.")
        return reference_config(job.config, job.start.model, job.start.lora)

    def _mismatched(self, batches: Batches) -> list[PackedBatch]:
        if self.settings.loss != "kto":
            return []
        return mismatched_batches(batches, self.job.config.dataset.max_seq_len, self.job.data.max_tokens)

    def _all_batches(self) -> Iterator[Batches]:
        for batches in self.job.steps():
            yield [*batches, *self._mismatched(batches)]

    def _lacks(self, batches: Batches) -> bool:
        """Whether any rank has a sequence among its batches whose log-probability is not known."""
        return bool(ranks.all_max(any(key not in self.known for batch in batches for key in _keys(batch))))

    def _find_all(self, engine: Engine) -> None:
        notice("Finding the reference's log-probabilities for all the steps, so that no second model is held.")
        for batches in progress_bar(self._all_batches(), desc="Reference", unit=" steps", leave=False, delay=1):
            if self._lacks(batches):
                logprobs = zip(batches, _logprobs(engine, batches), strict=True)
                on_this_rank = {
                    key: value
                    for batch, values in logprobs
                    for key, value in zip(_keys(batch), values.tolist(), strict=True)
                }
                for values in ranks.all_gather(on_this_rank):
                    for key, value in values.items():
                        self.known.setdefault(key, value)

    def write_files(self, log: MetricsLog) -> None:
        if self.job.kept and len(self.known) > self.saved:
            self.saved = len(self.known)
            keys, values = torch.tensor(list(self.known), dtype=torch.int64), torch.tensor(list(self.known.values()))
            self.job.kept.write(save({"keys": keys, "values": values}))

    def _reference_logprobs(self, batches: Batches) -> list[torch.Tensor]:
        if self.uses_adapters:
            return _logprobs(self.engine, batches, adapters=False)
        if self._lacks(batches):
            raise UserError(
                "Reference was given batches that are not among the run's own. Give it `step.batches` as they are."
            )
        return [torch.tensor([self.known[key] for key in _keys(batch)]) for batch in batches]

    def _baseline(self, batches: Batches) -> float:
        """An estimate of the model's KL divergence from the reference. It is never negative."""
        mismatched = self._mismatched(batches)
        pairs = zip(_logprobs(self.engine, mismatched), self._reference_logprobs(mismatched), strict=True)
        gains = [gain for policy, reference in pairs for gain in (policy.cpu() - reference.cpu()).tolist()]
        total, count = ranks.all_sum(torch.tensor([sum(gains), len(gains)], dtype=torch.float64)).tolist()
        if not count:
            notice(
                "A step with only one prompt gives KTO no baseline, so that is 0 there. More rows in a step give one."
            )
        return max(0.0, total / (count or 1))

    def __call__(self, batches: Batches) -> Batches:
        if not needs_reference(self.settings):
            return batches
        columns = [{"reference": values} for values in self._reference_logprobs(batches)]
        if self.settings.loss == "kto":
            baseline = self._baseline(batches)
            columns = [added | {"baseline": torch.full_like(added["reference"], baseline)} for added in columns]
        return [batch.with_columns(added) for batch, added in zip(batches, columns, strict=True)]
