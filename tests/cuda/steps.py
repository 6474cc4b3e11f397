"""Taking a few steps of a built-in config, cut down to a few blocks, and reading what the last one cost."""

import contextlib
import functools
import gc
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from memtune import CrossEntropy, Data, Engine, Model, load_config, train
from memtune.config.sizes import GiB, MiB
from memtune.doctor.speed import DrawnOnDevice, ThrowawayModel
from memtune.generation.answers import Answer
from memtune.losses.loss import as_loss
from memtune.optim import blockwise
from memtune.plan.estimate import Estimate, Planner
from memtune.plan.timing import step_seconds
from memtune.runtime import ranks
from memtune.runtime.device import claim_device
from tests import null_gpu
from tests.null_gpu.counters import Work, work_so_far

BLOCKS = 4
# An assumed shape of a 35B-A3B model: `transformers`' defaults, with more experts and a table of n-grams.
QWEN4 = Path(__file__).with_name("qwen4")
RANDOM = ["model.random_weights=true", "dataset.source=synthetic", "device=cuda", "save_every_minutes=null"]


class Step(NamedTuple):
    peak: int  # in any step
    reserved: int
    plan: Estimate
    work: Work | None  # in the last step, if this is the null GPU


def compiles_here():
    return torch.cuda.get_device_capability() >= (8, 0)


def fixed_savers(name):
    """The savers that a large model would need on a 24 GB card, in place of a budget that would go by the card here."""
    savers = ["memory_budget=null"]
    if not name.startswith(("smollm2", "llama3_2_1B", "llama3_2_3B")):
        savers.append("enable_activation_checkpointing=true")
        if name.endswith(("qlora", "grpo", "reward", "distillation")):
            savers.append("enable_activation_offloading=true")
    if "distributed" in name or "70B" in name:
        savers.append("optimizer_in_bwd=true")
    return savers


def short_config(name, *overrides, blocks=BLOCKS):
    job = [*RANDOM, f"model.overrides.num_hidden_layers={blocks}", "max_steps=3"]
    return load_config(name, [*job, *fixed_savers(name), *overrides])


def work_of(function, *arguments):
    """What the call asked of the null GPU."""
    if not null_gpu.is_loaded():
        function(*arguments)
        return None
    before = work_so_far()
    function(*arguments)
    return work_so_far().since(before)


def empty_the_card():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def last_step(name, *overrides, blocks=BLOCKS, loss=None, **functions):
    empty_the_card()
    # In the working folder, since the system's temporary one may be in memory, where disk offload is refused.
    with tempfile.TemporaryDirectory(dir=".", prefix=".test-cuda-") as folder:
        config = short_config(name, f"output_dir={folder}", *overrides, blocks=blocks)
        model = ThrowawayModel(config)
        plan = Planner(model, claim_device("cuda"), ranks.world_size(), loss=loss and as_loss(loss)).estimate(config)
        with contextlib.closing(Engine(model, config)) as engine:
            for step in Data(config):
                work = work_of(
                    functools.partial(engine.train_step, **functions), step.batches, loss or CrossEntropy(config)
                )
    return Step(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), plan, work)


def timed_step(name, *overrides, blocks=BLOCKS, names=None):
    """A step's seconds with every kernel on the null GPU's clock, the seconds by kind, and the planner's prediction."""
    from tests.null_gpu.kernel_clock import every_kernel

    empty_the_card()
    config = short_config(name, *overrides, blocks=blocks)
    model, batches, loss = ThrowawayModel(config), next(iter(Data(config))).batches, CrossEntropy(config)
    planner = Planner(model, claim_device("cuda"), ranks.world_size())
    predicted = step_seconds(planner, config, planner.estimate(config).savers)
    with contextlib.closing(Engine(model, config)) as engine:
        engine.train_step(batches, loss)
        for _ in range(2):  # a step's last copies overlap the next
            with every_kernel(names=names) as spent:
                work = work_of(engine.train_step, batches, loss)
    return work.seconds, spent, predicted


def kernels_of(name, *overrides, blocks=BLOCKS):
    """The names of the kernels that a step launches on the null GPU."""
    timed_step(name, *overrides, blocks=blocks, names=(names := set()))
    return names


def _own_token(answer):
    """The null GPU would sample the same token every time, and a group's answers would share them all."""
    return [answer.number + 9] * (len(answer.tokens) + answer.tokens_left)


def method_step(name, *overrides, script=None):
    """Two steps of a config's own recipe. Its models are drawn on the card. `script(answer)` gives an answer's tokens."""
    empty_the_card()
    with tempfile.TemporaryDirectory(dir=".", prefix=".test-cuda-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "memtune.loading.model.RandomTensors", lambda shapes, _: DrawnOnDevice(shapes, claim_device("cuda"))
        )
        if script := script or (null_gpu.is_loaded() and _own_token):
            extend, tokens_of = Answer.extend, functools.cache(script)

            def extend_by_script(answer, tokens, logprobs, stops):
                scripted = tokens_of(answer)[len(answer.tokens) :][: len(tokens)]
                extend(answer, scripted, logprobs[: len(scripted)], stops)

            patch.setattr(Answer, "extend", extend_by_script)
        job = [*RANDOM, "max_steps=2", "check_memory=false", f"output_dir={folder}", *fixed_savers(name)]
        config = load_config(name, [*job, *overrides])
        plan = Planner(Model(config), claim_device("cuda")).estimate(config)
        train(config)
    return Step(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), plan, None)


def assert_plan_holds(step):
    """The plan may be a little high, so that what is said to fit does."""
    planned = step.plan.device.total
    assert step.peak <= 1.03 * planned, f"{step.peak >> 20} MiB, planned {planned >> 20}"
    assert planned <= 1.05 * step.peak + 400 * MiB, f"{step.peak >> 20} MiB, planned {planned >> 20}"
    # Streamed tables of 1 GiB leave larger holes. `test_step.py` shows that a run gives those back when it must.
    holes = 2 * GiB if step.plan.savers.streamed else 1.5 * GiB
    assert step.reserved <= step.peak + holes, f"{step.peak >> 20} MiB, reserved {step.reserved >> 20}"


def forget_compiled_graphs():
    torch.compiler.reset()
    blockwise._tuned.clear()


@contextlib.contextmanager
def first_of_ranks(count):
    """This process as rank 0 of a group whose collectives do nothing."""
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", rank=0, world_size=count, store=fake.FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


class Operators(TorchDispatchMode):
    """The names of the operators that run, in order."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))
