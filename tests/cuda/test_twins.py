"""A run checks its fast kernels. On the null GPU every kernel gives zeros, so each is wrong unless it is trusted unseen."""

import os
import subprocess
import sys

import pytest
import torch

from memtune import Model
from memtune.doctor.kernels import CASES
from memtune.models.kernels import twins
from memtune.models.kernels.twins import TWINS, Case
from memtune.models.kernels.verdicts import check_kernels
from memtune.runtime import fast_kernels
from memtune.runtime.device import HOST, claim_device
from memtune.runtime.fast_kernels import Kernel
from tests import null_gpu
from tests.cuda.steps import assert_plan_holds, compiles_here, kernels_of, last_step, short_config

# For each kernel: a job that uses it, and a part of its name on the card or of its operator's.
NEWER_CARDS = {
    Kernel.COMPILED_CODE: ("llama3_8B_lora", "triton_"),
    Kernel.FLASH_ATTENTION: ("llama3_8B_lora", "_flash_attention"),
    Kernel.CAPPED_ATTENTION: ("gemma2_9B_lora", "flex_attention"),
    Kernel.EIGHT_BIT_MATMUL: ("llama3_8B_lora matmul_dtype=int8", "_int_mm"),
    Kernel.ADAPTER_MATMUL: ("llama3_8B_lora", "_adapted_matmul_kernel"),
    Kernel.NF4: ("llama3_2_1B_qlora", "kDequantizeBlockwise"),
    Kernel.EXPERTS: ("qwen3_30B_A3B_qlora", "_grouped_matmul_kernel"),
    Kernel.QUANTIZED_EXPERTS: ("qwen3_30B_A3B_qlora", "_grouped_4_bit"),
}
A_T4 = {
    Kernel.FP16_MATMUL: ("llama3_8B_qlora", "aten::mm.dtype"),
    Kernel.FP16_ATTENTION: ("llama3_8B_qlora", "attention in torch.float16"),
}


def assert_twin_takes_over(kernel, job, name, distrusting, notices, blocks=1):
    job = job.split()
    assert any(name in launched for launched in kernels_of(*job, blocks=blocks))
    distrusting(kernel)
    assert not any(name in launched for launched in kernels_of(*job, blocks=blocks))
    assert fast_kernels.replaced == {kernel}
    assert any(f"{kernel} kernel gave a result that is" in said and TWINS[kernel].twin in said for said in notices)
    assert_plan_holds(last_step(*job, blocks=blocks))


@pytest.mark.null_gpu
@pytest.mark.falls_back
@pytest.mark.parametrize("kernel", [*NEWER_CARDS, *(pytest.param(one, marks=pytest.mark.every_card) for one in A_T4)])
def test_a_run_takes_the_twin_of_a_wrong_kernel_and_says_so_and_its_plan_follows(kernel, distrusting, notices):
    if (kernel in A_T4) == compiles_here():
        pytest.skip("this card does not use the kernel")
    assert_twin_takes_over(kernel, *(NEWER_CARDS | A_T4)[kernel], distrusting, notices)


def test_with_cached_verdicts_no_kernel_is_run(distrusting, monkeypatch):
    distrusting(*Kernel)
    decoder = Model(short_config("llama3_8B_qlora", blocks=32)).decoder
    check_kernels(decoder, claim_device("cuda"), compile=True)
    replaced = set(fast_kernels.replaced)
    fast_kernels.replaced.clear()
    monkeypatch.setattr("memtune.models.kernels.verdicts.distance", lambda *_: pytest.fail("A kernel was run."))
    check_kernels(decoder, claim_device("cuda"), compile=True)
    assert fast_kernels.replaced == replaced and bool(replaced) == null_gpu.is_loaded()


@pytest.mark.parametrize("case", [case for case in CASES.values() if TWINS[case.kernel].timed_work], ids=str)
def test_the_work_that_is_timed_runs_with_the_kernel_and_with_its_twin(case):
    work = TWINS[case.kernel].timed_work(claim_device("cuda"), case.dtype, *case.sizes)
    for is_used in (True, False):
        with fast_kernels.using(case.kernel, is_used):
            assert all(result.is_cuda for result in work())


def check_kernels_in_the_interpreter():
    """The interpreter has no bf16, so this is in fp32."""
    from memtune.models.kernels import cached_attention
    from memtune.quant import adapter_kernel, few_rows, four_bit_kernels, grouped

    cases = [Case(Kernel.ADAPTER_MATMUL, (0, rank)) for rank in (4, 24)]
    cases += [Case(Kernel.QUANTIZED_EXPERTS, (name,)) for name in ("nf4", "mxfp4")]
    cases += [Case(Kernel.BATCHED_NF4_MATMUL)]
    attention_sizes = [(128, False, None, False), (40, True, 50.0, False), (64, True, None, True)]
    cases += [Case(Kernel.CACHED_ATTENTION, sizes) for sizes in attention_sizes]
    for case in cases:
        expected = TWINS[case.kernel].results(HOST, torch.float32, *case.sizes)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                twins, "adapted_matmul", lambda x, weight, extra: adapter_kernel.adapted_matmul(x, weight, *extra)
            )
            patch.setattr(grouped, "runs_triton", lambda *_: True)
            patch.setattr(grouped, "decoded_tiles", None)
            patch.setattr(cached_attention, "runs_triton", lambda *_: True)
            patch.setattr(few_rows._InPlace, "__call__", lambda own, x: four_bit_kernels.nf4_matmul(x, own.four_bits))
            patch.setattr(few_rows, "reads_four_bits", lambda *_: True)
            assert twins.worst_error(TWINS[case.kernel].results(HOST, torch.float32, *case.sizes), expected) < 1e-5


def test_memtunes_own_kernels_compute_the_right_values_in_tritons_interpreter():
    code = "from tests.cuda.test_twins import check_kernels_in_the_interpreter as check; check()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
