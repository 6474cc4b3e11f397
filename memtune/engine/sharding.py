"""Weights spread over the ranks by FSDP2, with the engine saying when each unit is gathered and reduced."""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard

from memtune.engine.store import Tensors
from memtune.engine.units import Unit
from memtune.engine.weights import ResidentWeights
from memtune.errors import UserError
from memtune.models.tensors import TensorSource
from memtune.runtime import ranks


class ShardedWeights(ResidentWeights):
    """`may_skip`: a rank may leave some parameters out of a step, as it does the vision tower if it has no image."""

    def __init__(self, device: torch.device, on_host: bool, stay_gathered: bool, may_skip: bool) -> None:
        super().__init__(device)
        self.may_skip = may_skip
        if may_skip and not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise UserError(f"torch {torch.__version__} can shard only memtune's own decoder. Upgrade to torch 2.13.")
        self.mesh = init_device_mesh(device.type, (ranks.count(),))
        self.on_host, self.stay_gathered = on_host, stay_gathered

    def load(self, unit: Any, source: TensorSource) -> None:
        policy = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if self.on_host else OffloadPolicy()
        if len({unit.shapes[name].dtype for name in unit.trained}) > 1:
            raise UserError(
                "On several devices, this model's own modules cannot train in full beside adapters. "
                "Use dtype=fp32, or take them out of lora.also_train."
            )
        try:
            fully_shard(unit, mesh=self.mesh, reshard_after_forward=False, offload_policy=policy)
        except RuntimeError as error:
            if "floating point" not in str(error):  # older FSDP2 makes every parameter trainable for a moment
                raise
            raise UserError(f"torch {torch.__version__} cannot shard NF4 weights. Upgrade to torch 2.13.") from error
        unit.set_reshard_after_backward(False)
        # The loss is already divided by the token count of all ranks, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if self.may_skip:
            unit.set_reduce_scatter_unused_params(True)
        unit.to_empty(device="cpu" if self.on_host else self.device)
        for name, shape in unit.shapes.items():
            if rows := ranks.shard_rows(len(shape)):
                ranks.local(unit.parameter(name)).copy_(source.read(name, rows, shape.dtype))

    def prefetch(self, unit: Any) -> None:
        unit.unshard(async_op=True)

    def fetch(self, unit: Any) -> None:
        unit.unshard()

    def release(self, unit: Any, changed: bool = False) -> None:
        if not self.stay_gathered:
            unit.reshard()

    def expect_backward(self, unit: Any, last: bool) -> None:
        unit.set_requires_gradient_sync(last)

    def local(self, unit: Any) -> Tensors:
        unit.reshard()  # a gathered copy would go stale if the shard changed
        return {name: ranks.local(unit.parameter(name)) for name in unit.shapes}

    def whole(self, unit: Any, name: str) -> torch.Tensor:
        unit.reshard()
        return unit.parameter(name).detach().full_tensor()

    def take_gradients(self, unit: Unit) -> Tensors:
        unit.reshard()  # type: ignore[operator]
        return {name: ranks.local(gradient) for name, gradient in super().take_gradients(unit).items()}
