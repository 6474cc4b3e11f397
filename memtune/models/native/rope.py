"""Rotary position embeddings."""

import functools
from typing import Any, NamedTuple

import torch

from memtune.data.batching.batch import PackedBatch
from memtune.errors import UserError, first_line
from memtune.models.cache import Decode
from memtune.runtime.device import send

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # one for each pair of features that is rotated
    scale: float
    original_length: int | None = None  # the context that the model was first trained with
    long_frequencies: tuple[float, ...] | None = None  # LongRoPE's, for an example that is longer than that
    query_growth: float | None = None  # queries grow with the log of the number of such contexts before them


class Rotation(NamedTuple):
    cos: torch.Tensor  # [tokens, 1, frequencies], as `sin` is
    sin: torch.Tensor
    query_scale: torch.Tensor | None  # [tokens, 1, 1]
    # In decoding, `cos` and the signed `sin` for both halves of a head. They give the same values with half the kernels.
    for_both_halves: tuple[torch.Tensor, torch.Tensor] | None = None


def rope_settings(config: Any, layer_type: str) -> dict[str, Any]:
    return config.rope_parameters.get(layer_type, config.rope_parameters)


def read_rope(config: Any, layer_type: str, head_dim: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = rope_settings(config, layer_type)
    rope_type, original_length = settings.get("rope_type", "default"), settings.get("original_max_position_embeddings")
    key = layer_type if layer_type in config.rope_parameters else None
    long_frequencies = None
    try:
        if rope_type == "default":
            rotated = int(head_dim * (settings.get("partial_rotary_factor") or 1.0))
            frequencies, scale = 1.0 / settings["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated), 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=key)
        if rope_type == "longrope":
            length = settings["original_max_position_embeddings"] + 1
            long, _ = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=length, layer_type=key)
            long_frequencies = tuple(long.tolist())
    except (KeyError, TypeError) as error:
        raise UserError(f"The RoPE settings in config.json are incomplete: {first_line(error)}.") from error
    query_growth = settings.get("llama_4_scaling_beta") if config.model_type == "ministral3" else None
    return Rope(tuple(frequencies.tolist()), float(scale), original_length, long_frequencies, query_growth)


def is_long(rope: Rope, length: int) -> bool:
    """Whether an example of this length takes LongRoPE's second set of frequencies."""
    return rope.long_frequencies is not None and length > (rope.original_length or 0)


@functools.cache
def _on_device(frequencies: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """They are sent once, since a CUDA graph cannot hold a copy from the host."""
    with torch.inference_mode(False):
        return send(torch.tensor(frequencies), device)


def _frequencies(rope: Rope, batch: PackedBatch) -> torch.Tensor:
    """Under LongRoPE they depend on the length of each token's example, and may be [tokens, 1, frequencies]."""
    device = batch.positions.device
    short = _on_device(rope.frequencies, device)
    if rope.long_frequencies is None or not (batch.cache or is_long(rope, max(batch.lengths))):
        return short
    if batch.cache:
        lengths = batch.cache.answer_lengths
    else:
        lengths = send(torch.tensor(batch.lengths).repeat_interleave(torch.tensor(batch.lengths)), device)
    are_long = lengths[:, None, None] > (rope.original_length or 0)
    return torch.where(are_long, _on_device(rope.long_frequencies, device), short)


def rotation_at(batch: PackedBatch, rope: Rope, dtype: torch.dtype) -> Rotation:
    positions, frequencies = batch.positions, _frequencies(rope, batch)
    angles = positions[:, None, None].float() * frequencies
    query_scale = None
    if rope.query_growth and rope.original_length:
        contexts_before = positions[:, None, None] // rope.original_length
        query_scale = (1 + rope.query_growth * contexts_before.float().log1p()).to(dtype)
    cos, sin = (angles.cos() * rope.scale).to(dtype), (angles.sin() * rope.scale).to(dtype)
    if isinstance(batch.cache, Decode):
        return Rotation(cos, sin, query_scale, (torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)))
    return Rotation(cos, sin, query_scale)


def rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """`x` is [tokens, heads, head_dim]. Features beyond those that have a frequency stay as they are."""
    cos, sin, half = rotation.cos, rotation.sin, rotation.cos.shape[-1]
    if 2 * half == x.shape[-1]:
        if rotation.for_both_halves:
            cos, sin = rotation.for_both_halves
            return x * cos + x.roll(half, -1) * sin
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
