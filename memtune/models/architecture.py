"""What a config.json says about a decoder. `transformers` reads the file, so old and new spellings both work."""

from dataclasses import dataclass
from typing import Any

import torch

from memtune.errors import UserError, first_line

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one for each block
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float


def _unsupported(config: Any) -> str | None:
    rope = config.rope_parameters
    if config.hidden_act != "silu":
        return f"hidden_act={config.hidden_act}"
    if rope.get("rope_type", "default") not in _ROPE_TYPES:
        return f"rope_type={rope['rope_type']}"
    if (rope.get("partial_rotary_factor") or 1.0) != 1.0:
        return "partial_rotary_factor"
    if config.attention_dropout:
        return "attention_dropout (model.overrides.attention_dropout=0 turns it off)"
    return None


def _rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_parameters.get("rope_type", "default")
    if kind == "default":
        return 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[kind](config)


def read_architecture(settings: dict[str, Any]) -> Architecture:
    from transformers import AutoConfig

    family = settings.get("model_type")
    if family not in _FAMILIES:
        raise UserError(f"The model's type is '{family}'. memtune trains these types: {', '.join(_FAMILIES)}.")
    if "AutoModelForCausalLM" in settings.get("auto_map", {}):
        raise UserError("The model brings its own code (auto_map in config.json), which memtune does not run.")
    try:
        config = AutoConfig.for_model(**{k: v for k, v in settings.items() if k != "quantization_config"})
    except Exception as error:
        raise UserError(f"The model's config.json is not valid: {' '.join(str(error).split())[:300]}") from error
    if feature := _unsupported(config):
        raise UserError(f"The model's config.json asks for {feature}, which memtune's decoder does not have.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = None if family == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    try:
        frequencies, rope_scale = _rope(config, head_dim)
    except (KeyError, TypeError) as error:
        raise UserError(f"The RoPE settings in config.json are incomplete: {first_line(error)}.") from error
    return Architecture(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        norm_eps=config.rms_norm_eps,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied=config.tie_word_embeddings,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=float(rope_scale),
    )
