"""The small problems on which the kernels of decoding are compared with their twins. See `twins.py`."""

from collections.abc import Callable, Sequence

import torch

from memtune.models.cache import Cache, Decode
from memtune.models.kernels.attention_options import AttentionOptions
from memtune.models.kernels.cached_attention import attend_to_cache
from memtune.quant.few_rows import FewRows
from memtune.quant.formats import NF4, NF4_FP32_SCALES, Shape, WeightFormat
from memtune.quant.linear import Linear
from memtune.runtime.device import HOST
from memtune.runtime.fast_kernels import Kernel, may_use, using
from memtune.runtime.graphs import Graphs, has_graphs
from memtune.runtime.tensors import random_values

_LENGTHS = (1100, 1, 70, 141)
_TIMED_BLOCKS = 3


def cached_attention(
    device: torch.device, dtype: torch.dtype, head_dim: int, has_window: bool, cap: float | None, has_sinks: bool
) -> Sequence[torch.Tensor]:
    """Of answers of very different lengths, whose keys are scattered over the cache."""
    slots = 1 + torch.randperm(sum(_LENGTHS), generator=torch.Generator().manual_seed(0))
    table = torch.nn.utils.rnn.pad_sequence(list(slots.int().split(_LENGTHS)), batch_first=True).to(device)
    cache, positions = Cache(1 + len(slots), len(_LENGTHS), device), torch.tensor(_LENGTHS).to(device) - 1

    def values(tokens: int, heads: int, seed: int) -> torch.Tensor:
        return random_values(tokens, heads, head_dim, seed=seed).to(device, dtype)

    cache.store_keys(0, slots.to(device), values(len(slots), 2, seed=0), values(len(slots), 2, seed=1))
    q, k, v = (values(len(_LENGTHS), heads, seed) for seed, heads in enumerate((6, 2, 2), 2))
    sinks = (random_values(6, seed=5) + 3).to(device, dtype) if has_sinks else None
    options = AttentionOptions(100 if has_window else None, head_dim**-0.5, cap)
    out = attend_to_cache(q * (16 if cap else 1), k, v, Decode(cache, table, positions), options, sinks)
    return out.unbind()


def _few_rows(weight_format: WeightFormat, shape: Shape, stored: torch.Tensor, dtype: torch.dtype) -> FewRows:
    layer = Linear(*shape[::-1])
    layer.freeze_as(weight_format)
    layer.weight = torch.nn.Parameter(stored, requires_grad=False)
    return FewRows([layer], dtype, copies=False)


def _nf4_products(
    device: torch.device, dtype: torch.dtype, shape: Shape, row_counts: Sequence[int]
) -> list[torch.Tensor]:
    results = []
    for weight_format in (NF4, NF4_FP32_SCALES):
        stored = weight_format.encode(random_values(*shape, seed=0), HOST).to(device)
        for rows in row_counts:
            x = random_values(rows, shape[1], seed=1).to(device, dtype)
            results += _few_rows(weight_format, shape, stored, dtype)(x)
    return results


def nf4_matmul(device: torch.device, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """The library has a kernel for the fewest rows, and several for more."""
    with using(Kernel.BATCHED_NF4_MATMUL, False):
        return _nf4_products(device, dtype, (1536, 512), (2, 8, 16, 32, 64))


def batched_nf4_matmul(device: torch.device, dtype: torch.dtype, *_: int) -> Sequence[torch.Tensor]:
    """With the columns split among programs, and not."""
    return [*_nf4_products(device, dtype, (136, 512), (12, 64)), *_nf4_products(device, dtype, (136, 192), (16, 32))]


def timed_batched_nf4_matmul(device: torch.device, dtype: torch.dtype, width: int) -> Callable[[], object]:
    """Of a block's kinds of layers, with more weights than a card's cache holds. It is replayed as in decoding, since the host
    takes longer to launch these kernels than the card to run them."""
    shapes = [(width, width), (width // 4, width), (3 * width, width), (width, 3 * width)] * _TIMED_BLOCKS
    generator = torch.Generator(device).manual_seed(0)
    products = []
    for shape in shapes:
        size = NF4.empty(shape, dtype).shape
        stored = torch.randint(64, size, dtype=torch.uint8, device=device, generator=generator)
        for rows in (16, 64):
            x = torch.randn(rows, shape[1], dtype=dtype, device=device, generator=generator)
            products.append((_few_rows(NF4, shape, stored, dtype), x))
    products.sort(key=lambda product: len(product[1]))
    graphs, replays = Graphs(device), dict[bool, Callable[[], object]]()

    def run() -> list[torch.Tensor]:
        return [out for layer, x in products for out in layer(x)]

    def work() -> object:
        if (is_used := may_use(Kernel.BATCHED_NF4_MATMUL)) in replays:
            return replays[is_used]()
        results = run()
        replays[is_used] = graphs.capture(run) if has_graphs(device) else run
        return results

    return work


def replayed_steps(device: torch.device, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Each step works on the last one's result, and the weight changes between them."""
    x, weight = (random_values(64, 64, seed=seed).to(device, torch.float32) for seed in range(2))

    def step() -> None:
        x.add_((x @ weight).softmax(-1).cumsum(-1))

    step()
    graphs = Graphs(device)
    replay: Callable[[], None] = graphs.capture(step) if has_graphs(device) else step
    for _ in range(2):
        weight.mul_(0.5)
        replay()
    graphs.close()
    return [x]
