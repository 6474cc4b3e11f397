"""Weights spread over the ranks by FSDP2, with the engine saying when each unit is gathered and reduced."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard, share_comm_ctx

from memtune.engine.layout import Layout
from memtune.engine.units import Unit, Units
from memtune.engine.weights import ResidentWeights
from memtune.errors import UserError
from memtune.runtime import pinning, ranks
from memtune.runtime.device import has_streams
from memtune.runtime.reduction import Reduction
from memtune.runtime.tensors import Tensors, TensorSource


def _pinned_bytes(units: Units, shards: int) -> int:
    """The bytes that FSDP2 pins for this rank's weights and gradients."""
    weights = [shape for unit in units.all for shape in unit.shapes.values()]
    gradients = [shape for shape in weights if shape.requires_grad]
    sizes = [ranks.largest_shard_bytes(shape, shards) for shape in weights + gradients]
    return sum(map(pinning.pinned_by_torch, sizes))


class ShardedWeights(ResidentWeights):
    """With `may_skip`, a rank may leave parameters unused in a step, as it does the vision tower if it has no image."""

    def __init__(
        self, device: torch.device, units: Units, layout: Layout, on_host: bool, stay_gathered: bool, may_skip: bool
    ) -> None:
        super().__init__(device)
        self.units, self.layout, self.may_skip = units, layout, may_skip
        if may_skip and not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise UserError(f"torch {torch.__version__} can shard only memtune's own decoder. Upgrade to torch 2.13.")
        shard_group, _ = ranks.grid_groups(layout.shards)
        self.mesh = DeviceMesh.from_group(shard_group, device.type)
        self.on_host, self.stay_gathered = on_host, stay_gathered
        self.pins = on_host and has_streams(device) and pinning.can_pin(_pinned_bytes(units, layout.shards), device)
        self.reductions: dict[Unit, Reduction] = {}

    @property
    def reduces_late(self) -> bool:
        return has_streams(self.device) and self.layout.shards > 1 and bool(self.units.blocks)

    def load(self, unit: Any, source: TensorSource) -> None:
        policy = CPUOffloadPolicy(pin_memory=self.pins) if self.on_host else OffloadPolicy()
        if len({unit.shapes[name].dtype for name in unit.trained}) > 1:
            raise UserError(
                "On several devices, this model's own modules cannot train in full beside adapters. "
                "Use dtype=fp32, or take them out of lora.also_train."
            )
        try:
            fully_shard(
                unit, mesh=self.mesh, reshard_after_forward=False, offload_policy=policy, ignored_params=unit.left_out
            )
        except RuntimeError as error:
            if "floating point" not in str(error):  # older FSDP2 makes every parameter trainable for a moment
                raise
            raise UserError(f"torch {torch.__version__} cannot shard NF4 weights. Upgrade to torch 2.13.") from error
        unit.set_reshard_after_backward(False)
        # The loss is already divided by the denominator of all ranks, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if self.may_skip:
            unit.set_reduce_scatter_unused_params(True)
        if has_streams(self.device) and self.layout.shards > 1:
            self.reductions[unit] = Reduction(self.device)
            unit.set_custom_reduce_scatter(self.reductions[unit])
        unit.to_empty(device="cpu" if self.on_host else self.device)
        for name, shape in unit.shapes.items():
            if rows := self.layout.own_rows(len(shape)):
                ranks.local(unit.parameter(name)).copy_(source.read(name, rows, shape.dtype))

    def finish_loading(self) -> None:
        roots: list[Any] = self.units.backward_order
        share_comm_ctx(roots)  # or each root would have its own streams, and the allocator a cache for each stream
        for unit in roots:
            # The engine prefetches. Left to guess, FSDP2 would gather whichever unit ran before this one.
            unit.set_modules_to_backward_prefetch([unit])

    def is_away(self, unit: Unit) -> bool:
        return unit not in self.held

    def prefetch(self, unit: Any) -> None:
        unit.unshard(async_op=True)

    def fetch(self, unit: Any) -> None:
        unit.unshard()

    def release(self, unit: Any, changed: bool = False) -> None:
        if unit in self.reductions:
            self.reductions[unit].mark()
        if not self.stay_gathered and unit not in self.held:
            unit.reshard()

    def expect_backward(self, unit: Any, last: bool) -> None:
        unit.set_requires_gradient_sync(last)
        if self.reduces_late:  # FSDP2 waits for all reductions at the end of a backward pass that is called the last
            final_unit = self.units.embedding if self.units.embedding_trains else self.units.blocks[0]
            unit.set_is_last_backward(last and unit is final_unit)

    def local(self, unit: Any) -> Tensors:
        unit.reshard()  # a gathered copy would go stale if the shard changed
        return {name: ranks.local(unit.parameter(name)) for name in unit.shapes}

    def whole(self, unit: Any, name: str) -> torch.Tensor:
        unit.reshard()
        return unit.parameter(name).detach().full_tensor()

    def take_gradients(self, unit: Unit) -> Tensors:
        unit.reshard()  # type: ignore[operator]
        if unit in self.reductions:
            self.reductions[unit].finish(self.on_host)
        return {name: ranks.local(gradient) for name, gradient in super().take_gradients(unit).items()}
