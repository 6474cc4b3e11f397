"""The activation memory of a bridged model's blocks and vision tower. No formula knows a block's code, so one is run and counted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from memtune.data.batching.batch import PackedBatch
from memtune.models.bridge.stubs import zero_weights
from memtune.models.kernels.attention import gathered_bytes
from memtune.models.stages import BlockRunner, Footprint, StagedModel, Workload
from memtune.runtime.device import has_gpu_kernels

_SHORT, _LONG = 64, 128  # tokens. A recurrent mixer pads to a whole chunk, which is usually the first.
_GUESSED_TENSORS = 24  # tensors of the hidden states' size, taken to be kept by a block that cannot be run alone
_EARLY_GRADIENTS = 2 / 7  # one matrix of an MLP that is four times as wide as the hidden states


class _Image(NamedTuple):
    """The bytes that one image takes."""

    states: int = 0  # the image features that the blocks read, and their gradient
    in_block: int = 0  # its keys and values, in the block that attends to it
    in_tower: int = 0  # at the fullest moment of the vision tower's backward pass


def _image_in_tokens(config: Any, itemsize: int, longest: int) -> _Image:
    """The bytes for a tower whose output replaces tokens. An example may be all image, unless images have a fixed size."""
    vision = config.vision_config
    if config.model_type == "gemma3":
        patches = (vision.image_size // vision.patch_size) ** 2
    else:
        patches = longest * (getattr(vision, "spatial_merge_size", None) or config.scale_factor) ** 2
    layers = getattr(vision, "depth", None) or vision.num_hidden_layers
    one_layer = 16 * vision.hidden_size + 4 * vision.intermediate_size
    between_blocks = len(getattr(vision, "deepstack_visual_indexes", ())) * longest * config.text_config.hidden_size
    return _Image(2 * itemsize * between_blocks, 0, itemsize * patches * (layers * vision.hidden_size + one_layer))


def _image(config: Any, hidden_size: int, itemsize: int, longest: int) -> _Image:
    if config.model_type != "mllama":
        return _image_in_tokens(config, itemsize, longest)
    vision = config.vision_config
    tokens = vision.max_num_tiles * ((vision.image_size // vision.patch_size) ** 2 + 1)
    inputs = (vision.num_hidden_layers + vision.num_global_layers) * vision.hidden_size + 2 * vision.vision_output_dim
    one_layer = 16 * vision.hidden_size + 4 * vision.intermediate_size + 2 * tokens  # the last is its mask
    states = itemsize * tokens * hidden_size
    return _Image(2 * states, 6 * states, itemsize * tokens * (inputs + one_layer))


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
        image = _image(config, model.hidden_size, itemsize, work.longest) if has_vision else _Image()
        saved = int(work.tokens * (per_token + per_pair * work.longest))
        backward = saved // 2 + work.images * image.in_block
        if work.gathered_keys and has_gpu_kernels(work.device):
            gathered = work.gathered_keys * gathered_bytes(model.hidden_size, model.hidden_size, itemsize)
            backward = max(backward, gathered - saved // 2)
        return Footprint(saved, backward, _EARLY_GRADIENTS, work.images * image.states, work.images * image.in_tower)

    return footprint
