"""The activation memory of a bridged model's blocks. No formula knows a block's code, so each kind is run on a CPU and counted."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from memtune.data.batching.batch import PackedBatch
from memtune.models.bridge.delta_nets import delta_nets
from memtune.models.bridge.stubs import zero_weights
from memtune.models.bridge.towers import ImageBytes, image_bytes
from memtune.models.kernels.attention import gathered_bytes
from memtune.models.kernels.delta_rule import takes_library_kernel
from memtune.models.kernels.experts import Experts
from memtune.models.stages import BlockRunner, Footprint, StagedModel, Workload
from memtune.runtime.device import has_gpu_kernels

_TOKENS = 128  # in the example that is counted, unless a recurrent mixer would pad that to a longer chunk
_SHORT = 32  # tokens. A tensor that is four times as large for twice as many has a value for each pair of them.
_GUESSED_TENSORS = 24  # tensors of the hidden states' size, taken to be kept by a block that cannot be run alone
_EARLY_GRADIENTS = 2 / 7  # one matrix of an MLP that is four times as wide as the hidden states


class _Counts(NamedTuple):
    """The bytes that a block takes."""

    saved: float  # for its backward pass
    in_experts: float  # of those, the fp32 copies that only a CPU's experts make
    in_delta_rule: float  # and those that flash-linear-attention does without
    largest: float = 0  # the largest tensor with a value for each pair of tokens


class _Saved(NamedTuple):
    size: int
    widened_by: nn.Module | None  # the module that saved it, if it is in fp32 and the model is not
    is_in_attention: bool


class _Run(NamedTuple):
    counts: _Counts
    saved: list[int]  # the size of each tensor that attention saved, in order
    made: list[int]  # and of each that it made


class _Allocations(TorchDispatchMode):
    """Lists the sizes of the tensors that are made while `applies()`."""

    def __init__(self, applies: Callable[[], bool]) -> None:
        super().__init__()
        self.applies, self.sizes = applies, list[int]()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if self.applies() and isinstance(result, torch.Tensor):
            self.sizes.append(result.untyped_storage().nbytes())
        return result


@contextlib.contextmanager
def _running(modules: Iterable[nn.Module]) -> Iterator[list[nn.Module]]:
    """A list that holds the modules that are being called, the innermost last."""
    stack: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda own, _: stack.append(own)))
            hooks.enter_context(module.register_forward_hook(lambda *_: stack.__delitem__(-1)))
        yield stack


def count_block(model: StagedModel, index: int, tokens: int, examples: int = 1) -> _Run:
    """Run a block on examples of that length. The model must not be loaded."""
    block = model.get_submodule(model.block_paths[index])
    kept: list[tuple[weakref.ref[torch.Tensor], _Saved]] = []

    def is_in_attention() -> bool:
        """Linear layers are left out, since they may take other steps for more tokens."""
        names = [type(module).__name__ for module in stack]
        return any(name.endswith("Attention") for name in names) and not names[-1].endswith("Linear")

    def count(tensor: torch.Tensor) -> torch.Tensor:
        tensor, is_widened = tensor.detach(), tensor.dtype == torch.float32 != model.dtype
        saved = _Saved(
            tensor.untyped_storage().nbytes(), stack[-1] if is_widened and stack else None, is_in_attention()
        )
        kept.append((weakref.ref(tensor), saved))
        return tensor

    try:
        with zero_weights(model.train()), torch.enable_grad():
            x, context = model.embed(PackedBatch.from_examples([([1] * tokens, [1] * tokens)] * examples))
            with (
                _running(block.modules()) as stack,
                torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
                _Allocations(is_in_attention) as allocations,
            ):
                output, *_ = model.run_block(index, x.detach().requires_grad_(), context, [], BlockRunner())
            # What leads only to indices, as in sparse attention, has been let go by now.
            alive = [(tensor, saved) for reference, saved in kept if (tensor := reference()) is not None]
            by_address = {tensor.untyped_storage().data_ptr(): saved for tensor, saved in alive}
            for weight in model.parameters():
                by_address.pop(weight.untyped_storage().data_ptr(), None)
    finally:
        model.eval()
    saved, nets = by_address.values(), delta_nets(block)
    counts = _Counts(
        saved=sum(one.size for one in saved) + output.nbytes,
        in_experts=sum(one.size for one in saved if isinstance(one.widened_by, Experts)),
        in_delta_rule=sum(one.size for one in saved if one.widened_by in nets),
    )
    return _Run(counts, [one.size for one in saved if one.is_in_attention], allocations.sizes)


def one_of_each_kind(model: StagedModel) -> list[int]:
    """Indices of blocks. Those with tensors of the same names and shapes are of one kind."""
    kinds: dict[object, int] = {}
    for index, block in enumerate(map(model.get_submodule, model.block_paths)):
        kinds.setdefault(tuple((name, one.shape, one.requires_grad) for name, one in block.named_parameters()), index)
    return list(kinds.values())


def _per_pair(model: StagedModel, index: int, examples: int) -> _Counts:
    """The bytes for each pair of an example's tokens, where attention builds a whole matrix."""

    def of_pairs(short: list[int], long: list[int]) -> list[float]:
        return [one / (examples * _SHORT**2) for one, other in zip(short, long, strict=False) if other == 4 * one]

    short, long = (count_block(model, index, tokens, examples) for tokens in (_SHORT, 2 * _SHORT))
    return _Counts(sum(of_pairs(short.saved, long.saved)), 0, 0, max(of_pairs(short.made, long.made), default=0))


def _by_workload(model: StagedModel, index: int, is_packed: bool, tokens: int) -> Callable[[Workload], _Counts]:
    counted = count_block(model, index, tokens)
    alone = together = _Counts(0, 0, 0)
    if counted.made and not is_packed:
        # A matmul may copy an operand that it broadcasts, but only if there are several examples.
        alone, together = (_per_pair(model, index, examples) for examples in (1, 2))

    def counts(work: Workload) -> _Counts:
        linear = _Counts(*(size * work.tokens / tokens for size in counted.counts))
        per_pair = together if work.tokens > work.longest else alone
        more_saved = work.tokens * (per_pair.saved * work.longest - alone.saved * tokens)
        return linear._replace(saved=linear.saved + more_saved, largest=per_pair.largest * work.tokens * work.longest)

    return counts


def measure(model: StagedModel, config: Any, has_vision: bool, is_packed: bool) -> Callable[[Workload], Footprint]:
    """Measure the blocks, and return the footprint as a function of the workload. `config` is `transformers`' config."""
    itemsize, text = model.dtype.itemsize, config.get_text_config()
    mamba_chunk = getattr(text, "mamba_chunk_size", None) or getattr(text, "chunk_size", None) or 0
    tokens = max(_TOKENS, mamba_chunk)
    kinds = [_by_workload(model, index, is_packed, tokens) for index in one_of_each_kind(model)]
    guessed = 0 if kinds else _GUESSED_TENSORS * itemsize * model.hidden_size * text.num_hidden_layers

    def saved_by(counts: _Counts, device: torch.device) -> float:
        if not has_gpu_kernels(device):
            return counts.saved
        return counts.saved - counts.in_experts - counts.in_delta_rule * takes_library_kernel(device, model.dtype)

    def footprint(work: Workload) -> Footprint:
        image = image_bytes(config, itemsize, work) if has_vision else ImageBytes()
        blocks = [kind(work) for kind in kinds]
        saved = int(max((saved_by(counts, work.device) for counts in blocks), default=work.tokens * guessed))
        backward = saved // (5 if work.compiled and model.can_compile else 2) + work.images * image.in_block
        if mamba_chunk:  # its scan is never compiled, and most of what it saves has a gradient at one moment
            backward = max(backward, 2 * saved // 3)
        for counts in blocks:  # about half of what a block saves is there by then
            backward = max(backward, int(saved_by(counts, work.device) / 2 + counts.largest) - saved)
        if work.gathered_keys and has_gpu_kernels(work.device):
            gathered = work.gathered_keys * gathered_bytes(model.hidden_size, model.hidden_size, itemsize)
            backward = max(backward, gathered - saved // 2)
        return Footprint(saved, backward, _EARLY_GRADIENTS, work.images * image.states, image.in_tower(work.images))

    return footprint
