"""The loop that writes answers: the scheduler lets prompts in, a prefill puts them in the cache, and steps add tokens."""

import contextlib
from collections.abc import Callable, Sequence

import torch

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.micro_batch import MicroBatch
from memtune.generation.answers import Answer, Turns
from memtune.generation.layers import PreparedLayers
from memtune.generation.memory import FETCHED_TOGETHER, Allotment
from memtune.generation.model import RunningModel
from memtune.generation.prefill import in_micro_batches, pieces_of
from memtune.generation.sampling import Sampling
from memtune.generation.scheduler import Admitted, Scheduler
from memtune.generation.step import READ_EVERY, CompiledRunner, Steps, padded_rows
from memtune.models.cache import Cache, prefill_batch
from memtune.models.stages import BlockRunner
from memtune.runtime import ranks
from memtune.runtime.device import for_device, is_host
from memtune.runtime.graphs import has_graphs

Record = Callable[[Answer, Sequence[int], Sequence[float]], None]  # takes an answer's new tokens and log-probabilities


class Writer:
    """Writes answers with a model that decodes in stages."""

    def __init__(
        self,
        model: RunningModel,
        layers: PreparedLayers,
        allotment: Allotment,
        sampling: Sampling,
        shares_prefixes: bool,
        compile: bool,
    ) -> None:
        self.model, self.device, self.layers, self.sampling = model, model.device, layers, sampling
        self.decoding, self.fetches = model.decoder.decoding(), bool(model.bytes_away())
        # Ranks that gather weights from each other must make the same number of passes.
        self.keeps_in_step = self.fetches and model.is_sharded
        # On a CPU, calling compiled code takes longer than what it saves on so few rows.
        self.runner = CompiledRunner() if compile and not is_host(self.device) else BlockRunner()
        # That takes a fifth off each small operator. Another library's model might keep a tensor from it for training.
        self.skips_autograd = is_host(self.device) and model.decoder.route == "native"
        self.scheduler = Scheduler(
            allotment.rows,
            allotment.slots,
            shares_prefixes,
            self.decoding.expires_after,
            self._move_row,
            self.decoding.image_token,
        )
        self.steps = self._over_a_new_cache()

    def _over_a_new_cache(self) -> Steps:
        cache = Cache(self.scheduler.slot_count, padded_rows(self.scheduler.rows, self.device), self.device)
        needs_the_host = self.fetches or self.model.decoder.has_tables_on_host
        return Steps(cache, self._logits, self.sampling, captures=has_graphs(self.device) and not needs_the_host)

    def _move_row(self, source: int, target: int) -> None:
        self.steps.cache.move_state(source, target)

    def _forward(self, batches: Sequence[PackedBatch], function: Callable[..., object]) -> list:
        """A pass of the engine, which fetches the weights that are away."""
        if self.keeps_in_step:
            ranks.all_max(1)
        return self.model.run_forward([MicroBatch.on_device(batch) for batch in batches], function)

    def _logits(self, batch: PackedBatch) -> torch.Tensor:
        with self.layers.in_use():
            if self.fetches:
                (logits,) = self._forward([batch], lambda hidden, head, _: head(hidden))
                return logits
            with torch.inference_mode() if self.skips_autograd else contextlib.nullcontext():
                return self.model.decoder(batch, self.runner)

    def _shift_positions(self, answers: Sequence[Answer]) -> None:
        shifts: dict[object, int] = {}  # the answers to one prompt have the same images
        for answer in answers:
            if answer.images and answer.images not in shifts:
                shifts[answer.images] = self.model.decoder.position_shift(
                    torch.from_numpy(answer.prompt), answer.images
                )
            answer.position_shift = shifts.get(answer.images, 0)

    def _prefill(self, admitted: Sequence[Admitted]) -> None:
        if self.scheduler.slot_count != self.steps.cache.slots:
            self.steps.close()
            self.steps = self._over_a_new_cache()
        cache, together = self.steps.cache, FETCHED_TOGETHER if self.fetches else 1
        for answer, row, _ in admitted:
            if answer.length == 1:  # it has nothing to prefill, so its row still has another answer's state
                cache.clear_state(row)
        self._shift_positions([one.answer for one in admitted])
        batches = in_micro_batches(pieces_of(admitted, self.scheduler.slots, may_cut=self.decoding.shares_prefixes))
        for start in range(0, len(batches), together):
            self._forward(
                [prefill_batch(cache, pieces) for pieces in batches[start : start + together]], lambda *_: None
            )

    def _advance(self, record: Record, turns: Turns) -> None:
        scheduler = self.scheduler
        self._prefill(scheduler.admit())
        steps = scheduler.reserve(for_device(self.device, READ_EVERY))
        if answers := scheduler.running:  # one that was alone may have outgrown the cache
            results = self.steps.run(answers, [scheduler.slots[answer] for answer in answers], steps, turns.meanwhile)
            for answer, (tokens, logprobs) in zip(answers, results, strict=True):
                record(answer, tokens, logprobs)
            scheduler.retire()
        scheduler.add(turns.next_turns(len(scheduler.running) + len(scheduler.waiting)))

    def write(self, answers: Sequence[Answer], record: Record, turns: Turns) -> None:
        """Write until all are finished, and give the cache's memory back. All ranks must call this together."""
        self.scheduler.add(answers)
        try:
            while self.scheduler.waiting or self.scheduler.running:
                self._advance(record, turns)
            while self.keeps_in_step and ranks.all_max(0):
                self.model.run_forward([], lambda *_: None)
        finally:
            self.steps.close()
            del self.steps, self.layers, self.scheduler  # these refer back to this, so nothing else would free them now
