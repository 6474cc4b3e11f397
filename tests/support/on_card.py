"""Checks that need the second device. Each is run in a process of its own, by `processes.on_second_device`."""

import collections
import dataclasses
import gc
import random
import re
from pathlib import Path

import pytest
import torch

import memtune
from memtune import CrossEntropy, Data, Engine, Model
from memtune.errors import NonFiniteError
from memtune.models.native import rope
from memtune.optim import layout, rounding
from memtune.plan.estimate import Planner
from tests.support.bad_gradients import assert_all_finite, spoilt_at_step, spoilt_loss
from tests.support.second_device import CARD, LateCopyStream, Meter, OnCard
from tests.support.training import LORA, SGD, assert_matches, distance, draw_job, draw_savers, plain_loop, recipe


def train(bench, *overrides):
    with OnCard():
        config = bench.train("device=card", *overrides)
    assert not any(transfer.uses_device for transfer in LateCopyStream.last.queue), "a copy outlived the run"
    return config


def same_result_as_the_cpu(bench):
    with OnCard(), pytest.raises(RuntimeError, match="mixes"):
        torch.ones(2, device=CARD) + torch.ones(2)
    assert_matches(train(bench, *SGD))
    for job in (["optimizer=memtune.optim.AdamW8bit"], [*LORA, "lora.quantize_base=true", *SGD]):
        offloaded = [*job, "offload_optimizer=host", "offload_weights=host", "save_every_n_steps=2"]
        first = train(bench, *offloaded, "max_steps=2")
        resumed = train(bench, *offloaded, f"output_dir={first.output_dir}", "resume_from_checkpoint=true")
        assert distance(resumed, bench.train(*job)) < 5e-3  # a last-bit difference can flip an 8-bit code


def a_recompute_reseeds_the_devices_own_generator(bench):
    seeds = []
    torch.get_device_module("card").manual_seed = seeds.append
    train(bench, *LORA, "lora.dropout=0.1", "enable_activation_checkpointing=true", "max_steps=1")
    assert list(collections.Counter(seeds).values()).count(2) == 3  # the blocks, each with one seed for both passes


def mixes_of_savers_match_the_plain_loop(bench):
    layout.BUCKET_ELEMENTS = 8192  # so that tiny tensors are stepped in slices, and units in several buckets
    for seed in range(12):
        draw = random.Random(seed)
        overrides = [*draw_job(draw, bench), *draw_savers(draw), "max_steps=3"]
        print(overrides)
        assert_matches(train(bench, *overrides))


def every_wait_is_needed(bench):
    layout.BUCKET_ELEMENTS = 8192
    job = [*SGD, "max_steps=2", "optimizer_in_bwd=true"]
    mixes = [["offload_weights=host"], ["offload_optimizer=disk"], ["optimizer_step_on=host"]]
    oracle, needed_by = plain_loop(bench.config(*job)), {}
    for mix in mixes:
        LateCopyStream.sites.clear()
        assert_matches(train(bench, *job, *mix), oracle)
        needed_by = dict.fromkeys(LateCopyStream.sites, mix) | needed_by
    assert needed_by.keys() == _waits()
    for LateCopyStream.removed, mix in needed_by.items():
        print(LateCopyStream.removed)
        with pytest.raises((AssertionError, memtune.errors.RunFailed)):
            assert_matches(train(bench, *job, *mix), oracle)


def _waits():
    """Every line of the engine that waits for a transfer."""
    return {
        f"{path.name}:{number}"
        for path in (Path(memtune.__file__).parent / "engine").glob("*.py")
        if path.name != "replicas.py"  # which waits for a collective
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(r"\.(wait|synchronize)\(\)", line)
    }


def _steps(config, count=2):
    """The second step's peak on the card, and its count of waits for a value."""
    rounding._noise_tables.cache_clear()
    rope._on_device.cache_clear()
    gc.collect()
    assert Meter.live == 0
    Meter.host = 0
    with OnCard():
        engine, loss = Engine(Model(config), config), CrossEntropy(config)
        for step, _ in zip(Data(config), range(count), strict=False):
            Meter.peak, Meter.reads = Meter.live, 0
            engine.train_step(step.batches, loss)
        engine.close()
    return Meter.peak, Meter.reads


def a_step_reads_back_once(bench):
    busy = ["gradient_accumulation_steps=2", "device=card", "dtype=bf16", "optimizer=memtune.optim.AdamW8bit"]
    for savers in (
        [],
        ["clip_grad_norm=1"],
        ["optimizer_in_bwd=true", "offload_weights=host"],
        ["optimizer_in_bwd=true", "clip_grad_norm=1"],
    ):
        assert _steps(bench.config(*busy, *savers))[1] == 1, savers


def a_bad_gradient_is_screened_on_the_device_and_reported_at_the_next_wait(bench):
    for job in ([*SGD], ["optimizer=memtune.optim.AdamW8bit", "offload_optimizer=host"]):
        for step in (2, 4):  # the last is found before the export
            config = bench.config(*job, "device=card", "optimizer_in_bwd=true")
            with (
                OnCard(),
                spoilt_at_step(step),
                pytest.raises(memtune.errors.RunFailed, match=f"at step {step}.*no checkpoint"),
            ):
                recipe()(config)
            assert not list(Path(config.output_dir).rglob("*.safetensors"))
        with OnCard():
            engine, (first, *_) = Engine(Model(config), config), Data(config)
            engine.train_step(first.batches, CrossEntropy(config))
            with pytest.raises(NonFiniteError, match="at step 2"):
                engine.train_step(first.batches, spoilt_loss(CrossEntropy(config)))
                engine.check_last_step()
            assert_all_finite(engine)


def the_planner_agrees_with_counted_bytes(bench):
    shape = "{hidden_size: 256, intermediate_size: 896, num_hidden_layers: 8, vocab_size: 8192, head_dim: 64, mlp_bias: false}"
    job = [f"model.overrides={shape}", "model.random_weights=true", "dataset.source=synthetic", "device=card"]
    job += ["dataset.max_seq_len=64", "batch_size=8", "loss.chunk_tokens=128", "optimizer=torch.optim.AdamW"]
    lowmem = ["optimizer_in_bwd=true", "enable_activation_checkpointing=true"]
    failures = []
    for savers in (
        [],
        ["checkpoint_blocks=4", "gradient_accumulation_steps=2", "model.overrides.tie_word_embeddings=true"],
        [*lowmem, "optimizer=memtune.optim.AdamW8bit", "offload_optimizer=host"],
        [*lowmem, "gradient_accumulation_steps=2", "clip_grad_norm=1"],
        [*lowmem, "offload_weights=host", "optimizer_step_on=host", "enable_activation_offloading=true"],
        [*LORA, "mlp_tile_tokens=128"],
        [*LORA, "lora.quantize_base=true", "dtype=bf16", "batch_size=2"],
    ):
        config = bench.config(*job, *savers)
        estimate = Planner(Model(config), CARD).estimate(config)
        peak, host = _steps(config)[0], Meter.host
        # State that steps on the host is in plain tensors there, and not in the link's buffers.
        predicted_host = (
            sum(estimate.offloaded.values())
            - estimate.offloaded.get("optimizer_state", 0) * estimate.savers.step_on_host
        )
        print(
            savers,
            peak >> 10,
            estimate.device.total >> 10,
            host >> 10,
            predicted_host >> 10,
            {k: v >> 10 for k, v in dataclasses.asdict(estimate.device).items()},
        )
        if estimate.device.total != pytest.approx(peak, rel=0.05) or predicted_host != pytest.approx(host, rel=0.05):
            failures.append(savers)
    assert not failures
