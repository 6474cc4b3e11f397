"""Gemma 4's keys. Its layers differ in their heads, their RoPE and their width, and some borrow keys and values."""

from typing import Any

import torch

from memtune.export.gguf import CannotWrite
from memtune.export.gguf.families import Family, Keys
from memtune.models.native.rope import read_rope, rope_settings
from memtune.runtime.tensors import Tensors

_FULL, _SLIDING = "full_attention", "sliding_attention"
_UNROTATED = 1e30  # a frequency's divisor that leaves no angle at any position


def _layers(config: Any) -> list[Any]:
    return [config.per_layer_config[index] for index in range(config.num_hidden_layers)]


def _head_dim(config: Any, kind: str) -> int:
    sizes = {layer.head_dim for layer, its in zip(_layers(config), config.layer_types, strict=True) if its == kind}
    if len(sizes) > 1:
        raise CannotWrite(f"its {kind} layers differ in head_dim")
    return sizes.pop()


def _first_borrower(config: Any) -> int:
    """The first layer with no keys of its own. llama.cpp takes them from the two layers before it, whatever those are."""
    first = config.num_hidden_layers - config.num_kv_shared_layers
    lenders = {_SLIDING: first - 2, _FULL: first - 1}
    for kind in set(config.layer_types[first:]):
        if lenders[kind] != max(index for index in range(first) if config.layer_types[index] == kind):
            raise CannotWrite(
                f"with num_kv_shared_layers={config.num_kv_shared_layers}, llama.cpp would give its {kind} layers the "
                "keys of another layer"
            )
    return first


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def gemma4_keys(config: Any, logit_cap: float | None) -> Keys:
    first_borrower, layers = _first_borrower(config), _layers(config)
    widths = [
        layer.intermediate_size * (2 if config.use_double_wide_mlp and index >= first_borrower else 1)
        for index, layer in enumerate(layers)
    ]
    keys: Keys = {
        "feed_forward_length": _one_or_each(widths),
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0) or 0,
        "attention.head_count_kv": _one_or_each([layer.num_key_value_heads for layer in layers]),
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == _SLIDING for kind in config.layer_types],
        "final_logit_softcapping": float(logit_cap or 0),  # with no such key, llama.cpp caps them at 30
    }
    for kind, ending in ((_FULL, ""), (_SLIDING, "_swa")):
        keys |= {f"attention.{part}_length{ending}": _head_dim(config, kind) for part in ("key", "value")}
    if getattr(config, "enable_moe_block", False):
        keys |= {
            "expert_count": config.num_experts,
            "expert_used_count": config.top_k_experts,
            "expert_feed_forward_length": config.moe_intermediate_size,
        }
    return keys


def gemma4_rope(config: Any, family: Family) -> tuple[Keys, Tensors]:
    """Layers with full attention rotate only some of a head's pairs. llama.cpp rotates all, each by its own divisor."""
    keys: Keys = {}
    for kind, ending, known in ((_FULL, "", family.ropes), (_SLIDING, "_swa", ("default",))):
        settings = rope_settings(config, kind)
        if (rope_type := settings.get("rope_type", "default")) not in known:
            raise CannotWrite(f"its {kind} layers have rope_type={rope_type}, and not {' or '.join(known)}")
        if rope_type == "default" and (settings.get("partial_rotary_factor") or 1.0) != 1.0:
            raise CannotWrite(f"its {kind} layers have a partial_rotary_factor without rope_type=proportional")
        keys[f"rope.freq_base{ending}"] = float(settings["rope_theta"])
        keys[f"rope.dimension_count{ending}"] = _head_dim(config, kind)
    size, layer = _head_dim(config, _FULL), config.per_layer_config[config.layer_types.index(_FULL)]
    unscaled = keys["rope.freq_base"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    divisors = unscaled / torch.tensor(read_rope(layer, _FULL, size).frequencies, dtype=torch.float64)
    return keys, {"rope_freqs.weight": divisors.clamp(max=_UNROTATED).float()}
