"""The families that can be written, as the ways in which llama.cpp's code for each differs."""

from dataclasses import dataclass, replace
from typing import Any

from memtune.errors import listing
from memtune.export.gguf import CannotWrite

# Keys are given without the architecture's name before them.
Keys = dict[str, Any]


@dataclass(frozen=True)
class Family:
    architecture: str  # llama.cpp's name for it
    interleaves_rope: bool = False  # it rotates neighbouring features, where `transformers` pairs the two halves
    norms_add_one: bool = False  # in `transformers`, and not in llama.cpp
    has_post_attention_norm: bool = False  # by that name; elsewhere that norm is called the MLP's
    any_head_dim: bool = True  # or it must be hidden_size / heads
    partial_rotary: bool = False
    biases: tuple[str, ...] = ("attn_q", "attn_k", "attn_v")  # the layers that may have one
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    renormalises_experts: bool | None = None  # None: it has no experts, or no such choice
    can_tie: bool = True
    can_untie: bool = True
    has_windows: bool = False  # it applies `sliding_window`
    has_gelu: bool = False  # in the place of SiLU


_LLAMA = Family(
    "llama",
    interleaves_rope=True,
    biases=("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
    ropes=("default", "linear", "yarn", "llama3"),
)
_QWEN3_5 = Family("qwen35", norms_add_one=True, has_post_attention_norm=True, partial_rotary=True, biases=())
_QWEN2, _QWEN3 = Family("qwen2", any_head_dim=False), Family("qwen3")
_GEMMA = Family("gemma", norms_add_one=True, has_post_attention_norm=True, has_windows=True, has_gelu=True)
_GEMMA4 = replace(_GEMMA, architecture="gemma4", norms_add_one=False, biases=(), ropes=("default", "proportional"))
_GPT_OSS = Family(
    "gpt-oss",
    has_post_attention_norm=True,
    biases=("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp", "ffn_gate_up_exps", "ffn_down_exps"),
    can_tie=False,
    has_windows=True,
)

# By the type of the text tower.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": replace(_LLAMA, architecture="mistral3"),
    "smollm3": Family("smollm3", interleaves_rope=True),
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,  # on text, its RoPE in three dimensions is the usual one
    "qwen2_moe": Family("qwen2moe", any_head_dim=False, renormalises_experts=False, can_tie=False),
    "qwen3": _QWEN3,
    "qwen3_vl_text": _QWEN3,
    "qwen3_moe": Family("qwen3moe", renormalises_experts=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, architecture="qwen35moe", renormalises_experts=True),
    "gemma2": replace(_GEMMA, architecture="gemma2", can_untie=False),
    "gemma3_text": replace(_GEMMA, architecture="gemma3", ropes=("default", "linear")),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": _GPT_OSS,
    "phi3": Family("phi3", any_head_dim=False, partial_rotary=True, biases=(), ropes=("default", "longrope")),
}
_DEPTHS_OF_GEMMA_27B = {"gemma2": 46, "gemma3_text": 62}


def find_family(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        known = listing((name.removesuffix("_text") for name in FAMILIES), len(FAMILIES))
        raise CannotWrite(f"its type is {config.model_type}, and memtune knows {known}")
    return FAMILIES[config.model_type]


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def assumed_query_scalar(config: Any) -> int:
    """What llama.cpp takes for Gemma's query_pre_attn_scalar, which it does not read. It knows the 27B models by their depth."""
    if config.num_hidden_layers == _DEPTHS_OF_GEMMA_27B[config.model_type]:
        return config.hidden_size // config.num_attention_heads
    return head_dim(config)
