"""Checking on a few tokens, with the real weights, that a bridged model gives the original's result."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from memtune.data.batch import PackedBatch
from memtune.engine.units import Unit, Units
from memtune.engine.weights import ResidentWeights
from memtune.errors import UserError, first_line, notice
from memtune.models.bridge.layouts import ALONE, BY_LENGTH
from memtune.runtime import ranks
from memtune.runtime.device import read_back
from memtune.runtime.memory import is_out_of_memory

if TYPE_CHECKING:
    from memtune.models.bridge.model import Bridge

_LENGTHS = (9, 8)  # near enough to be padded together
# Staging repeats the original's arithmetic. Another layout rounds differently, which in bf16 adds up over the blocks.
_STAGED_ERROR = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
_LAYOUT_ERROR = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


@contextlib.contextmanager
def _fetched_on_use(units: Units, weights: ResidentWeights) -> Iterator[None]:
    present = [units.embedding]

    def use(unit: Unit) -> None:
        if unit is not present[0]:
            weights.release(present[0])
            present[0] = unit
            weights.fetch(unit)

    weights.fetch(units.embedding)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: weights.release(present[0]))
        for unit in units.all:
            for module in (module for module in unit.members if next(module.parameters(), None) is not None):
                stack.enter_context(module.register_forward_pre_hook(lambda *_, unit=unit: use(unit)))
        yield


def _error(ours: Any, theirs: Any) -> float:
    """Between two tensors of logits or two losses, as a share of their spread or their size."""
    if ours is None or theirs is None:
        return 0.0 if ours is theirs else 1.0
    ours, theirs = (t.float() - t.float().mean(-1, keepdim=True) if t.dim() else t.float() for t in (ours, theirs))
    return read_back((ours - theirs).norm() / theirs.norm().clamp(min=1e-20))


@torch.no_grad()
def check_staging(bridge: "Bridge", units: Units, weights: ResidentWeights) -> str | None:
    """Settle the bridge on the fastest layout that keeps examples apart, or give the reason to run it as one stage."""
    ids = torch.randint(3, min(bridge.vocabulary, 200), (sum(_LENGTHS),), generator=torch.Generator().manual_seed(0))
    examples = [(part, part) for part in ids.split(_LENGTHS)]
    bridge.eval().use_layout(ALONE)
    wanted = []
    try:
        for part, _ in examples:
            with _fetched_on_use(units, weights):
                wanted.append(bridge.run_whole({"input_ids": part[None].to(weights.device)}))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        fix = " Try lora.quantize_base=false." if any(p.dtype == torch.uint8 for p in bridge.parameters()) else ""
        raise UserError(f"transformers cannot run this model here: {first_line(error).rstrip('.')}.{fix}") from error

    def agrees(layout: str, count: int, limit: float) -> bool:
        bridge.use_layout(layout)
        try:
            with _fetched_on_use(units, weights):
                logits, router_loss = bridge.logits_and_router_loss(
                    PackedBatch.from_examples(examples[:count]).to(weights.device)
                )
            errors = [_error(part, own) for part, (own, _) in zip(logits.split(_LENGTHS[:count]), wanted, strict=False)]
            errors += [_error(router_loss, wanted[0][1])] if count == 1 else []
        except Exception as error:  # a model that breaks the bridge's assumptions fails in many ways
            if is_out_of_memory(error):
                raise
            errors = [1.0]
        return not ranks.largest(int(not all(error <= limit for error in errors)))

    if not agrees(ALONE, 1, _STAGED_ERROR[bridge.dtype]):
        return "in stages it does not give the original's loss"
    layout = next((one for one in bridge.layouts[:-1] if agrees(one, 2, _LAYOUT_ERROR[bridge.dtype])), ALONE)
    bridge.use_layout(layout)
    if layout in (BY_LENGTH, ALONE):
        how = "in groups of like length" if layout == BY_LENGTH else "one at a time"
        notice(f"Packed examples might not stay apart in this model, so a micro-batch's examples run {how}.")
    return None
