"""The speed and the peak memory of a config on this GPU, beside its plan.

Each config is measured by `python -m memtune.doctor.speed CONFIG DEVICE`, so that it starts with the whole card, and can
be stopped when time runs out.
"""

import contextlib
import json
import subprocess
import sys
import time
from importlib.util import find_spec
from typing import NamedTuple

import torch

from memtune.api.config import load_config
from memtune.api.data import Data
from memtune.api.model import Model
from memtune.config import Config
from memtune.config.fields import with_values
from memtune.config.sizes import format_size
from memtune.errors import log
from memtune.losses import CrossEntropy
from memtune.plan.budget import cheap_savers
from memtune.plan.engine import Engine
from memtune.plan.estimate import Planner
from memtune.plan.timing import tokens_per_second
from memtune.quant.formats import MXFP4, WeightFormat
from memtune.runtime.allocator import configure_allocators
from memtune.runtime.compiler import why_cannot_compile, why_uncompiled
from memtune.runtime.device import claim_device, parse_device, synchronize
from memtune.runtime.memory import device_capacity, host_capacity, peak_memory
from memtune.runtime.tensors import TensorSource

JOBS = (
    "llama3_8B_lowmem",
    "llama3_8B_qlora",
    "llama3_8B_lora",
    "llama3_8B_offload",
    "llama3_8B_full",
    "llama3_8B_lowmem optimizer=bitsandbytes.optim.PagedAdamW8bit",
)
_WARM_UP_STEPS, _TIMED_STEPS = 2, 3


class Figures(NamedTuple):
    tokens_per_second: float
    peak_memory_bytes: int
    peak_reserved_bytes: int
    compile_failure: str | None


class DrawnOnDevice:
    def __init__(self, shapes: dict[str, torch.Size], device: torch.device) -> None:
        self.shapes, self.device = shapes, device

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        if not dtype.is_floating_point:  # such as the sizes of a table's parts, which the host may need
            return torch.ones(len(rows), *self.shapes[name][1:], dtype=dtype)
        values = torch.empty(len(rows), *self.shapes[name][1:], dtype=dtype, device=self.device)
        return values.normal_(0, 0.02) if values.dim() > 1 else values.fill_(1)


class ThrowawayModel(Model):
    """A model whose random weights are drawn on the GPU. That takes no time, but the same values never come again."""

    def base_tensors(self) -> TensorSource:
        shapes = {name: parameter.shape for name, parameter in self.stored.named_parameters()}
        return DrawnOnDevice(shapes, claim_device(self.config.device))

    def already_quantized(self, name: str, weight_format: WeightFormat) -> torch.Tensor | None:
        """Stands in for the MXFP4 weights of a model's files. The byte 0x72 is a small value, both as codes and as an exponent."""
        if weight_format is not MXFP4:
            return None
        return torch.full(self.shapes[name].shape, 0x72, dtype=torch.uint8)


def with_cheap_savers(config: Config) -> Config:
    """Returns the config with savers that do not depend on the card, so that figures from different cards compare."""
    planner = Planner(Model(config, shape_only=True), parse_device(config.device))
    return with_values(config, cheap_savers(planner, config) | {"memory_budget": None})


def _config(job: str, device: torch.device) -> Config:
    name, *overrides = job.split()
    steps = f"max_steps={_WARM_UP_STEPS + _TIMED_STEPS}"
    job_keys = ["model.random_weights=true", "dataset.source=synthetic", steps, f"device={device}"]
    return with_cheap_savers(load_config(name, [*job_keys, *overrides]))


def _measure(config: Config) -> Figures:
    steps, loss = list(Data(config)), CrossEntropy(config)
    with contextlib.closing(Engine(ThrowawayModel(config), config)) as engine:
        for step in steps[:_WARM_UP_STEPS]:
            engine.train_step(step.batches, loss)
        synchronize(engine.device)
        started = time.perf_counter()
        tokens = sum(engine.train_step(step.batches, loss).tokens for step in steps[_WARM_UP_STEPS:])
        synchronize(engine.device)
        speed = tokens / (time.perf_counter() - started)
    failure = None if why_cannot_compile(engine.device) else why_uncompiled(engine.device)
    return Figures(speed, **peak_memory(engine.device), compile_failure=failure)


def run_job(job: str, device: torch.device, seconds: float) -> tuple[str, str]:
    """A verdict (ok, FAILED or skipped) and the figures or the reason. A peak over 5% above the plan fails."""
    if ("bitsandbytes" in job or "qlora" in job) and not find_spec("bitsandbytes"):
        return "skipped", "bitsandbytes is not installed"
    config = _config(job, device)
    planner = Planner(Model(config), device)
    estimate = planner.estimate(config)
    if estimate.device_needs(device) > (device_capacity(device) or 0):
        return "skipped", f"it needs a card of {format_size(estimate.device_needs(device))}"
    if estimate.host > host_capacity():
        return "skipped", f"it needs {format_size(estimate.host)} of host memory"
    try:
        command = [sys.executable, "-m", __name__, job, str(device)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return "skipped", "out of time"
    if process.returncode:
        return "FAILED", (process.stderr.strip().splitlines() or [f"it ended with status {process.returncode}"])[-1]
    figures, planned = Figures(*json.loads(process.stdout.splitlines()[-1])), estimate.device.total
    if figures.compile_failure:
        return "FAILED", f"it ran uncompiled: {figures.compile_failure}"
    predicted = "this card is not one that the planner knows"
    if planner.card:
        predicted = f"predicted {tokens_per_second(planner, config, estimate.savers):,.0f}"
    return "ok" if figures.peak_memory_bytes <= 1.05 * planned else "FAILED", (
        f"{figures.tokens_per_second:,.0f} tokens/s ({predicted}), peak {format_size(figures.peak_memory_bytes)} "
        f"(planned {format_size(planned)}, reserved {format_size(figures.peak_reserved_bytes)})"
    )


if __name__ == "__main__":
    configure_allocators()
    log.disabled = True
    print(json.dumps(_measure(_config(sys.argv[1], torch.device(sys.argv[2])))))
