"""What `memtune plan` and `memtune.estimate` say of a config: its memory, and the savers that make it fit."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memtune.api.choices import for_model
from memtune.api.config import load_config
from memtune.api.model import Model
from memtune.config import Config
from memtune.config.draft import Overrides
from memtune.config.fields import with_values
from memtune.config.functions import forget_code
from memtune.config.sizes import GiB, format_size, parse_size
from memtune.errors import UserError, notice
from memtune.plan import advice, search, text
from memtune.plan.budget import auto_budget, budget_here, cheap_savers, savers_for, stated_budget
from memtune.plan.cards import Card, named_card
from memtune.plan.duration import duration_in_words, run_seconds
from memtune.plan.estimate import Planner
from memtune.plan.timing import tokens_per_second
from memtune.runtime.device import has_gpu_kernels, is_host, parse_device
from memtune.runtime.memory import device_capacity, host_capacity

_NO_LIMIT = 1 << 62
_FREE_SHARE = 0.98  # of a card's memory, when nothing runs on it


def _on_card(config: Config, card: Card) -> Config:
    if config.device != "auto" and not has_gpu_kernels(parse_device(config.device)):
        raise UserError(f"--gpu names a card, and the config has device={config.device}. Add device=cuda.")
    if config.matmul_dtype != "auto" and not (card.has_fp8 if config.matmul_dtype == "fp8" else card.has_bf16):
        raise UserError(f"The {card.name} cannot run matmul_dtype={config.matmul_dtype}. Set matmul_dtype=auto.")
    return with_values(config, {"device": "cuda"})


class Forecast:
    """The arguments are those of `estimate`."""

    def __init__(
        self, config: Config, budget: str | None, host_budget: str | None, devices: int, gpu: str | None = None
    ) -> None:
        if devices < 1:
            raise UserError("--devices must be at least 1.")
        self.named_card = card = named_card(gpu) if gpu else None
        if card:
            config = _on_card(config, card)
        self.asked, model = config, Model(config, shape_only=True)
        self.planner = planner = Planner(model, parse_device(config.device), devices, card=card)
        planner.examples_per_step = config.examples_per_step
        config = for_model(config, model)
        if examples := config.examples_per_step:  # each is taken to fill a row
            planner.micro_batches_at = lambda batch_size: -(-examples // (devices * batch_size))
            config = with_values(config, {"gradient_accumulation_steps": planner.micro_batches_at(config.batch_size)})
        self.config = config
        self._set_budget(budget or config.memory_budget, host_budget)
        planner.peak_limit = self.budget.peak_limit(planner.device)
        self.changes: search.Changes | None = {}
        if self.is_searching:
            self.changes = savers_for(planner, config, self.budget)
        elif config.memory_budget:
            self.changes = cheap_savers(planner, config)
        self.chosen = with_values(config, self.changes or {})
        self.estimate = planner.estimate(self.chosen)
        self.fits = None
        if self.capacity or self.budget.host:
            self.fits = dataclasses.replace(self.budget, peak=None).admits(self.estimate, planner)
        self.alternatives = advice.alternatives(planner, config, self.budget) if self.changes is None else []
        self.longest = search.longest_sequence(planner, config, self.budget) if self.is_searching else None
        self.slowdown = advice.slowdown(planner, config, self.budget, self.changes) if self.changes else []
        self.for_experts = advice.expert_offers(planner, self.chosen)
        self.speed = self.seconds = None
        if planner.card and self.changes is not None:
            self.speed = tokens_per_second(planner, self.chosen, self.estimate.savers)
            self.seconds = run_seconds(planner, self.asked, self.chosen, self.estimate.savers)
        for message in self.estimate.savers.notices:
            notice(message)

    def _set_budget(self, wanted: str | None, host_budget: str | None) -> None:
        host = parse_size(str(host_budget), "--host-budget") if host_budget else None
        card = self.named_card
        self.capacity = int(_FREE_SHARE * card.gib * GiB) if card else device_capacity(self.planner.device)
        self.is_searching = bool(host or (wanted and (wanted != "auto" or self.capacity)))
        if wanted and wanted != "auto":
            self.capacity = parse_size(str(wanted), "--budget")
            if card and self.capacity > card.gib * GiB:
                notice(f"The {card.name} has less than the budget of {wanted}, so this plans for its {card.gib} GiB.")
                self.capacity = card.gib * GiB
            self.budget = stated_budget(self.capacity, host)
        elif self.capacity is None:
            self.budget = search.Budget(_NO_LIMIT, host)
        elif card:
            self.budget = auto_budget(self.capacity, host, may_divide=True)
        elif wanted and (here := budget_here(self.planner, with_values(self.config, {"memory_budget": "auto"}), True)):
            self.budget = dataclasses.replace(here, host=host or here.host)
        else:
            self.budget = search.Budget(self.capacity, host or host_capacity())

    def figures(self) -> dict[str, Any]:
        planner, estimate, further = self.planner, self.estimate, advice.further_savers(self.planner, self.chosen)
        return {
            "device": planner.device.type,
            "devices": planner.ranks,
            "model_route": planner.model.decoder.route,
            "peak_memory_bytes": estimate.device.total,
            "breakdown": dataclasses.asdict(estimate.device),
            "host_memory_bytes": estimate.host,
            "disk_bytes": estimate.disk,
            "gpu": planner.card and planner.card.name,
            "tokens_per_second": self.speed and round(self.speed),
            "seconds": self.seconds and round(self.seconds, 1),
            "fits": self.fits,
            "overrides": search.as_overrides(self.changes or {}, self.planner),
            "slowdown": self.slowdown,
            "alternatives": self.alternatives,
            "longest_sequence": self.longest,
            "further_savers": {
                " ".join(search.as_overrides(changes, self.planner)): one.device.total for changes, one in further
            },
            "expert_offers": self.for_experts,
        }

    def _verdict(self) -> list[str]:
        sizes = (self.capacity, "on the device"), (self.budget.host, "on the host")
        limits = " and ".join(f"{format_size(size)} {where}" for size, where in sizes if size)
        savers = " ".join(search.as_overrides(self.changes or {}, self.planner))
        if self.changes is None:
            return text.nothing_fits(limits, self.alternatives)
        if self.is_searching and (self.changes or self.budget.is_stated):
            return [f"Fastest settings for {limits}:\n  {savers or 'the config as it is'}", *self.slowdown]
        if self.fits is not None:
            room = f"the {self.named_card.name}" if self.named_card else "what is free here"
            return [f"It {'fits' if self.fits else 'does not fit'} {room}: {limits}."]
        if savers:
            return [
                f"A run chooses its savers by its card, as --budget does. This plan has those that cost little:\n  {savers}"
            ]
        return []

    def lines(self) -> list[str]:
        lines = text.breakdown(self.planner, self.estimate) + text.offers(self.planner, self.chosen)
        if self.for_experts:
            lines.append("The peak with another setting for the experts, which changes the result:")
            lines += [f"  {format_size(peak):>10}  {override}" for override, peak in self.for_experts.items()]
        lines += self._verdict()
        if self.speed and self.planner.card:
            whole_run = f", so the run would take {duration_in_words(self.seconds)}" if self.seconds else ""
            lines.append(
                f"Predicted speed on the {self.planner.card.name}, at best: {self.speed:,.0f} tokens/s{whole_run}."
            )
        if self.longest:
            lines.append(f"Longest sequence that fits, with every saver that helps: {self.longest:,} tokens.")
        if is_host(self.planner.device) and self.config.device == "auto":
            lines.append(
                "This machine has no GPU, so this is for its CPU. Add device=cuda, or --gpu NAME, to plan for a GPU."
            )
        return lines


def estimate(
    config: str | Path | Mapping[str, Any] | Config,
    overrides: Overrides = (),
    *,
    budget: str | None = None,
    host_budget: str | None = None,
    devices: int = 1,
    gpu: str | None = None,
) -> dict[str, Any]:
    """Predict a run's memory, with no GPU and no weights. Returns what `memtune plan --json` prints.

    `config` and `overrides` are as for `load_config`. `budget` and `host_budget` are sizes, such as "24GiB".
    `gpu` names a card, such as "rtx4090", for which the speed is predicted too.
    """
    try:
        return Forecast(load_config(config, overrides), budget, host_budget, devices, gpu).figures()
    finally:
        forget_code()
