"""What a model's config says about the native decoder, if that decoder has everything the config asks for."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from memtune.errors import UserError, first_line

_GEMMAS = ("gemma2", "gemma3_text")
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", *_GEMMAS)
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ABSENT = ("attention_dropout", "resid_pdrop", "use_bidirectional_attention")


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one for each block
    ropes: tuple[Rope, ...]  # one for each block
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    padding_id: int | None  # looking this token up does not train its row
    fused: bool  # q, k and v are one layer, and so are gate and up
    gemma: bool  # GELU, a scaled embedding, norms with a gain of 1 + weight, and norms on each branch's output too
    attention_scale: float | None
    attention_cap: float | None
    logit_cap: float | None


def _rope_settings(config: Any, layer_type: str) -> dict[str, Any]:
    return config.rope_parameters.get(layer_type, config.rope_parameters)


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers


def missing_feature(config: Any) -> str | None:
    """What the model has that the native decoder lacks."""
    if config.model_type not in _FAMILIES:
        return f"the type {config.model_type}"
    key, activation = (
        ("hidden_activation", "gelu_pytorch_tanh") if config.model_type in _GEMMAS else ("hidden_act", "silu")
    )
    if getattr(config, key) != activation:
        return f"{key}={getattr(config, key)}"
    for rope in (_rope_settings(config, layer_type) for layer_type in set(_layer_types(config))):
        if rope.get("rope_type", "default") not in _ROPE_TYPES:
            return f"rope_type={rope['rope_type']}"
        if (rope.get("partial_rotary_factor") or 1.0) != 1.0:
            return "partial_rotary_factor"
    return next((key for key in _ABSENT if getattr(config, key, None)), None)


def _rope(config: Any, layer_type: str, head_dim: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = _rope_settings(config, layer_type)
    try:
        if settings.get("rope_type", "default") == "default":
            frequencies, scale = 1.0 / settings["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
        else:
            key = layer_type if layer_type in config.rope_parameters else None
            frequencies, scale = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, layer_type=key)
    except (KeyError, TypeError) as error:
        raise UserError(f"The RoPE settings in config.json are incomplete: {first_line(error)}.") from error
    return Rope(tuple(frequencies.tolist()), float(scale))


def read_architecture(config: Any) -> Architecture:
    family, layer_types = config.model_type, _layer_types(config)
    gemma = family in _GEMMAS
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = None if family == "llama" else config.sliding_window
    attention_bias = (gemma or family in ("llama", "qwen3")) and config.attention_bias
    ropes = {layer_type: _rope(config, layer_type, head_dim) for layer_type in set(layer_types)}
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=tuple(window if layer_type == "sliding_attention" else None for layer_type in layer_types),
        ropes=tuple(ropes[layer_type] for layer_type in layer_types),
        norm_eps=config.rms_norm_eps,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family in ("qwen3", "gemma3_text"),
        tied=config.tie_word_embeddings,
        padding_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
        fused=family == "phi3",
        gemma=gemma,
        attention_scale=config.query_pre_attn_scalar**-0.5 if gemma else None,
        attention_cap=config.attn_logit_softcapping if family == "gemma2" else None,
        logit_cap=config.final_logit_softcapping if gemma else None,
    )
