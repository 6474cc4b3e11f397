"""Experts, the delta net, sinks and Gemma 4, at their real widths and 2 x 2,048 tokens."""

import os
import subprocess
import sys

import pytest
import torch

from memtune.quant.formats import MXFP4
from memtune.quant.grouped import grouped_linear
from memtune.runtime.compiler import why_uncompiled
from memtune.runtime.fast_kernels import Kernel, using
from tests import null_gpu
from tests.cuda.steps import QWEN4, assert_plan_holds, compiles_here, last_step, work_of

LAYER_TYPES = ",".join(["sliding_attention", "full_attention"] * 2)
GEMMA4 = f"model.overrides.num_kv_shared_layers=2 model.overrides.layer_types=[{LAYER_TYPES}]"


@pytest.mark.parametrize(
    ("job", "blocks"),
    [
        ("qwen3_30B_A3B_qlora", 2),
        ("qwen3_30B_A3B_qlora_offload model.overrides.output_router_logits=true", 3),
        ("qwen3_30B_A3B_qlora lora=null optimizer=memtune.optim.AdamW8bit", 2),
        ("gpt_oss_20B_qlora", 2),
        ("qwen3_5_9B_qlora", 4),
        (f"gemma4_E4B_qlora {GEMMA4}", 4),
    ],
)
def test_each_keeps_to_its_plan_and_syncs_once(job, blocks):
    with using(Kernel.DELTA_RULE, False):
        step = last_step(*job.split(), blocks=blocks)
    assert_plan_holds(step)
    assert step.work is None or step.work.syncs == 1
    assert not compiles_here() or why_uncompiled(torch.device("cuda")) is None


def grouped_results(device, dtype, width):
    """With empty runs, runs longer than a tile, and sizes that are no multiple of one."""
    generator = torch.Generator().manual_seed(0)
    x, matrices = (
        torch.randn(size, generator=generator).to(device, dtype).requires_grad_()
        for size in ((210, 72), (5, width, 72))
    )
    bounds = torch.tensor([0, 0, 130, 131, 131, 210], dtype=torch.int32).to(device)

    def run():
        out = grouped_linear(x, matrices, bounds, width)
        return out, *torch.autograd.grad(out, (x, matrices), out.detach())

    return run


@pytest.mark.every_card
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [8, 136])
def test_a_grouped_matmul_is_one_launch_in_each_direction_and_reads_nothing_back(dtype, width):
    run = grouped_results("cuda", dtype, width)
    if not null_gpu.is_loaded():
        expected = grouped_results("cpu", dtype, width)()
        torch.testing.assert_close(run(), expected, check_device=False, atol=0.1, rtol=0.02)
    elif compiles_here():
        run()
        work = work_of(run)
        assert (work.launches, work.syncs) == (3, 0)
    else:
        assert work_of(run).syncs == 3


def check_kernels_in_the_interpreter():
    from memtune.quant import grouped, grouped_kernels

    for width in (8, 136):
        run = grouped_results("cpu", torch.float32, width)
        expected = run()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(grouped, "_kernels", lambda device: grouped_kernels)
            torch.testing.assert_close(run(), expected, atol=1e-3, rtol=1e-4)
            patch.setattr(grouped, "decoded_tiles", lambda stored, *_: [(0, stored[:2]), (2, stored[2:])])
            torch.testing.assert_close(run(), expected, atol=1e-3, rtol=1e-4)


def test_the_grouped_kernels_compute_the_right_values_in_tritons_interpreter():
    code = "from tests.cuda.test_families import check_kernels_in_the_interpreter as check; check()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_throwaway_model_has_its_mxfp4_experts_ready_so_that_the_host_does_not_quantise_them(monkeypatch):
    monkeypatch.setattr(type(MXFP4), "encode", lambda *_: pytest.fail("An expert was quantised."))
    assert_plan_holds(last_step("gpt_oss_20B_qlora", blocks=2))


def test_tables_on_the_host_leave_the_card_and_add_no_sync():
    kept, left = (
        last_step("gemma4_E4B_qlora", *GEMMA4.split(), f"offload_tables={is_on}") for is_on in ("false", "true")
    )
    assert_plan_holds(left)
    assert kept.peak - left.peak > 0.49 * 2**30 and (left.work is None or left.work.syncs == 1)


@pytest.mark.parametrize(
    ("job", "syncs"),
    [
        (f"qwen3_5_35B_A3B_qlora model.source={QWEN4} offload_tables=true", 1),
        # Given packed positions, `transformers` reads back whether there are several examples.
        ("glm4_7_flash_qlora", 2),
        ("granite4_350M_lora model.overrides.layer_types=[attention,mamba,attention,mamba]", 2),
    ],
    ids=["qwen4", "latent attention", "mamba in packed blocks"],
)
def test_bridged_families_keep_to_their_plans(job, syncs):
    with using(Kernel.DELTA_RULE, False):
        step = last_step(*job.split())
    assert_plan_holds(step)
    assert step.work is None or step.work.syncs == syncs
