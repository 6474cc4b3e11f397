"""The families that can be written, as the ways in which llama.cpp's code for each differs."""

from dataclasses import dataclass, replace
from typing import Any

from memtune.errors import listing
from memtune.export.gguf import CannotWrite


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
    renormalises_experts: bool | None = None  # None: it has no experts
    can_tie: bool = True


_LLAMA = Family(
    "llama",
    interleaves_rope=True,
    biases=("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
    ropes=("default", "linear", "yarn", "llama3"),
)
_QWEN3_5 = Family("qwen35", norms_add_one=True, has_post_attention_norm=True, partial_rotary=True, biases=())

# By the type of the text tower.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": replace(_LLAMA, architecture="mistral3"),
    "smollm3": Family("smollm3", interleaves_rope=True),
    "qwen2": Family("qwen2", any_head_dim=False),
    "qwen2_moe": Family("qwen2moe", any_head_dim=False, renormalises_experts=False, can_tie=False),
    "qwen3": Family("qwen3"),
    "qwen3_moe": Family("qwen3moe", renormalises_experts=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, architecture="qwen35moe", renormalises_experts=True),
    "gemma3_text": Family("gemma3", norms_add_one=True, has_post_attention_norm=True, ropes=("default", "linear")),
    "phi3": Family("phi3", any_head_dim=False, partial_rotary=True, biases=(), ropes=("default", "longrope")),
}


def find_family(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        known = listing((name.removesuffix("_text") for name in FAMILIES), len(FAMILIES))
        raise CannotWrite(f"its type is {config.model_type}, and memtune knows {known}")
    return FAMILIES[config.model_type]


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
