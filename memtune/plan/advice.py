"""What to suggest: savers to add, savers to give up for speed, and what would fit when nothing exact does."""

import contextlib
import dataclasses
import itertools
from typing import NamedTuple

from memtune.config.fields import with_values
from memtune.config.schema import Config, LoraConfig
from memtune.errors import UserError
from memtune.models.kernels.experts import expert_paths
from memtune.peft.placement import names_experts
from memtune.plan.estimate import Estimate, Planner
from memtune.plan.search import (
    MLP_TILE,
    SAVERS,
    Budget,
    Changes,
    as_overrides,
    fastest_fit,
    fits,
    least_recompute,
    longest_sequence,
)
from memtune.plan.timing import SMALL_CHUNK, step_seconds
from memtune.runtime.device import is_host

_CLEARLY_FASTER, _MUCH_SLOWER = 1.05, 1.5


class Offer(NamedTuple):
    changes: Changes
    estimate: Estimate


def faster_settings(planner: Planner, config: Config, budget: Budget, tokens: int) -> Changes:
    """Overrides that give up some of the config's savers for a clearly faster step, and still fit. Empty if none do."""

    def step_time(changes: Changes) -> float:
        candidate = with_values(config, changes)
        return step_seconds(planner, candidate, planner.estimate(candidate, tokens).savers)

    config = with_values(config, {"resident_blocks": None})
    off = {"offload_weights": "none", "offload_optimizer": "none", "mlp_tile_tokens": None}
    in_use = [key for key in off if getattr(config, key) not in (None, "none")]
    fitting = []
    for count in range(len(in_use) + 1):
        for keys in itertools.combinations(in_use, count):
            changes = {key: off[key] for key in keys}
            if budget.admits(planner.estimate(with_values(config, changes), tokens), planner):
                fitting.append(changes | least_recompute(planner, with_values(config, changes), budget, tokens))
    best = min(fitting, key=step_time, default={})
    return best if step_time({}) > _CLEARLY_FASTER * step_time(best) else {}


def _lora_to_suggest(config: Config) -> LoraConfig:
    return config.lora or LoraConfig(rank=16, alpha=32)


def alternatives(planner: Planner, config: Config, budget: Budget) -> list[str]:
    """What would fit when nothing that keeps the config's result and its chosen savers does."""
    suggestions = []
    unset = {key: None for key in SAVERS if getattr(config, key) is not None}
    if unset and (changes := fastest_fit(planner, with_values(config, unset), budget)) is not None:
        suggestions.append(f"other savers, with the same result: {' '.join(as_overrides(unset | changes, planner))}")
    lora = _lora_to_suggest(config)
    eight_bit = {**config.optimizer, "_component_": "memtune.optim.AdamW8bit"}
    lossy: list[tuple[str, str, Changes, bool]] = [
        ("8-bit state", "optimizer=memtune.optim.AdamW8bit",
         {"optimizer": {k: v for k, v in eight_bit.items() if k in ("_component_", "lr")}}, not planner.has_low_bit_state(config)),
        ("LoRA", f"lora.rank={lora.rank}", {"lora": lora}, not config.lora),
        ("QLoRA", "lora.quantize_base=true", {"lora": dataclasses.replace(lora, quantize_base=True)}, not lora.quantize_base),
    ]  # fmt: skip
    if expert_paths(planner.model.decoder) and lora.quantize_experts is False:
        in_4_bits = dataclasses.replace(lora, quantize_base=True, quantize_experts=True)
        override = "lora.quantize_base=true lora.quantize_experts=true"
        lossy.append(("QLoRA with 4-bit experts", override, {"lora": in_4_bits}, not lora.quantize_experts))
    if not budget.may_divide and (
        changes := fastest_fit(planner, config, dataclasses.replace(budget, may_divide=True))
    ):
        suggestions.append(f"smaller micro-batches, with the same result: {' '.join(as_overrides(changes, planner))}")
    for name, override, change, applies in lossy:
        if applies:
            other = with_values(config, change)
            with contextlib.suppress(UserError):  # the model may not allow it
                if (changes := fastest_fit(planner.for_model_of(other), other, budget)) is not None:
                    suggestions.append(f"{name}: {' '.join([override, *as_overrides(changes, planner)])}")
    if longest := longest_sequence(planner, config, budget):
        changes = fastest_fit(planner, with_values(config, {"dataset.max_seq_len": longest}), budget) or {}
        suggestions.append(
            f"a shorter sequence: {' '.join(as_overrides({'dataset.max_seq_len': longest} | changes, planner))}"
        )
    return suggestions


def slowdown(planner: Planner, config: Config, budget: Budget, changes: Changes) -> list[str]:
    """If the savers in `changes` make a step much slower, say how much, and whether QLoRA would avoid that."""
    chosen = with_values(config, changes)
    savers = planner.estimate(chosen).savers
    on_device = dataclasses.replace(savers, weights="none", state="none", pending_gradients="none")
    factor = step_seconds(planner, chosen, savers) / step_seconds(planner, chosen, on_device)
    if factor < _MUCH_SLOWER or not any(value in ("host", "disk") for value in changes.values()):
        return []
    lines = [f"Offloading makes each step roughly {factor:.2g} times as slow as it would be with memory enough."]
    if not (config.lora and config.lora.quantize_base):
        lora = dataclasses.replace(_lora_to_suggest(config), quantize_base=True, quantize_experts=None)
        other = with_values(config, {"lora": lora})
        with contextlib.suppress(UserError):  # the model may not allow it
            if fits_without_streaming(planner.for_model_of(other), other, budget):
                lines.append(
                    "QLoRA fits without streaming its weights, and changes the result a little: lora.quantize_base=true"
                )
    return lines


def fits_without_streaming(planner: Planner, config: Config, budget: Budget) -> bool:
    return fits(planner, with_values(config, {"offload_weights": "none"}), budget)


def expert_offers(planner: Planner, config: Config) -> dict[str, int]:
    """The peak with each of the settings for experts that a LoRA config leaves off, by its override."""
    lora, offers = config.lora, {}
    if not lora or lora.init_from or not expert_paths(planner.model.decoder):
        return {}
    if not lora.quantize_experts:
        offers["lora.quantize_experts=true"] = dataclasses.replace(lora, quantize_experts=True)
    if not any(map(names_experts, lora.targets)):
        targets = [*lora.targets, "experts"]
        offers[f"lora.targets=[{','.join(targets)}]"] = dataclasses.replace(lora, targets=targets)
    peaks = {}
    for override, other_lora in offers.items():
        other = with_values(config, {"lora": other_lora})
        with contextlib.suppress(UserError):  # the model may not allow it
            peaks[override] = planner.for_model_of(other).estimate(other).device.total
    return peaks


def further_savers(planner: Planner, config: Config, tokens: int | None = None) -> list[Offer]:
    """Each exact saver that would lower the peak if it alone were added, best first."""
    on_cpu = is_host(planner.device)
    rows = config.batch_size * config.gradient_accumulation_steps
    offers: list[Changes] = [
        {"enable_activation_checkpointing": True}
        | ({} if config.checkpoint_blocks is None else {"checkpoint_blocks": None}),
        {"keep_attention": False},
        {"optimizer_in_bwd": True},
        {"enable_activation_offloading": True},
        {"mlp_tile_tokens": MLP_TILE},
        {"loss.chunk_tokens": SMALL_CHUNK},
        {"offload_optimizer": "disk" if on_cpu else "host"},
        {"offload_weights": "disk" if on_cpu else "host"},
    ]
    if planner.has_large_tables:
        offers.append({"offload_tables": True})
    if not planner.model.decoder.has_router_loss:
        offers.append({"batch_size": 1, "gradient_accumulation_steps": rows})
    current_peak, helpful = planner.estimate(config, tokens).device.total, []
    for changes in offers:
        try:
            estimate = planner.estimate(with_values(config, changes), None if "batch_size" in changes else tokens)
        except UserError:
            continue
        if estimate.device.total < 0.995 * current_peak:
            helpful.append(Offer(changes, estimate))
    return sorted(helpful, key=lambda offer: offer.estimate.device.total)
