import json
import re
import subprocess
import sys

import pytest

import memtune
from memtune import Model, load_config
from memtune.config import catalog
from memtune.config.sizes import GiB, MiB
from memtune.data.batching.mixing import source_settings
from memtune.plan import search
from memtune.plan.estimate import Planner
from memtune.reporting.log import read_metrics
from memtune.runtime.device import has_native_bf16, parse_device


@pytest.fixture
def plan(command):
    def run(config, *arguments):
        status, out, err = command("plan", "--config", config, "--json", "device=cuda", *arguments)
        assert status == 0, err
        return json.loads(out)

    return run


BLOCK, TABLE = 218_112_000, 128_256 * 4096  # Llama 3.1 8B's parameters; it has 32 blocks and two tables


@pytest.mark.parametrize(
    ("config", "weight_bytes", "measured", "most"),
    # `measured` is the allocator's peak on the null GPU, from benchmarks/gpu_speed.py.
    [
        ("llama3_8B_lowmem", 2 * (32 * BLOCK + 2 * TABLE), 18.39, 18.8),
        ("llama3_8B_qlora", 0.516 * 32 * BLOCK + 2 * 2 * TABLE + 4 * 20_971_520, 6.49, 7.4),  # with rank 8 adapters
        ("llama3_8B_offload", 2 * (2 * BLOCK + TABLE), 3.64, 4.5),  # two blocks, and the head on its way back
    ],
)
def test_predictions_for_8b_at_2_x_2048_tokens_are_between_the_real_peak_and_their_targets(
    plan, config, weight_bytes, measured, most
):
    answer = plan(config)
    assert answer["breakdown"]["weights"] == pytest.approx(weight_bytes, rel=0.002)
    assert measured * GiB <= answer["peak_memory_bytes"] <= most * GiB


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param("bitsandbytes.optim.PagedAdamW8bit", marks=pytest.mark.needs("bitsandbytes")),
        "torchao.optim.CPUOffloadOptimizer",
        pytest.param("torchao.optim.AdamW4bit", marks=pytest.mark.needs("torchao")),
        "torch.optim.AdamW",
        "torch.optim.Adafactor",
    ],
)
def test_lowmem_fits_24_gb_with_another_optimizer_and_its_state_is_counted_on_the_host(plan, optimizer):
    answer = plan("llama3_8B_lowmem", f"optimizer={optimizer}")
    assert answer["peak_memory_bytes"] * 1.05 + GiB < 23.5 * GiB
    assert answer["host_memory_bytes"] > 8e9 or "Adafactor" in optimizer


@pytest.mark.slow
@pytest.mark.parametrize("name", catalog.configs())
@pytest.mark.breadth(keep="^llama3_8B_(lowmem|offload|qlora|dpo|distillation|grpo|reward)$")
def test_each_config_is_valid_with_no_download_and_states_the_memory_that_the_planner_finds(name, monkeypatch):
    monkeypatch.delattr("memtune.hub.download._download")
    stated = re.search(
        r"(?:(\d+) x )?(\d+) GB cards?, (\d+) GB host", catalog.configs()[name].read_text().splitlines()[0]
    )
    cards, card, host = (int(figure or 1) for figure in stated.groups())
    config, device = load_config(name), parse_device("cuda")
    assert source_settings(config.dataset)
    config.offload_weights = config.offload_weights or "none"  # any model would fit with its weights streamed
    config.offload_optimizer = config.offload_optimizer or (None if config.lora else "none")
    planner = Planner(Model(config, shape_only=True), device, cards)
    assert search.fits(planner, config, search.Budget(card * GiB, host * GiB, is_stated=False, may_divide=False))


@pytest.mark.slow
def test_a_budget_keeps_the_tokens_a_step_and_its_overrides_give_what_was_promised(plan):
    peaks = []
    for budget in (80, 40, 24, 8):
        answer = plan("llama3_8B_full", "--budget", f"{budget}GiB")
        assert (
            answer["fits"]
            and answer["peak_memory_bytes"] * 1.05 + GiB <= budget * GiB
            and answer["longest_sequence"] >= 2048
        )
        chosen = load_config("llama3_8B_full", answer["overrides"])
        assert (
            chosen.batch_size * chosen.gradient_accumulation_steps == 2
            and chosen.optimizer == load_config("llama3_8B_full").optimizer
        )
        assert (
            plan("llama3_8B_full", *answer["overrides"], "memory_budget=null")["peak_memory_bytes"]
            == answer["peak_memory_bytes"]
        )
        peaks.append(answer["peak_memory_bytes"])
    assert peaks == sorted(peaks, reverse=True)
    assert plan("llama3_8B_full", "--budget", "24GiB", "--host-budget", "12GiB")["disk_bytes"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "budget"), [("llama3_8B_lowmem", 24), ("llama3_8B_lora", 22), ("llama3_8B_qlora", 12)]
)
@pytest.mark.breadth
def test_a_budget_recomputes_no_block_that_it_has_room_to_keep(plan, config, budget):
    overrides = plan(config, "--budget", f"{budget}GiB")["overrides"]
    count = load_config(config, overrides).checkpoint_blocks
    assert 0 < count < 32
    one_fewer = plan(config, *overrides, f"checkpoint_blocks={count - 1}", "memory_budget=null")
    assert one_fewer["peak_memory_bytes"] * 1.05 + GiB > (budget - min(1, budget / 20)) * GiB
    assert plan(config, "--budget", "80GiB")["overrides"] == ["checkpoint_blocks=0"] * ("lowmem" in config)


@pytest.mark.slow
def test_when_nothing_exact_fits_it_says_what_would(plan):
    answer = plan("llama3_8B_full", "--budget", "12GiB", "offload_weights=none")
    assert not answer["fits"] and [text.partition(":")[0] for text in answer["alternatives"]] == [
        "other savers, with the same result",
        "QLoRA",
    ]


def test_more_devices_take_less_each(plan):
    one, eight = (plan("llama3_70B_full", "--devices", count)["peak_memory_bytes"] for count in (1, 8))
    assert one / 8 < eight < one / 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "savers",
    [[], ["optimizer_in_bwd=true", "offload_weights=disk", "offload_optimizer=disk"]],
    ids=["plain", "streamed"],
)
@pytest.mark.breadth
def test_the_prediction_for_a_cpu_is_the_resident_peak_of_a_real_process(plan, tmp_path, savers):
    job = [
        "model.random_weights=true",
        "dataset.source=synthetic",
        "dataset.max_seq_len=128",
        "model.overrides.num_hidden_layers=10",
        "max_steps=2",
        "device=cpu",
    ]
    job += ["dtype=fp32", "compile=false", f"output_dir={tmp_path}", *savers]
    subprocess.run(
        [sys.executable, "-m", "memtune", "run", "full_finetune_single_device", "--config", "smollm2_135M_full", *job],
        check=True,
    )
    measured = read_metrics(tmp_path)[-1]["peak_memory_bytes"]
    assert plan("smollm2_135M_full", *job)["peak_memory_bytes"] == pytest.approx(measured, rel=0.05, abs=100 * MiB)


@pytest.mark.slow
def test_a_stated_budget_leaves_room_and_keeps_as_many_blocks_on_the_card_as_fit(plan):
    answer = plan("llama3_8B_lowmem", "--budget", "16GiB")
    count = load_config("llama3_8B_lowmem", answer["overrides"]).resident_blocks
    assert count >= 19 and 12.5 * GiB < answer["peak_memory_bytes"] < 13.6 * GiB
    assert plan("llama3_8B_lowmem", "--budget", "24GiB")["peak_memory_bytes"] < 21 * GiB


@pytest.mark.slow
def test_a_large_slowdown_is_stated_beside_qlora(plan):
    slowdown, qlora = plan("qwen3_8B_lora", "--budget", "15GiB", "--host-budget", "6GiB")["slowdown"]
    assert "times as slow" in slowdown and "lora.quantize_base=true" in qlora
    assert not plan("qwen3_8B_lora", "--budget", "24GiB")["slowdown"]


@pytest.mark.slow
def test_streaming_is_costed_as_a_fetch_for_every_generated_token_of_what_cannot_stay(plan):
    def factor(config, budget):
        (line,) = plan(config, "--budget", budget)["slowdown"] or ["roughly 1 "]
        return float(re.search(r"roughly (\S+) ", line)[1])

    assert factor("llama3_8B_grpo", "6GiB") > 3 > 1.5 > factor("llama3_8B_qlora", "6GiB")
    assert factor("llama3_8B_grpo", "8GiB") < 1.5


@pytest.mark.skipif(not has_native_bf16(parse_device("cpu")), reason="emulating bf16 takes other memory")
def test_the_prediction_for_qlora_on_a_cpu_is_near_the_peaks_that_were_measured(plan):
    job = ["device=cpu", "dataset.source=synthetic", "dataset.max_seq_len=704", "batch_size=1"]
    for measured in (2.39, 2.49):  # by benchmarks/memory.py, in two runs
        assert plan("llama3_2_1B_qlora", *job)["peak_memory_bytes"] == pytest.approx(measured * GiB, rel=0.05)


def test_estimate_gives_what_the_command_prints(plan):
    assert memtune.estimate("llama3_8B_qlora", {"device": "cuda"}) == plan("llama3_8B_qlora")


def test_a_step_of_examples_is_planned_as_its_micro_batches(plan):
    by_examples = plan("llama3_8B_lowmem", "examples_per_step=64")
    assert (
        by_examples["host_memory_bytes"]
        == plan("llama3_8B_lowmem", "gradient_accumulation_steps=32")["host_memory_bytes"]
    )
