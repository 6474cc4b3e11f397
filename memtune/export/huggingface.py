"""A model's folder for stock `transformers`, written a tensor at a time."""

import operator
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from memtune.config.sizes import format_size
from memtune.errors import UserError
from memtune.export.compressed import Compression
from memtune.export.description import Vocabulary, padding_token, write_description
from memtune.export.weights import MergedTensors, Reader
from memtune.hub.description import text_settings, with_text_setting
from memtune.hub.tensor_files import write_safetensors
from memtune.loading.model import ModelSpec
from memtune.models.stages import FileMapping, StagedModel
from memtune.peft.lora import LoraLinear
from memtune.runtime.files import write_json

TRAINED_FOR = "memtune_quantize_aware"  # in the config.json of a run's own model
SHARD_BYTES = 4 << 30
# Settings that serve training alone, with the values that serving needs. Stock `generate` fails with router logits.
_FOR_SERVING = {
    "output_router_logits": False,
    "use_cache": True,
    "output_hidden_states": False,
    "output_attentions": False,
}


def plain_model(model: ModelSpec, dtype: torch.dtype, own_experts: bool = False) -> tuple[dict[str, Any], StagedModel]:
    """The config.json and the shapes of the model as it is exported: with no adapter, and in one type."""
    settings = {key: value for key, value in model.settings.items() if key not in ("quantization_config", TRAINED_FOR)}
    # An adapter on a tied head changes the head alone, so the merged model has two tables.
    tied = model.decoder.tied and not isinstance(model.decoder.get_submodule(model.decoder.head_path), LoraLinear)
    if tied != model.decoder.tied:
        settings = with_text_setting(settings, "tie_word_embeddings", False) | {"tie_word_embeddings": False}
    for key in ("dtype", "torch_dtype"):
        name = str(dtype).removeprefix("torch.")
        settings = with_text_setting(settings, key, name) | {key: name}
    return settings, model.builder._replace(own_experts=own_experts).build(settings, dtype)


def _for_serving(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for key, value in _FOR_SERVING.items():
        is_the_runs = key in overrides or key in overrides.get("text_config", {}) or key == "output_router_logits"
        if is_the_runs and (settings | text_settings(settings)).get(key, value) != value:
            settings = with_text_setting(settings, key, value)
    return settings


def write_model(
    folder: Path,
    model: ModelSpec,
    vocabulary: Vocabulary,
    dtype: torch.dtype,
    read: Reader | None = None,
    recipes: Sequence[dict[str, Any]] = (),
    quantize: str | None = None,
) -> None:
    """A Hugging Face folder. Tensors come from `read`, or else from the model's sources, with adapters merged in."""
    settings, plain = plain_model(model, dtype, own_experts=bool(quantize))
    if read and model.config.quantize_aware:  # these are the weights from before the rounding
        settings[TRAINED_FOR] = model.config.quantize_aware
    shapes = {name: parameter.detach() for name, parameter in plain.named_parameters()}
    checks_room, read = read is None, read or MergedTensors(model, shapes)  # a run has checked for its own result
    compression = Compression(plain, settings, quantize) if quantize else None

    def saved(parts: list[FileMapping], value: Reader | None) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors as the files hold them. If `value` is None, they are meta tensors."""
        for part in parts:
            if compression and compression.applies_to(part):
                assert value is None or isinstance(value, MergedTensors)
                tensors = compression.saved(part, value)
            else:
                tensors = part.as_saved({name: value(name) if value else shapes[name] for name in part.names})
            yield from ((key, tensor if value else tensor.to("meta")) for key, tensor in tensors.items())

    shards: list[list[FileMapping]] = []
    room = 0
    for part in model.base.export_mappings(plain):
        part = compression.loadable(part) if compression else part
        if (size := sum(tensor.nbytes for _, tensor in saved([part], None))) > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(part)
        room -= size
    files, contents = dict[str, str](), [dict(saved(shard, None)) for shard in shards]
    layout = {key: shape for of_a_shard in contents for key, shape in of_a_shard.items()}
    total = sum(shape.nbytes for shape in layout.values())
    if checks_room and total > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The model takes {format_size(total)}, and {format_size(free)} is free there. Export elsewhere."
        )
    for number, (shard, content) in enumerate(zip(shards, contents, strict=True), 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_safetensors(folder / file, content, map(operator.itemgetter(1), saved(shard, read)), read_back=True)
        files |= dict.fromkeys(content, file)
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
    if compression:
        settings["quantization_config"] = compression.settings(layout)
    if not model.config.model.trust_remote_code:  # what trained is transformers' class, whatever code came with it
        settings.pop("auto_map", None)
    if plain.has_score_head and vocabulary.tokenizer is not None:
        padding = vocabulary.tokenizer.convert_tokens_to_ids(padding_token(vocabulary.tokenizer))
        settings = with_text_setting(settings, "pad_token_id", padding) | {"pad_token_id": padding}
    write_json(folder / "config.json", _for_serving(settings, model.config.model.overrides))
    write_description(folder, model, vocabulary, "transformers", recipes)
