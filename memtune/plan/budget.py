"""Choosing the savers that make a run fit `memory_budget` on this machine."""

import contextlib
import dataclasses
import operator

from memtune.config.fields import with_values
from memtune.config.schema import Config
from memtune.config.sizes import format_size, parse_size
from memtune.errors import UserError, notice
from memtune.plan import advice, search, text
from memtune.plan.estimate import Planner
from memtune.plan.search import Budget, Changes
from memtune.plan.timing import SMALL_CHUNK
from memtune.runtime import ranks
from memtune.runtime.device import is_host
from memtune.runtime.memory import AUTO_SHARE, device_capacity, host_capacity, usable_part


def stated_budget(size: int, host: int | None) -> Budget:
    return Budget(usable_part(size), host)


def auto_budget(free: int, host: int | None, may_divide: bool) -> Budget:
    return Budget(free, host, is_stated=False, peak=int(AUTO_SHARE * free), may_divide=may_divide)


def budget_here(planner: Planner, config: Config, may_divide: bool) -> Budget | None:
    """Returns the config's budget on this machine, or None if it has none. All ranks come to the same one."""
    if config.memory_budget is None:
        return None
    host = ranks.all_min(host_capacity())
    if config.memory_budget != "auto":
        return stated_budget(parse_size(config.memory_budget, "memory_budget"), host)
    if is_host(planner.device):
        free = host // planner.local_ranks
    else:
        free = ranks.all_min(device_capacity(planner.device) or 0)
    return auto_budget(free, host, may_divide) if free else None


def _savers_in_layout(planner: Planner, config: Config, budget: Budget) -> Changes | None:
    if not budget.is_stated and budget.admits(planner.estimate(config), planner):
        may_recompute_fewer = config.enable_activation_checkpointing is None and config.checkpoint_blocks is None
        return search.least_recompute(planner, config, budget) if may_recompute_fewer else {}
    return search.fastest_fit(planner, config, budget)


def _layouts(planner: Planner, config: Config) -> list[Changes]:
    """The ways to divide the model among the ranks that the config leaves open, and that its optimizer and savers allow."""
    if config.data_parallel != "auto" or planner.ranks == 1:
        return [{}]
    asks_for_shards = (
        config.fsdp_cpu_offload or not config.fsdp_reshard_after_forward or config.offload_weights == "host"
    )
    layouts: list[Changes] = [] if asks_for_shards else [{"data_parallel": "replicate"}]
    if ranks.nodes_are_alike() and 1 < planner.local_ranks < planner.ranks:
        layouts.append({"data_parallel": "hybrid"})
    allowed = []
    for layout in [*layouts, {}]:
        with contextlib.suppress(UserError):
            planner.estimate(with_values(config, layout))
            allowed.append(layout)
    return allowed or [{}]


def _fits_on_device(planner: Planner, config: Config, budget: Budget) -> bool:
    """Whether the config fits without offloading any more of its state or of any model's weights than it asks for."""
    keys = filter(None, ("offload_weights", "offload_optimizer", planner.method.second_model_place_key))
    places = {key: operator.attrgetter(key)(config) or "none" for key in keys}
    return search.fits(planner, with_values(config, places), budget)


def savers_for(planner: Planner, config: Config, budget: Budget) -> Changes | None:
    """Returns the fastest savers that fit, or None. The `auto` budget gives up its headroom before it gives up."""
    layouts, planner.peak_limit = _layouts(planner, config), budget.peak_limit(planner.device)
    for limit in [budget] if budget.is_stated else [budget, dataclasses.replace(budget, peak=None)]:
        found: list[tuple[float, int, Changes]] = []
        for layout in layouts:
            laid_out = with_values(config, layout)
            if (changes := _savers_in_layout(planner, laid_out, limit)) is None:
                continue
            # Copies send the least between the cards, whose link may be far slower than the planner supposes.
            if layout and _fits_on_device(planner, laid_out, limit):
                return layout | changes
            found.append((search.cost_of(planner, laid_out, changes), len(found), layout | changes))
        if found:
            return min(found)[-1]
    return None


def choose_savers(planner: Planner, config: Config, budget: Budget | None, may_refuse: bool = True) -> Changes:
    """As `savers_for`, and tells the user what was chosen, or what would fit if nothing does."""
    if budget is None:
        return {}
    size = format_size(budget.device) if config.memory_budget == "auto" else str(config.memory_budget)
    if (changes := savers_for(planner, config, budget)) is None:
        if not (budget.is_stated or may_refuse):
            return {}
        limits = f"{size}, with {format_size(budget.host or 0)} of host memory"
        details = text.breakdown(planner, planner.estimate(config))
        insist = [] if budget.is_stated else ["check_memory=false runs it anyway."]
        others = advice.alternatives(planner, config, budget)
        raise UserError("\n".join([*text.nothing_fits(limits, others), "As it is:", *details, *insist]))
    if changes or budget.is_stated:
        notice(f"To fit {size}: {' '.join(search.as_overrides(changes, planner)) or 'the config as it is'}.")
    for line in advice.slowdown(planner, config, budget, changes) if changes else ():
        notice(line)
    return changes


def cheap_savers(planner: Planner, config: Config) -> Changes:
    """Returns the unset savers that cost little speed, with which a plan is made for a card of unknown size."""
    changes: Changes = {}
    if config.enable_activation_checkpointing is None and config.checkpoint_blocks is None:
        changes["enable_activation_checkpointing"] = True
    if config.optimizer_in_bwd is None and not config.lora and planner.can_step_in_parts(config):
        changes["optimizer_in_bwd"] = True
    is_quantized = config.lora and config.lora.quantize_base
    if (
        config.enable_activation_offloading is None
        and is_quantized
        and config.enable_activation_checkpointing is not False
    ):
        changes["enable_activation_offloading"] = True
    return changes


def leaner_step(planner: Planner, asked: Config, running: Config) -> Changes:
    """Returns more of the savers that a loaded engine can add between two steps. `asked` has the user's own settings."""
    if asked.memory_budget is None:
        return {}
    may_recompute = asked.enable_activation_checkpointing is not False and asked.checkpoint_blocks is None
    if may_recompute and planner.estimate(running).savers.recomputed_blocks < planner.sizes.blocks:
        return {"enable_activation_checkpointing": True, "checkpoint_blocks": None}
    changes: Changes = {}
    if running.keep_attention and asked.keep_attention is None:
        changes["keep_attention"] = False
    if may_recompute and running.enable_activation_offloading is None and not is_host(planner.device):
        changes["enable_activation_offloading"] = True
    if running.mlp_tile_tokens is None and planner.sizes.can_tile_mlp:
        changes["mlp_tile_tokens"] = search.MLP_TILE
    if running.loss.chunk_tokens == "auto":
        changes["loss.chunk_tokens"] = SMALL_CHUNK
    return changes
