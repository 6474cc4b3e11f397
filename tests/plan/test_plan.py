import json
import re
import subprocess
import sys

import pytest

from memtune import Model, load_config
from memtune.config import catalog
from memtune.config.sizes import GiB, MiB
from memtune.metrics.log import read_metrics
from memtune.plan.estimate import Planner
from memtune.runtime.device import parse_device


@pytest.fixture
def plan(command):
    def run(config, *arguments):
        status, out, err = command("plan", "--config", config, "--json", "device=cuda", *arguments)
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize(
    ("config", "most"), [("llama3_8B_lowmem", 18.9), ("llama3_8B_qlora", 7.4), ("llama3_8B_offload", 6)]
)
def test_predictions_for_8b_at_2_x_2048_tokens_are_under_their_targets(plan, config, most):
    answer = plan(config)
    assert sum(answer["breakdown"].values()) == answer["peak_memory_bytes"] < most * GiB


@pytest.mark.parametrize(
    "optimizer",
    [
        "bitsandbytes.optim.PagedAdamW8bit",
        "torchao.optim.CPUOffloadOptimizer",
        "torchao.optim.AdamW4bit",
        "torch.optim.AdamW",
        "torch.optim.Adafactor",
    ],
)
def test_lowmem_fits_24_gb_with_another_optimizer_and_its_state_is_counted_on_the_host(plan, optimizer):
    answer = plan("llama3_8B_lowmem", f"optimizer={optimizer}")
    assert answer["peak_memory_bytes"] * 1.05 + GiB < 23.5 * GiB
    assert answer["host_memory_bytes"] > 8e9 or "Adafactor" in optimizer


@pytest.mark.parametrize("name", catalog.configs())
def test_each_config_states_the_cards_and_the_host_memory_that_the_planner_finds(name):
    stated = re.search(
        r"(?:(\d+) x )?(\d+) GB cards?, (\d+) GB host", catalog.configs()[name].read_text().splitlines()[0]
    )
    cards, card, host = (int(figure or 1) for figure in stated.groups())
    config, device = load_config(name), parse_device("cuda")
    estimate = Planner(Model(config, shape_only=True), device, cards).estimate(config)
    assert estimate.device_needs(device) <= card * GiB and estimate.host * cards <= host * GiB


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
        assert plan("llama3_8B_full", *answer["overrides"])["peak_memory_bytes"] == answer["peak_memory_bytes"]
        peaks.append(answer["peak_memory_bytes"])
    assert peaks == sorted(peaks, reverse=True)
    assert plan("llama3_8B_full", "--budget", "24GiB", "--host-budget", "12GiB")["disk_bytes"] > 0


def test_when_nothing_exact_fits_it_says_what_would(plan):
    answer = plan("llama3_8B_full", "--budget", "12GiB", "offload_weights=none")
    assert not answer["fits"] and [text.partition(":")[0] for text in answer["alternatives"]] == [
        "other savers, with the same result",
        "QLoRA",
    ]


def test_more_devices_take_less_each(plan):
    one, eight = (plan("llama3_70B_full", "--devices", count)["peak_memory_bytes"] for count in (1, 8))
    assert one / 8 < eight < one / 5


@pytest.mark.parametrize(
    "savers",
    [[], ["optimizer_in_bwd=true", "offload_weights=disk", "offload_optimizer=disk"]],
    ids=["plain", "streamed"],
)
def test_the_prediction_for_a_cpu_is_the_resident_peak_of_a_real_process(plan, tmp_path, savers):
    job = [
        "model.random_weights=true",
        "dataset.source=synthetic",
        "dataset.max_seq_len=128",
        "max_steps=2",
        "device=cpu",
    ]
    job += ["dtype=fp32", "compile=false", f"output_dir={tmp_path}", *savers]
    subprocess.run(
        [sys.executable, "-m", "memtune", "run", "full_finetune_single_device", "--config", "smollm2_135M_full", *job],
        check=True,
    )
    measured = read_metrics(tmp_path)[-1]["peak_memory_bytes"]
    assert plan("smollm2_135M_full", *job)["peak_memory_bytes"] == pytest.approx(measured, rel=0.05, abs=150 * MiB)
