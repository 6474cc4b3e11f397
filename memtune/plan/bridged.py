"""What a bridged model's blocks and vision tower hold. No formula knows their code, so a block is run and counted."""

from typing import Any, NamedTuple

from memtune.config.schema import SYNTHETIC
from memtune.engine.model import Model
from memtune.runtime.description import sees_images

_SHORT, _LONG = 8, 16
_GUESS = 24  # tensors of the model's width that a block keeps, where none can be run alone


class Footprint(NamedTuple):
    """In bytes."""

    per_token: float  # kept by a block, or by all of them in a model of one stage
    per_pair: float  # likewise, for each pair of tokens in an example, where attention builds its whole matrix
    image_states: int  # what the blocks read of an image, and its gradient
    image_in_block: int  # an image's keys and values, in the block that attends to it
    image_in_tower: int  # at the fullest moment of the vision tower's backward pass


def _image(config: Any, width: int, item: int) -> tuple[int, int, int]:
    vision = config.vision_config
    tokens = vision.max_num_tiles * ((vision.image_size // vision.patch_size) ** 2 + 1)
    inputs = (vision.num_hidden_layers + vision.num_global_layers) * vision.hidden_size + 2 * vision.vision_output_dim
    one_layer = 16 * vision.hidden_size + 4 * vision.intermediate_size + 2 * tokens  # the last is its mask
    return 2 * item * tokens * width, 6 * item * tokens * width, item * tokens * (inputs + one_layer)


def footprint(model: Model) -> Footprint:
    bridge: Any = model.decoder
    config, item = bridge.original.config, bridge.dtype.itemsize
    has_images = sees_images(model.settings) and model.config.dataset.source != SYNTHETIC
    image = _image(config, bridge.width, item) if has_images else (0, 0, 0)
    if not bridge.block_paths:
        return Footprint(_GUESS * item * bridge.width * config.get_text_config().num_hidden_layers, 0, *image)
    short, long = (bridge.kept_bytes(tokens) / tokens for tokens in (_SHORT, _LONG))
    per_pair = max(0.0, (long - short) / (_LONG - _SHORT))
    return Footprint(long - per_pair * _LONG, per_pair, *image)
