"""The fastest settings that fit a budget. Only exact savers are tried: at most, dropout draws other masks."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from memtune.config.fields import with_values
from memtune.config.schema import Config
from memtune.errors import UserError
from memtune.plan.estimate import Estimate, Planner
from memtune.plan.timing import SMALL_CHUNK, step_seconds
from memtune.runtime.device import is_host
from memtune.runtime.memory import FRAGMENTATION, highest_peak

Changes = dict[str, Any]
SAVERS = (
    "optimizer_in_bwd", "enable_activation_checkpointing", "checkpoint_blocks", "enable_activation_offloading",
    "mlp_tile_tokens", "offload_optimizer", "offload_weights", "resident_blocks", "keep_attention", "offload_tables",
)  # fmt: skip
MLP_TILE, _LONGEST = 1024, 1 << 21
_COST_OF_A_CHANGE = 0.005  # as a share of a step: the model of time is not finer than that
_COST_OF_TABLES = (
    0.5  # more than recomputing every block, since with tables on the host each generated token waits for it
)


@dataclass(frozen=True)
class Budget:
    """A stated budget may also change what the config sets for speed alone: it divides micro-batches, recomputes fewer
    blocks, and streams fewer. Any other only fills in what is unset."""

    device: int  # for the peak, fragmentation and the CUDA context
    host: int | None = None
    is_stated: bool = True
    peak: int | None = None  # a further limit, on the peak alone
    may_divide: bool = True  # micro-batches

    def peak_limit(self, device: torch.device) -> int:
        return min(highest_peak(self.device, device), self.peak or self.device)

    def room(self, estimate: Estimate, planner: Planner) -> int:
        """Returns the bytes by which the peak could still grow."""
        room = int((self.device - estimate.device_needs(planner.device)) / FRAGMENTATION)
        return room if self.peak is None else min(room, self.peak - estimate.device.total)

    def admits(self, estimate: Estimate, planner: Planner) -> bool:
        host_fits = self.host is None or estimate.host * planner.local_ranks <= self.host
        return host_fits and self.room(estimate, planner) >= 0


def _as_yaml(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def as_overrides(changes: Changes, planner: Planner) -> list[str]:
    """Setting a batch key would also set the size of a step, so the step's own key is repeated after it."""
    if "batch_size" in changes and planner.examples_per_step:
        changes = changes | {"examples_per_step": planner.examples_per_step}
        if isinstance(planner.examples_per_step, int):
            del changes["gradient_accumulation_steps"]
    return [f"{key}={_as_yaml(value)}" for key, value in changes.items()]


def _micro_batches(planner: Planner, config: Config, budget: Budget, lean: bool) -> list[Changes]:
    if planner.model.decoder.has_router_loss or not budget.may_divide:  # that loss is taken over a micro-batch
        return [{}]
    rows = config.batch_size * (1 if planner.micro_batches_at else config.gradient_accumulation_steps)
    sizes = [
        size for size in range(1, rows + 1) if rows % size == 0 and (budget.is_stated or size <= config.batch_size)
    ]
    count_at = planner.micro_batches_at or (lambda size: rows // size)
    return [
        {} if size == config.batch_size else {"batch_size": size, "gradient_accumulation_steps": count_at(size)}
        for size in (sizes[:1] if lean else sizes)
    ]


def _may_recompute_fewer(config: Config, budget: Budget) -> bool:
    return config.checkpoint_blocks is None and (budget.is_stated or config.enable_activation_checkpointing is None)


def _options(planner: Planner, config: Config, budget: Budget, lean: bool) -> Iterator[Changes]:
    """Every mix of the savers that the config leaves unset. `lean` keeps only those that can be the smallest."""
    on_cpu, blocks, is_sharded = is_host(planner.device), planner.sizes.blocks, planner.layout(config).is_sharded
    places = ["disk"] if on_cpu else ["host", "disk"]
    axes = [_micro_batches(planner, config, budget, lean)]

    def offer(key: str, values: list[Any], always: bool = False) -> None:
        if operator.attrgetter(key)(config) is None:
            choices = [{key: value} for value in values]
            axes.append(choices if always else [{}, *choices])

    may_recompute_all = config.enable_activation_checkpointing is not False and config.checkpoint_blocks is None
    may_step_in_parts = budget.is_stated or planner.can_step_in_parts(config)
    if may_step_in_parts:
        offer("optimizer_in_bwd", [True])
        offer("offload_optimizer", places)
    if may_step_in_parts and may_recompute_all:
        offer("offload_weights", places)
    if key := planner.method.second_model_place_key:
        offer(key, [place for place in places if not (is_sharded and place == "disk")])
    if not on_cpu and config.enable_activation_checkpointing is not False:
        offer("enable_activation_offloading", [True])
    if planner.has_large_tables:
        offer("offload_tables", [True], always=lean)
    if planner.sizes.can_tile_mlp:
        offer("mlp_tile_tokens", [MLP_TILE], always=lean)
    if may_recompute_all and _may_recompute_fewer(config, budget):
        everything = {} if config.enable_activation_checkpointing else {"enable_activation_checkpointing": True}
        # Quarters are enough to rank the mixes. `least_recompute` finds the exact count for the best one.
        partly = [everything | {"checkpoint_blocks": count} for count in sorted({blocks * i // 4 for i in range(4)})]
        axes.append([everything] if lean else [{}, everything, *partly])
    if config.loss.chunk_tokens == "auto":
        small_chunks = {"loss.chunk_tokens": SMALL_CHUNK}
        axes.append([small_chunks] if lean else [{}, small_chunks])
    for parts in itertools.product(*axes):
        changes = {key: value for part in parts for key, value in part.items()}
        is_streamed = changes.get("offload_weights", config.offload_weights) in places and not is_sharded
        if not (is_streamed and "checkpoint_blocks" in changes):  # `_with_graphs_kept` tries those
            yield changes


def _estimates(planner: Planner, config: Config, budget: Budget, lean: bool) -> Iterator[tuple[Changes, Estimate]]:
    for changes in _options(planner, config, budget, lean):
        try:
            yield changes, planner.estimate(with_values(config, changes))
        except UserError:  # this optimizer or recipe refuses the mix
            continue


def _resident_blocks(planner: Planner, config: Config, budget: Budget, estimate: Estimate, changes: Changes) -> int:
    """Returns how many of the streamed blocks could stay on the device instead."""
    if not estimate.savers.streamed or config.resident_blocks is not None:
        return 0
    if config.offload_weights and not budget.is_stated:
        return 0
    room = budget.room(estimate, planner)
    sizes = planner.sizes_under(with_values(config, changes))
    return max((count for count, size in enumerate(sizes.resident_weights) if size <= room), default=0)


def cost_of(planner: Planner, config: Config, changes: Changes, estimate: Estimate | None = None) -> float:
    """What settings are ranked by: the time of a step, and a little more for each change, so that none is made for nothing."""
    changed = with_values(config, changes)
    seconds = step_seconds(planner, changed, (estimate or planner.estimate(changed)).savers)
    return seconds * (1 + _COST_OF_A_CHANGE * len(changes) + _COST_OF_TABLES * ("offload_tables" in changes))


def _with_attention_kept(planner: Planner, config: Config, budget: Budget, changes: Changes) -> Iterator[Changes]:
    """Other ways to use the memory that `changes` leave. For each byte, long attention is dearer to recompute than a block."""
    if config.keep_attention is not None or not planner.sizes.can_keep_attention:
        return
    additions: list[Changes] = [{"keep_attention": True}]
    if config.enable_activation_offloading is None and not is_host(planner.device):
        additions.append({"keep_attention": True, "enable_activation_offloading": True})
    for addition in additions:
        other = changes | addition
        if _may_recompute_fewer(config, budget):
            other.pop("checkpoint_blocks", None)
            other |= least_recompute(planner, with_values(config, other), budget)
        estimate = planner.estimate(with_values(config, other))
        if estimate.savers.keeps_attention and budget.admits(estimate, planner):
            yield other


def _with_graphs_kept(planner: Planner, config: Config, budget: Budget, changes: Changes) -> Iterator[Changes]:
    """Where weights are streamed already, streaming a few more can make room for other blocks to keep their graphs.

    At most every other block is streamed for that, so that a link of half the expected speed would lose nothing by it.
    """
    if is_host(planner.device) or "resident_blocks" not in changes or not _may_recompute_fewer(config, budget):
        return
    blocks, resident = planner.sizes.blocks, changes["resident_blocks"]
    for recomputed in range(blocks - 1, 0, -1):
        while 2 * (blocks - resident) <= recomputed:
            other = changes | {"checkpoint_blocks": recomputed, "resident_blocks": resident}
            if budget.admits(planner.estimate(with_values(config, other)), planner):
                yield other
                break
            resident -= 1


def fastest_fit(planner: Planner, config: Config, budget: Budget) -> Changes | None:
    ranked: list[tuple[float, int, Changes]] = []
    for changes, estimate in _estimates(planner, config, budget, lean=False):
        if resident := _resident_blocks(planner, config, budget, estimate, changes):
            changes = changes | {"resident_blocks": resident}
            estimate = planner.estimate(with_values(config, changes))
        if budget.admits(estimate, planner):
            ranked.append((cost_of(planner, config, changes, estimate), len(ranked), changes))
    if not ranked:
        return None
    _, _, changes = min(ranked)
    if _may_recompute_fewer(config, budget):
        changes = changes | least_recompute(planner, with_values(config, changes), budget)
    candidates = [changes, *_with_attention_kept(planner, config, budget, changes)]
    candidates += [other for one in candidates for other in _with_graphs_kept(planner, config, budget, one)]
    return min(candidates, key=lambda candidate: cost_of(planner, config, candidate))


def fits(planner: Planner, config: Config, budget: Budget) -> bool:
    """Whether some mix of savers makes the config fit."""
    return any(budget.admits(estimate, planner) for _, estimate in _estimates(planner, config, budget, lean=True))


def least_recompute(planner: Planner, config: Config, budget: Budget, tokens: int | None = None) -> Changes:
    """The fewest recomputed blocks that fit, if that is fewer than the config has."""
    savers = planner.estimate(config, tokens).savers
    for count in range(0 if savers.streamed else savers.recomputed_blocks):
        estimate = planner.estimate(with_values(config, {"checkpoint_blocks": count}), tokens)
        if estimate.savers.recomputed_blocks == count and budget.admits(estimate, planner):
            return {"checkpoint_blocks": count}
    return {}


def longest_sequence(planner: Planner, config: Config, budget: Budget) -> int:
    """The longest max_seq_len that fits, as a multiple of 64 or 0, with the same rows a step and every exact saver that helps."""
    low, high = 0, _LONGEST // 64
    while low < high:
        middle = (low + high + 1) // 2
        if fits(planner, with_values(config, {"dataset.max_seq_len": middle * 64}), budget):
            low = middle
        else:
            high = middle - 1
    return low * 64
