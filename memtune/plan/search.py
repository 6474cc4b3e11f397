"""The fastest settings that fit a budget. Only exact savers are tried: at most, dropout draws other masks."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from memtune.config.schema import Config, LoraConfig, LossConfig
from memtune.errors import UserError
from memtune.loading.model import Model
from memtune.plan.estimate import Estimate, Planner
from memtune.plan.timing import SMALL_CHUNK, relative_time

Changes = dict[str, Any]
SAVERS = (
    "optimizer_in_bwd", "enable_activation_checkpointing", "checkpoint_blocks", "enable_activation_offloading",
    "mlp_tile_tokens", "offload_optimizer", "offload_weights",
)  # fmt: skip
_CLEARLY_FASTER = 1.05
_TILE, _LONGEST = 1024, 1 << 21


@dataclass(frozen=True)
class Budget:
    device: int
    host: int | None = None

    def admits(self, estimate: Estimate, planner: Planner) -> bool:
        host_fits = self.host is None or estimate.host * planner.local_ranks <= self.host
        return host_fits and estimate.device_needs(planner.device) <= self.device


class Offer(NamedTuple):
    changes: Changes
    estimate: Estimate


def changed(config: Config, changes: Changes) -> Config:
    changes = dict(changes)
    if "loss.chunk_tokens" in changes:
        changes["loss"] = LossConfig(changes.pop("loss.chunk_tokens"))
    if "dataset.max_seq_len" in changes:
        changes["dataset"] = dataclasses.replace(config.dataset, max_seq_len=changes.pop("dataset.max_seq_len"))
    return dataclasses.replace(config, **changes)


def _as_yaml(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def as_overrides(changes: Changes) -> list[str]:
    return [f"{key}={_as_yaml(value)}" for key, value in changes.items()]


def _options(planner: Planner, config: Config, lean: bool) -> Iterator[Changes]:
    """Every mix of the savers that the config leaves unset. `lean` keeps only those that can be the smallest."""
    on_cpu, blocks = planner.device.type == "cpu", planner.sizes.blocks
    places = ["disk"] if on_cpu else ["host", "disk"]
    rows = config.batch_size * config.gradient_accumulation_steps
    sizes = [1] if lean else [size for size in range(1, rows + 1) if rows % size == 0]
    if planner.model.decoder.has_router_loss:  # that loss is taken over a micro-batch, so its size is no saver
        sizes = [config.batch_size]
    axes: list[list[Changes]] = [
        [
            {} if size == config.batch_size else {"batch_size": size, "gradient_accumulation_steps": rows // size}
            for size in sizes
        ]
    ]

    def offer(key: str, values: list[Any], always: bool = False) -> None:
        if getattr(config, key) is None:
            choices = [{key: value} for value in values]
            axes.append(choices if always else [{}, *choices])

    offer("optimizer_in_bwd", [True])
    offer("offload_optimizer", places)
    offer("offload_weights", places)
    if not on_cpu:
        offer("enable_activation_offloading", [True])
    if planner.sizes.can_tile_mlp:
        offer("mlp_tile_tokens", [_TILE], always=lean)
    if config.enable_activation_checkpointing is not False and config.checkpoint_blocks is None:
        everything = {} if config.enable_activation_checkpointing else {"enable_activation_checkpointing": True}
        # Eighths are enough to rank the mixes. `_least_recompute` finds the exact count for the best one.
        partly = [everything | {"checkpoint_blocks": count} for count in sorted({blocks * i // 8 for i in range(8)})]
        axes.append([everything] if lean else [{}, everything, *partly])
    if config.loss.chunk_tokens == "auto":
        small_chunks = {"loss.chunk_tokens": SMALL_CHUNK}
        axes.append([small_chunks] if lean else [{}, small_chunks])
    for parts in itertools.product(*axes):
        yield {key: value for part in parts for key, value in part.items()}


def _estimates(planner: Planner, config: Config, lean: bool) -> Iterator[tuple[Changes, Config, Estimate]]:
    for changes in _options(planner, config, lean):
        candidate = changed(config, changes)
        try:
            yield changes, candidate, planner.estimate(candidate)
        except UserError:  # this optimizer or recipe refuses the mix
            continue


def fastest_fit(planner: Planner, config: Config, budget: Budget) -> Changes | None:
    ranked = [
        (relative_time(planner, candidate, estimate) + 1e-3 * len(changes), order, changes)
        for order, (changes, candidate, estimate) in enumerate(_estimates(planner, config, lean=False))
        if budget.admits(estimate, planner)
    ]
    if not ranked:
        return None
    _, _, changes = min(ranked)
    if config.checkpoint_blocks is None:
        return changes | _least_recompute(planner, changed(config, changes), budget)
    return changes


def _least_recompute(planner: Planner, config: Config, budget: Budget, tokens: int | None = None) -> Changes:
    """The fewest recomputed blocks that fit, if that is fewer than the config has."""
    for count in range(planner.estimate(config, tokens).savers.recomputed_blocks):
        estimate = planner.estimate(changed(config, {"checkpoint_blocks": count}), tokens)
        if estimate.savers.recomputed_blocks == count and budget.admits(estimate, planner):
            return {"checkpoint_blocks": count}
    return {}


def faster_settings(planner: Planner, config: Config, budget: Budget, tokens: int) -> Changes:
    """Overrides that give up some of the config's savers for a clearly faster step, and still fit. Empty if none do."""

    def step_time(changes: Changes) -> float:
        candidate = changed(config, changes)
        return 1 + relative_time(planner, candidate, planner.estimate(candidate, tokens))

    off = {"offload_weights": "none", "offload_optimizer": "none", "mlp_tile_tokens": None}
    in_use = [key for key in off if getattr(config, key) not in (None, "none")]
    fitting = []
    for count in range(len(in_use) + 1):
        for keys in itertools.combinations(in_use, count):
            changes = {key: off[key] for key in keys}
            if budget.admits(planner.estimate(changed(config, changes), tokens), planner):
                fitting.append(changes | _least_recompute(planner, changed(config, changes), budget, tokens))
    best = min(fitting, key=step_time, default={})
    return best if step_time({}) > _CLEARLY_FASTER * step_time(best) else {}


def longest_sequence(planner: Planner, config: Config, budget: Budget) -> int:
    """In multiples of 64, with the same rows a step and every exact saver that helps. 0 if none fits."""
    low, high = 0, _LONGEST // 64
    while low < high:
        middle = (low + high + 1) // 2
        candidates = _estimates(planner, changed(config, {"dataset.max_seq_len": middle * 64}), lean=True)
        if any(budget.admits(estimate, planner) for *_, estimate in candidates):
            low = middle
        else:
            high = middle - 1
    return low * 64


def alternatives(planner: Planner, config: Config, budget: Budget) -> list[str]:
    """What would fit when nothing that keeps the config's result and its chosen savers does."""
    found = []
    unset = {key: None for key in SAVERS if getattr(config, key) is not None}
    if unset and (changes := fastest_fit(planner, changed(config, unset), budget)) is not None:
        found.append(f"other savers, with the same result: {' '.join(as_overrides(unset | changes))}")
    lora = config.lora or LoraConfig()
    eight_bit = {**config.optimizer, "_component_": "memtune.optim.AdamW8bit"}
    lossy: list[tuple[str, str, Changes, bool]] = [
        ("8-bit state", "optimizer=memtune.optim.AdamW8bit",
         {"optimizer": {k: v for k, v in eight_bit.items() if k in ("_component_", "lr")}}, not planner.has_low_bit_state(config)),
        ("LoRA", f"lora.rank={lora.rank}", {"lora": lora}, not config.lora),
        ("QLoRA", "lora.quantize_base=true", {"lora": dataclasses.replace(lora, quantize_base=True)}, not lora.quantize_base),
    ]  # fmt: skip
    for name, override, change, applies in lossy:
        if applies:
            other = changed(config, change)
            its_planner = Planner(
                Model(other, shape_only=True),
                planner.device,
                planner.ranks,
                planner.sharded,
                planner.loss,
                planner.sequences_per_row,
            )
            if (changes := fastest_fit(its_planner, other, budget)) is not None:
                found.append(f"{name}: {' '.join([override, *as_overrides(changes)])}")
    if longest := longest_sequence(planner, config, budget):
        changes = fastest_fit(planner, changed(config, {"dataset.max_seq_len": longest}), budget) or {}
        found.append(f"a shorter sequence: {' '.join(as_overrides({'dataset.max_seq_len': longest} | changes))}")
    return found


def further_savers(planner: Planner, config: Config, tokens: int | None = None) -> list[Offer]:
    """Each exact saver that would lower the peak if it alone were added, best first."""
    on_cpu = planner.device.type == "cpu"
    rows = config.batch_size * config.gradient_accumulation_steps
    offers: list[Changes] = [
        {"enable_activation_checkpointing": True}
        | ({} if config.checkpoint_blocks is None else {"checkpoint_blocks": None}),
        {"optimizer_in_bwd": True},
        {"enable_activation_offloading": True},
        {"mlp_tile_tokens": _TILE},
        {"loss.chunk_tokens": SMALL_CHUNK},
        {"offload_optimizer": "disk" if on_cpu else "host"},
        {"offload_weights": "disk" if on_cpu else "host"},
    ]
    if not planner.model.decoder.has_router_loss:
        offers.append({"batch_size": 1, "gradient_accumulation_steps": rows})
    now, found = planner.estimate(config, tokens).device.total, []
    for changes in offers:
        try:
            estimate = planner.estimate(changed(config, changes), None if "batch_size" in changes else tokens)
        except UserError:
            continue
        if estimate.device.total < 0.995 * now:
            found.append(Offer(changes, estimate))
    return sorted(found, key=lambda offer: offer.estimate.device.total)
