"""The linear layer, whose weight may be in any format."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from memtune.quant import eight_bit
from memtune.quant.formats import DENSE, EIGHT_BIT_ROWS, IN_EIGHT_BITS, Shape, WeightFormat
from memtune.quant.operators import linear
from memtune.quant.rounded import Rounding, Weight, rounded_linear


class Update(NamedTuple):
    """An adapter, with no gradients. The layer's output is `(x @ W.T + scale * x @ a.T @ b.T) * (1 + extra_gain)`."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    extra_gain: torch.Tensor | None


class Linear(nn.Module):
    """A linear layer, built on the meta device. `stored_transposed` says that its files hold the weight transposed, as GPT-2's do."""

    # While answers are written: what gives the outputs of this layer and of those beside it. See `few_rows.py`.
    prepared: Callable[[torch.Tensor], list[torch.Tensor]] | None = None
    rank = 0  # of its adapter
    rounding: Rounding | None = None  # for quantisation-aware training

    def __init__(
        self, in_features: int, out_features: int, bias: bool = False, stored_transposed: bool = False
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.stored_transposed = in_features, out_features, stored_transposed
        self.weight_format: WeightFormat = DENSE
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device="meta"))
        self.bias = nn.Parameter(torch.empty(out_features, device="meta")) if bias else None

    @property
    def shape(self) -> Shape:
        return self.out_features, self.in_features

    def freeze_as(self, weight_format: WeightFormat) -> None:
        """Freeze the weight, and have it loaded in `weight_format`."""
        self.weight = nn.Parameter(weight_format.empty(self.shape, self.weight.dtype), requires_grad=False)
        self.weight_format = weight_format

    def multiply_in(self, matmul_dtype: str, rounds_once: bool) -> None:
        """Run the layer's matmuls in fp8 or int8, if its sizes allow that. With `rounds_once`, a frozen weight is held so."""
        if any(size % eight_bit.ALIGNMENT for size in self.shape):
            return
        if rounds_once and self.weight_format is DENSE and not self.weight.requires_grad:
            self.freeze_as(EIGHT_BIT_ROWS[matmul_dtype])
        self.weight_format = IN_EIGHT_BITS[self.weight_format, matmul_dtype]

    def forward(self, x: torch.Tensor, skip_output: torch.Tensor | None = None) -> torch.Tensor:
        if self.prepared:
            return self.prepared(x)[0]
        if self.rounding:
            rows = rounded_linear(x.reshape(-1, self.in_features), self.to_round(), self.rounding, None, skip_output)
            return self.add_bias(rows.view(*x.shape[:-1], self.out_features))
        return self.add_bias(linear(x, self.weight, self.out_features, self.weight_format.name, skip_output))

    def to_round(self) -> Weight:
        return Weight(self.weight, self.weight_format.name, self.shape)

    def beside(self, others: Sequence["Linear"], x: torch.Tensor) -> list[torch.Tensor]:
        """The outputs of this layer and of `others` for the same input."""
        return self.prepared(x) if self.prepared else [layer(x) for layer in (self, *others)]

    def update(self, dtype: torch.dtype) -> Update | None:
        """What the layer's adapter does, for inputs of that type, or None if it has none that is on."""
        return None

    def add_bias(self, y: torch.Tensor) -> torch.Tensor:
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def saved_bytes(self, itemsize: int, mask_itemsize: int) -> int:
        """The bytes that the layer keeps of each token for its backward pass, besides its input."""
        return 0


@contextlib.contextmanager
def exact_matmuls(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In this context, no linear layer among the modules rounds its operands to 8 bits."""
    formats = {layer: layer.weight_format for layer in modules if isinstance(layer, Linear)}
    for layer, weight_format in formats.items():
        layer.weight_format = weight_format.storage
    try:
        yield
    finally:
        for layer, weight_format in formats.items():
            layer.weight_format = weight_format


def without_rounding_weights(model: nn.Module) -> contextlib.AbstractContextManager:
    """In this context no weight is rounded to 8 bits as it is used. For a few tokens, that takes longer than its matmul."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear)]
    return exact_matmuls(layer for layer in layers if layer.weight_format.storage not in EIGHT_BIT_ROWS.values())
