"""From a config.json to the native decoder if that has all it asks for, and otherwise to the bridge."""

import json
from typing import Any

import torch

from memtune.config.schema import Config
from memtune.errors import UserError, notice
from memtune.hub import download
from memtune.models.native.architecture import missing_feature, read_architecture
from memtune.models.native.decoder import Decoder
from memtune.models.stages import StagedModel


def _runs_own_code(settings: dict[str, Any], config: Config) -> bool:
    from transformers import CONFIG_MAPPING

    family, has_code = settings.get("model_type"), "AutoModelForCausalLM" in settings.get("auto_map", {})
    if config.model.trust_remote_code and has_code:
        return True
    if family not in CONFIG_MAPPING:
        trust = (
            "It brings its own code: read that, and allow it with model.trust_remote_code=true (--trust-remote-code)."
        )
        raise UserError(
            f"transformers has no model of type '{family}'. {trust if has_code else 'Upgrade transformers.'}"
        )
    if has_code:
        notice(f"The model brings its own code, which is not run: it is built as the usual {family}.")
    return False


def _parse(settings: dict[str, Any], config: Config, own_code: bool) -> Any:
    """`transformers` reads the file, so old and new spellings both work."""
    from transformers import CONFIG_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    text = json.dumps({key: value for key, value in settings.items() if key != "quantization_config"})
    settings = json.loads(text, object_hook=lambda v: float(v["__float__"]) if "__float__" in v else v)  # its infinity
    if own_code:
        settings["name_or_path"] = str(download.fetch_model(config.model, (*download.DESCRIPTION, *download.CODE)))
    try:
        if own_code and (reference := settings["auto_map"].get("AutoConfig")):
            return get_class_from_dynamic_module(reference, settings["name_or_path"])(**settings)
        return CONFIG_MAPPING[settings.pop("model_type")](**settings)
    except Exception as error:
        raise UserError(f"The model's config.json is not valid: {' '.join(str(error).split())[:300]}") from error


def build_model(settings: dict[str, Any], config: Config, dtype: torch.dtype) -> StagedModel:
    own_code = _runs_own_code(settings, config)
    parsed = _parse(settings, config, own_code)
    feature = "code of its own" if own_code else missing_feature(parsed)
    if feature is None:
        return Decoder(read_architecture(parsed), dtype)
    from memtune.models.bridge.model import Bridge

    whose = "that" if own_code else "transformers'"
    notice(f"The model has {feature}, so its blocks run as {whose} code, uncompiled.")
    return Bridge(parsed, dtype, config.dataset.max_seq_len, own_code)
