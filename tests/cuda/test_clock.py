"""The null GPU's clock charges each kind of kernel by its rule, and the planner's model of time agrees with it."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from memtune.quant import nf4
from memtune.quant.grouped import grouped_linear
from tests.cuda.steps import assert_plan_holds, first_of_ranks, last_step, timed_step, work_of

pytestmark = pytest.mark.null_gpu
FLOPS, FP32_FLOPS, MEMORY, LINK = 165e12, 83e12, 920e9, 25e9
SIDE = 4096


def on_card(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def seconds(function):
    from tests.null_gpu.kernel_clock import every_kernel

    function()
    torch.cuda.synchronize()
    with every_kernel():
        return work_of(function).seconds


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_traffic():
    x, wide, thin = on_card(SIDE, SIDE), on_card(SIDE, SIDE, dtype=torch.float32), on_card(SIDE, 8)
    compiled, one_pass = torch.compile(lambda x: (x.sin() + 1).cos()), x.nbytes / MEMORY
    for function, expected in (
        (lambda: x @ x, 2 * SIDE**3 / FLOPS),
        (lambda: wide @ wide, 2 * SIDE**3 / FP32_FLOPS),
        (lambda: x @ thin, one_pass),
        (lambda: x.addmm_(thin, thin.T), 2 * one_pass),
        (lambda: x.clone(), 2 * one_pass),
        (lambda: x.mul_(2), 2 * one_pass),
        (lambda: x.zero_(), one_pass),
        (lambda: compiled(x), 2 * one_pass),
        (lambda: thin.neg(), 2e-6),
    ):
        assert seconds(function) == pytest.approx(expected, rel=0.01)


def test_attention_dequantising_and_experts_are_charged():
    q, packed = on_card(2, 32, 2048, 128), on_card(nf4.packed_size(SIDE * SIDE), dtype=torch.uint8)
    attention = seconds(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert attention == pytest.approx(2 * q.numel() * 2048 / FLOPS)
    dequantising = seconds(lambda: nf4.dequantize(packed, (SIDE, SIDE), slice(0, SIDE), torch.bfloat16))
    assert dequantising == pytest.approx(2.56 * SIDE**2 / MEMORY, rel=0.12)
    x, experts, bounds = on_card(8 * SIDE, SIDE), on_card(8, SIDE, SIDE), on_card(9, dtype=torch.int32)
    assert seconds(lambda: grouped_linear(x, experts, bounds, SIDE)) == pytest.approx(16 * SIDE**3 / FLOPS, rel=0.01)


def test_a_collective_takes_time_on_the_link_beside_the_kernels():
    x, y = on_card(SIDE, SIDE), on_card(SIDE, SIDE)

    def overlapped():
        work = dist.all_reduce(x, async_op=True)
        y @ y
        work.wait()

    with first_of_ranks(4):
        alone = 2 * 0.75 * x.nbytes / LINK
        assert seconds(overlapped) == pytest.approx(alone)
        assert seconds(lambda: (dist.all_reduce(x), y @ y)) == pytest.approx(alone + 2 * SIDE**3 / FLOPS)


def test_paged_state_crosses_the_link_when_the_card_has_no_room_for_it(monkeypatch):
    job = "llama3_8B_lowmem", "optimizer=bitsandbytes.optim.PagedAdamW8bit"
    assert not timed_step(*job, blocks=1)[1]["paging"]
    monkeypatch.setenv("NULLGPU_GIB", "6")
    assert 0 < timed_step(*job, blocks=1)[1]["paging"] < 2 * 2 * 1.27e9 / LINK


@pytest.mark.parametrize(
    ("cards", "job"),
    [
        (1, "llama3_8B_lowmem"),
        (1, "llama3_8B_offload"),
        (1, "llama3_8B_lora offload_weights=host"),
        (1, "llama3_8B_lora matmul_dtype=fp8"),
        (1, "llama3_8B_lora matmul_dtype=fp8 compile=false"),
        (1, "llama3_8B_qlora checkpoint_blocks=8 keep_attention=true"),
        (2, "llama3_8B_lora data_parallel=replicate"),
        (2, "llama3_8B_full_distributed"),
    ],
)
def test_the_plan_is_within_15_percent_of_the_clock(cards, job):
    with first_of_ranks(cards) if cards > 1 else contextlib.nullcontext():
        taken, _, predicted = timed_step(*job.split(), blocks=16)
    assert predicted == pytest.approx(taken, rel=0.15)


def test_the_tables_state_is_copied_beside_the_kernels_and_within_the_plan():
    taken, spent, _ = timed_step("llama3_8B_lowmem", blocks=32)
    assert taken == pytest.approx(sum(spent.values()), rel=0.005)
    assert_plan_holds(last_step("llama3_8B_lowmem", blocks=32))


def test_kept_attention_is_not_computed_again():
    plain, kept = (timed_step("llama3_8B_lora", f"keep_attention={keeps}")[1] for keeps in (False, True))
    assert kept["attention"] == pytest.approx(plain["attention"] * 7 / 9)


def test_the_benchmark_prints_a_line_for_each_job():
    small = "llama3_2_1B_lora model.overrides.num_hidden_layers=1 compile=false"
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_speed",
        "--gpu",
        "t4",
        "--json",
        f"train {small}",
        f"decode:2 {small}",
    ]
    lines = [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]
    assert [line["job"].split()[0] for line in lines] == ["train", "decode:2"]
    for line in lines:
        assert min(line["tokens_per_second"], line["peak_gib"], line["ms"]["matmuls"]) > 0
    # The host's time for a token is the difference of two timings, which a busy machine can bring down to nothing.
    assert lines[0]["host_ms"] > 0 and lines[1]["host_ms"] >= 0
