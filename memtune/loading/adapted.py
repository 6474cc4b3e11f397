"""The values of a decoder with adapters: at the start of training, and merged for export."""

import functools
import math
from collections.abc import Callable

import torch

from memtune.models.kernels.experts import MATRICES, Experts
from memtune.models.stages import StagedModel
from memtune.peft.experts import LoraExperts, by_expert
from memtune.peft.lora import LoraLinear
from memtune.quant.formats import WeightFormat
from memtune.quant.grids import exact_factors
from memtune.quant.grouped import Stack, decoded_tiles
from memtune.quant.linear import Linear
from memtune.quant.narrowing import narrowed
from memtune.runtime.device import HOST, has_gpu_kernels
from memtune.runtime.fast_kernels import Kernel, may_use
from memtune.runtime.seeds import derive_seed
from memtune.runtime.tensors import TensorSource

_MERGED_ROWS = 1024  # at a time, in fp32


class AdaptedTensors:
    """The base model's tensors, each in the format that the decoder holds it in, and the adapters' own.

    `already_quantized` gives a weight that the model's files hold in that format, or None. `saved` has the values of
    the tensors that train, unless they start afresh.
    """

    def __init__(
        self,
        decoder: StagedModel,
        base: TensorSource,
        already_quantized: Callable[[str, WeightFormat], torch.Tensor | None],
        saved: TensorSource | None,
        seed: int,
        device: torch.device,
    ) -> None:
        self.decoder, self.base, self.already_quantized = decoder, base, already_quantized
        self.saved, self.seed, self.device = saved, seed, device
        self.layers = {path: module for path, module in decoder.named_modules() if isinstance(module, Linear)}
        self.experts = {path: module for path, module in decoder.named_modules() if isinstance(module, Experts)}
        self._quantized = functools.lru_cache(maxsize=1)(self._quantize)  # DoRA asks for a weight three times running

    def _dense_weight(self, path: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        is_tied_head = path == self.decoder.head_path and self.decoder.tied
        name = self.decoder.embedding_weight if is_tied_head else f"{path}.weight"
        return self.base.read(name, range(self.layers[path].out_features), dtype or self.decoder.dtype)

    def _quantize(self, path: str) -> torch.Tensor:
        stored = self.already_quantized(f"{path}.weight", self.layers[path].weight_format.storage)
        if stored is not None:
            return stored
        return self._encode(self._dense_weight(path), self.layers[path].weight_format)

    def _encode(self, weight: torch.Tensor, weight_format: WeightFormat) -> torch.Tensor:
        on_device = has_gpu_kernels(self.device) and may_use(Kernel.NF4)
        return weight_format.encode(weight, self.device if on_device else HOST).cpu()

    def _quantized_experts(self, name: str, experts: Experts) -> torch.Tensor:
        stored = self.already_quantized(name, experts.weight_format)
        if stored is not None:
            return stored
        matrices = self.base.read(name, range(experts.count), self.decoder.dtype)
        return self._encode((matrices.mT if experts.transposed else matrices).flatten(0, 1), experts.weight_format)

    def _new_adapter(self, name: str) -> torch.Tensor:
        """Returns an adapter matrix's initial value: A starts as a linear layer usually does, and B at zero."""
        shape = self.decoder.get_parameter(name).shape
        if name.endswith("lora_B"):
            return torch.zeros(shape)
        bound, generator = 1 / math.sqrt(shape[1]), torch.Generator().manual_seed(derive_seed(self.seed, name))
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    def _frozen_weight(self, path: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns the frozen weight that an adapter is for. A wider `dtype` keeps more of the precision that the files have."""
        layer = self.layers[path]
        if layer.weight_format.is_quantized and layer.weight_format.is_exported:
            return layer.weight_format.decode(self._quantized(path), layer.shape, self.decoder.dtype)
        return self._dense_weight(path, dtype)

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        if self.saved and self.decoder.get_parameter(name).requires_grad:
            return self.saved.read(name, rows, dtype)
        path, _, attribute = name.rpartition(".")
        if path not in self.layers and path not in self.experts:
            return self.base.read(name, rows, dtype)
        if attribute == "weight" and self.layers[path].weight_format.is_quantized:
            whole = self._quantized(path)
        elif attribute in MATRICES and self.experts[path].weight_format.is_quantized:
            whole = self._quantized_experts(name, self.experts[path])
        elif attribute in ("magnitude", "base_norms"):
            whole = torch.cat([part.float().norm(dim=1) for part in self._frozen_weight(path).split(256)])
        elif attribute.endswith(("lora_A", "lora_B")):
            whole = self._new_adapter(name)
        else:
            return self.base.read(name, rows, dtype)
        return whole[rows.start : rows.stop].to(dtype, copy=True)

    def _frozen_experts(self, name: str, experts: Experts, dtype: torch.dtype) -> torch.Tensor:
        """[experts, out_features, in_features], however the files hold them."""
        if not experts.weight_format.is_quantized:
            matrices = self.read(name, range(experts.count), dtype)
            return matrices.mT if experts.transposed else matrices
        shape = experts.shapes[name.rpartition(".")[2]]
        stack = Stack(experts.count, *shape, experts.weight_format.name)
        matrices = torch.empty(experts.count, *shape, dtype=dtype)
        for first, tile in decoded_tiles(self._quantized_experts(name, experts), stack, self.decoder.dtype):
            matrices[first : first + len(tile)] = tile
        return matrices

    def _adapter(self, prefix: str) -> list[torch.Tensor]:
        names = f"{prefix}lora_A", f"{prefix}lora_B"
        return [self.read(name, range(len(self.decoder.get_parameter(name))), torch.float32) for name in names]

    def before_rounding(self, name: str) -> torch.Tensor:
        """The sum of a weight and its adapter, in fp32, exactly as quantisation-aware training finds it."""
        path, dtype = name.rpartition(".")[0], self.decoder.dtype
        if (experts := self.experts.get(path)) is not None:
            weight = self._frozen_experts(name, experts, dtype).float()
            if not isinstance(experts, LoraExperts):
                return weight
            a, b = self._adapter(f"{name}_")
            a, b = exact_factors(*by_expert(a, b, experts.count), experts.scale)
        elif isinstance(layer := self.layers[path], LoraLinear):
            a, b = self._adapter(f"{path}.")
            weight, (a, b) = self._frozen_weight(path).float(), exact_factors(a, b, layer.scale)
        else:
            return self.merged(name, range(layer.out_features), dtype).float()
        return weight + b @ a

    def _merged_experts(self, name: str, experts: Experts, dtype: torch.dtype) -> torch.Tensor:
        merged = self._frozen_experts(name, experts, torch.promote_types(dtype, self.decoder.dtype))
        if isinstance(experts, LoraExperts):
            a, b = self._adapter(f"{name}_")
            for number, (matrix, expert_a, expert_b) in enumerate(
                zip(merged, *by_expert(a, b, experts.count), strict=True)
            ):
                matrix.copy_(
                    narrowed(matrix.float().addmm(expert_b, expert_a, alpha=experts.scale), dtype, name, number)
                )
        return (merged.mT if experts.transposed else merged).to(dtype)

    def merged(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        """A tensor of the plain model that computes what the adapted one does. It is never rounded back to 4 bits."""
        path, _, attribute = name.rpartition(".")
        if path in self.experts and attribute in MATRICES:
            return self._merged_experts(name, self.experts[path], dtype)[rows.start : rows.stop]
        layer = self.layers.get(path)
        if attribute != "weight" or layer is None or layer.weight.requires_grad:
            return self.read(name, rows, dtype)
        wide = torch.promote_types(dtype, self.decoder.dtype)  # so that the sum is rounded once
        weight = self._frozen_weight(path, wide)[rows.start : rows.stop].to(wide)
        if isinstance(layer, LoraLinear):
            a = self.read(f"{path}.lora_A", range(len(layer.lora_A)), torch.float32)
            for start in range(0, len(rows), _MERGED_ROWS):
                part, target = rows[start : start + _MERGED_ROWS], weight[start : start + _MERGED_ROWS]
                summed = target.float().addmm(self.read(f"{path}.lora_B", part, torch.float32), a, alpha=layer.scale)
                if layer.magnitude is not None:
                    summed *= (self.read(f"{path}.magnitude", part, torch.float32) / summed.norm(dim=1))[:, None]
                target.copy_(narrowed(summed, dtype, name, part.start))
        return weight.to(dtype)
