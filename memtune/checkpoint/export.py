"""Folders for stock `transformers` and `peft`, written a tensor at a time."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from memtune.checkpoint.files import write_json, write_safetensors
from memtune.config import syntax
from memtune.config.fields import flatten
from memtune.config.schema import Config
from memtune.engine.model import Model
from memtune.models.decoder import Decoder
from memtune.peft import format as peft
from memtune.peft.lora import LoraLinear
from memtune.peft.tensors import AdaptedTensors
from memtune.runtime import hub
from memtune.runtime.description import read_json

SHARD_BYTES = 4 << 30
Reader = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Vocabulary:
    """The tokenizer to export, and the token that training ended each answer with."""

    tokenizer: Any
    end_token: str | None = None

    def stop_ids(self, model: Model) -> list[int]:
        stated = [generation_settings(model).get("eos_token_id"), model.settings.get("eos_token_id")]
        if self.tokenizer is not None:
            stated.append(self.tokenizer.eos_token_id)
            stated += [self.tokenizer.convert_tokens_to_ids(self.end_token)] if self.end_token else []
        ids = [i for some in stated for i in (some if isinstance(some, list) else [some]) if i is not None]
        return list(dict.fromkeys(ids))


def generation_settings(model: Model) -> dict[str, Any]:
    folder = (
        model.adapter.folder
        if model.adapter and (model.adapter.folder / "generation_config.json").is_file()
        else model.folder
    )
    return (
        read_json(folder / "generation_config.json") if folder and (folder / "generation_config.json").is_file() else {}
    )


def _card(config: Config, library: str) -> str:
    data = [entry["source"] for entry in config.dataset.mix] or [config.dataset.source]
    names = [source if hub.is_hub_id(source) else Path(source).name for source in (config.model.source, *data)]
    header = {"library_name": library, "tags": ["memtune"]} | ({"base_model": names[0]} if "/" in names[0] else {})
    defaults = flatten(Config())
    private = (
        "model.source",
        "dataset.source",
        "dataset.mix",
        "output_dir",
        "offload_dir",
        "validation.source",
        "lora.init_from",
    )
    settings = {
        k: v for k, v in flatten(config).items() if k not in private and (k == "optimizer" or v != defaults.get(k))
    }
    return (
        f"---\n{syntax.dump(header)}---\n\n# Fine-tuned from {names[0]}\n\n"
        f"Trained with memtune on {', '.join(names[1:])}. The base model's licence applies.\n\n"
        f"Settings that differ from memtune's defaults:\n\n```yaml\n{syntax.dump(settings)}```\n"
    )


def _write_description(folder: Path, model: Model, vocabulary: Vocabulary, library: str) -> None:
    generation = {k: v for k, v in generation_settings(model).items() if k != "_from_model_config"}
    if stop_ids := vocabulary.stop_ids(model):
        generation["eos_token_id"] = stop_ids if len(stop_ids) > 1 else stop_ids[0]
    write_json(folder / "generation_config.json", generation)
    if vocabulary.tokenizer is not None:
        vocabulary.tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text(_card(model.config, library), "utf-8")


def write_model(
    folder: Path, model: Model, vocabulary: Vocabulary, dtype: torch.dtype, read: Reader | None = None
) -> None:
    """A Hugging Face folder. Tensors come from `read`, or else from the model's sources, with adapters merged in."""
    # An adapter on a tied head changes the head alone, so the merged model has two tables.
    tied = model.decoder.shape.tied and not isinstance(model.decoder.lm_head, LoraLinear)
    shapes = dict(Decoder(dataclasses.replace(model.decoder.shape, tied=tied), dtype).named_parameters())
    if read is None:
        source = model.tensors()
        read_rows = source.merged if isinstance(source, AdaptedTensors) else source.read

        def read(name: str) -> torch.Tensor:
            return read_rows(name, range(len(shapes[name])), dtype)

    shards: list[dict[str, torch.Tensor]] = [{}]
    for name, shape in shapes.items():
        if shards[-1] and sum(t.nbytes for t in shards[-1].values()) + shape.nbytes > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_safetensors(folder / file, shard, map(read, shard))
        files |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        total = sum(shape.nbytes for shape in shapes.values())
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
    settings = {key: value for key, value in model.settings.items() if key != "quantization_config"}
    settings |= {"vocab_size": model.decoder.shape.vocabulary, "tie_word_embeddings": tied}
    settings |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    write_json(folder / "config.json", settings)
    _write_description(folder, model, vocabulary, "transformers")


def write_adapter(folder: Path, model: Model, vocabulary: Vocabulary, read: Reader) -> None:
    assert model.lora is not None
    names = model.trained_names
    shapes = {peft.peft_name(name): model.shapes[held] for name, held in names.items()}
    trained_on = {"quantize_base": str(model.lora.quantize_base), "dtype": model.config.dtype}
    write_safetensors(folder / peft.WEIGHTS_FILE, shapes, map(read, names.values()), **trained_on)
    write_json(folder / peft.CONFIG_FILE, peft.adapter_settings(model.decoder, model.lora, model.config.model.source))
    _write_description(folder, model, vocabulary, "peft")
