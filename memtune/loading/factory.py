"""From a config.json to the native decoder if that has all it asks for, and otherwise to the bridge."""

import json
from typing import Any, NamedTuple

import torch

from memtune.config import auto
from memtune.config.schema import Config
from memtune.errors import UserError, notice
from memtune.hub import download
from memtune.hub.description import has_vision_tower
from memtune.loading.score_head import stated_labels
from memtune.models.native.architecture import missing_feature, read_architecture
from memtune.models.native.decoder import Decoder, TextTower
from memtune.models.native.families import NAMED_AS_TEXT_MODELS, TEXT_TOWERS
from memtune.models.stages import StagedModel
from memtune.peft.placement import names_experts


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
    """Returns `transformers`' config object. That library parses the settings, so old and new spellings both work."""
    from transformers import CONFIG_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    text = json.dumps({key: value for key, value in settings.items() if key != "quantization_config"})
    # `transformers` writes infinity as {"__float__": "Infinity"}.
    settings = json.loads(text, object_hook=lambda v: float(v["__float__"]) if "__float__" in v else v)
    if own_code:
        settings["name_or_path"] = str(download.fetch_model(config.model, (*download.DESCRIPTION, *download.CODE)))
    try:
        if own_code and (reference := settings["auto_map"].get("AutoConfig")):
            return get_class_from_dynamic_module(reference, settings["name_or_path"])(**settings)
        return CONFIG_MAPPING[settings.pop("model_type")](**settings)
    except Exception as error:
        raise UserError(f"The model's config.json is not valid: {' '.join(str(error).split())[:300]}") from error


def _text_tower(config: Any) -> TextTower | None:
    if config.model_type not in TEXT_TOWERS:
        return None
    path = TEXT_TOWERS[config.model_type]
    if config.model_type not in NAMED_AS_TEXT_MODELS:
        return TextTower(path, path)
    is_served_whole = any(
        name.endswith(("ForConditionalGeneration", "ForSequenceClassification")) for name in config.architectures or ()
    )
    return TextTower("model", path if is_served_whole else None)


class Builder(NamedTuple):
    """Builds a config's model, in the same way each time that it is asked."""

    config: Config
    longest_example: int  # in tokens
    bridge_reason: str | None = None  # why to take the bridge, even if the native decoder has all that the model has
    with_towers: bool = False  # use the multimodal class, even if there is one for the text tower alone
    own_experts: bool = False  # use memtune's module for a bridged model's experts, whatever the config says

    def _reason_for_bridge(self, parsed: Any, own_code: bool) -> str | None:
        if own_code:
            return "The model has code of its own"
        if feature := missing_feature(parsed):
            return f"The model has {feature}"
        return self.bridge_reason

    def parse(self, settings: dict[str, Any]) -> Any:
        """The config as `transformers` reads it, with its defaults."""
        return _parse(settings, self.config, _runs_own_code(settings, self.config))

    def build(self, settings: dict[str, Any], dtype: torch.dtype) -> StagedModel:
        model = self._language_model(settings, dtype)
        if labels := stated_labels(settings):
            model.use_score_head(len(labels))
        return model

    def _language_model(self, settings: dict[str, Any], dtype: torch.dtype) -> StagedModel:
        config, own_code = self.config, _runs_own_code(settings, self.config)
        parsed, longest = _parse(settings, config, own_code), self.longest_example
        sees_images, reason = (
            has_vision_tower(parsed.model_type, config.model),
            self._reason_for_bridge(parsed, own_code),
        )
        architecture = None if reason else read_architecture(parsed, settings.get("tie_word_embeddings"))
        if architecture and not sees_images:
            return Decoder(architecture, dtype, longest, _text_tower(parsed))
        from memtune.models.bridge.building import build, has_only_a_vision_class
        from memtune.models.bridge.model import Bridge
        from memtune.models.seeing import SeeingDecoder

        whole = sees_images or (
            parsed.model_type in TEXT_TOWERS and (self.with_towers or parsed.model_type not in NAMED_AS_TEXT_MODELS)
        )
        has_unused_towers = not (whole or own_code) and has_only_a_vision_class(parsed)
        own_experts = self.own_experts or _uses_own_experts(config)
        original = build(parsed, dtype, own_code, whole or has_unused_towers, own_experts)
        if architecture:
            return SeeingDecoder(architecture, dtype, longest, TEXT_TOWERS[parsed.model_type], original)
        whose = "that" if own_code else "transformers'"
        bridge = Bridge(original, parsed, dtype, longest, sees_images, f"{reason}, so its blocks run as {whose} code.")
        if has_unused_towers:
            bridge.drop_towers()
        return bridge

    def alternatives(self, settings: dict[str, Any], reason: str) -> list["Builder"]:
        """Other ways to build the model, which have modules that the native decoder lacks."""
        builders = [self._replace(bridge_reason=reason)]
        if settings.get("model_type") in NAMED_AS_TEXT_MODELS:
            builders.append(self._replace(bridge_reason=reason, with_towers=True))
        return builders


def _uses_own_experts(config: Config) -> bool:
    """Whether a bridged model's experts must be memtune's, which can be quantised and take adapters."""
    lora = config.lora
    if config.quantize_aware or not lora:
        return bool(config.quantize_aware)
    may_adapt = auto.is_open(lora.targets) or lora.init_from or any(map(names_experts, lora.targets))
    return bool(may_adapt or lora.may_quantize_experts)
