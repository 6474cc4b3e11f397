"""The jobs that trainers are compared on, and the arithmetic that each needs."""

import functools
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import timed
from memtune import Config, Data, Model, PackedBatch, load_config
from memtune.data.tokens.tokenizer import open_tokenizer
from memtune.export.description import Vocabulary
from memtune.export.huggingface import write_model
from memtune.hub import download
from memtune.runtime.device import claim_device
from memtune.runtime.files import whole_folder, write_json

MODELS = {
    "135M": "smollm2_135M",
    "1B": "llama3_2_1B",
    "8B": "llama3_8B",
    "moe": "smollm2_135M",
    "qwen3_5": "smollm2_135M",
    "granite": "smollm2_135M",
}
# About 200 million parameters each, in the proportions of their families' real models.
_SMALL = {"vocab_size": 49152, "hidden_size": 768, "tie_word_embeddings": True, "num_key_value_heads": 2}
SMALL_SHAPES = {
    "moe": _SMALL | {
        "model_type": "qwen3_moe", "num_hidden_layers": 8, "num_attention_heads": 12, "head_dim": 64, "num_experts": 32,
        "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True,
    },
    "qwen3_5": _SMALL | {
        "model_type": "qwen3_5_text", "num_hidden_layers": 16, "intermediate_size": 2304, "num_attention_heads": 6,
        "linear_num_key_heads": 12, "linear_num_value_heads": 12,
    },
}  # fmt: skip
_REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PUBLISHED = {"135M": _REAL, "granite": "ibm-granite/granite-4.0-350m"}


def model_folder(size: str, scratch: Path) -> Path:
    """SmolLM2 and Granite are the real models. The others are shapes, with random weights and SmolLM2's tokenizer."""
    if size in _PUBLISHED:
        return download.fetch(_PUBLISHED[size], (*download.DESCRIPTION, *download.WEIGHTS))
    folder = scratch / f"model-{size}"
    if not folder.is_dir() and size in SMALL_SHAPES:
        torch.manual_seed(0)
        with whole_folder(folder) as partial:
            settings = AutoConfig.for_model(**SMALL_SHAPES[size])
            AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(partial)
            open_tokenizer(_REAL).save_pretrained(partial)
    elif not folder.is_dir():
        model = Model(load_config(f"{MODELS[size]}_full", ["model.random_weights=true"]))
        with whole_folder(folder) as partial:
            write_model(partial, model, Vocabulary(open_tokenizer(_REAL)), torch.bfloat16)
    return folder.absolute()


def hollow_model_folder(size: str, scratch: Path) -> Path:
    """A shape for the null GPU, where values do not matter. Its weights are a hole in a file, and take no disk."""
    if not (folder := scratch / f"hollow-model-{size}").is_dir():
        model = Model(load_config(f"{MODELS[size]}_full", ["model.random_weights=true"]))
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name, shape in model.shapes.items():
            header[name] = {"dtype": "BF16", "shape": list(shape.shape), "data_offsets": [end, end + shape.nbytes]}
            end += shape.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with whole_folder(folder) as partial:
            write_json(
                partial / "config.json", model.settings | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
            )
            open_tokenizer(_REAL).save_pretrained(partial)
            with (partial / "model.safetensors").open("wb") as file:
                file.write(len(text).to_bytes(8, "little") + text)
                file.truncate(file.tell() + end)
    return folder.absolute()


@functools.cache
def matmul_ceiling() -> dict[str, float]:
    """FLOP/s of a large square product, in each type."""
    device, found = claim_device("auto"), {}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        size = 8192 if device.type == "cuda" else 1536
        matrix, seconds = torch.randn(size, size, device=device).to(dtype), []
        for _ in range(6):
            started = time.perf_counter()
            (matrix @ matrix.T)[0, 0].item()
            seconds.append(time.perf_counter() - started)
        found[name] = 2 * size**3 / min(seconds)
    return found


@dataclass
class Work:
    config_name: str
    overrides: list[str]

    @functools.cached_property
    def config(self) -> Config:
        return load_config(self.config_name, self.overrides)

    @functools.cached_property
    def batches(self) -> list[PackedBatch]:
        return [step.batches[0] for step in Data(self.config)]

    def steps(self) -> list[list[dict[str, list[int]]]]:
        """memtune's own examples, for other trainers."""
        steps = []
        for batch in self.batches:
            labels = torch.full_like(batch.input_ids, -100).index_put((batch.trained_rows + 1,), batch.targets)
            pairs = zip(batch.input_ids.split(batch.lengths), labels.split(batch.lengths), strict=True)
            steps.append([{"input_ids": ids.tolist(), "labels": wanted.tolist()} for ids, wanted in pairs])
        return steps

    @functools.cached_property
    def flops_per_token(self) -> float:
        """In the timed steps. No recompute or padding counts, nor logits for untrained tokens, nor masked attention,
        nor a delta net's state.

        Shared prefixes count each time that they stand, so a trainer that computes them once can pass the ceiling.
        """
        model, batches = Model(self.config), timed(self.batches)
        settings, each = model.settings, 4 if model.lora else 6
        share = settings.get("num_experts_per_tok", 1) / (settings.get("num_local_experts") or 1)

        def used(parameters: Iterable[tuple[str, torch.Tensor]]) -> float:
            """A token goes through only some of the experts."""
            return sum(p.numel() * (share if ".experts." in name else 1) for name, p in parameters)

        in_blocks = used((name, p) for name, p in model.stored.named_parameters() if "layers" in name and p.dim() > 1)
        in_adapters = used((name, p) for name, p in model.shapes.items() if "lora_" in name)
        pairs = sum(length**2 for batch in batches for length in batch.lengths) / 2
        widths = [p.shape[1] for name, p in model.stored.named_parameters() if name.endswith("o_proj.weight")]
        attention = 12 * pairs * sum(widths)
        head = each * settings["vocab_size"] * settings["hidden_size"] * sum(batch.trained_tokens for batch in batches)
        return each * in_blocks + 6 * in_adapters + (attention + head) / sum(batch.tokens for batch in batches)
