"""Generating on a card."""

import contextlib
import gc

import pytest
import torch

from memtune import CrossEntropy, Data, Engine
from memtune.config.sizes import GiB, MiB
from memtune.doctor.speed import ThrowawayModel
from memtune.runtime import fast_kernels
from memtune.runtime.compiler import why_uncompiled
from memtune.runtime.fast_kernels import Kernel
from tests import null_gpu
from tests.cuda.steps import (
    assert_plan_holds,
    compiles_here,
    empty_the_card,
    first_of_ranks,
    method_step,
    short_config,
    work_of,
)
from tests.support.tiny import make_model


def prompts(count, shared, own):
    return [[1] * shared + [2 + number] * (own + number) for number in range(count)]


@contextlib.contextmanager
def engine_for(name, *overrides, blocks=4):
    empty_the_card()
    config = short_config(name, *overrides, blocks=blocks)
    with contextlib.closing(Engine(ThrowawayModel(config), config)) as engine:
        yield engine


def generate(engine, count, tokens):
    answers = engine.generate(prompts(count, 64, 20), tokens, 0.7, top_p=0.9, stop_ids=[])
    assert list(map(len, answers)) == [tokens] * count


def cannot_capture(notices):
    return any("cannot be captured as a CUDA graph" in notice for notice in notices)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param("llama3_8B_qlora", marks=pytest.mark.every_card),
        "llama3_8B_lora matmul_dtype=fp8",
        "llama3_8B_lora lora.use_dora=true compile=false",
        "llama3_8B_offload",
        "qwen3_5_9B_qlora",
        "qwen3_30B_A3B_qlora",
        "gpt_oss_20B_qlora",
        "gemma2_9B_lora",
    ],
)
def test_steps_are_replayed_and_wait_for_the_card_only_every_eight_tokens_and_compile_no_more(
    job, notices, monkeypatch
):
    # The allocator's cache is released once in a call, and each free is a wait.
    monkeypatch.setattr("memtune.runtime.graphs.release_cached", lambda _: None)
    with engine_for(*job.split()) as engine:
        generate(engine, 5, 2)
        with torch.compiler.set_stance("fail_on_recompile"):
            generate(engine, 13, 2)
            short, long = (work_of(generate, engine, 13, tokens) for tokens in (8, 32))
        generate(engine, 1, 2)
        assert long is None or (long.replays, long.syncs - short.syncs) == (31, 3)
        assert why_uncompiled(engine.device) is None or not compiles_here()
    assert not cannot_capture(notices)


@pytest.mark.null_gpu
def test_a_bridged_model_is_replayed_too(tmp_path, monkeypatch):
    monkeypatch.setattr("memtune.models.bridge.verification.verify", lambda *_: None)  # it has no values to go by
    with engine_for("smollm2_135M_lora", f"model.source={make_model(tmp_path, 'granite')}") as engine:
        assert work_of(generate, engine, 3, 16).replays == 15


@pytest.mark.null_gpu
@pytest.mark.parametrize("cause", ["the driver", "a wait"])
def test_where_a_capture_fails_the_same_step_runs_without_it_and_training_goes_on(cause, monkeypatch, notices):
    with engine_for("llama3_2_1B_qlora", "lora.dropout=0.1", "compile=false") as engine:
        generate(engine, 4, 16)
        replayed = work_of(generate, engine, 4, 16)
        if cause == "the driver":
            monkeypatch.setenv("NULLGPU_NO_GRAPHS", "1")
        else:
            engine.model.decoder.model.norm.register_forward_hook(lambda _, __, x: x + x[0, 0].item())
        uncaptured = work_of(generate, engine, 4, 16)
        assert cannot_capture(notices) and uncaptured.replays == 0 and uncaptured.flops == replayed.flops
        engine.model.decoder.model.norm._forward_hooks.clear()
        engine.train_step(next(iter(Data(engine.config))).batches, CrossEntropy(engine.config))


@pytest.mark.null_gpu
def test_the_clock_charges_a_replay_as_it_does_the_same_kernels_and_attention_for_the_keys_that_exist():
    from tests.null_gpu.kernel_clock import every_kernel

    def spent_on(prompt_tokens, tokens):
        with every_kernel() as spent:
            engine.generate([[5 + row] * prompt_tokens for row in range(32)], tokens, stop_ids=[])
        return spent

    with engine_for("llama3_8B_qlora", "compile=false") as engine:
        spent_on(9, 2)
        replayed = spent_on(200, 24)
        with fast_kernels.using(Kernel.CUDA_GRAPH, False):
            assert dict(replayed) == pytest.approx(dict(spent_on(200, 24)), rel=0.02)
        keys = 16 * 32 * 1020 * 4 * 4096  # of 16 steps, 32 answers and 4 blocks
        attention = spent_on(1000, 24)["attention"] - spent_on(1000, 8)["attention"]
        assert attention == pytest.approx(keys / 920e9, rel=0.05)


@pytest.mark.null_gpu
@pytest.mark.parametrize(
    ("kernel", "answers", "name"),
    [
        (Kernel.CACHED_ATTENTION, 4, "_cached_attention_kernel"),
        (Kernel.NF4_MATMUL, 4, "gemm_4bit"),
        (Kernel.BATCHED_NF4_MATMUL, 16, "_nf4_matmul_kernel"),
    ],
)
def test_decoding_takes_the_twin_of_a_wrong_kernel_and_is_still_replayed(kernel, answers, name, distrusting):
    from tests.null_gpu.kernel_clock import every_kernel

    def launches_it():
        with engine_for("llama3_2_1B_qlora", "compile=false", blocks=1) as engine, every_kernel(names=(names := set())):
            assert work_of(generate, engine, answers, 8).replays == 7
        return any(name in launched for launched in names)

    assert launches_it()
    distrusting(kernel)
    assert not launches_it() and fast_kernels.replaced == {kernel}


@pytest.mark.null_gpu
def test_a_card_whose_replay_is_wrong_launches_each_kernel(distrusting):
    distrusting(Kernel.CUDA_GRAPH)
    with engine_for("llama3_2_1B_qlora", "compile=false", blocks=1) as engine:
        assert work_of(generate, engine, 4, 8).replays == 0


@pytest.mark.null_gpu
def test_a_capture_has_room_though_training_has_left_the_card_full_of_cached_memory(monkeypatch):
    monkeypatch.setenv("NULLGPU_GIB", "8")
    with engine_for("llama3_2_1B_qlora", "compile=false") as engine:
        torch.empty(torch.cuda.mem_get_info()[0] - 40 * MiB, dtype=torch.uint8, device="cuda")
        assert work_of(generate, engine, 64, 8).replays == 7


def test_answers_wait_for_the_room_that_the_budget_leaves():
    """All at once, the keys alone would take 2.2 GiB."""
    with engine_for("llama3_8B_qlora", "memory_budget=5GiB", "compile=false") as engine:
        torch.cuda.reset_peak_memory_stats()
        assert len(engine.generate(prompts(128, 0, 1000), 2, stop_ids=[])) == 128
        assert 3.2 * GiB < torch.cuda.max_memory_allocated() < 3.6 * GiB
        assert torch.cuda.max_memory_reserved() < 4 * GiB


@pytest.mark.null_gpu
def test_streamed_blocks_stay_on_the_card_as_far_as_they_fit():
    def bytes_for_a_token(budget):
        with engine_for("llama3_8B_offload", f"memory_budget={budget}", "compile=false", blocks=8) as engine:
            short, long = (work_of(generate, engine, 4, tokens).bytes_to_card for tokens in (8, 16))
            assert engine.loaded.weights.present == engine.loaded.weights.resident
        return (long - short) / 8

    assert bytes_for_a_token("24GiB") < MiB and GiB < bytes_for_a_token("6GiB") < 2.6 * GiB  # of 5.2 GiB


@pytest.mark.null_gpu
def test_sharded_weights_are_gathered_once_for_a_call(monkeypatch):
    from tests.null_gpu.kernel_clock import every_kernel

    with first_of_ranks(2), engine_for("llama3_8B_full_distributed", "compile=false") as engine:
        at_rest, weights = torch.cuda.memory_allocated(), sum(unit.nbytes for unit in engine.loaded.units.all)
        with every_kernel() as spent:
            assert work_of(generate, engine, 4, 16).replays == 15
        assert spent["collectives, beside the kernels"] == pytest.approx(weights / 2 / 25e9, rel=0.01)
        assert torch.cuda.memory_allocated() < at_rest + 100 * MiB
        engine.train_step(next(iter(Data(engine.config))).batches, CrossEntropy(engine.config))


def test_the_cache_is_given_back_and_memory_is_flat_over_many_calls():
    with engine_for("smollm2_135M_lora", "compile=false", blocks=2) as engine:
        readings = []
        gc.disable()  # nothing may wait for the collector
        try:
            for count in [9, 3, 20] * 8:
                generate(engine, count, 9)
                readings.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        finally:
            gc.enable()
        assert len({allocated for allocated, _ in readings}) == 1 and readings[-1] == readings[5]


@pytest.mark.parametrize(
    "job",
    [
        "grpo.generations=64 grpo.max_new_tokens=16 share_prefixes=false dataset.max_seq_len=16",
        "grpo.max_new_tokens=128 dataset.max_seq_len=512 gradient_accumulation_steps=32 grpo.answers_at_once=256",
        "grpo.max_new_tokens=16 offload_weights=host",
    ],
)
def test_generation_is_in_the_plan(job):
    assert_plan_holds(method_step("llama3_8B_grpo", "model.overrides.num_hidden_layers=4", *job.split()))
    assert torch.cuda.memory_allocated() < 100 * MiB or not null_gpu.is_loaded()
