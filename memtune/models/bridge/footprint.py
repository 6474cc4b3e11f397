"""The activation memory of a bridged model's blocks. No formula knows a block's code, so one is run and counted."""

from collections.abc import Callable
from typing import Any

import torch

from memtune.data.batching.batch import PackedBatch
from memtune.models.bridge.stubs import zero_weights
from memtune.models.bridge.towers import ImageBytes, image_bytes
from memtune.models.kernels.attention import gathered_bytes
from memtune.models.stages import BlockRunner, Footprint, StagedModel, Workload
from memtune.runtime.device import has_gpu_kernels

_SHORT, _LONG = 64, 128  # tokens. A recurrent mixer pads to a whole chunk, which is usually the first.
_GUESSED_TENSORS = 24  # tensors of the hidden states' size, taken to be kept by a block that cannot be run alone
_EARLY_GRADIENTS = 2 / 7  # one matrix of an MLP that is four times as wide as the hidden states


def saved_by_a_block(model: StagedModel, tokens: int) -> int:
    """The bytes that the first block keeps for its backward pass, for one example. The model must not be loaded."""
    sizes: dict[int, int] = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    try:
        with zero_weights(model.train()), torch.enable_grad():
            x, context = model.embed(PackedBatch.from_examples([([1] * tokens, [1] * tokens)]))
            with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                output, *_ = model.run_block(0, x.detach().requires_grad_(), context, [], BlockRunner())
            sizes.pop(next(model.parameters()).untyped_storage().data_ptr(), None)
    finally:
        model.eval()
    return sum(sizes.values()) + output.nbytes


def measure(model: StagedModel, config: Any, has_vision: bool) -> Callable[[Workload], Footprint]:
    """Measure a block, and return the footprint as a function of the workload. `config` is the model's `transformers` config."""
    itemsize = model.dtype.itemsize
    if model.block_paths:
        # Where attention builds its whole matrix, some bytes are kept for each pair of tokens in an example.
        short, long = (saved_by_a_block(model, tokens) / tokens for tokens in (_SHORT, _LONG))
        per_pair = max(0.0, (long - short) / (_LONG - _SHORT))
        per_token = long - per_pair * _LONG
    else:
        per_pair = 0
        per_token = _GUESSED_TENSORS * itemsize * model.hidden_size * config.get_text_config().num_hidden_layers

    def footprint(work: Workload) -> Footprint:
        image = image_bytes(config, itemsize, work.longest) if has_vision else ImageBytes()
        saved = int(work.tokens * (per_token + per_pair * work.longest))
        backward = saved // 2 + work.images * image.in_block
        if work.gathered_keys and has_gpu_kernels(work.device):
            gathered = work.gathered_keys * gathered_bytes(model.hidden_size, model.hidden_size, itemsize)
            backward = max(backward, gathered - saved // 2)
        return Footprint(saved, backward, _EARLY_GRADIENTS, work.images * image.states, image.in_tower(work.images))

    return footprint
