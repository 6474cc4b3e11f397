"""A tiny Llama 3.2 Vision with its processor, and conversations about images."""

import random

import numpy as np
import torch
import transformers
from transformers import MllamaConfig, MllamaForConditionalGeneration, MllamaImageProcessorPil, MllamaProcessor

from tests.support.families import make_family
from tests.support.libraries import Optional
from tests.support.tiny import SHAPE, WORDS, exchange, make_tokenizer, write_rows

Image = Optional("PIL.Image")

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def make_vision_model(folder, side=40):
    """A tile is `side` x `side` patches and a class token: 1,601 rows of position table, as in the real model.

    As there too, the image token has a row in the embedding and none in the head.
    """
    torch.manual_seed(0)
    vision = {
        "hidden_size": 16, "intermediate_size": 16, "attention_heads": 1, "num_hidden_layers": 2, "num_global_layers": 1,
        "image_size": 2 * side, "patch_size": 2, "intermediate_layers_indices": [0], "vision_output_dim": 32,
        "max_num_tiles": 2, "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]],
    }  # fmt: skip
    text = {**SHAPE, "vocab_size": 300, "cross_attention_layers": [1], "pad_token_id": 4}
    model = MllamaForConditionalGeneration(MllamaConfig(vision_config=vision, text_config=text, image_token_index=300))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(
                1.0 if "norm" in name else 0.5 if name.endswith("gate") or "gate_" in name[-9:] else 0.0, 0.1
            )
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(None)
    tokenizer.add_tokens(["<|image|>"], special_tokens=True)
    tiler = MllamaImageProcessorPil(size={"height": 2 * side, "width": 2 * side}, max_image_tiles=2)
    MllamaProcessor(tiler, tokenizer, TEMPLATE).save_pretrained(folder)
    return folder


def make_image(path, seed):
    size = [(30, 30), (30, 200), (200, 40)][seed % 3]
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)).save(path)
    return path.name


def make_image_data(path, counts=(1, 0, 0, 0, 2, 0, 1, 1)):
    """Rows with these numbers of images. In order and in twos, the second step has none."""
    draw = random.Random(0)
    rows = [
        {
            "messages": exchange(
                "two " + "<image>" * count + draw.choice(WORDS), " ".join(draw.choices(WORDS, k=3 + row))
            ),
            "images": [make_image(path.with_name(f"{row}-{i}.png"), row + i) for i in range(count)],
        }
        for row, count in enumerate(counts)
    ]
    return write_rows(path, rows)


_QWEN = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
_QWEN_IDS = {"vision_start_token_id": 300, "image_token_id": 301, "vision_end_token_id": 302}
_TILES = ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))]


class _NoVideo:
    """Makes a Qwen processor that needs no torchvision, and so can be the oracle."""

    def check_argument_for_proper_class(self, name, argument):
        pass


def make_seeing_model(folder, name):
    """A tiny model of one of the newer families that see. Returns the override that names it, and its whole processor."""
    tokenizer, options = make_tokenizer(None), {}
    if name == "gemma3":
        tokens, written = ["<start_of_image>", "<image_soft_token>", "<end_of_image>"], "<start_of_image>"
        ids = {"boi_token_index": 300, "image_token_index": 301, "eoi_token_index": 302}
        tiler = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        whole, options = transformers.Gemma3Processor, {"image_seq_length": 4}
    elif name.startswith("gemma4"):
        tokens, written = ["<|image>", "<|image|>", "<image|>"], "<|image|>"
        ids = {"boi_token_id": 300, "image_token_id": 301, "eoi_token_id": 302}
        tiler = transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
        whole = type("Gemma4Processor", (_NoVideo, transformers.Gemma4Processor), {})
        options = {"feature_extractor": transformers.Gemma4AudioFeatureExtractor(), "video_processor": None}
    elif name == "idefics3":
        tokens, written, ids = ["<fake_token_around_image>", "<image>", *_TILES], "<image>", {"image_token_id": 301}
        tiler = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        whole, options = transformers.Idefics3Processor, {"image_seq_len": 4}
    else:
        tokens, written, ids = _QWEN, "".join(_QWEN), _QWEN_IDS
        tiler = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
        whole = type("Qwen2VLProcessor", (_NoVideo, transformers.Qwen2VLProcessor), {})
    source = make_family(folder, name, **ids)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("<|image|>", written)
    tokenizer.save_pretrained(folder / name)
    tiler.save_pretrained(folder / name)
    if name.startswith("gemma"):
        named = dict(zip(("boi_token", "image_token", "eoi_token"), tokens, strict=True))
        named |= {"boa_token": tokens[0], "eoa_token": tokens[2]}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / name, extra_special_tokens=named)
    return source, whole(image_processor=tiler, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **options)
