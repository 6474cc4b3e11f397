"""Checks that take a moment before the weights load, instead of failing an hour in."""

from memtune.config import Config
from memtune.config.sizes import format_size
from memtune.errors import UserError, notice
from memtune.plan import advice, search, text
from memtune.plan.estimate import Estimate, Planner
from memtune.runtime.device import is_host
from memtune.runtime.memory import AUTO_SHARE, device_capacity, host_capacity

_INSIST = "check_memory=false runs it anyway."


def will_export(config: Config) -> bool:
    return not config.model.random_weights if config.export is None else config.export


def check_memory(planner: Planner, config: Config, estimate: Estimate, tokens: int) -> None:
    needs = [("host memory", estimate.host * planner.local_ranks, estimate.host * planner.local_ranks, host_capacity())]
    if not is_host(planner.device) and (capacity := device_capacity(planner.device)):
        needs.append(("GPU memory", estimate.device.total, estimate.device_needs(planner.device), capacity))
    for what, peak, comfortable, capacity in needs:
        shortfall = (
            f"This run is predicted to need {format_size(comfortable)} of {what}, and {format_size(capacity)} is free."
        )
        if 0.95 * peak > capacity and config.check_memory:  # by more than the planner's error
            details = [*text.breakdown(planner, estimate), *text.offers(planner, config, tokens)]
            budget = "" if config.memory_budget else "memory_budget=auto chooses savers that fit. "
            raise UserError("\n".join([shortfall, *details, budget + _INSIST]))
        if comfortable > capacity:
            notice(f"{shortfall} It may run out.")


def offer_spare_memory(planner: Planner, config: Config, estimate: Estimate, tokens: int) -> None:
    """If the run leaves much of the card free, say which overrides would spend that on speed."""
    if config.memory_budget not in (None, "auto") or is_host(planner.device):
        return
    capacity, needs = device_capacity(planner.device), estimate.device_needs(planner.device)
    if capacity is None or needs > 0.8 * capacity:
        return
    budget = search.Budget(capacity, peak=int(AUTO_SHARE * capacity))
    if changes := advice.faster_settings(planner, config, budget, tokens):
        notice(
            f"This run needs {format_size(needs)} of the {format_size(capacity)} that is free on the GPU. "
            f"For the same result sooner, add: {' '.join(search.as_overrides(changes, planner))}"
        )
