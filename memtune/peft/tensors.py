"""The values of an adapted decoder: at the start of training, and merged for export."""

import functools
import math
from collections.abc import Callable

import torch

from memtune.models import nf4
from memtune.models.linear import Linear
from memtune.models.staged import Staged
from memtune.models.tensors import TensorSource
from memtune.peft.lora import LoraLinear
from memtune.runtime.device import derive_seed


class AdaptedTensors:
    """The base model's tensors, quantised as they are read where the decoder holds NF4, and the adapters' own."""

    def __init__(
        self,
        decoder: Staged,
        base: TensorSource,
        stored_nf4: Callable[[str], torch.Tensor | None],
        saved: TensorSource | None,
        seed: int,
        device: torch.device,
    ) -> None:
        self.decoder, self.base, self.stored_nf4 = decoder, base, stored_nf4
        self.saved, self.seed, self.device = saved, seed, device
        self._packed = functools.lru_cache(maxsize=1)(self._quantize)  # DoRA asks for a weight three times running

    def _quantize(self, path: str) -> torch.Tensor:
        stored = self.stored_nf4(f"{path}.weight")
        if stored is not None:
            return stored
        rows = range(self._layer(path).out_features)
        where = self.device if self.device.type == "cuda" else "cpu"
        return nf4.quantize(self.base.read(f"{path}.weight", rows, self.decoder.dtype).to(where)).cpu()

    def _layer(self, path: str) -> Linear:
        layer = self.decoder.get_submodule(path)
        assert isinstance(layer, Linear)
        return layer

    def _base_weight(self, path: str) -> torch.Tensor:
        """The frozen weight with the values that training sees."""
        layer = self._layer(path)
        shape = layer.out_features, layer.in_features
        if layer.weight.dtype == torch.uint8:
            return nf4.dequantize(self._packed(path), shape, slice(0, shape[0]), self.decoder.dtype)
        tied = path == self.decoder.head_path and self.decoder.tied
        return self.base.read(self.decoder.tables[0] if tied else f"{path}.weight", range(shape[0]), self.decoder.dtype)

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        if self.saved and self.decoder.get_parameter(name).requires_grad:
            return self.saved.read(name, rows, dtype)
        path, _, kind = name.rpartition(".")
        if dtype == torch.uint8:
            whole = self._packed(path)
        elif kind in ("magnitude", "base_norms"):
            whole = torch.cat([part.float().norm(dim=1) for part in self._base_weight(path).split(256)])
        elif kind in ("lora_A", "lora_B"):
            whole = torch.zeros(self.decoder.get_parameter(name).shape)
            if kind == "lora_A":  # the usual start of a linear layer
                bound = 1 / math.sqrt(whole.shape[1])
                whole.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(self.seed, name)))
        else:
            return self.base.read(name, rows, dtype)
        return whole[rows.start : rows.stop].to(dtype, copy=True)

    def merged(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        """A tensor of the plain model that computes what the adapted one does. It is never rounded back to 4 bits."""
        path, _, kind = name.rpartition(".")
        layer = self.decoder.get_submodule(path)
        if kind != "weight" or not isinstance(layer, Linear) or layer.weight.requires_grad:
            return self.read(name, rows, dtype)
        weight = self._base_weight(path)[rows.start : rows.stop].to(dtype)
        if isinstance(layer, LoraLinear):
            a = self.read(f"{path}.lora_A", range(len(layer.lora_A)), torch.float32)
            for start in range(0, len(rows), 1024):
                part, target = rows[start : start + 1024], weight[start : start + 1024]
                summed = target.float().addmm(self.read(f"{path}.lora_B", part, torch.float32), a, alpha=layer.scale)
                if layer.magnitude is not None:
                    summed *= (self.read(f"{path}.magnitude", part, torch.float32) / summed.norm(dim=1))[:, None]
                target.copy_(summed)
        return weight
