"""Checking on a few tokens, with the real weights, that a bridged model gives the original's result."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import MIN_SHARED, prefix_tree
from memtune.errors import UserError, first_line, notice
from memtune.models.bridge import gradients
from memtune.models.bridge.layouts import ALONE, BY_LENGTH, PACKED
from memtune.models.bridge.staged import StagedOriginal
from memtune.quant.linear import Linear
from memtune.runtime import ranks
from memtune.runtime.device import read_back
from memtune.runtime.memory import is_out_of_memory

_LENGTHS = (9, 8)  # near enough to be padded together
# Stages repeat the original's arithmetic. Another layout rounds differently, which in bf16 adds up over the blocks.
_STAGED_ERROR = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
_LAYOUT_ERROR = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


def _relative_error(ours: Any, theirs: Any) -> float:
    """The distance between two tensors of logits or gradients, or two losses, relative to the spread or the size of `theirs`."""
    if ours is None or theirs is None:
        return 0.0 if ours is theirs else 1.0
    ours, theirs = ours.float(), theirs.float()
    if ours.dim() and ours.shape[-1] > 1:  # a score head may have one row
        ours, theirs = ours - ours.mean(-1, keepdim=True), theirs - theirs.mean(-1, keepdim=True)
    return read_back((ours - theirs).norm() / theirs.norm().clamp(min=1e-20))


def _gradients_agree(
    bridge: StagedOriginal, batch: PackedBatch, weights_at_hand: Callable[[], AbstractContextManager]
) -> bool:
    try:
        with weights_at_hand():
            expected = gradients.by_own_forward(bridge, batch)
        with weights_at_hand():
            error = _relative_error(gradients.in_stages(bridge, batch), expected)
    except Exception as failure:  # blocks that share state may not survive a recompute at all
        if is_out_of_memory(failure):
            raise
        error = 1.0
    return not ranks.all_max(int(not error <= _LAYOUT_ERROR[bridge.dtype]))


@torch.no_grad()
def verify(bridge: StagedOriginal, device: torch.device, weights_at_hand: Callable[[], AbstractContextManager]) -> None:
    """Settle the bridge on the fastest layout that keeps examples apart, or else on running as one stage."""
    ids = torch.randint(3, min(bridge.vocab_size, 200), (sum(_LENGTHS),), generator=torch.Generator().manual_seed(0))
    examples = ids.split(_LENGTHS)
    examples[1][:MIN_SHARED] = examples[0][:MIN_SHARED]
    bridge.eval().use_layout(ALONE)
    expected_logits, expected_router_losses = [], []
    try:
        for example in examples:
            with weights_at_hand():
                logits, router_loss = bridge.run_whole({"input_ids": example[None].to(device)})
            expected_logits.append(logits)
            expected_router_losses.append(router_loss)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        is_quantized = any(isinstance(layer, Linear) and layer.weight_format.is_quantized for layer in bridge.modules())
        fix = " Try lora.quantize_base=false." if is_quantized else ""
        raise UserError(f"transformers cannot run this model here: {first_line(error).rstrip('.')}.{fix}") from error

    def agrees(layout: str, count: int, tolerance: float, shared: bool = False) -> bool:
        """Whether the layout reproduces the original's results on every rank, for a batch of the first `count` examples."""
        bridge.use_layout(layout)
        batch = PackedBatch.from_examples([(example, example) for example in examples[:count]])
        try:
            with weights_at_hand():
                tree = prefix_tree(batch) if shared else None
                logits, router_loss = bridge.logits_and_router_loss((tree or batch).to(device))
            if tree:
                logits = logits[tree.rows.to(device)]
            errors = list(map(_relative_error, logits.split(batch.lengths), expected_logits))
            if count == 1:
                errors.append(_relative_error(router_loss, expected_router_losses[0]))
        except Exception as error:  # a model that breaks the bridge's assumptions fails in many ways
            if is_out_of_memory(error):
                raise
            errors = [1.0]
        differs = not all(error <= tolerance for error in errors)
        return not ranks.all_max(int(differs))

    if not agrees(ALONE, 1, _STAGED_ERROR[bridge.dtype]):
        bridge.run_as_one_stage("in stages it does not give the original's loss")
        return
    if not _gradients_agree(bridge, PackedBatch.from_examples([(examples[0],) * 2]).to(device), weights_at_hand):
        bridge.run_as_one_stage("in stages it does not give the original's gradients")
        return
    layout_error = _LAYOUT_ERROR[bridge.dtype]
    faster = (layout for layout in bridge.layouts if layout != ALONE)
    layout = next((layout for layout in faster if agrees(layout, 2, layout_error)), ALONE)
    if layout == PACKED and not bridge.recurrent.mixers:
        bridge.follows_positions = agrees(PACKED, 2, layout_error, shared=True)
    bridge.use_layout(layout)
    if layout in (BY_LENGTH, ALONE) and not bridge.sees_images:
        how = "in groups of like length" if layout == BY_LENGTH else "one at a time"
        notice(f"Packed examples might not stay apart in this model, so a micro-batch's examples run {how}.")
