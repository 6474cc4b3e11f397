"""RoPE as GGUF has it: some kinds of scaling are keys, and others are tensors that divide the frequencies."""

import math
from typing import Any

import torch

from memtune.errors import notice
from memtune.export.gguf import CannotWrite
from memtune.export.gguf.families import Family, Keys, head_dim
from memtune.export.gguf.gemma4 import gemma4_rope
from memtune.models.native.rope import Rope, read_rope, rope_settings
from memtune.runtime.tensors import Tensors

_YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


def _yarn(config: Any, family: Family, settings: dict[str, Any], rope: Rope) -> Keys:
    factor = float(
        settings.get("factor") or config.max_position_embeddings / settings["original_max_position_embeddings"]
    )
    betas = {name: float(settings.get(name) or usual) for name, usual in _YARN_BETAS.items()}
    if betas != _YARN_BETAS and family.architecture != "mistral3":
        raise CannotWrite("llama.cpp cannot be told its YaRN's beta_fast or beta_slow")
    if not settings.get("truncate", True):
        if family.architecture != "gpt-oss":  # whose published models all have it, and run in llama.cpp without it
            raise CannotWrite("llama.cpp cannot be told its YaRN's truncate=false")
        notice(
            "llama.cpp runs every gpt-oss as if its YaRN had truncate=true. That changes some of RoPE's frequencies, "
            "which matters more as the context grows."
        )
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.attn_factor": rope.scale / (1 + 0.1 * math.log(max(factor, 1))),  # llama.cpp multiplies by that
        **{f"rope.scaling.yarn_{name}": value for name, value in betas.items()},
    }


def _sections(frequencies: int) -> list[int]:
    """Split Qwen3.5's frequencies among time, height and width. llama.cpp does not rotate a frequency that is in no section,
    and on text it makes no difference which section it is in."""
    thirds = [len(range(first, frequencies, 3)) for first in range(3)]
    return [*thirds, 0]


def rope_description(config: Any, family: Family) -> tuple[Keys, Tensors]:
    if family.architecture == "gemma4":
        return gemma4_rope(config, family)
    settings = rope_settings(config, "full_attention")
    kind = settings.get("rope_type", "default")
    if kind not in family.ropes:
        raise CannotWrite(f"llama.cpp has no rope_type={kind} for this family")
    if (settings.get("partial_rotary_factor") or 1.0) != 1.0 and not family.partial_rotary:
        raise CannotWrite("llama.cpp has no partial_rotary_factor for this family")
    rope, base = read_rope(config, "full_attention", head_dim(config)), float(settings["rope_theta"])
    count = len(rope.frequencies)

    def divisors(frequencies: Any) -> torch.Tensor:
        unscaled = base ** -(torch.arange(count, dtype=torch.float64) / count)
        return (unscaled / torch.tensor(frequencies, dtype=torch.float64)).float()

    keys: Keys = {"rope.freq_base": base, "rope.dimension_count": 2 * count}
    tensors: Tensors = {}
    if kind == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(settings["factor"])}
    elif kind == "llama3":
        tensors["rope_freqs.weight"] = divisors(rope.frequencies)
    elif kind == "yarn":
        keys |= _yarn(config, family, settings, rope)
    elif kind == "longrope":
        keys["rope.scaling.attn_factor"] = rope.scale
        tensors["rope_factors_short.weight"] = divisors(rope.frequencies)
        tensors["rope_factors_long.weight"] = divisors(rope.long_frequencies)
        notice(
            f"llama.cpp chooses this model's RoPE by the size of its context, and not by the prompt. For prompts of up to "
            f"{rope.original_length:,} tokens, run it with -c {rope.original_length}."
        )
    if kind in ("yarn", "longrope") or rope.query_growth:
        keys["rope.scaling.original_context_length"] = rope.original_length
    if rope.query_growth:
        keys["attention.temperature_scale"] = float(rope.query_growth)
    if family.architecture.startswith("qwen35"):
        keys["rope.dimension_sections"] = _sections(count)
    return keys, tensors
