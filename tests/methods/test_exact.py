"""Each method against its plain loop."""

import dataclasses
import json
import random
from pathlib import Path

import pytest
import torch

from memtune import load_config
from memtune.methods.preference import reference
from tests.support import on_ranks as checks
from tests.support.methods import NAMES, oracle
from tests.support.processes import on_ranks
from tests.support.training import LORA, assert_matches, draw_savers, exported, metrics

JOB = [
    "optimizer=torch.optim.SGD",
    "optimizer.lr=0.01",
    "optimizer.momentum=0.9",
    "max_steps=3",
    "dataset.packed=false",
]
ADAPTERS = [*LORA, "optimizer.lr=0.03"]  # or A would move by no more than its rounding
RESUME = "resume_from_checkpoint=true"


def assert_matches_oracle(config):
    assert_matches(config, oracle(config), tolerance=2e-3, loss_tolerance=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("adapters", [[], ADAPTERS], ids=["full", "lora"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.breadth(
    keep="dpo-|kto-lora|forward_kl-lora|single_label-full|regression-lora|reward-lora|dapo-lora|on_policy-lora"
)
def test_a_method_matches_its_plain_loop_under_drawn_savers_with_accumulation(bench, jobs, name, adapters, device):
    savers = draw_savers(random.Random(f"{name}{adapters}"))
    cut = random.Random(name).choice(
        [["batch_size=2", "gradient_accumulation_steps=2"], ["gradient_accumulation_steps=3"]]
    )
    assert_matches_oracle(bench.train(*jobs[name], *JOB, *adapters, *savers, *cut, f"device={device}"))


@pytest.mark.slow
@pytest.mark.breadth
@pytest.mark.parametrize("layout", ["shard", "replicate"])
def test_every_method_matches_its_plain_loop_on_two_ranks(bench, jobs, layout):
    """Of 19 rows, the second step leaves a rank with none."""
    every = [
        [*jobs[name], *JOB, "batch_size=3", "gradient_accumulation_steps=3", *(ADAPTERS if number % 2 else []),
         *draw_savers(random.Random(name), places=("none", "host")), f"data_parallel={layout}"]
        for number, name in enumerate(NAMES)
    ]  # fmt: skip
    on_ranks(2, checks.each_job, bench.from_the_start(), every)
    for number in range(len(NAMES)):
        assert_matches_oracle(
            dataclasses.replace(load_config(bench.folder / f"run-{number + 1}/config.yaml"), batch_size=6)
        )


@pytest.mark.parametrize("name", ["dpo", "kto", "forward_kl", "single_label"])
def test_packed_and_regrouped_rows_match_too(bench, jobs, name):
    job = [
        *jobs[name],
        *JOB,
        "dataset.packed=true",
        "dataset.max_seq_len=200",
        "gradient_accumulation_steps=2",
        "max_steps=2",
    ]
    assert_matches_oracle(bench.train(*job))


def test_later_iterations_on_the_same_answers_are_clipped(bench, jobs):
    config = bench.train(
        *jobs["grpo"], *JOB, "grpo.iterations=2", "grpo.epsilon=0.02", "grpo.epsilon_high=0.05", "batch_size=3"
    )
    assert all(0 < line["clipped"] < 1 for line in metrics(config))
    assert_matches_oracle(config)


@pytest.mark.parametrize("name", ["dpo", "grpo"])
@pytest.mark.breadth
def test_the_reference_of_a_continued_adapter_is_that_adapter_as_it_was(bench, jobs, name):
    model = [setting for setting in jobs[name] if setting.startswith("model.")]
    first = bench.train(*model, *LORA, "optimizer.lr=0.02").output_dir
    assert_matches_oracle(bench.train(*jobs[name], *JOB, *LORA, f"lora.init_from={first}/adapter", "batch_size=2"))


def test_another_model_can_be_the_reference(bench, jobs):
    assert_matches_oracle(bench.train(*jobs["dpo"], *JOB, f"preference.reference={bench.assets}/tied"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "kto", "jsd", "single_label", "grpo", "on_policy"])
@pytest.mark.breadth(keep="dpo|grpo")
def test_a_resumed_run_ends_with_the_same_bits_and_keeps_its_starting_reference(bench, jobs, name):
    """It is made longer, so preference training lacks references for the new steps."""
    job = [
        *jobs[name],
        "dataset.packed=false",
        "batch_size=2",
        "validation.share=0.2",
        "validation.every_n_steps=2",
        "dtype=bf16",
    ]
    job += ["save_every_n_steps=2", *(["grpo.iterations=2"] if name == "grpo" else [])]
    bench.from_the_start().train(*job, "max_steps=2")
    resumed, unbroken = bench.train(*job, RESUME), bench.train(*job)
    assert all(torch.equal(tensor, exported(unbroken)[key]) for key, tensor in exported(resumed).items())
    for line, expected in zip(metrics(resumed), metrics(unbroken), strict=True):
        assert all(line[key] == expected[key] for key in expected if key == "loss" or key.startswith("val_"))


def test_dpo_starts_at_log_2_and_a_resume_reads_its_references_from_the_runs_folder(bench, jobs, command, monkeypatch):
    job = [
        *jobs["dpo"],
        "preference.sft_weight=0",
        "validation.share=0.2",
        "validation.at_start=true",
        "save_every_n_steps=2",
    ]
    config = bench.from_the_start().train(*job)
    start, first, *_, last = metrics(config)
    assert (start["val_loss"], first["loss"], first["accuracy"], first["margin"]) == pytest.approx(
        (0.6931, 0.6931, 0.5, 0), abs=1e-4
    )
    figures = json.loads(command("eval", config.output_dir, "--json", "--against-base")[1])
    assert (figures["loss"], figures["accuracy"], figures["base"]["loss"]) == pytest.approx(
        (last["val_loss"], last["val_accuracy"], 0.6931), abs=1e-4
    )
    for name in ("model", "checkpoints/step-4"):
        Path(config.output_dir, name).rename(bench.folder / Path(name).name)
    monkeypatch.setattr(reference.Reference, "_find_all", None)
    assert metrics(bench.train(*job, RESUME))[-1]["val_loss"] == last["val_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "forward_kl", "reward", "grpo", "on_policy"])
@pytest.mark.breadth(keep="dpo")
def test_a_method_trains_with_qlora_and_its_result_is_planned_previewed_evaluated_and_exported(
    bench, jobs, command, name
):
    job = [
        *jobs[name],
        *LORA,
        "lora.quantize_base=true",
        "max_steps=2",
        "validation.share=0.2",
        "optimizer=memtune.optim.AdamW8bit",
    ]
    if name in ("forward_kl", "on_policy"):
        job += ["distillation.quantize_teacher=true", "distillation.offload_teacher=disk"]
    for checking in ("validate", "preview", "plan"):
        assert command(checking, *bench.arguments(*job))[0] == 0
    config = bench.train(*job, "memory_budget=8GiB")
    key = "reward" if name == "grpo" else "loss"
    figures = json.loads(command("eval", config.output_dir, "--json")[1])
    assert figures[key] == pytest.approx(metrics(config)[-1][f"val_{key}"], abs=1e-4)
    assert command("export", config.output_dir, "--to", bench.folder / "merged")[0] == 0
    assert command("report", config.output_dir)[0] == 0
