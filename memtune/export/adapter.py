"""An adapter's folder for stock `peft`."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memtune.export.description import Vocabulary, write_description
from memtune.export.huggingface import Reader
from memtune.hub.adapters import CONFIG_FILE, WEIGHTS_FILE
from memtune.hub.tensor_files import write_safetensors
from memtune.loading.model import ModelSpec
from memtune.peft import format as peft
from memtune.runtime.files import write_json


def write_adapter(
    folder: Path, model: ModelSpec, vocabulary: Vocabulary, read: Reader, recipes: Sequence[dict[str, Any]] = ()
) -> None:
    assert model.lora is not None
    names = model.trained_names
    paths = model.decoder.saved_paths()
    shapes = {peft.peft_name(peft.moved(name, paths)): model.shapes[owner] for name, owner in names.items()}
    trained_on = {"quantize_base": str(model.lora.quantize_base), "dtype": model.config.dtype}
    trained_on["requantize"] = str(bool(model.lora.requantize))
    if model.config.quantize_aware:
        trained_on["quantize_aware"] = model.config.quantize_aware
    if model.config.model.overrides:
        trained_on["overrides"] = json.dumps(model.config.model.overrides)
    if model.lora.quantize_experts:
        trained_on["quantize_experts"] = "True"
    if model.config.model.image_processor:
        trained_on["image_processor"] = json.dumps(model.config.model.image_processor)
    if model.labels:
        trained_on["labels"] = json.dumps(model.labels)
    if model.base.identity:
        trained_on["base"] = " ".join(model.base.identity)
    carried = {}
    if model.adapter:
        carried = {key: model.adapter.files.whole(key) for key in model.adapter.frozen_tables(model.decoder).values()}
    values = itertools.chain(map(read, names.values()), carried.values())
    write_safetensors(folder / WEIGHTS_FILE, shapes | carried, values, trained_on, read_back=True)
    write_json(folder / CONFIG_FILE, peft.adapter_settings(model.decoder, model.lora, model.config.model))
    write_description(folder, model, vocabulary, "peft", recipes)
