"""Races between streams, under torch's sanitizer. It sees only uncompiled code, and only the card's memory."""

import contextlib
import sys

import pytest
import torch
from torch.cuda import _gpu_trace, _sanitizer

from memtune.optim import layout
from memtune.runtime import copy_stream
from memtune.runtime.reduction import Reduction
from tests import null_gpu
from tests.cuda.steps import first_of_ranks
from tests.support.training import LORA, recipe

JOB = ["device=cuda", "optimizer=torch.optim.AdamW", "optimizer_in_bwd=true", "max_steps=2"]
JOB += ["model.overrides.num_hidden_layers=2", "model.random_weights=true", "dataset.source=synthetic"]
STREAMED = ["offload_optimizer=host", "offload_weights=host", "enable_activation_offloading=true"]
ON_HOST = ["optimizer_step_on=host"]


class Sanitizer:
    """torch's, and one check that it lacks: the main stream may reuse a tensor's memory as soon as that is freed."""

    def __init__(self):
        self.freed_in_use = []
        _gpu_trace.register_callback_for_memory_deallocation(self.check_free)  # before torch's forgets the tensor
        self.mode = _sanitizer.CUDASanitizerDispatchMode()

    def check_free(self, address):
        handler = self.mode.event_handler
        if tensor := handler.tensors_accessed.accesses.get(address):
            for use in filter(None, [*tensor.reads, tensor.write]):
                if not handler.syncs.is_ordered_after(0, use.seq_num, use.stream):
                    self.freed_in_use.append(use.operator)

    def races_in(self, function, *arguments):
        self.freed_in_use.clear()
        try:
            with self.mode:
                function(*arguments)
        except _sanitizer.CUDASanitizerErrors as found:
            return list(map(str, found.errors))
        finally:
            torch.cuda.synchronize()
        return list(self.freed_in_use)


@pytest.fixture(scope="module")
def sanitizer():
    if not torch.cuda.is_available():
        pytest.skip("no GPU: run `make test-cuda`")
    return Sanitizer()


@pytest.fixture
def races(sanitizer, bench, monkeypatch):
    """The races in a short run that validates and saves."""
    monkeypatch.setattr(layout, "BUCKET_ELEMENTS", 2048)  # so that a unit has several buckets

    def run(*overrides, ranks=1):
        if ranks > 1 and not null_gpu.is_loaded():
            pytest.skip("on a card, a gather that does nothing would leave NaN in the weights")
        config = bench.config(*JOB, "save_every_n_steps=1", "validation={share: 0.001, every_n_steps: 1}", *overrides)
        with first_of_ranks(ranks) if ranks > 1 else contextlib.nullcontext():
            return sanitizer.races_in(recipe(distributed=ranks > 1), config)

    return run


@pytest.mark.parametrize(
    "savers",
    [
        [*STREAMED, "dtype=bf16", "model.overrides.num_hidden_layers=1", "optimizer=memtune.optim.AdamW8bit"],
        [*STREAMED, "gradient_accumulation_steps=2", "clip_grad_norm=1", "model.overrides.tie_word_embeddings=true"],
        [*STREAMED, "optimizer_in_bwd=false", "optimizer=bitsandbytes.optim.AdamW8bit"],
        [*STREAMED, *ON_HOST],
        [*STREAMED, *LORA, "lora.quantize_base=true", "mlp_tile_tokens=64"],
        ["offload_optimizer=disk", "offload_weights=disk"],
    ],
    ids=lambda savers: savers[-1],
)
def test_offloading_has_no_race(races, savers):
    assert races(*savers) == []


@pytest.mark.parametrize(
    "savers",
    [
        ["offload_optimizer=host"],
        ["gradient_accumulation_steps=2", "clip_grad_norm=1"],
        ["fsdp_cpu_offload=true"],
        LORA,
    ],
    ids=lambda savers: savers[0],
)
def test_sharding_has_no_race(races, savers):
    assert races(*savers, ranks=2) == []


@pytest.mark.parametrize(("caller", "savers"), [("take", STREAMED), ("_finish_writes", STREAMED), ("step", ON_HOST)])
def test_removing_a_wait_for_a_copy_is_caught(races, monkeypatch, caller, savers):
    wait = copy_stream._CudaTransfer.wait

    def unless_removed(transfer):
        if sys._getframe(1).f_code.co_name != caller:
            wait(transfer)

    monkeypatch.setattr(copy_stream._CudaTransfer, "wait", unless_removed)
    assert races(*savers)


def test_removing_a_copys_wait_for_the_main_stream_is_caught(races, monkeypatch):
    monkeypatch.setattr(copy_stream.CudaCopyStream, "mark", lambda self: self.to_host.record_event())
    assert races(*STREAMED)


def test_removing_the_wait_for_a_reduction_is_caught(races, monkeypatch):
    """FSDP2 itself waits for the collective, and not for the copy to the host that follows it."""

    def without_waiting(reduction, on_host):
        reduction.stream = reduction.done = reduction.output = None

    monkeypatch.setattr(Reduction, "finish", without_waiting)
    assert races("fsdp_cpu_offload=true", ranks=2)
