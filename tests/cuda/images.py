"""Steps on a card in which each example has one image, as large as its family and its length allow."""

import contextlib
import math

import torch

from memtune import CrossEntropy, Engine, PackedBatch, load_config
from memtune.doctor.speed import ThrowawayModel
from memtune.plan.estimate import Planner
from memtune.runtime.device import claim_device
from tests import null_gpu
from tests.cuda.steps import RANDOM, Step, empty_the_card, fixed_savers, work_of
from tests.null_gpu.true_integers import TrueIntegers

_TEXT_TOKENS = 16  # on each side of an image that could fill the example


def _image(config, room, soft_tokens):
    """The tower's inputs for one image, and the number of its tokens. `config` is that of `transformers`."""
    vision = config.vision_config
    if config.model_type == "gemma3":
        return {"pixel_values": torch.zeros(1, 3, vision.image_size, vision.image_size)}, config.mm_tokens_per_image
    if config.model_type == "gemma4":
        places = torch.cartesian_prod(torch.arange(60), torch.arange(9 * soft_tokens // 60))[None]
        pixels = torch.zeros(1, 9 * soft_tokens, 3 * vision.patch_size**2)
        return {"pixel_values": pixels, "image_position_ids": places}, soft_tokens
    if config.model_type == "idefics3":
        in_a_tile = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        pixels = torch.ones(1, room // in_a_tile, 3, vision.image_size, vision.image_size)
        return {"pixel_values": pixels}, room // in_a_tile * in_a_tile
    tokens_across = math.isqrt(room)
    side = tokens_across * vision.spatial_merge_size
    pixels = torch.zeros(side**2, 3 * vision.temporal_patch_size * vision.patch_size**2)
    return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, side, side]])}, tokens_across**2


def _batch(model, config):
    own, length = model.decoder.original.config, config.dataset.max_seq_len
    inputs, tokens = _image(own, length - 2 * _TEXT_TOKENS, config.model.image_processor.get("max_soft_tokens", 280))
    ids = [10] * _TEXT_TOKENS + [own.image_token_id] * tokens + [11] * (length - _TEXT_TOKENS - tokens)
    inputs["mm_token_type_ids"] = (torch.tensor([ids]) == own.image_token_id).long()
    batch = PackedBatch.from_examples([(ids, ids)] * config.batch_size)
    return batch.with_fields(images=(inputs,) * config.batch_size)


@contextlib.contextmanager
def _standing_in():
    """A tower cuts its patches by sizes that it reads back from the card, and the null GPU has no cuDNN for its convolution."""
    with contextlib.ExitStack() as stack:
        if null_gpu.is_loaded():
            stack.enter_context(TrueIntegers())
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


def image_step(name, *overrides):
    empty_the_card()
    job = [*RANDOM, "dataset.source=demo", "model.vision=true", *fixed_savers(name)]  # synthetic rows have no images
    config = load_config(name, [*job, *overrides])
    model = ThrowawayModel(config)
    plan, batch = Planner(model, claim_device("cuda")).estimate(config), _batch(model, config)
    with contextlib.closing(Engine(model, config)) as engine, _standing_in():
        for _ in range(2):
            work = work_of(engine.train_step, [batch], CrossEntropy(config))
    return Step(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), plan, work)
