"""What an export holds besides its tensors: the tokenizer, the stop tokens and the model card."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memtune.checkpoint.files import write_json
from memtune.config import syntax
from memtune.config.fields import flatten
from memtune.config.schema import Config
from memtune.engine.model import Model
from memtune.runtime import hub
from memtune.runtime.description import read_json, text_settings

# Settings that may be paths on the user's machine, which a card that is uploaded must not show.
_PATHS = (
    "model.source", "dataset.source", "dataset.mix", "dataset.chat_template", "dataset.image_dir", "output_dir",
    "offload_dir", "validation.source", "lora.init_from",
)  # fmt: skip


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
    settings = {
        k: v for k, v in flatten(config).items() if k not in _PATHS and (k == "optimizer" or v != defaults.get(k))
    }
    return (
        f"---\n{syntax.dump(header)}---\n\n# Fine-tuned from {names[0]}\n\n"
        f"Trained with memtune on {', '.join(names[1:])}. The base model's licence applies.\n\n"
        f"Settings that differ from memtune's defaults:\n\n```yaml\n{syntax.dump(settings)}```\n"
    )


def write_description(folder: Path, model: Model, vocabulary: Vocabulary, library: str) -> None:
    generation = {k: v for k, v in generation_settings(model).items() if k != "_from_model_config"}
    if stop_ids := vocabulary.stop_ids(model):
        generation["eos_token_id"] = stop_ids if len(stop_ids) > 1 else stop_ids[0]
    write_json(folder / "generation_config.json", generation)
    if vocabulary.tokenizer is not None:
        vocabulary.tokenizer.save_pretrained(folder)
    patterns = ["*processor_config.json", *hub.CODE * model.config.model.trust_remote_code]
    for path in (path for pattern in patterns for path in (model.folder.glob(pattern) if model.folder else ())):
        shutil.copyfile(path, folder / path.name)
    (folder / "README.md").write_text(_card(dataclasses.replace(model.config, lora=model.lora), library), "utf-8")
