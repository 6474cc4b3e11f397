"""A model ready to be loaded: its decoder on the meta device, and where each tensor will come from."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch

from memtune.config.patterns import matches
from memtune.config.schema import Config, LoraConfig
from memtune.errors import UserError, listing, notice
from memtune.models.architecture import read_architecture
from memtune.models.decoder import Decoder
from memtune.models.tensors import GrownVocabulary, ModelFiles, RandomTensors, TensorSource
from memtune.peft.format import SavedAdapter
from memtune.peft.lora import add_adapters
from memtune.peft.tensors import AdaptedTensors
from memtune.runtime import hub
from memtune.runtime.description import read_settings
from memtune.runtime.device import HOST, weight_dtype


class Model:
    """The model that a config describes. It holds no weights until an `Engine` loads it.

    `vocabulary` is the tokenizer's size. The embedding grows to it when tokens were added, and never shrinks.
    """

    def __init__(self, config: Config, vocabulary: int = 0, *, shape_only: bool = False) -> None:
        self.config = config
        self.settings: dict[str, Any] = read_settings(config.model, shape_only)
        self.stored_shape = read_architecture(self.settings)
        self.adapter = SavedAdapter(config.lora.init_from) if config.lora and config.lora.init_from else None
        self.lora = self._settle_lora(config.lora)
        vocabulary = max(vocabulary, self.stored_shape.vocabulary, self.adapter.vocabulary() if self.adapter else 0)
        self.decoder = Decoder(
            dataclasses.replace(self.stored_shape, vocabulary=vocabulary), weight_dtype(config.dtype)
        )
        if self.lora:
            add_adapters(self.decoder, self.lora)
        if self.adapter:
            self.adapter.check_fits(self.decoder)
        self.shapes: dict[str, torch.Tensor] = dict(self.decoder.named_parameters())
        # Each trained tensor's name, with the name that it is held under: they differ for a tied head.
        held = {id(shape): name for name, shape in self.shapes.items()}
        every_name = self.decoder.named_parameters(remove_duplicate=False)
        self.trained_names = {name: held[id(shape)] for name, shape in every_name if shape.requires_grad}
        self.trained: TensorSource | None = None  # a checkpoint's values for the tensors that train

    def _settle_lora(self, lora: LoraConfig | None) -> LoraConfig | None:
        if stored := self.settings.get("quantization_config"):
            if not (stored.get("load_in_4bit") and stored.get("bnb_4bit_quant_type") == "nf4"):
                raise UserError("Of quantised models, memtune loads only bitsandbytes NF4. Use the 16-bit model.")
            if not (lora and lora.quantize_base):
                notice("The model is stored in NF4 and is expanded to 16 bits. lora.quantize_base=true keeps it in 4.")
        if lora is None:
            return None
        if self.adapter:
            asked, lora = lora.also_train, self.adapter.lora(lora.quantize_base, lora.dropout)
            needed = [*asked, *["embed_tokens", "lm_head"] * bool(self.config.dataset.special_tokens)]
            if frozen := [pattern for pattern in needed if not any(matches(name, pattern) for name in lora.also_train)]:
                raise UserError(
                    f"lora.also_train or dataset.special_tokens needs {listing(frozen)} to train, and the adapter in "
                    "lora.init_from does not hold that. Merge it with `memtune export`, and start a new adapter there."
                )
            notice(f"The adapter in {self.adapter.folder} sets the rank ({lora.rank}), alpha, targets and DoRA.")
        if self.config.dataset.special_tokens and not self.adapter:
            notice("dataset.special_tokens: the embedding and the head train in full, so that the new rows can learn.")
            lora = dataclasses.replace(lora, also_train=[*lora.also_train, "embed_tokens", "lm_head"])
        return lora

    @property
    def folder(self) -> Path | None:
        """Where the model's description is, unless it is only a shape."""
        return None if self.config.model.random_weights else hub.fetch(self.config.model.source, hub.DESCRIPTION)

    @functools.cached_property
    def _stored(self) -> ModelFiles | RandomTensors:
        shapes = {name: p.shape for name, p in Decoder(self.stored_shape, self.decoder.dtype).named_parameters()}
        if self.config.model.random_weights:
            return RandomTensors(shapes, self.config.seed)
        return ModelFiles(hub.fetch(self.config.model.source, (*hub.DESCRIPTION, *hub.WEIGHTS)), shapes)

    def _stored_nf4(self, name: str) -> torch.Tensor | None:
        stored = self._stored
        return stored.packed(name) if isinstance(stored, ModelFiles) and name in stored.in_nf4 else None

    def tensors(self, device: torch.device = HOST) -> TensorSource:
        """The first value of each of the decoder's tensors."""
        if self.trained and not self.lora:
            return self.trained
        source: TensorSource = GrownVocabulary(self._stored, self.stored_shape.vocabulary)
        if self.lora:
            return AdaptedTensors(
                self.decoder, source, self._stored_nf4, self.trained or self.adapter, self.config.seed, device
            )
        return source
