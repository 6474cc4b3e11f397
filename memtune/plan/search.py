"""The fastest settings that fit a budget. Only exact savers are tried: at most, dropout draws other masks."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from memtune.config.schema import Config, LoraConfig, LossConfig
from memtune.engine.model import Model
from memtune.engine.savers import Savers
from memtune.errors import UserError
from memtune.plan.estimate import Estimate, Planner

Changes = dict[str, Any]
SAVERS = (
    "optimizer_in_bwd", "enable_activation_checkpointing", "checkpoint_blocks", "enable_activation_offloading",
    "mlp_tile_tokens", "offload_optimizer", "offload_weights",
)  # fmt: skip
# Round figures, good enough to rank settings: arithmetic a second, and bytes a second to each place.
_FLOPS = {"cpu": 2e11, "other": 1e14}
_BANDWIDTH = {"none": float("inf"), "host": 1.5e10, "disk": 1e9}
_CLEARLY_FASTER = 1.05
_TILE, _SMALL_CHUNK, _LONGEST = 1024, 128, 1 << 21


@dataclass(frozen=True)
class Budget:
    device: int
    host: int | None = None

    def admits(self, estimate: Estimate, planner: Planner) -> bool:
        host_fits = self.host is None or estimate.host * planner.local_ranks <= self.host
        return host_fits and estimate.device_needs(planner.device) <= self.device


def changed(config: Config, changes: Changes) -> Config:
    changes = dict(changes)
    if "loss.chunk_tokens" in changes:
        changes["loss"] = LossConfig(changes.pop("loss.chunk_tokens"))
    if "dataset.max_seq_len" in changes:
        changes["dataset"] = dataclasses.replace(config.dataset, max_seq_len=changes.pop("dataset.max_seq_len"))
    return dataclasses.replace(config, **changes)


def as_overrides(changes: Changes) -> list[str]:
    return [
        f"{key}={str(value).lower() if isinstance(value, bool) else 'null' if value is None else value}"
        for key, value in changes.items()
    ]


def _options(planner: Planner, config: Config, lean: bool) -> Iterator[Changes]:
    """Every mix of the savers that the config leaves unset. `lean` keeps only those that can be the smallest."""
    on_cpu, blocks = planner.device.type == "cpu", planner.sizes(config)[1].blocks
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

    def offer(key: str, values: list[Any], may_skip: bool = True) -> None:
        if getattr(config, key) is None and values:
            axes.append([{}] * may_skip + [{key: value} for value in values])

    offer("optimizer_in_bwd", [True])
    offer("offload_optimizer", places)
    offer("offload_weights", places)
    offer("enable_activation_offloading", [] if on_cpu else [True])
    offer("mlp_tile_tokens", [_TILE] if planner.sizes(config)[1].shape else [], not lean)
    if config.enable_activation_checkpointing is not False and config.checkpoint_blocks is None:
        everything = {} if config.enable_activation_checkpointing else {"enable_activation_checkpointing": True}
        # Eighths are enough to rank the mixes. `_least_recompute` finds the exact count for the best one.
        some = [everything | {"checkpoint_blocks": count} for count in sorted({blocks * i // 8 for i in range(8)})]
        axes.append([everything] if lean else [{}, everything, *some])
    if config.loss.chunk_tokens == "auto":
        axes.append([{}] * (not lean) + [{"loss.chunk_tokens": _SMALL_CHUNK}])
    for parts in itertools.product(*axes):
        yield {key: value for part in parts for key, value in part.items()}


def _state_seconds(size: int, savers: Savers, backward_seconds: float) -> float:
    """What offloading the optimizer's state adds to a step."""
    one_way = size / _BANDWIDTH[savers.state]
    if savers.state == "disk":  # reads and writes take turns
        return one_way if savers.at_once else 2 * one_way
    if savers.at_once:  # both directions run beside the backward pass, but for the head's and the embedding's share
        return max(0.1 * one_way, one_way - backward_seconds)
    return one_way


def _relative_time(planner: Planner, config: Config, estimate: Estimate) -> float:
    """What the savers add to a step, as a share of the time that its arithmetic needs."""
    savers, sizes = estimate.savers, planner.sizes(config)[1]
    tokens = config.batch_size * config.dataset.max_seq_len
    seconds = (
        6
        * sizes.parameters
        * tokens
        * config.gradient_accumulation_steps
        / _FLOPS.get(planner.device.type, _FLOPS["other"])
    )
    total = sizes.total
    moving = (
        _state_seconds(sizes.state, savers, backward_seconds=seconds * 2 / 3)
        + (2 * total.shard_weights + total.shard_gradients) / _BANDWIDTH[savers.weights]
        + 2 * total.shard_gradients / _BANDWIDTH[savers.parked_gradients]
    )
    recomputed = savers.recomputed_blocks / max(1, sizes.blocks)
    slowdown = recomputed * (0.33 + 0.03 * (savers.inputs != "none")) + 64 / tokens
    slowdown += (0.03 + 0.25 * (1 - recomputed)) * bool(config.mlp_tile_tokens) + 0.05 * (
        config.loss.chunk_tokens == _SMALL_CHUNK
    )
    return slowdown + moving / seconds


def _estimates(planner: Planner, config: Config, lean: bool) -> Iterator[tuple[Changes, Config, Estimate]]:
    for changes in _options(planner, config, lean):
        candidate = changed(config, changes)
        try:
            yield changes, candidate, planner.estimate(candidate)
        except UserError:  # this optimizer or recipe refuses the mix
            continue


def fastest_fit(planner: Planner, config: Config, budget: Budget) -> Changes | None:
    ranked = [
        (_relative_time(planner, candidate, estimate) + 1e-3 * len(changes), order, changes)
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
        return 1 + _relative_time(planner, candidate, planner.estimate(candidate, tokens))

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
        low, high = (middle, high) if any(budget.admits(e, planner) for *_, e in candidates) else (low, middle - 1)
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
         {"optimizer": {k: v for k, v in eight_bit.items() if k in ("_component_", "lr")}}, not planner.sizes(config)[0].low_bit),
        ("LoRA", f"lora.rank={lora.rank}", {"lora": lora}, not config.lora),
        ("QLoRA", "lora.quantize_base=true", {"lora": dataclasses.replace(lora, quantize_base=True)}, not lora.quantize_base),
    ]  # fmt: skip
    for name, override, change, applies in lossy:
        if applies:
            other = changed(config, change)
            its_planner = Planner(Model(other, shape_only=True), planner.device, planner.ranks, planner.sharded)
            if (changes := fastest_fit(its_planner, other, budget)) is not None:
                found.append(f"{name}: {' '.join([override, *as_overrides(changes)])}")
    if longest := longest_sequence(planner, config, budget):
        changes = fastest_fit(planner, changed(config, {"dataset.max_seq_len": longest}), budget) or {}
        found.append(f"a shorter sequence: {' '.join(as_overrides({'dataset.max_seq_len': longest} | changes))}")
    return found


def further_savers(planner: Planner, config: Config, tokens: int | None = None) -> list[tuple[Changes, Estimate]]:
    """Each exact saver that would lower the peak if it alone were added, best first."""
    on_cpu = planner.device.type == "cpu"
    rows = config.batch_size * config.gradient_accumulation_steps
    offers: list[Changes] = [
        {"enable_activation_checkpointing": True}
        | ({} if config.checkpoint_blocks is None else {"checkpoint_blocks": None}),
        {"optimizer_in_bwd": True},
        {"enable_activation_offloading": True},
        {"mlp_tile_tokens": _TILE},
        {"loss.chunk_tokens": _SMALL_CHUNK},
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
            found.append((changes, estimate))
    return sorted(found, key=lambda offer: offer[1].device.total)
