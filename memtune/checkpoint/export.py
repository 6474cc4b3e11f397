"""Folders for stock `transformers` and `peft`, written a tensor at a time."""

import operator
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from memtune.checkpoint.files import write_json, write_safetensors
from memtune.config import syntax
from memtune.config.fields import flatten
from memtune.config.schema import Config
from memtune.engine.model import Model
from memtune.models.factory import build_model
from memtune.models.staged import Part, Staged
from memtune.peft import format as peft
from memtune.peft.lora import LoraLinear
from memtune.peft.tensors import AdaptedTensors
from memtune.runtime import hub
from memtune.runtime.description import read_json, text_settings, with_text_setting

SHARD_BYTES = 4 << 30
Reader = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Vocabulary:
    """The tokenizer to export, and the token that training ended each answer with."""

    tokenizer: Any
    end_token: str | None = None

    def stop_ids(self, model: Model) -> list[int]:
        stated = [generation_settings(model).get("eos_token_id"), text_settings(model.settings).get("eos_token_id")]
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
    patterns = ["*processor_config.json", *hub.CODE * model.config.model.trust_remote_code]
    for path in (path for pattern in patterns for path in (model.folder.glob(pattern) if model.folder else ())):
        shutil.copyfile(path, folder / path.name)
    (folder / "README.md").write_text(_card(model.config, library), "utf-8")


def plain_model(model: Model, dtype: torch.dtype) -> tuple[dict[str, Any], Staged]:
    """The config.json and the shapes of the model as it is exported: with no adapter, and in one type."""
    settings = {key: value for key, value in model.settings.items() if key != "quantization_config"}
    # An adapter on a tied head changes the head alone, so the merged model has two tables.
    tied = model.decoder.tied and not isinstance(model.decoder.get_submodule(model.decoder.head_path), LoraLinear)
    if tied != model.decoder.tied:
        settings = with_text_setting(settings, "tie_word_embeddings", False) | {"tie_word_embeddings": False}
    for key in ("dtype", "torch_dtype"):
        name = str(dtype).removeprefix("torch.")
        settings = with_text_setting(settings, key, name) | {key: name}
    return settings, build_model(settings, model.config, dtype)


def write_model(
    folder: Path, model: Model, vocabulary: Vocabulary, dtype: torch.dtype, read: Reader | None = None
) -> None:
    """A Hugging Face folder. Tensors come from `read`, or else from the model's sources, with adapters merged in."""
    settings, plain = plain_model(model, dtype)
    shapes = {name: parameter.detach() for name, parameter in plain.named_parameters()}
    if read is None:
        source = model.tensors()
        read_rows = source.merged if isinstance(source, AdaptedTensors) else source.read

        def read(name: str) -> torch.Tensor:
            return read_rows(name, range(len(shapes[name])), shapes[name].dtype)

    def saved(parts: list[Part], value: Reader | None) -> Iterator[tuple[str, torch.Tensor]]:
        """With no reader, only their shapes."""
        for part in parts:
            tensors = part.as_saved({name: value(name) if value else shapes[name] for name in part.names})
            yield from ((key, tensor if value else tensor.to("meta")) for key, tensor in tensors.items())

    shards: list[list[Part]] = []
    room = 0
    for part in model.parts(plain):
        if (size := sum(tensor.nbytes for _, tensor in saved([part], None))) > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(part)
        room -= size
    files: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        contents = dict(saved(shard, None))
        write_safetensors(folder / file, contents, map(operator.itemgetter(1), saved(shard, read)))
        files |= dict.fromkeys(contents, file)
        total += sum(shape.nbytes for shape in contents.values())
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
    if not model.config.model.trust_remote_code:  # what trained is transformers' class, whatever code came with it
        settings.pop("auto_map", None)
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
