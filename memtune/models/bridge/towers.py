"""Vision towers, which always run as `transformers`' code: how they are checkpointed, and the memory that they take."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.utils.checkpoint import checkpoint

from memtune.models.stages import Workload

_GEMMA4_TOKENS = 280  # for each image, unless its processor is set otherwise


def checkpointed_layers(model: nn.Module, paths: Iterable[str]) -> dict[str, Any]:
    """Checkpointed stand-ins for the layers under these paths. One image is thousands of patches, so only inputs are kept."""
    modules = [pair for path in paths for pair in model.get_submodule(path).named_modules(prefix=path)]
    return {
        f"{path}.{index}": functools.partial(checkpoint, layer, use_reentrant=False)
        for path, layers in modules
        if isinstance(layers, nn.ModuleList) and path.endswith((".layers", ".blocks"))
        for index, layer in enumerate(layers)
    }


class ImageBytes(NamedTuple):
    """The bytes that one image takes."""

    states: int = 0  # the image features that the blocks read, and their gradient
    in_block: int = 0  # its keys and values, in the block that attends to it
    kept_by_tower: int = 0  # the inputs of the tower's layers
    in_tower_layer: int = 0  # at the fullest moment of a layer's backward pass

    def in_tower(self, images: int, is_trained: bool = True) -> int:
        """Examples go through the tower one at a time. A frozen one keeps nothing."""
        if not images:
            return 0
        return images * self.kept_by_tower + self.in_tower_layer if is_trained else self.in_tower_layer // 2


def _patches(config: Any, work: Workload) -> int:
    """An example may be all image, unless images have a fixed size."""
    vision = config.vision_config
    if config.model_type == "gemma3":
        return (vision.image_size // vision.patch_size) ** 2
    if config.model_type == "gemma4":
        return (work.image_tokens or _GEMMA4_TOKENS) * vision.pooling_kernel_size**2
    return work.longest * (getattr(vision, "spatial_merge_size", None) or config.scale_factor) ** 2


def image_bytes(config: Any, itemsize: int, work: Workload) -> ImageBytes:
    """`config` is the whole model's."""
    vision, hidden_size = config.vision_config, config.text_config.hidden_size
    one_layer = 16 * vision.hidden_size + 4 * vision.intermediate_size
    if config.model_type == "mllama":  # its blocks attend to the features, which do not replace tokens
        patches = vision.max_num_tiles * ((vision.image_size // vision.patch_size) ** 2 + 1)
        kept = (vision.num_hidden_layers + vision.num_global_layers) * vision.hidden_size + 2 * vision.vision_output_dim
        states, mask = itemsize * patches * hidden_size, 2 * patches
        return ImageBytes(2 * states, 6 * states, itemsize * patches * kept, itemsize * patches * (one_layer + mask))
    layers, per_patch = getattr(vision, "depth", None) or vision.num_hidden_layers, itemsize * _patches(config, work)
    between_blocks = len(getattr(vision, "deepstack_visual_indexes", ())) * work.longest * hidden_size
    return ImageBytes(2 * itemsize * between_blocks, 0, per_patch * layers * vision.hidden_size, per_patch * one_layer)
