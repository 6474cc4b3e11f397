"""What an export holds besides its tensors: the tokenizer, the stop tokens and the model card."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memtune.export.model_card import model_card
from memtune.hub import download
from memtune.hub.description import read_json_object, text_settings
from memtune.loading.model import Model
from memtune.runtime.files import write_json


@dataclass(frozen=True)
class Vocabulary:
    """The tokenizer to export, and the token that training ended each answer with."""

    tokenizer: Any
    end_token: str | None = None

    def stop_ids(self, model: Model) -> list[int]:
        stated = [generation_settings(model).get("eos_token_id"), text_settings(model.settings).get("eos_token_id")]
        if self.tokenizer is not None:
            stated.append(self.tokenizer.eos_token_id)
            if self.end_token:
                stated.append(self.tokenizer.convert_tokens_to_ids(self.end_token))
        ids: list[int | None] = []
        for entry in stated:
            ids += entry if isinstance(entry, list) else [entry]
        return [token for token in dict.fromkeys(ids) if token is not None]


def generation_settings(model: Model) -> dict[str, Any]:
    for folder in (model.adapter.folder if model.adapter else None, model.folder):
        if folder and (folder / "generation_config.json").is_file():
            return read_json_object(folder / "generation_config.json")
    return {}


def write_description(folder: Path, model: Model, vocabulary: Vocabulary, library: str) -> None:
    generation = {k: v for k, v in generation_settings(model).items() if k != "_from_model_config"}
    if stop_ids := vocabulary.stop_ids(model):
        generation["eos_token_id"] = stop_ids if len(stop_ids) > 1 else stop_ids[0]
    write_json(folder / "generation_config.json", generation)
    if vocabulary.tokenizer is not None:
        vocabulary.tokenizer.save_pretrained(folder)
    patterns = ["*processor_config.json"]
    if model.config.model.trust_remote_code:
        patterns += download.CODE
    if source := model.folder:
        for path in (path for pattern in patterns for path in source.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
    (folder / "README.md").write_text(model_card(dataclasses.replace(model.config, lora=model.lora), library), "utf-8")
