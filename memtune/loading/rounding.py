"""Which of a model's weights a quantised export rounds. Quantisation-aware training rounds the same ones."""

from typing import Any

from memtune.config.schema import Config, LoraConfig
from memtune.errors import UserError, listing, notice
from memtune.models.kernels.experts import MATRICES, Experts, expert_paths
from memtune.models.stages import StagedModel
from memtune.peft.placement import linear_layers_in_blocks
from memtune.quant.grids import GRIDS, Grid
from memtune.quant.rounded import Rounding

_ROUTERS = {"gate", "router", "shared_expert_gate"}
_FAMILIES_WITH_JOINED_EXPERTS = ("gemma4", "gpt_oss")  # stock code reads their experts only as one tensor, unquantised


def rounded_paths(decoder: StagedModel, grid: Grid, family: str) -> list[str]:
    """The linear layers and the experts of the blocks, without the routers. It says which others stay as they are."""
    if family == "falcon" and grid.name == "int4":
        raise UserError("transformers cannot load a Falcon model in int4. Use fp8.")
    if decoder.has_score_head and grid.name == "q4_0":
        raise UserError("q4_0 is for a GGUF file, which cannot hold a classifier. Use int4.")
    modules: dict[str, Any] = dict(decoder.named_modules())
    suits = {
        path: grid.suits(*modules[path].shape) and not modules[path].stored_transposed
        for path in linear_layers_in_blocks(decoder)
        if not _ROUTERS.intersection(path.split("."))
    }
    for path in expert_paths(decoder):
        experts = modules[path]
        suits[path] = isinstance(experts, Experts) and all(grid.suits(*experts.shapes[name]) for name in MATRICES)
        if suits[path] and grid.name != "q4_0":  # those folders hold each expert's gate, up and down apart
            is_plain = not (experts.has_bias or experts.transposed or family.startswith(_FAMILIES_WITH_JOINED_EXPERTS))
            suits[path] = is_plain and grid.suits(*experts.shapes["down_proj"][::-1])
    if not any(suits.values()):
        if any(getattr(modules[path], "stored_transposed", False) for path in suits):
            raise UserError(
                "This model stores its layers transposed, as GPT-2 does, and no quantised format takes those."
            )
        raise UserError(f"No layer of this model has a size that suits {grid.name}. Choose another format.")
    if left := {path.rpartition(".")[2] for path, is_suited in suits.items() if not is_suited}:
        notice(f"Layers whose size or layout does not suit {grid.name} are not quantised: {listing(sorted(left))}.")
    return sorted(path for path, is_suited in suits.items() if is_suited)


def train_through_rounding(decoder: StagedModel, config: Config, lora: LoraConfig | None, family: str) -> None:
    assert config.quantize_aware is not None
    if lora and (lora.use_dora or lora.dropout):
        raise UserError(
            "quantize_aware rounds each weight with its adapter merged in, which leaves no place for DoRA or dropout. Set "
            "lora.use_dora=false and lora.dropout=0."
        )
    for path in rounded_paths(decoder, GRIDS[config.quantize_aware], family):
        module: Any = decoder.get_submodule(path)
        module.rounding = Rounding(config.quantize_aware, config.compile)
