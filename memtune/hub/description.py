"""A model's description: its config.json, from a folder, the hub, or the shapes that ship with memtune."""

import json
from pathlib import Path
from typing import Any

from memtune.config.schema import ModelConfig
from memtune.errors import UserError, suggestion
from memtune.hub import download


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Is this the right folder?") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore or download it again.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no JSON object. Restore or download it again.")
    return values


def read_settings(model: ModelConfig, shape_only: bool = False) -> dict[str, Any]:
    """config.json with the user's overrides. Where the shape is enough, a built-in model needs no network."""
    shapes = read_json_object(Path(__file__).with_name("shapes.json"))
    if (shape_only or model.random_weights) and model.source in shapes and download.is_hub_id(model.source):
        settings = shapes[model.source]
    else:
        settings = read_json_object(download.fetch_model(model) / "config.json")
    settings = _overridden(settings, model.overrides, "model.overrides", {})
    _refuse_encoders(model.source, settings)
    return settings


def _refuse_encoders(source: str, settings: dict[str, Any]) -> None:
    if any(name.endswith("ForCausalLM") for name in settings.get("architectures") or ()) or settings.get("is_decoder"):
        return
    from transformers.models.auto import modeling_auto

    family = settings.get("model_type")
    if family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or settings.get("is_encoder_decoder"):
        raise UserError(
            f"{source} is a model of the type {family}, which has an encoder. Encoders are not supported: memtune trains "
            "decoders, such as Llama and Qwen, as classifiers too."
        )


def _overridden(
    settings: dict[str, Any], overrides: dict[str, Any], where: str, defaults: dict[str, Any]
) -> dict[str, Any]:
    """Returns `settings` with `overrides` applied. Keys that config.json omits for having their `defaults` may be set too."""
    if not overrides:
        return settings
    from transformers import CONFIG_MAPPING

    family = settings.get("model_type")
    if family in CONFIG_MAPPING:
        defaults = CONFIG_MAPPING[family]().to_dict()
    known = {*settings, *defaults}
    unknown = {key: value for key, value in overrides.items() if key not in known}
    if unknown and isinstance(settings.get("text_config"), dict):  # they may be the text tower's
        text = _overridden(settings["text_config"], unknown, where, defaults.get("text_config") or {})
        settings = settings | {"text_config": text}
        overrides = {key: value for key, value in overrides.items() if key in known}
    elif unknown:
        key = min(unknown)
        raise UserError(f"{where}.{key} is not a setting of this model.{suggestion(key, known)}")
    if "num_hidden_layers" in overrides:
        by_layer = [key for key in ("layer_types", "no_rope_layers") if settings.get(key)]
        settings = settings | {key: settings[key][: overrides["num_hidden_layers"]] for key in by_layer}
    parts = {
        key: _overridden(settings[key], overrides[key], f"{where}.{key}", defaults.get(key) or {})
        for key in overrides
        if key.endswith("_config") and isinstance(settings.get(key), dict)
    }
    return settings | overrides | parts


def read_generation_settings(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json_object(path) if path.is_file() else {}


def read_processor_template(folder: Path) -> str | None:
    """Returns the template in chat_template.json, where older vision models keep it and no tokenizer reads it."""
    path = folder / "chat_template.json"
    return read_json_object(path).get("chat_template") if path.is_file() else None


def stop_ids(*descriptions: dict[str, Any]) -> list[int]:
    """The tokens that config.json and generation_config.json say a model stops at."""
    ids: list[Any] = []
    for settings in descriptions:
        for stated in (settings.get("eos_token_id"), text_settings(settings).get("eos_token_id")):
            ids += stated if isinstance(stated, list) else [stated]
    return [token for token in dict.fromkeys(ids) if isinstance(token, int) and token >= 0]


def can_see(family: str | None) -> bool:
    """Whether memtune can show images to a model of this type. Other vision models train on text alone."""
    return family in (
        "mllama",
        "gemma3",
        "gemma4",
        "idefics3",
        "smolvlm",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_5",
        "qwen3_5_moe",
    )


def has_vision_tower(family: str | None, model: ModelConfig) -> bool:
    """Whether the model is built with its vision tower. Llama 3.2 Vision always is, since its blocks attend to the tower."""
    if model.vision and not can_see(family):
        raise UserError(f"memtune cannot show images to a model of the type {family}. Remove model.vision.")
    return family == "mllama" or bool(model.vision)


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's part of a config.json, which is all of it unless the model is multimodal."""
    return settings.get("text_config") or settings


def stated_vocabulary(settings: dict[str, Any]) -> int:
    if size := text_settings(settings).get("vocab_size"):
        return size
    from transformers import CONFIG_MAPPING

    family = settings.get("model_type")  # the file leaves out what is its class's default
    return CONFIG_MAPPING[family]().get_text_config().vocab_size if family in CONFIG_MAPPING else 0


def stated_positions(settings: dict[str, Any]) -> int | None:
    """The length of context that a model was made for. YaRN's factor may extend that past `max_position_embeddings`."""
    text = text_settings(settings)
    positions = text.get("max_position_embeddings") or text.get("n_positions")
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if positions and rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic"):
        return max(positions, int(rope.get("original_max_position_embeddings", positions) * (rope.get("factor") or 1)))
    return positions


def with_text_setting(settings: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    nested = {"text_config": settings["text_config"] | {key: value}} if settings.get("text_config") else {}
    return settings | nested | ({key: value} if key in settings or not nested else {})
