"""A model ready to be loaded: its decoder on the meta device, and where each tensor will come from."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from memtune.config.patterns import matches, select
from memtune.config.schema import Config, LoraConfig
from memtune.errors import UserError, listing, notice
from memtune.hub import download
from memtune.hub.description import read_settings, with_text_setting
from memtune.hub.identity import Identity, identify
from memtune.loading.adapted import AdaptedTensors
from memtune.loading.factory import build_model
from memtune.loading.files import ModelFiles
from memtune.loading.sources import GrownVocabulary, Overlay, RandomTensors
from memtune.models.stages import FileMapping, StagedModel
from memtune.peft.format import SavedAdapter
from memtune.peft.placement import add_adapters, linear_layers_in_blocks
from memtune.runtime.device import HOST, weight_dtype
from memtune.runtime.tensors import Tensors, TensorSource


def _frozen_names(decoder: StagedModel, patterns: list[str]) -> set[str]:
    classes = {type(module).__name__ for module in decoder.modules()}
    by_class = [path for path, module in decoder.named_modules() if type(module).__name__ in patterns]
    by_name = [pattern for pattern in patterns if pattern not in classes]
    return select(decoder.held_names(), [*by_class, *by_name], "model.freeze")


def _multiply_in(decoder: StagedModel, matmul_dtype: str) -> None:
    layers: dict[str, Any] = {path: decoder.get_submodule(path) for path in linear_layers_in_blocks(decoder)}
    for layer in layers.values():
        layer.multiply_in(matmul_dtype)
    if left := {path.rpartition(".")[2] for path, layer in layers.items() if not layer.weight_format.is_traced}:
        notice(
            f"matmul_dtype={matmul_dtype} leaves out layers whose sizes are not multiples of 16: {listing(sorted(left))}."
        )
    if any(parameter.dim() == 3 and ".experts." in name for name, parameter in decoder.named_parameters()):
        notice(f"matmul_dtype={matmul_dtype} leaves out the experts, which do most of this model's arithmetic.")


class Model:
    """The model that a config describes. It holds no weights until an `Engine` loads it.

    `vocabulary` is the tokenizer's size. The embedding grows to it when tokens were added, and never shrinks.
    """

    def __init__(self, config: Config, vocabulary: int = 0, *, shape_only: bool = False) -> None:
        self.config = config
        self.settings: dict[str, Any] = read_settings(config.model, shape_only)
        self.stored = build_model(self.settings, config, weight_dtype(config.dtype))  # as its files have it
        self.adapter = (
            SavedAdapter(config.lora.init_from, self.stored) if config.lora and config.lora.init_from else None
        )
        self.trained: TensorSource | None = None  # see `with_trained`
        self._check_quantization()
        self.lora = self._effective_lora(config.lora) if config.lora else None
        self.settings = self._with_room_for(vocabulary)
        self.decoder = self._build_decoder()
        self.shapes: Tensors = dict(self.decoder.named_parameters())
        self.trained_names = {
            name: held for name, held in self.decoder.held_names().items() if self.shapes[held].requires_grad
        }
        if not self.trained_names:
            raise UserError("model.freeze leaves nothing to train. Remove a pattern.")

    def _check_quantization(self) -> None:
        if stored := self.settings.get("quantization_config"):
            if not (stored.get("load_in_4bit") and stored.get("bnb_4bit_quant_type") == "nf4"):
                raise UserError("Of quantised models, memtune loads only bitsandbytes NF4. Use the 16-bit model.")
            if not (self.config.lora and self.config.lora.quantize_base):
                notice("The model is stored in NF4 and is expanded to 16 bits. lora.quantize_base=true keeps it in 4.")

    def _effective_lora(self, asked: LoraConfig) -> LoraConfig:
        """The config's settings, with those that a saved adapter or new tokens decide."""
        for_new_tokens = []
        if self.config.dataset.special_tokens:
            for_new_tokens = [self.stored.embedding_path, self.stored.head_path]
        needed = [*asked.also_train, *for_new_tokens]
        if self.adapter is None:
            if for_new_tokens:
                notice(
                    "dataset.special_tokens: the embedding and the head train in full, so that the new rows can learn."
                )
            return dataclasses.replace(asked, also_train=needed)
        lora = self.adapter.lora(asked.quantize_base, asked.dropout)
        if frozen := [pattern for pattern in needed if not any(matches(name, pattern) for name in lora.also_train)]:
            raise UserError(
                f"lora.also_train or dataset.special_tokens needs {listing(frozen)} to train, and the adapter in "
                "lora.init_from does not hold that. Merge it with `memtune export`, and start a new adapter there."
            )
        notice(f"The adapter in {self.adapter.folder} sets the rank ({lora.rank}), alpha, targets, rsLoRA and DoRA.")
        return lora

    def _with_room_for(self, vocabulary: int) -> dict[str, Any]:
        """The model's config.json, with an embedding that is large enough for the tokenizer and for a saved adapter."""
        if self.adapter:
            vocabulary = max(vocabulary, self.adapter.vocab_size(self.stored))
        grows = vocabulary > self.stored.vocab_size
        head_rows = len(self.stored.get_parameter(self.stored.head_weight))
        if head_rows != self.stored.vocab_size and (grows or self.config.dataset.special_tokens):
            raise UserError("This model's embedding has more rows than its head, so no token can be added to it.")
        return with_text_setting(self.settings, "vocab_size", vocabulary) if grows else self.settings

    def _build_decoder(self) -> StagedModel:
        decoder = build_model(self.settings, self.config, self.stored.dtype)
        frozen = _frozen_names(decoder, self.config.model.freeze)
        if self.lora:
            add_adapters(decoder, self.lora, frozen)
        else:
            for name in frozen:
                decoder.get_parameter(name).requires_grad_(False)
        if self.config.matmul_dtype != "auto":
            _multiply_in(decoder, self.config.matmul_dtype)
        if self.adapter:
            self.adapter.check_fits(decoder)
        return decoder

    def with_trained(self, source: TensorSource | None) -> "Model":
        """The same model, in which the tensors that train start from a checkpoint's values."""
        model = copy.copy(self)
        model.trained = source
        return model

    def with_config(self, config: Config) -> "Model":
        """The same model, for a run whose other settings have changed since the model was made."""
        model = copy.copy(self)
        model.config = config
        return model

    @property
    def folder(self) -> Path | None:
        """Where the model's description is, unless it is only a shape."""
        if self.config.model.random_weights:
            return None
        return download.fetch_model(self.config.model)

    @functools.cached_property
    def _files(self) -> ModelFiles | None:
        if self.config.model.random_weights:
            return None
        folder = download.fetch_model(self.config.model, (*download.DESCRIPTION, *download.WEIGHTS))
        return ModelFiles(folder, self.stored)

    @functools.cached_property
    def identity(self) -> Identity | None:
        """That of the base model's files. Random weights have none."""
        return identify(self.folder, self._files.files.paths.values()) if self.folder and self._files else None

    @property
    def needs_base_weights(self) -> bool:
        return not (self.trained and all(shape.requires_grad for shape in self.shapes.values()))

    def has_weights_of(self, recorded: Sequence[str] | None) -> bool:
        return bool(recorded and self.identity and self.identity.weights == Identity(*recorded).weights)

    def difference_from(self, recorded: Sequence[str] | None) -> str | None:
        """Words for how the base model differs from the one with this identity, if it does."""
        if not (recorded and self.identity):
            return None
        source, expected = self.config.model.source, Identity(*recorded)
        if not self.has_weights_of(recorded):
            return f"the weight files in {source} are not those of the base model that it was trained on"
        if self.identity.settings != expected.settings:
            return f"the config.json in {source} is not that of the base model that it was trained on"
        return None

    def _already_quantized(self, name: str) -> torch.Tensor | None:
        return self._files.packed(name) if self._files else None

    def base_tensors(self) -> TensorSource:
        """The tensors of the model that training starts from, before any adapter or checkpoint."""
        shapes = {name: parameter.shape for name, parameter in self.stored.named_parameters()}
        return GrownVocabulary(self._files or RandomTensors(shapes, self.config.seed), self.stored)

    def tensors(self, device: torch.device = HOST) -> TensorSource:
        """The first value of each of the decoder's tensors."""
        if self.trained and not self.needs_base_weights:
            return self.trained
        base = self.base_tensors()
        if self.lora:
            saved = self.trained or self.adapter
            return AdaptedTensors(self.decoder, base, self._already_quantized, saved, self.config.seed, device)
        return Overlay(self.trained, self.trained_names, base) if self.trained else base

    def export_mappings(self, plain: StagedModel) -> list[FileMapping]:
        """How to save the tensors of `plain`, which is this model without adapters: as the source model's files do."""
        order = {name: number for number, (name, _) in enumerate(plain.named_parameters())}
        mappings: list[FileMapping] = []
        unloaded: list[FileMapping] = []
        if plain.converts_files and self._files:
            mappings = [mapping for name, mapping in self._files.mappings.items() if name == mapping.names[0]]
            unloaded = self._files.unloaded
        mappings += plain.default_mappings(order.keys() - {name for mapping in mappings for name in mapping.names})
        return [*sorted(mappings, key=lambda mapping: order[mapping.names[0]]), *unloaded]
