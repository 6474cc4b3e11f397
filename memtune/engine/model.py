"""A model ready to be loaded: its decoder on the meta device, and where each tensor will come from."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch

from memtune.config.patterns import matches, select
from memtune.config.schema import Config, LoraConfig
from memtune.errors import UserError, listing, notice
from memtune.models.decoder import Decoder
from memtune.models.factory import build_model
from memtune.models.staged import Part, Staged
from memtune.models.tensors import GrownVocabulary, ModelFiles, Overlay, RandomTensors, TensorSource
from memtune.peft.format import SavedAdapter
from memtune.peft.lora import add_adapters
from memtune.peft.tensors import AdaptedTensors
from memtune.runtime import hub
from memtune.runtime.description import read_settings, with_text_setting
from memtune.runtime.device import HOST, weight_dtype


def _frozen(decoder: Staged, patterns: list[str]) -> set[str]:
    classes = {type(module).__name__ for module in decoder.modules()}
    by_class = [path for path, module in decoder.named_modules() if type(module).__name__ in patterns]
    return select(decoder.held_names(), [*by_class, *(p for p in patterns if p not in classes)], "model.freeze")


class Model:
    """The model that a config describes. It holds no weights until an `Engine` loads it.

    `vocabulary` is the tokenizer's size. The embedding grows to it when tokens were added, and never shrinks.
    """

    def __init__(self, config: Config, vocabulary: int = 0, *, shape_only: bool = False) -> None:
        self.config = config
        self.settings: dict[str, Any] = read_settings(config.model, shape_only)
        self.stored = build_model(self.settings, config, weight_dtype(config.dtype))  # as its files have it
        self.adapter = SavedAdapter(config.lora.init_from) if config.lora and config.lora.init_from else None
        self.lora = self._settle_lora(config.lora)
        vocabulary = max(vocabulary, self.adapter.vocabulary(self.stored) if self.adapter else 0)
        uneven = len(self.stored.get_parameter(self.stored.tables[1])) != self.stored.vocabulary
        if uneven and (config.dataset.special_tokens or vocabulary > self.stored.vocabulary):
            raise UserError("This model's embedding has more rows than its head, so no token can be added to it.")
        if vocabulary > self.stored.vocabulary:
            self.settings = with_text_setting(self.settings, "vocab_size", vocabulary)
        self.trained: TensorSource | None = None  # a checkpoint's values for the tensors that train
        self.build()

    def build(self, unsplittable: str | None = None) -> None:
        """Make the decoder. With a reason why it is `unsplittable`, it has one stage."""
        self.decoder = decoder = build_model(self.settings, self.config, self.stored.dtype, unsplittable)
        frozen = _frozen(decoder, self.config.model.freeze)
        if self.lora:
            add_adapters(decoder, self.lora, frozen)
        for name in () if self.lora else frozen:
            decoder.get_parameter(name).requires_grad_(False)
        if self.adapter:
            self.adapter.check_fits(decoder)
        self.shapes: dict[str, torch.Tensor] = dict(decoder.named_parameters())
        self.trained_names = {
            name: held for name, held in decoder.held_names().items() if self.shapes[held].requires_grad
        }
        if not self.trained_names:
            raise UserError("model.freeze leaves nothing to train. Remove a pattern.")

    def _settle_lora(self, lora: LoraConfig | None) -> LoraConfig | None:
        if stored := self.settings.get("quantization_config"):
            if not (stored.get("load_in_4bit") and stored.get("bnb_4bit_quant_type") == "nf4"):
                raise UserError("Of quantised models, memtune loads only bitsandbytes NF4. Use the 16-bit model.")
            if not (lora and lora.quantize_base):
                notice("The model is stored in NF4 and is expanded to 16 bits. lora.quantize_base=true keeps it in 4.")
        if lora is None:
            return None
        tables = [self.stored.embedding_path, self.stored.head_path] * bool(self.config.dataset.special_tokens)
        if self.adapter:
            asked, lora = lora.also_train, self.adapter.lora(lora.quantize_base, lora.dropout)
            needed = [*asked, *tables]
            if frozen := [pattern for pattern in needed if not any(matches(name, pattern) for name in lora.also_train)]:
                raise UserError(
                    f"lora.also_train or dataset.special_tokens needs {listing(frozen)} to train, and the adapter in "
                    "lora.init_from does not hold that. Merge it with `memtune export`, and start a new adapter there."
                )
            notice(f"The adapter in {self.adapter.folder} sets the rank ({lora.rank}), alpha, targets and DoRA.")
        if tables and not self.adapter:
            notice("dataset.special_tokens: the embedding and the head train in full, so that the new rows can learn.")
            lora = dataclasses.replace(lora, also_train=[*lora.also_train, *tables])
        return lora

    @property
    def folder(self) -> Path | None:
        """Where the model's description is, unless it is only a shape."""
        return None if self.config.model.random_weights else hub.fetch(self.config.model.source, hub.DESCRIPTION)

    @functools.cached_property
    def _first_values(self) -> ModelFiles | RandomTensors:
        if self.config.model.random_weights:
            return RandomTensors({name: p.shape for name, p in self.stored.named_parameters()}, self.config.seed)
        return ModelFiles(hub.fetch(self.config.model.source, (*hub.DESCRIPTION, *hub.WEIGHTS)), self.stored)

    def _stored_nf4(self, name: str) -> torch.Tensor | None:
        return self._first_values.packed(name) if isinstance(self._first_values, ModelFiles) else None

    def base_tensors(self) -> TensorSource:
        """The tensors of the model that training starts from, before any adapter or checkpoint."""
        return GrownVocabulary(self._first_values, self.stored)

    def tensors(self, device: torch.device = HOST) -> TensorSource:
        """The first value of each of the decoder's tensors."""
        if self.trained and all(shape.requires_grad for shape in self.shapes.values()):
            return self.trained
        source = self.base_tensors()
        if self.lora:
            return AdaptedTensors(
                self.decoder, source, self._stored_nf4, self.trained or self.adapter, self.config.seed, device
            )
        return Overlay(self.trained, self.trained_names, source) if self.trained else source

    def parts(self, plain: Staged) -> list[Part]:
        """How to save the tensors of `plain`, which is this model without adapters: as the source model's files do."""
        order = {name: number for number, (name, _) in enumerate(plain.named_parameters())}
        found: list[Part] = []
        spare: list[Part] = []
        if not isinstance(plain, Decoder) and isinstance(files := self._first_values, ModelFiles):
            found = [part for name, part in files.parts.items() if name == part.names[0]]
            spare = files.spare
        found += plain.usual_parts(order.keys() - {name for part in found for name in part.names})
        return [*sorted(found, key=lambda part: order[part.names[0]]), *spare]
