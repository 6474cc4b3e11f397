"""Reads a model's config into the native decoder's `Architecture`, or says which feature that decoder lacks."""

from dataclasses import dataclass
from typing import Any

from memtune.errors import UserError
from memtune.models.kernels.attention_options import AttentionOptions
from memtune.models.native.families import FAMILIES, TEXT_TOWERS, Family
from memtune.models.native.rope import ROPE_TYPES, Rope, read_rope, rope_settings

_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}
_ABSENT = ("attention_dropout", "resid_pdrop")


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    options: AttentionOptions
    rope: Rope | None
    qkv_bias: bool
    output_bias: bool
    values_from_keys: bool  # k_proj gives both
    borrows_from: int | None  # the earlier block whose keys and values it attends to, having none of its own
    lends: bool  # later blocks borrow its keys and values
    sees_whole_images: bool  # an image's tokens attend to its later ones too


@dataclass(frozen=True)
class DeltaNetShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int


@dataclass(frozen=True)
class ExpertsShape:
    count: int
    per_token: int
    intermediate_size: int
    renormalises: bool  # the weights of a token's experts add up to 1
    shared_size: int  # the intermediate size of the shared expert, which every token goes through; 0 if there is none
    clamp: tuple[float, float] | None  # gpt-oss: the limit of the gate's inputs, and the slope of its sigmoid


@dataclass(frozen=True)
class Layer:
    mixer: AttentionShape | DeltaNetShape
    intermediate_size: int  # of the dense MLP; 0 if there are only experts
    experts: ExpertsShape | None


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm_eps: float
    mlp_bias: bool
    tied: bool
    padding_id: int | None  # looking this token up does not train its row
    logit_cap: float | None
    per_layer_size: int  # Gemma 4 gives each block an embedding of its own, of this size
    per_layer_vocab_size: int
    router_loss_weight: float
    has_router_loss: bool


def _text_config(config: Any) -> Any:
    return config.get_text_config() if config.model_type in TEXT_TOWERS else config


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers


def missing_feature(whole_config: Any) -> str | None:
    """What the model has that the native decoder lacks."""
    config = _text_config(whole_config)
    if config.model_type not in FAMILIES:
        return f"the type {config.model_type}"
    family = FAMILIES[config.model_type]
    key, activation = ("hidden_activation", "gelu_pytorch_tanh") if family.gemma else ("hidden_act", "silu")
    if getattr(config, key) != activation:
        return f"{key}={getattr(config, key)}"
    if others := set(_layer_types(config)) - _LAYER_TYPES:
        return f"layers of the type {min(others)}"
    for rope in (rope_settings(config, layer_type) for layer_type in set(_layer_types(config))):
        if rope.get("rope_type", "default") not in ROPE_TYPES:
            return f"rope_type={rope['rope_type']}"
        if (rope.get("partial_rotary_factor") or 1.0) != 1.0 and not family.partial_rotary:
            return "partial_rotary_factor"
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        return "use_bidirectional_attention"
    return next((key for key in _ABSENT if getattr(config, key, None)), None)


def _lender(config: Any, index: int) -> int | None:
    """The block whose keys and values this one borrows, or None. In Gemma 4 it is the last of the same type that has its own."""
    first_borrower, types = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0), _layer_types(config)
    if index < first_borrower:
        return None
    lenders = [earlier for earlier in range(first_borrower) if types[earlier] == types[index]]
    if not lenders:
        raise UserError(f"In config.json, num_kv_shared_layers leaves no {types[index]} layer with keys of its own.")
    return lenders[-1]


def _attention_options(config: Any, family: Family, layer_type: str) -> AttentionOptions:
    window = None
    if family.windows and layer_type == "sliding_attention" and getattr(config, "use_sliding_window", True):
        window = config.sliding_window
    if not family.scales_scores:
        return AttentionOptions(window, 1.0)
    if family.gemma:
        cap = config.attn_logit_softcapping if config.model_type == "gemma2" else None
        return AttentionOptions(window, config.query_pre_attn_scalar**-0.5, cap)
    return AttentionOptions(window)


def _attention(config: Any, family: Family, index: int) -> AttentionShape:
    layer_type = _layer_types(config)[index]
    layer = config.per_layer_config[index] if config.model_type.startswith("gemma4") else config  # its layers differ
    head_dim = getattr(layer, "head_dim", None) or config.hidden_size // config.num_attention_heads
    has_rope = config.model_type != "smollm3" or config.no_rope_layers[index]
    bias = family.attention_bias == "as configured" and config.attention_bias
    is_two_way = getattr(config, "use_bidirectional_attention", None) == "vision"
    return AttentionShape(
        heads=config.num_attention_heads,
        kv_heads=layer.num_key_value_heads,
        head_dim=head_dim,
        options=_attention_options(config, family, layer_type),
        rope=read_rope(layer, layer_type, head_dim) if has_rope else None,
        qkv_bias=bias or family.attention_bias == "qkv",
        output_bias=bias,
        values_from_keys=getattr(config, "attention_k_eq_v", False) and layer_type == "full_attention",
        borrows_from=_lender(config, index),
        lends=any(_lender(config, later) == index for later in range(index, config.num_hidden_layers)),
        sees_whole_images=config.model_type == "gemma3_text" or (is_two_way and layer_type == "sliding_attention"),
    )


def _experts(config: Any, family: Family, index: int) -> ExpertsShape | None:
    if family.experts == "gpt_oss":
        clamp = getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)
        return ExpertsShape(
            config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, True, 0, clamp
        )
    if family.experts == "gemma" and config.enable_moe_block:
        return ExpertsShape(config.num_experts, config.top_k_experts, config.moe_intermediate_size, True, 0, None)
    if family.experts != "qwen" or not config.num_experts:
        return None
    count, per_token, size = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    if config.model_type != "qwen3_moe":
        return ExpertsShape(count, per_token, size, True, config.shared_expert_intermediate_size, None)
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return None
    return ExpertsShape(count, per_token, size, config.norm_topk_prob, 0, None)


def _layer(config: Any, family: Family, index: int) -> Layer:
    mixer: AttentionShape | DeltaNetShape
    if _layer_types(config)[index] == "linear_attention":
        mixer = DeltaNetShape(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            kernel_size=config.linear_conv_kernel_dim,
        )
    else:
        mixer = _attention(config, family, index)
    experts = _experts(config, family, index)
    if experts and family.experts != "gemma":  # Gemma has its experts beside the dense MLP
        return Layer(mixer, 0, experts)
    is_double = getattr(config, "use_double_wide_mlp", False) and _lender(config, index) is not None
    return Layer(mixer, config.intermediate_size * (2 if is_double else 1), experts)


def read_architecture(whole_config: Any, stated_tie: bool | None) -> Architecture:
    """`stated_tie` is `tie_word_embeddings` at the top of config.json. If it is not there, the text tower decides."""
    config = _text_config(whole_config)
    family, per_layer_size = FAMILIES[config.model_type], getattr(config, "hidden_size_per_layer_input", 0) or 0
    if per_layer_size and config.vocab_size > config.vocab_size_per_layer_input:
        raise UserError("This model has a second embedding for its blocks, so no token can be added to it.")
    layers = tuple(_layer(config, family, index) for index in range(config.num_hidden_layers))
    has_balanced_experts = family.experts != "gemma" and any(layer.experts for layer in layers)
    router_loss_weight = config.router_aux_loss_coef if has_balanced_experts else 0.0
    caps_logits = family.gemma and whole_config.model_type != "gemma3"  # that class ignores its text tower's cap
    return Architecture(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=layers,
        norm_eps=config.rms_norm_eps,
        mlp_bias=family.mlp_bias and config.mlp_bias,
        tied=getattr(config, "tie_word_embeddings", False) if stated_tie is None else stated_tie,
        padding_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
        logit_cap=config.final_logit_softcapping if caps_logits else None,
        per_layer_size=per_layer_size,
        per_layer_vocab_size=config.vocab_size_per_layer_input if per_layer_size else 0,
        router_loss_weight=router_loss_weight,
        has_router_loss=bool(router_loss_weight and config.output_router_logits),
    )
