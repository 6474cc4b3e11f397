"""From a text tower's config to GGUF's keys. What llama.cpp has no key for must be as its code assumes."""

from typing import Any

from memtune.export.gguf import CannotWrite
from memtune.export.gguf.families import Family, Keys, assumed_query_scalar, head_dim
from memtune.export.gguf.gemma4 import gemma4_keys
from memtune.models.native.rope import rope_settings

_GPT_OSS_GATE = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}


def _period(is_special: list[bool], what: str) -> int:
    """Returns n, where every nth layer is the special one. llama.cpp knows no other pattern."""
    period = is_special.index(True) + 1 if any(is_special) else len(is_special) + 1
    if is_special != [number % period == 0 for number in range(1, len(is_special) + 1)]:
        raise CannotWrite(f"its {what} do not come at regular intervals")
    return period


def _full_attention_period(config: Any) -> int:
    return _period([kind == "full_attention" for kind in config.layer_types], "layers with full attention")


def _experts(config: Any, family: Family) -> Keys:
    if getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) != 1:
        raise CannotWrite("only some of its layers have experts")
    if getattr(config, "norm_topk_prob", True) != family.renormalises_experts:
        raise CannotWrite(f"it has norm_topk_prob={config.norm_topk_prob}, and llama.cpp assumes the opposite")
    keys = {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }
    if shared := getattr(config, "shared_expert_intermediate_size", None):
        keys["expert_shared_feed_forward_length"] = shared
    return keys


def _delta_net(config: Any) -> Keys:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise CannotWrite("its delta net's keys and values differ in size")
    return {
        "full_attention_interval": _full_attention_period(config),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _windows(config: Any) -> Keys:
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": _full_attention_period(config),
    }


def _gemma2(config: Any, logit_cap: float | None) -> Keys:
    if config.query_pre_attn_scalar != (assumed := assumed_query_scalar(config)):
        raise CannotWrite(
            f"it has query_pre_attn_scalar={config.query_pre_attn_scalar}, and llama.cpp assumes {assumed}"
        )
    caps = {"attn_logit_softcapping": config.attn_logit_softcapping, "final_logit_softcapping": logit_cap}
    for name, cap in caps.items():
        if not cap:
            raise CannotWrite(f"it has no {name}, and llama.cpp always applies one")
    return _windows(config) | {name: float(cap) for name, cap in caps.items()}


def _gemma3(config: Any, logit_cap: float | None) -> Keys:
    local_rope = rope_settings(config, "sliding_attention")
    if local_rope.get("rope_type", "default") != "default":
        raise CannotWrite("its sliding layers have scaled RoPE")
    keys = _windows(config) | {"rope.freq_base_swa": float(local_rope["rope_theta"])}
    return keys | ({"final_logit_softcapping": float(logit_cap)} if logit_cap else {})


def _gpt_oss(config: Any) -> Keys:
    for name, assumed in _GPT_OSS_GATE.items():
        if getattr(config, name, assumed) != assumed:
            raise CannotWrite(f"it has {name}={getattr(config, name)}, and llama.cpp assumes {assumed}")
    return _windows(config) | {
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.intermediate_size,
    }


def _context_length(config: Any) -> int:
    rope = rope_settings(config, "full_attention")
    length = config.max_position_embeddings
    if rope.get("rope_type") == "yarn":
        length = max(length, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    return length


def ignored_window(config: Any, family: Family) -> int | None:
    """Returns the model's sliding window, if a context can pass it and llama.cpp has none."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    has_windows = config.model_type != "llama" and (not kinds or "sliding_attention" in kinds)
    return window if has_windows and not family.has_windows and window and window < _context_length(config) else None


def sampling_keys(generation: dict[str, Any]) -> Keys:
    """The sampling defaults of a generation_config.json, by their names after `general.sampling.`."""
    names = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
    keys: Keys = {
        ours: float(generation[theirs]) for theirs, ours in names.items() if generation.get(theirs) is not None
    }
    return keys | ({} if generation.get("top_k") is None else {"top_k": int(generation["top_k"])})


def _check(config: Any, family: Family) -> None:
    key, activation = ("hidden_activation", "gelu_pytorch_tanh") if family.has_gelu else ("hidden_act", "silu")
    if getattr(config, key) != activation:
        raise CannotWrite(f"it has {key}={getattr(config, key)}, and llama.cpp assumes {activation}")
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        raise CannotWrite("its attention is bidirectional")
    if family.has_windows and "sliding_attention" not in config.layer_types:
        raise CannotWrite("it has no layer with a sliding window, and llama.cpp needs one in this family")
    if not family.any_head_dim and head_dim(config) * config.num_attention_heads != config.hidden_size:
        raise CannotWrite("its head_dim is not hidden_size / num_attention_heads")
    if family.architecture == "smollm3":
        layers = range(config.num_hidden_layers)
        if [not config.no_rope_layers[index] for index in layers] != [index % 4 == 3 for index in layers]:
            raise CannotWrite("llama.cpp leaves RoPE out of every fourth layer, and its no_rope_layers says otherwise")


def model_keys(config: Any, family: Family, logit_cap: float | None) -> Keys:
    _check(config, family)
    keys: Keys = {
        "context_length": _context_length(config),
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    if family.architecture == "gemma4":
        return keys | gemma4_keys(config, logit_cap)
    keys |= {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim(config),
        "attention.value_length": head_dim(config),
    }
    if family.architecture != "qwen35moe":  # Ollama would take the file for one in a format of its own
        keys["feed_forward_length"] = config.intermediate_size
    if family.renormalises_experts is not None:
        keys |= _experts(config, family)
    if family.architecture.startswith("qwen35"):
        keys |= _delta_net(config)
    if family.architecture == "phi3":
        keys["attention.sliding_window"] = config.sliding_window or 0
    if family.architecture == "gemma2":
        keys |= _gemma2(config, logit_cap)
    if family.architecture == "gemma3":
        keys |= _gemma3(config, logit_cap)
    if family.architecture == "gpt-oss":
        keys |= _gpt_oss(config)
    return keys
