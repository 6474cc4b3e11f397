"""From a model's tensors to llama.cpp's: their names, and the order of their rows."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from memtune.export.gguf import CannotWrite
from memtune.export.gguf.families import Family, assumed_query_scalar, head_dim

_OUTSIDE_BLOCKS = {
    "embed_tokens.weight": "token_embd.weight",
    "norm.weight": "output_norm.weight",
    "per_layer_model_projection.weight": "per_layer_model_proj.weight",
    "per_layer_projection_norm.weight": "per_layer_proj_norm.weight",
}
_IN_A_BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.A_log": "ssm_a",
    # gpt-oss
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
    # Gemma 4
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp",
    "router.per_expert_scale": "ffn_down_exps",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
}
_SUFFIXES = {
    "linear_attn.dt_bias": ".bias",
    "linear_attn.A_log": "",
    "router.scale": ".scale",
    "router.per_expert_scale": ".scale",
}
_BLOCK = re.compile(r"layers\.(\d+)\.(.+?)(?:\.weight|(\.bias|(?<=_proj)_bias))?")


def stays_in_fp32(name: str, tensor: torch.Tensor) -> bool:
    """Vectors, biases, routers and convolutions stay in fp32, since they are small and sensitive to rounding."""
    return tensor.dim() == 1 or name.endswith(".bias") or "ffn_gate_inp" in name or "ssm_conv1d" in name


def _swap(tensor: torch.Tensor, dim: int, *sizes: int) -> torch.Tensor:
    """See a dimension as several of these sizes, and swap the first two."""
    return tensor.unflatten(dim, sizes).transpose(dim, dim + 1).flatten(dim, dim + len(sizes) - 1)


def _interleaved(tensor: torch.Tensor, size: int) -> torch.Tensor:
    return _swap(tensor.unflatten(0, (-1, size)), 1, 2, size // 2).flatten(0, 1)


def _converted_delta_net(config: Any, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Value heads that share a key head stand together in `transformers`. llama.cpp deals them out in turn."""
    key_heads, group = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
    if name == "ssm_norm":
        return tensor
    if name in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys, values = tensor.flatten(1).tensor_split([2 * key_heads * config.linear_key_head_dim])
        return torch.cat([queries_and_keys, _swap(values, 0, key_heads, group, -1)])
    if name == "ssm_a":
        tensor = -tensor.exp()
    return _swap(tensor, 1 if name == "ssm_out" else 0, key_heads, group, -1)


def _gate_and_up(family: Family, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Split [experts, 2 * intermediate_size, ...]. In gpt-oss the two take turns, and elsewhere the gate comes first."""
    return (tensor[:, 0::2], tensor[:, 1::2]) if family.architecture == "gpt-oss" else tensor.chunk(2, dim=1)


def converted(config: Any, family: Family, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields a tensor in llama.cpp's names and layout. It may be meta. `name` is as in `layers.0.mlp.up_proj.weight`."""
    if family.norms_add_one and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if name in _OUTSIDE_BLOCKS:
        yield _OUTSIDE_BLOCKS[name], tensor
        return
    if name == "embed_tokens_per_layer.weight":  # llama.cpp wants no more rows than there are tokens
        yield "per_layer_token_embd.weight", tensor[: config.vocab_size]
        return
    match = _BLOCK.fullmatch(name)
    if not match or match[2] not in _IN_A_BLOCK:
        raise CannotWrite(f"llama.cpp has no place for its tensor {name}")
    block, module, suffix = f"blk.{match[1]}", match[2], ".bias" if match[3] else ".weight"
    gguf_name = _IN_A_BLOCK[module]
    if suffix == ".bias" and gguf_name not in family.biases:
        raise CannotWrite(f"llama.cpp has no bias for {module} in this family")
    if family.architecture == "gpt-oss" and tensor.dim() == 3:  # its experts' matrices have a row for each input
        tensor = tensor.mT
    if gguf_name == "ffn_gate_up_exps":
        gate, up = _gate_and_up(family, tensor)
        yield from ((f"{block}.ffn_gate_exps{suffix}", gate), (f"{block}.ffn_up_exps{suffix}", up))
        return
    if module == "post_attention_layernorm" and family.has_post_attention_norm:
        gguf_name = "post_attention_norm"
    elif module.startswith("linear_attn"):
        tensor = _converted_delta_net(config, gguf_name, tensor)
    elif gguf_name in ("attn_q", "attn_k") and family.interleaves_rope:
        tensor = _interleaved(tensor, head_dim(config))
    elif gguf_name == "attn_q_norm" and family.architecture == "gemma3":
        tensor = tensor * (assumed_query_scalar(config) / config.query_pre_attn_scalar) ** 0.5
    yield f"{block}.{gguf_name}{_SUFFIXES.get(module, suffix)}", tensor
