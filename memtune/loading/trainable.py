"""Which of a model's tensors train, as the config and a saved adapter decide together."""

import dataclasses

from memtune.config import auto
from memtune.config.patterns import matches, select
from memtune.config.schema import Config, LoraConfig
from memtune.errors import UserError, listing, notice
from memtune.loading.task import Task
from memtune.models.kernels.experts import Experts, expert_paths
from memtune.models.stages import StagedModel
from memtune.peft.format import SavedAdapter
from memtune.peft.placement import ALL_LINEAR, linear_layers_in_blocks

# `peft` refuses an adapter on `out_proj` in these families, because their fused kernels would bypass it.
_MAMBA_FAMILIES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def _name_patterns(decoder: StagedModel, patterns: list[str]) -> list[str]:
    """Returns the patterns of `model.freeze` that do not name a class of module."""
    classes = {type(module).__name__ for module in decoder.modules()}
    return [pattern for pattern in patterns if pattern not in classes]


def frozen_names(decoder: StagedModel, patterns: list[str]) -> set[str]:
    by_class = [path for path, module in decoder.named_modules() if type(module).__name__ in patterns]
    return select(decoder.canonical_names(), [*by_class, *_name_patterns(decoder, patterns)], "model.freeze")


def has_all_that_is_named(decoder: StagedModel, frozen: list[str], lora: LoraConfig | None) -> bool:
    patterns, names = _name_patterns(decoder, frozen), decoder.canonical_names()
    if lora:
        patterns += [pattern for pattern in (*lora.targets, *lora.also_train) if pattern != ALL_LINEAR]
    modules = {name.rpartition(".")[0] for name in names}  # a saved adapter names hundreds, each in full
    return all(pattern in modules or any(matches(name, pattern) for name in names) for pattern in patterns)


def _with_open_keys_filled(lora: LoraConfig, stored: StagedModel, family: str) -> LoraConfig:
    """The experts are most of a mixture, so by default they are treated as its other layers are, wherever that is possible."""
    experts = [stored.get_submodule(path) for path in expert_paths(stored)]
    has_experts = bool(experts) and all(isinstance(module, Experts) for module in experts)
    adapts_experts = auto.is_open(lora.targets) and has_experts and not (lora.use_dora or lora.dropout)
    targets = list(lora.targets)
    if auto.is_open(lora.targets) and family in _MAMBA_FAMILIES:
        names = {path.rpartition(".")[2] for path in linear_layers_in_blocks(stored)} - {"out_proj"}
        targets = [*sorted(names), *(target for target in targets if target != ALL_LINEAR)]
    return dataclasses.replace(
        lora,
        rank=int(lora.rank),
        alpha=auto.usual_alpha(lora.rank, lora.use_rslora) if auto.is_open(lora.alpha) else lora.alpha,
        targets=list(dict.fromkeys([*targets, *(["experts"] if adapts_experts else [])])),
        quantize_experts=lora.quantize_base and has_experts if lora.quantize_experts is None else lora.quantize_experts,
    )


def effective_lora(
    config: Config, task: Task, stored: StagedModel, family: str, adapter: SavedAdapter | None
) -> LoraConfig | None:
    """The config's settings, with those that a saved adapter, new tokens or a score head decide."""
    if config.lora is None:
        return None
    asked, needed = config.lora, list(config.lora.also_train)
    if asked.dropout and not task.allows_dropout:
        notice("lora.dropout does nothing here: this method compares two outputs, and dropout would set them apart.")
        asked = dataclasses.replace(asked, dropout=0.0)
    if config.dataset.special_tokens:
        needed += [stored.embedding_path, stored.head_path]
    if task.labels is not None:
        needed.append(stored.head_path)
    if adapter is None:
        return dataclasses.replace(_with_open_keys_filled(asked, stored, family), also_train=needed)
    lora = adapter.lora(asked)
    if frozen := [pattern for pattern in needed if not any(matches(name, pattern) for name in lora.also_train)]:
        asker = "lora.also_train or dataset.special_tokens" if task.labels is None else "A classifier or a reward model"
        raise UserError(
            f"{asker} needs {listing(frozen)} to train, and the adapter that this run continues does not hold that. "
            f"Merge it with `memtune export {adapter.folder} --to FOLDER`, and start a new adapter on that model."
        )
    if (lora.rank, lora.alpha) != (asked.rank, asked.alpha):
        notice(f"The adapter in {adapter.folder} sets the rank ({lora.rank}), alpha, targets, rsLoRA and DoRA.")
    return lora
