"""A tiny Llama 3.2 Vision with its processor, and conversations about images."""

import random

import numpy as np
import torch
from transformers import MllamaConfig, MllamaForConditionalGeneration, MllamaImageProcessorPil, MllamaProcessor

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
