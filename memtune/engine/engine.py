"""The engine: it loads a model, and runs it for a training step or forward only, exactly under any mix of savers."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from memtune.config.schema import Config
from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.micro_batch import MicroBatch
from memtune.engine.callbacks import Callbacks, HookCheck, OnEmbeddings, OnGradient
from memtune.engine.loaded import LoadedModel
from memtune.engine.savers import no_sharing_notice, shares_prefixes
from memtune.engine.step import TrainingStep, bad_gradient_in_backward
from memtune.engine.totals import Totals, denominator
from memtune.engine.units import Unit
from memtune.errors import UserError, notice, suggestion
from memtune.generation.answers import Stops, Tokens
from memtune.generation.generate import Request, write_answers
from memtune.generation.sampling import Sampling
from memtune.loading.model import ModelSpec
from memtune.losses.loss import LossFunction, as_loss, reads_only_trained_rows
from memtune.models.head import Head
from memtune.optim import saving
from memtune.peft.lora import adapters_off, trained_in_full
from memtune.runtime import ranks
from memtune.runtime.device import HOST, read_back, synchronize
from memtune.runtime.seeds import derive_seed, reseed

Result = TypeVar("Result")


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the step, on all ranks
    lr: float | None
    tokens: int
    grad_norm: float | None  # known when clipping
    metrics: dict[str, float] = field(default_factory=dict)  # the mean of each metric that the loss returned


class Parameter(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    trainable: bool


class SavedRows(NamedTuple):
    """The rows of a trained parameter that this rank holds."""

    name: str
    rows: range
    values: torch.Tensor


class StatePart(NamedTuple):
    """A unit's weights, or a bucket's optimizer state. Its tensors are valid until the next part is asked for."""

    name: str
    weights: Sequence[SavedRows] = ()
    pieces: Sequence[saving.SavedPiece] = ()


class Engine:
    """Loads a model and runs it with just the savers that the config names. `memtune.Engine` also applies the budget."""

    def __init__(
        self, model: ModelSpec, config: Config, *, max_tokens: int | None = None, stop_ids: list[int] | None = None
    ) -> None:
        self.model, self.config, self._stop_ids = model, config, stop_ids
        self.loaded = LoadedModel(model, config, max_tokens or config.batch_size * config.dataset.max_seq_len)
        self.device = self.loaded.device
        self._check_hooks = HookCheck(model.decoder, model.own_hooks)
        self.steps_taken = 0
        self.last_result: StepResult | None = None
        self._is_stepping = self._step_is_unfinished = self._holds_head = False
        self._last_batches: Sequence[PackedBatch] = ()  # kept until their step succeeds, for `has_diverged`
        self._times_sampled = 0  # since the last step
        self._last_read_unit = self.loaded.units.embedding
        # The token ids of the batches that `forward` has run.
        self._ran_forward = weakref.WeakValueDictionary[int, torch.Tensor]()
        self.shares_prefixes = shares_prefixes(config, model.decoder)  # loading may have ruled sharing out
        if config.share_prefixes and (why_not := no_sharing_notice(model.decoder)):
            notice(why_not)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        return self.model.stop_ids() if self._stop_ids is None else self._stop_ids

    def _micro_batches(
        self, batches: Sequence[PackedBatch], only_trained_rows: bool, may_share: bool = True
    ) -> list[MicroBatch]:
        return [
            MicroBatch(batch, self.device, self.shares_prefixes and may_share, only_trained_rows) for batch in batches
        ]

    def train_step(
        self,
        batches: Sequence[PackedBatch],
        loss: LossFunction,
        lr_factor: float = 1.0,
        *,
        on_embeddings: OnEmbeddings | None = None,
        on_gradient: OnGradient | None = None,
    ) -> StepResult:
        """See `memtune.Engine.train_step`."""
        self._check_hooks()
        if on_embeddings and not self.loaded.units.blocks:
            raise UserError(
                f"on_embeddings cannot reach this model's embeddings, since {self.model.decoder.one_stage_reason}."
            )
        if not batches:
            raise UserError("train_step was given no batch. Every rank needs at least one.")
        decoder, criterion = self.model.decoder, as_loss(loss)
        if criterion is not loss and any(batch.weights is not None for batch in batches):
            notice(
                "The rows give a weight for each token. A loss of your own must apply batch.weights, or call CrossEntropy."
            )
        denominators = [denominator(criterion, batch) for batch in batches]
        tokens = sum(batch.tokens for batch in batches if not batch.is_padding)
        all_tokens, divisor = ranks.all_sum(torch.tensor([tokens, sum(denominators)], dtype=torch.float64)).tolist()
        seed = derive_seed(self.config.seed, self.steps_taken, ranks.rank())  # so that a resume draws the same
        reseed(self.device, seed)
        seeds = None
        if decoder.has_dropout:
            decoder.train(not self._compares_probabilities(batches))
            seeds = [derive_seed(self.config.seed, self.steps_taken, ranks.rank(), i) for i in range(len(batches))]

        self.drop_unfinished_step()
        self._release_head()
        self.loaded.set_mode(training=True, step=self.steps_taken)
        self._step_is_unfinished, self._last_batches = True, batches
        callbacks = Callbacks(on_embeddings, on_gradient, self.device, seed)
        step = TrainingStep(self.loaded, self.steps_taken + 1, criterion, 1 / (divisor or 1), lr_factor, callbacks)
        group_size = len(batches) if self.loaded.savers.layer_major else 1
        with self._stepping():
            for start in range(0, len(batches), group_size):
                group = slice(start, start + group_size)
                # An edit gives each example its own embeddings, so no prefix is then common to two.
                micro_batches = self._micro_batches(
                    batches[group], reads_only_trained_rows(criterion), not on_embeddings
                )
                passes = self.loaded.passes(micro_batches, seeds[group] if seeds else None)
                step.run(passes, denominators[group], completes=group.stop == len(batches))
        step.finish()
        self._step_is_unfinished, self._last_batches = False, ()
        self.steps_taken, self._times_sampled = self.steps_taken + 1, 0
        lr = self.loaded.updates.lr
        lr = None if lr is None else lr * lr_factor
        self.last_result = StepResult(step.loss, lr, int(all_tokens), step.norm, step.metrics)
        return self.last_result

    def _compares_probabilities(self, batches: Sequence[PackedBatch]) -> bool:
        """Whether the loss compares the model's output with another's, so that dropout on one side would bias it.

        A custom method is taken to do so if it runs `forward` on a batch, and then gives that batch columns for its loss.
        """
        if not self.model.task.allows_dropout:
            return True
        if not any(id(b.input_ids) in self._ran_forward and (b.sequence_columns or b.token_columns) for b in batches):
            return False
        if self.config.lora and self.config.lora.dropout:
            notice("lora.dropout does nothing here: the loss is given results of engine.forward, which has no dropout.")
        return True

    def drop_unfinished_step(self) -> None:
        """Drop the gradients left by a step that raised or was interrupted, so that they are not added to the next step's."""
        if self._step_is_unfinished:
            for unit in self.loaded.units.all:
                self.loaded.weights.take_gradients(unit)
                self.loaded.weights.release(unit)
                self.loaded.pending_gradients.take(unit.name)
            self._step_is_unfinished = False

    def check_last_step(self) -> None:
        """Raise if the last step had a non-finite gradient, which otherwise only the next step would find. All ranks call this."""
        if self.loaded.updates.faults is not None and ranks.all_max(int(read_back(self.loaded.updates.take_faults()))):
            self.loaded.updates.is_partial = True
            raise bad_gradient_in_backward(self.steps_taken, may_have_changed_weights=True)

    def has_diverged(self) -> bool:
        """Whether the model's outputs on a failed step's batches are non-finite, so the loss is not to blame. All ranks call this."""

        def is_finite(hidden: torch.Tensor, head: nn.Module, batch: PackedBatch) -> bool:
            return bool(read_back(hidden.isfinite().all() & head(hidden[-64:]).isfinite().all()))

        return bool(ranks.all_max(not all(self.forward(self._last_batches, is_finite))))

    @property
    def has_whole_weights(self) -> bool:
        """Whether this rank's weights are those after `steps_taken` steps, and not partly those of a step that failed."""
        return not self.loaded.updates.is_partial

    def _check_base_model_is_at_hand(self) -> None:
        if not trained_in_full(self.model.decoder):
            return
        cause = "adapters=False cannot give the base model, since weights outside the adapters have been trained."
        if self.model.trained or self.model.adapter:
            raise UserError(
                f"{cause} They were loaded from a checkpoint or a saved adapter. Save what you need of the base model "
                "when the run first starts, or ask an Engine that you make of it before this one."
            )
        if self.steps_taken:
            raise UserError(
                f"{cause} Train adapters alone, or find what you need of the base model before the first step."
            )

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        self._is_stepping = True
        try:
            with torch.enable_grad():
                yield
        finally:
            self._is_stepping = False

    def forward(
        self,
        batches: Iterable[PackedBatch],
        function: Callable[[torch.Tensor, nn.Module, PackedBatch], Result],
        adapters: bool = True,
        *,
        only_trained_rows: bool = False,
    ) -> list[Result]:
        """What `function(hidden, head, batch)` returns for each batch, with no gradients and no dropout.

        With `adapters=False`, the model is the base model. With `only_trained_rows`, the function promises to read only
        `hidden[batch.trained_rows]`. All ranks must call this together, each with its own batches.
        """
        self._check_hooks()
        batches = list(batches)
        self._ran_forward.update({id(batch.input_ids): batch.input_ids for batch in batches})
        return self._forward(batches, function, adapters, only_trained_rows)

    def _forward(
        self, batches: Sequence[PackedBatch], function: Callable[..., Result], adapters: bool, only_trained_rows: bool
    ) -> list[Result]:
        results = []
        group_size = self.config.gradient_accumulation_steps if self.loaded.savers.layer_major else 1
        with self._inference(adapters):
            # A rank that has run out of batches still takes part in gathering the weights.
            for start in range(0, ranks.all_max(len(batches)), group_size):
                micro_batches = self._micro_batches(batches[start : start + group_size], only_trained_rows)
                results += self.loaded.run_forward(micro_batches, function)
        return results

    def head(self) -> Head:
        """The output head, for another model's loss to apply. It stays on the device until this engine next runs."""
        if self.loaded.units.blocks:  # a model that runs as one stage gives logits in place of hidden states
            self.loaded.weights.fetch(self.loaded.units.head)
            self._holds_head = True
        return self.model.decoder.head()

    def _release_head(self) -> None:
        if self._holds_head:
            self.loaded.weights.release(self.loaded.units.head)
            self._holds_head = False

    @contextlib.contextmanager
    def _inference(self, adapters: bool) -> Iterator[None]:
        decoder = self.model.decoder
        if self._is_stepping:
            raise UserError(
                "engine.forward and engine.generate cannot run inside a loss. Call them before train_step, and hand "
                "their results to the loss with batch.with_columns."
            )
        if not adapters:
            self._check_base_model_is_at_hand()
        if decoder.has_dropout:
            decoder.eval()
        self._release_head()
        if adapters:
            self.loaded.set_mode(training=False, step=self.steps_taken)
        with torch.no_grad(), contextlib.nullcontext() if adapters else adapters_off(decoder):
            yield

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int | Sequence[int] | None = None,
        *,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop_ids: Collection[int] | None = None,
        adapters: bool = True,
        batch_size: int | None = None,
        stop_strings: Collection[str] = (),
        tokenizer: Any = None,
    ) -> list[Tokens]:
        """For each prompt's token ids, those of its answer. An answer that was not cut off ends with its stop token.

        At temperature 0 the likeliest token is taken. With no seed, each call draws anew, and a resumed run draws the
        same. With a seed for each prompt, an answer's draws do not depend on the others or on the rank, though in bf16
        the rounding of its logits does. `stop_ids` replaces the model's own. An answer also ends with the token that
        completes any of `stop_strings`, for which `tokenizer` is needed. `batch_size` limits the answers that are written
        at once. Each list of ids has their `logprobs`. All ranks must call this together, each with its own prompts.
        """
        if seed is None:
            seed = derive_seed(self.config.seed, self.steps_taken, self._times_sampled)
            if temperature:
                self._times_sampled += 1
        sampling = Sampling(max_new_tokens, temperature, top_p, top_k, seed, batch_size)
        stops = Stops(self.stop_ids if stop_ids is None else stop_ids, stop_strings, tokenizer)
        return self.answer(Request(prompts, sampling, stops), adapters)

    def answer(self, request: Request, adapters: bool = True) -> list[Tokens]:
        """Generate answers for a `Request`, which can also carry images and a callback that sees each answer grow."""
        with self._inference(adapters):
            return write_answers(self.loaded, request, self.config.share_prefixes, self.config.compile)

    def evaluate(self, steps: Iterable[Sequence[PackedBatch]], loss: LossFunction) -> float:
        """The mean of the loss over all the batches of `steps`, on all ranks. A router's loss is no part of it."""
        return self.measure(steps, loss)["loss"]

    def measure(self, steps: Iterable[Sequence[PackedBatch]], loss: LossFunction) -> dict[str, float]:
        """The mean of the loss, under the key `loss`, and of each of its metrics, over all the batches of `steps` on all ranks."""
        criterion, totals, count = as_loss(loss), Totals(self.device), 0.0

        def add(hidden: torch.Tensor, head: nn.Module, batch: PackedBatch) -> None:
            totals.add(criterion(hidden, head, batch), batch)

        for batches in steps:
            count += sum(denominator(criterion, batch) for batch in batches)
            self._forward(batches, add, adapters=True, only_trained_rows=reads_only_trained_rows(criterion))
        if not totals.per_batch:
            raise UserError("There is nothing to evaluate on. Set validation.share, or validation.source.")
        sums = list(map(math.fsum, torch.stack(totals.per_batch).T.tolist()))
        *sums, count = ranks.all_sum(torch.tensor([*sums, count], dtype=torch.float64)).tolist()
        return {name: total / (count or 1) for name, total in zip(("loss", *totals.metric_names), sums, strict=True)}

    def parameters(self) -> dict[str, Parameter]:
        """Describes each parameter, by its name. One that is tied to another is listed once."""
        return {name: Parameter(one.shape, one.dtype, one.requires_grad) for name, one in self.model.shapes.items()}

    def _find(self, name: str) -> tuple[Unit, str]:
        """Returns the unit that has a parameter, with the weights in the form that is evaluated, and its name there."""
        weights_move = self.loaded.savers.streamed or ranks.world_size() > 1 or self.loaded.updates.has_modes
        if self._is_stepping and weights_move:
            raise UserError(
                "engine.tensor cannot run inside train_step when the weights are offloaded, sharded or averaged by "
                "the optimizer. Call it between steps."
            )
        if name not in self.model.shapes:
            if name not in (canonical_names := self.model.decoder.canonical_names()):
                raise UserError(f"The model has no parameter '{name}'.{suggestion(name, canonical_names)}")
            name = canonical_names[name]
        self.loaded.set_mode(training=False, step=self.steps_taken)
        unit = next(unit for unit in self.loaded.units.all if name in unit.shapes)
        if self._last_read_unit is not unit:  # a unit stays fetched while its tensors are asked for in turn
            self.loaded.weights.release(self._last_read_unit)
            self._last_read_unit = unit
        return unit, name

    def _whole(self, name: str) -> torch.Tensor:
        if read_rows := self.loaded.table_rows.get(name):
            return read_rows(torch.arange(len(self.model.shapes[name])))
        return self.loaded.weights.whole(*self._find(name))

    def read_tensor(self, name: str) -> torch.Tensor:
        """As `tensor`, but it may be the weight itself, and so is valid only until the engine next runs."""
        return self._whole(name).cpu()

    def tensor(self, name: str) -> torch.Tensor:
        """A copy of a parameter, whole and on the host. All ranks must ask for it together."""
        return self._whole(name).to(HOST, copy=True)

    def set_tensor(self, name: str, value: torch.Tensor) -> None:
        """Give a parameter that trains another value. All ranks must do so together, each with all of it."""
        if self._is_stepping:
            raise UserError("engine.set_tensor cannot run inside train_step. Call it between steps.")
        if name not in self.model.trained_names and name in self.model.decoder.canonical_names():
            raise UserError(
                f"{name} is frozen, so no checkpoint or adapter would hold its new value. "
                "Train it, as with lora.also_train."
            )
        unit, name = self._find(name)
        shape, value = unit.shapes[name], torch.as_tensor(value).detach()
        if value.shape != shape.shape:
            raise UserError(f"{name} has shape {list(shape.shape)}, and its new value has {list(value.shape)}.")
        rows = self.loaded.layout.own_rows(len(shape))
        self.loaded.weights.local(unit)[name].copy_(value[rows.start : rows.stop])
        self.loaded.weights.release(unit, changed=True)

    def state_parts(self, with_optimizer: bool = True) -> Iterator[StatePart]:
        """All that training has changed on this rank, a part at a time, so that offloaded tensors never gather.

        Where there are several copies of the model, the ranks of the first have it all, and the others have nothing.
        """
        self.loaded.set_mode(training=False, step=self.steps_taken)
        if (layout := self.loaded.layout).own_replica:
            return
        for unit in self.loaded.units.all:
            if shards := [shard for shard in unit.shards(layout.own_shard, layout.shards) if shard.rows]:
                local = self.loaded.weights.local(unit)
                yield StatePart(unit.name, weights=[SavedRows(s.name, s.rows, local[s.name]) for s in shards])
                del local
                self.loaded.weights.release(unit)
        if not with_optimizer:
            return
        synchronize(self.device)  # the host reads paged state directly
        for bucket in self.loaded.updates:
            yield StatePart(
                f"state-{bucket.key}",
                pieces=list(saving.saved_pieces(bucket, self.loaded.updates.store.peek(bucket.key))),
            )

    def load_state(self, saved: saving.SavedPieces | None, steps_taken: int) -> None:
        """Put the optimizers' state back, if it was saved. The weights came with the model: see `ModelSpec.start_from`."""
        if saved:
            for bucket in self.loaded.updates:
                self.loaded.updates.store.put(bucket.key, saving.restore(bucket, saved))
            self.loaded.updates.resume_in_evaluation()
        self.loaded.updates.store.flush()
        self.steps_taken = steps_taken

    def close(self) -> None:
        """Free the offload buffers and files."""
        self.loaded.close()
