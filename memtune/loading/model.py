"""A model ready to be loaded: its decoder on the meta device, and where each tensor will come from."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from memtune.config.fields import with_values
from memtune.config.schema import Config, LoraConfig
from memtune.errors import UserError, notice
from memtune.hub.description import (
    has_vision_tower,
    read_generation_settings,
    read_settings,
    stop_ids,
    text_settings,
)
from memtune.loading.adapted import AdaptedTensors
from memtune.loading.base import Base
from memtune.loading.building import choose_builder, multiply_in, with_room_for
from memtune.loading.factory import Builder
from memtune.loading.quantized import expansion_notice, file_format
from memtune.loading.rounding import train_through_rounding
from memtune.loading.score_head import as_classifier, head_labels, stated_labels
from memtune.loading.sources import GrownVocabulary, Overlay, RandomTensors
from memtune.loading.task import Task
from memtune.loading.trainable import effective_lora, frozen_names
from memtune.models.stages import StagedModel
from memtune.peft.lora import trained_in_full
from memtune.peft.placement import Formats, add_adapters, freeze
from memtune.quant.formats import MXFP4, NF4, WeightFormat
from memtune.runtime.device import HOST
from memtune.runtime.tensors import Tensors, TensorSource


def with_vision(config: Config) -> Config:
    """The config of the same model, built to be shown images."""
    if has_vision_tower(read_settings(config.model).get("model_type"), config.model):
        return config
    return with_values(config, {"model.vision": True})


def _as_built(lora: LoraConfig | None) -> Any:
    return lora and (lora.rank, lora.alpha, lora.targets)


class ModelSpec:
    """The model that a config describes, for a method's `task`. It holds no weights until an `Engine` loads it.

    `vocabulary` is the tokenizer's size. The embedding grows to it when tokens were added, and never shrinks.
    A `frozen` model is for inference only. It gets no new adapters, though its `lora` section may have it quantised.
    """

    def __init__(
        self, config: Config, task: Task, vocabulary: int = 0, *, shape_only: bool = False, frozen: bool = False
    ) -> None:
        self.config, self.task, self._vocabulary = config, task, vocabulary
        self._is_frozen, self._shape_only = frozen, shape_only
        self._stored_settings = read_settings(config.model, shape_only)
        self.trained: TensorSource | None = None  # see `start_from`
        self._quantization = self._stored_settings.get("quantization_config") or {}
        if self._quantization and (message := expansion_notice(self._quantization, config.lora or LoraConfig())):
            notice(message)
        self._build()

    def _build(self, bridge_reason: str | None = None) -> None:
        config, task = self.config, self.task
        first = Builder(config, config.dataset.max_seq_len + task.answer_tokens, bridge_reason)
        self.builder, self.stored, self.adapter = choose_builder(first, self._stored_settings)
        if self.stored.route_notice:
            notice(self.stored.route_notice)
        if self.stored.router_loss_weight and not self.stored.has_router_loss:
            notice(
                "The model's config.json leaves its router loss off. model.overrides.output_router_logits=true adds it."
            )
        self.lora = self._effective_lora()
        self.base = self._open_base(config)
        adds_tokens = bool(config.dataset.special_tokens)
        if self.lora and adds_tokens and not (self.adapter or self._is_frozen):
            notice("dataset.special_tokens: the embedding and the head train in full, so that the new rows can learn.")
        vocabulary = max(self._vocabulary, self.adapter.vocab_size(self.stored) if self.adapter else 0)
        self.settings = with_room_for(vocabulary, self._stored_settings, self.stored, adds_tokens)
        self.labels = None if task.labels is None else head_labels(task.labels, self.adapter)
        if self.labels:
            self.settings = as_classifier(self.settings, self.builder.parse(self.settings), self.labels)
        elif self.stored.has_score_head or (self.adapter and self.adapter.labels):
            raise UserError(
                "This model is a classifier. Train it with the classification recipe, or choose a language model."
            )
        self.decoder = self._build_decoder()
        tables = [
            table for module in self.decoder.modules() for table in (module._forward_hooks, module._forward_pre_hooks)
        ]
        self.own_hooks = {id(hook) for table in tables for hook in table.values()}  # a model's own code may have some
        self.shapes: Tensors = dict(self.decoder.named_parameters())
        self.trained_names = {
            name: owner for name, owner in self.decoder.canonical_names().items() if self.shapes[owner].requires_grad
        }
        if not (self.trained_names or self._is_frozen):
            raise UserError("model.freeze leaves nothing to train. Remove a pattern.")

    def _effective_lora(self) -> LoraConfig | None:
        family = self._stored_settings.get("model_type", "")
        return effective_lora(self.config, self.task, self.stored, family, self.adapter)

    def _open_base(self, config: Config) -> Base:
        return Base(config.model, self.stored, self._quantization, bool(self.lora and self.lora.requantize))

    def _build_decoder(self) -> StagedModel:
        decoder = self.builder.build(self.settings, self.stored.dtype)
        frozen = frozen_names(decoder, self.config.model.freeze)
        experts_format = MXFP4 if self._quantization and file_format(self._quantization) == "MXFP4" else NF4
        formats = Formats(functools.partial(self.base.layer_format, shape_only=self._shape_only), experts_format)
        if self._is_frozen and not self.adapter:
            freeze(decoder, self.lora or LoraConfig(), frozen, formats)
        elif self.lora:
            add_adapters(decoder, self.lora, frozen, formats)
        else:
            for name in frozen:
                decoder.get_parameter(name).requires_grad_(False)
        if self.config.matmul_dtype != "auto":
            multiply_in(decoder, self.config.matmul_dtype, rounds_once=bool(self.lora))
        if self.config.quantize_aware:
            train_through_rounding(decoder, self.config, self.lora, text_settings(self.settings).get("model_type", ""))
        if self.adapter:
            self.adapter.check_fits(decoder)
        return decoder

    @property
    def sees_images(self) -> bool:
        """Whether it is built with a vision tower that images can be given to."""
        return has_vision_tower(self.settings.get("model_type"), self.config.model)

    def resolve(self, config: Config, task: Task) -> None:
        """Take a run's resolved config. The decoder is built again if that has other adapters, images or labels."""
        saw_images, old_task, old_model = self.sees_images, self.task, self.config.model
        self.config, self.task = config, task
        lora = self._effective_lora()
        if self.sees_images != saw_images or task != old_task or _as_built(lora) != _as_built(self.lora):
            self._build()
        elif config.model != old_model:  # it names the commit that the run keeps to
            self.base = self._open_base(config)

    def start_from(self, checkpoint: TensorSource, names: Collection[str]) -> None:
        """Have the tensors that train start from a checkpoint's values. `names` are those that it has."""
        # A run that began on the bridge may have trained some that the native decoder lacks, or leaves frozen.
        if not set(names) <= self.trained_names.keys() and self.decoder.route == "native":
            self._build("The run has trained tensors that only transformers' own model has")
        self.trained = checkpoint

    def generation_settings(self) -> dict[str, Any]:
        for folder in (self.adapter.folder if self.adapter else None, self.base.folder):
            if folder and (settings := read_generation_settings(folder)):
                return settings
        return {}

    def stop_ids(self, tokenizer: Any = None, end_token: str | None = None) -> list[int]:
        """Returns the stop ids in the model's files, then the tokenizer's EOS, then the token that training ends answers with."""
        ids = stop_ids(self.generation_settings(), self.settings)
        if tokenizer is not None:
            ids += tokenizer.convert_tokens_to_ids(list(filter(None, (tokenizer.eos_token, end_token))))
        return list(dict.fromkeys(ids))

    @property
    def trains_every_tensor(self) -> bool:
        return all(shape.requires_grad for shape in self.shapes.values())

    @property
    def needs_base_weights(self) -> bool:
        return not (self.trained and self.trains_every_tensor)

    @property
    def is_base_without_adapters(self) -> bool:
        """Whether turning its adapters off gives the model that training starts from."""
        return bool(self.lora) and not (self.adapter or trained_in_full(self.decoder))

    def already_quantized(self, name: str, weight_format: WeightFormat) -> torch.Tensor | None:
        """One of the base model's weights in that format, if it is stored so."""
        return self.base.files.packed(name, weight_format) if self.base.files else None

    def base_tensors(self) -> TensorSource:
        """The tensors of the model that training starts from, before any adapter or checkpoint."""
        shapes = {name: parameter.shape for name, parameter in self.stored.named_parameters()}
        source = self.base.files or RandomTensors(shapes, self.config.seed)
        grown, head = GrownVocabulary(source, self.stored), self.stored.head_weight
        if not (labels := self.labels):
            return grown
        old_labels = stated_labels(self._stored_settings)
        both_give_one_score = old_labels is not None and len(old_labels) == len(labels) == 1
        if old_labels != labels and not both_give_one_score:
            if old_labels:
                notice("The model's score head is for other labels, so a new one takes its place.")
            source = RandomTensors({head: self.shapes[head].shape}, self.config.seed)
        return Overlay(source, [head], grown)

    def tensors(self, device: torch.device = HOST) -> TensorSource:
        """Returns the source of the initial value of each of the decoder's tensors."""
        if self.trained and not self.needs_base_weights:
            return self.trained
        base = self.base_tensors()
        if self.lora:
            saved = self.trained or self.adapter
            if self.adapter:
                base = Overlay(self.adapter, self.adapter.frozen_tables(self.decoder), base)
            return AdaptedTensors(self.decoder, base, self.already_quantized, saved, self.config.seed, device)
        return Overlay(self.trained, self.trained_names, base) if self.trained else base
