"""How a micro-batch's examples reach a model that expects [examples, tokens]: packed, by length, or alone."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import PrefixTree
from memtune.models.bridge.recurrent import Groups, recurrent_mixers
from memtune.models.kernels.attention import attend
from memtune.models.kernels.attention_options import AttentionOptions
from memtune.runtime.device import send
from memtune.runtime.tensors import has_host_copy, host_copy, with_host_copy

PACKED, BY_LENGTH, ALONE = "packed", "by length", "alone"
ATTENTION = "memtune"  # the name that transformers knows memtune's attention by
MAX_PADDING = 1.15
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_IN_HYBRIDS = {"attention", "linear_attention", "conv", "mamba", "mlp", "moe"}


class Window(NamedTuple):
    """Stands in the place of a mask, which would grow with the square of the batch."""

    size: int | None


def _mask(*_: Any, local_size: int | None = None, use_vmap: bool = False, **__: Any) -> Window:
    if use_vmap:
        raise NotImplementedError("the model lays a mask of its own over the causal one")
    return Window(local_size)


def _attention(module: nn.Module, q: Any, k: Any, v: Any, attention_mask: Window, **options: Any) -> tuple[Any, None]:
    """q, k and v are [1, heads, tokens, head_dim]."""
    others = [name for name, value in options.items() if isinstance(value, torch.Tensor) and "position" not in name]
    if others or options.get("position_bias") is not None or options.get("dropout") or q.shape[-1] != v.shape[-1]:
        raise NotImplementedError("the model's attention takes more than a window, a scale and a cap")
    attention_options = AttentionOptions(attention_mask.size, options.get("scaling"), options.get("softcap"))
    q, k, v = (part[0].transpose(0, 1).to(v.dtype) for part in (q, k, v))
    return attend(q, k, v, options["packed_batch"], attention_options)[None], None


@functools.cache
def _uncompiled_attention() -> Any:
    """It stays outside a block's graphs, so that the examples' lengths never cause a recompile."""
    return torch.compiler.disable(_attention)


def register_attention() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(ATTENTION, _uncompiled_attention())
    AttentionMaskInterface.register(ATTENTION, _mask)


def candidates(model: Any, longest: int) -> list[str]:
    """The layouts to try, fastest first. Packing needs memtune to know all that mixes tokens: attention, and `recurrent_mixers`."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):  # past this length, RoPE follows the batch's longest example
        original = rope.get("original_max_position_embeddings") if rope["rope_type"] == "longrope" else None
        if longest > (original or config.max_position_embeddings):
            return [ALONE]
    mixers = nn.ModuleList(recurrent_mixers(model.get_decoder()))
    convolutions = {module for module in model.get_decoder().modules() if isinstance(module, nn.Conv1d)}
    can_pack = (
        (model.is_backend_compatible() or (len(mixers) and model._supports_sdpa))
        and (len(mixers) or not getattr(model, "_is_stateful", False))
        and set(getattr(config, "layer_types", None) or ()) <= _PLAIN_LAYERS | (_IN_HYBRIDS if mixers else set())
        and not getattr(config, "attention_chunk_size", None)
        and not hasattr(config, "cross_attention_layers")
        and convolutions <= set(mixers.modules())
    )
    return [PACKED, BY_LENGTH, ALONE] if can_pack else [BY_LENGTH, ALONE]


def _groups(batch: PackedBatch, layout: str) -> list[list[int]]:
    """The examples' indices in groups to pad together. Longest first, they join while padding is small; one with images is alone."""
    has_images = [bool(inputs) for inputs in batch.images] or [False] * len(batch.lengths)
    groups: list[list[int]] = []
    for index in sorted(range(len(batch.lengths)), key=lambda i: (has_images[i], -batch.lengths[i])):
        lengths = [batch.lengths[i] for i in (*groups[-1], index)] if groups else []
        alone = layout == ALONE or has_images[index]
        if lengths and not alone and len(lengths) * lengths[0] <= MAX_PADDING * sum(lengths):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _padded(lengths: Sequence[int], group: Sequence[int], ids: torch.Tensor) -> torch.Tensor:
    examples = ids.split(list(lengths))
    return nn.utils.rnn.pad_sequence([examples[index] for index in group], batch_first=True)


def _arranged(ids: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The ids as `function` arranges them. Where the host has them, it does the work, and keeps its copy."""
    if not has_host_copy(ids):
        return function(ids)
    on_host = function(host_copy(ids))
    return with_host_copy(send(on_host, ids.device), on_host)


def _places(batch: PackedBatch, groups: Sequence[Sequence[int]]) -> torch.Tensor:
    """Where each of the batch's tokens is among those of all the padded groups."""
    starts, total = dict[int, int](), 0
    for group in groups:
        longest = batch.lengths[group[0]]
        starts |= dict(zip(group, itertools.count(total, longest), strict=False))
        total += longest * len(group)
    places = torch.cat([torch.arange(length) + starts[index] for index, length in enumerate(batch.lengths)])
    return send(places, batch.input_ids.device)


def arrange(batch: PackedBatch, layout: str) -> tuple[list[dict[str, Any]], torch.Tensor | None]:
    """The inputs of each call of the model, and where each of the batch's tokens is among those of all the calls.

    Padding comes after an example, where no real token of a causal model can see it, so it needs no mask.
    """
    if layout == PACKED:
        ids = _arranged(batch.input_ids, lambda ids: ids[None])
        packed = {"input_ids": ids, "position_ids": batch.positions[None], "packed_batch": batch}
        return [packed], None
    assert not isinstance(batch, PrefixTree), "only memtune's attention can give a run its prefix"
    groups, inputs = _groups(batch, layout), []
    for group in groups:
        ids = _arranged(batch.input_ids, functools.partial(_padded, batch.lengths, group))
        inputs.append({"input_ids": ids, **(batch.images[group[0]] if batch.images else {})})
    return inputs, _places(batch, groups)


def groups_for_mixers(batch: PackedBatch) -> Groups | None:
    """None if the batch is one example, which needs no arranging."""
    if len(batch.lengths) == 1:
        return None
    groups, rows = _groups(batch, BY_LENGTH), torch.arange(batch.tokens)
    padded = [send(_padded(batch.lengths, group, rows), batch.input_ids.device) for group in groups]
    return Groups(padded, _places(batch, groups))
