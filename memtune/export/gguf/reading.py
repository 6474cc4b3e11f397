"""Reading a GGUF file's matrices back under the model's own names, so that `eval` can score their rounding."""

from pathlib import Path

import gguf
import torch

from memtune.errors import UserError, first_line
from memtune.export.gguf.writing import GgufExport
from memtune.export.weights import MergedTensors


def _expanded(stored: gguf.ReaderTensor) -> torch.Tensor:
    try:
        return torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    except NotImplementedError as error:
        raise UserError(
            f"The gguf package cannot expand {stored.tensor_type.name.lower()}, so this file cannot be scored. Upgrade that "
            "package, or use llama.cpp's llama-perplexity."
        ) from error


class GgufTensors:
    """A reader of the file that `export` wrote. Vectors are not quantised, so they are the model's own, and must equal the file's."""

    def __init__(self, path: Path, export: GgufExport) -> None:
        try:
            self.stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        except (OSError, ValueError, IndexError) as error:
            raise UserError(f"Cannot read {path} ({first_line(error)}). Export it again.") from error
        shapes = {key: tensor.shape[::-1].tolist() for key, tensor in self.stored.items()}
        if any(shapes.get(key) != list(like.shape) for key, like in export.layout.items()):
            raise UserError(f"{path} is not an export of this model: its tensors have other names or shapes.")
        self.path, self.export, self.merged = path, export, MergedTensors(export.model, export.shapes)

    def __call__(self, name: str) -> torch.Tensor:
        """A matrix is only rearranged on its way to the file. Doing that to its indices shows where each value went."""
        like = self.export.shapes[name]
        if not any(self.export.converted(name, like)):  # the file has no tower but that for text
            return self.merged(name)
        if like.dim() == 1:
            vector = self.merged(name)
            if not all(
                torch.allclose(_expanded(self.stored[key]), ours) for key, ours in self.export.converted(name, vector)
            ):
                raise UserError(
                    f"{self.path} is not an export of this result: its {name} differs. Name the one that it came from."
                )
            return vector
        values, index_type = torch.zeros(like.numel()), torch.int32 if like.numel() < 1 << 31 else torch.int64
        for key, places in self.export.converted(name, torch.arange(like.numel(), dtype=index_type).view(like.shape)):
            values[places] = _expanded(self.stored[key])
        return values.view(like.shape)
