"""The table of fast kernels and their twins, as far as a CPU can try it. `tests/cuda/test_twins.py` has the rest."""

import json
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from memtune.doctor.kernels import CASES, SLOW_CASES
from memtune.errors import RunFailed
from memtune.models.bridge.delta_nets import delta_nets, use_plain_rule
from memtune.models.kernels import example_attention, twins, verdicts
from memtune.models.kernels.twins import TWINS, Case, Pair
from memtune.quant import nf4
from memtune.runtime import fast_kernels
from memtune.runtime.device import HOST
from memtune.runtime.fast_kernels import Kernel
from tests.support.tiny import make_model

CASE = Case(Kernel.ADAPTER_MATMUL)


def test_every_kernel_has_a_twin_and_doctor_has_a_case_of_it():
    assert set(TWINS) == set(Kernel)
    assert {case.kernel for case in (CASES | SLOW_CASES).values()} == set(Kernel) - {Kernel.FP16_ATTENTION}


@pytest.mark.slow
@pytest.mark.needs("bitsandbytes")
@pytest.mark.parametrize("name", CASES | SLOW_CASES)
@pytest.mark.breadth(keep="sinks|adapter|MXFP4")
def test_rounding_to_bf16_alone_stays_well_within_each_tolerance(name):
    case = (CASES | SLOW_CASES)[name]
    assert twins.distance(case, HOST) <= 0.6 * TWINS[case.kernel].tolerance


def test_attention_in_fp16_keeps_gradients_that_fp16_cannot_hold(monkeypatch):
    def results():
        q, k, v = leaves = [twins.random_values(512, 2, 16, seed=seed).requires_grad_() for seed in range(3)]
        out = twins.attend(q, k, v, twins._batch(), twins.AttentionOptions(window=100))
        return out, *torch.autograd.grad(out, leaves, 1e-12 * twins.random_values(*out.shape, seed=4))

    expected, spans = results(), example_attention._spans
    monkeypatch.setattr(example_attention, "_working_dtype", lambda *_: torch.float16)
    monkeypatch.setattr(example_attention, "_spans", lambda batch, options, *_: spans(batch, options, False, False))
    assert 0 < twins.worst_error(results(), expected) < 0.01


@pytest.mark.needs("bitsandbytes")
@pytest.mark.parametrize("nested", [True, False])
def test_nf4s_twin_decodes_what_the_library_does(nested, monkeypatch):
    packed = nf4.quantize(twins.random_values(301, 100, seed=0), nested=nested)
    expected = nf4.dequantize(packed, (301, 100), slice(0, 301), torch.float32, nested)
    monkeypatch.setattr(nf4, "is_host", lambda device: False)
    with fast_kernels.using(Kernel.NF4, False):
        torch.testing.assert_close(nf4.dequantize(packed, (301, 100), slice(0, 301), torch.float32, nested), expected)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a made-up kernel, which is given as a function of its input, as a run on a GPU would."""
    monkeypatch.setenv("MEMTUNE_CACHE", str(tmp_path))
    monkeypatch.delenv("MEMTUNE_TRUSTED_KERNELS", raising=False)
    monkeypatch.setattr(verdicts, "has_gpu_kernels", lambda device: True)
    monkeypatch.setattr(verdicts, "without_compiler", lambda *_: [])
    monkeypatch.setattr(verdicts, "cases_for", lambda *_: [CASE, CASE])

    def run(kernel, seconds=0.0):
        def results(device, dtype):
            return [torch.ones(4) if dtype == torch.float32 else kernel(torch.ones(4))]

        def work():
            time.sleep(seconds if fast_kernels.may_use(CASE.kernel) else 0.001)

        monkeypatch.setattr(fast_kernels, "replaced", set())
        monkeypatch.setitem(TWINS, CASE.kernel, Pair("its twin", results, 0.01, lambda *_: work))
        verdicts.check_kernels(None, HOST, compile=False)
        return fast_kernels.may_use(CASE.kernel)

    return run


def fail(error):
    def kernel(_):
        raise error

    return kernel


@pytest.mark.parametrize(
    ("kernel", "seconds", "said"),
    [
        (lambda x: 1.05 * x, 0, "gave a result that is 5% off"),
        (lambda x: x * torch.nan, 0, "gave NaN or infinity"),
        (fail(RuntimeError("Failed to find C compiler")), 0, "could not run (Failed to find C compiler)"),
        (lambda x: x, 0.01, "is slower than its twin"),
    ],
)
def test_a_kernel_that_fails_is_replaced_and_the_verdict_is_remembered(check, notices, kernel, seconds, said):
    assert not check(kernel, seconds)
    assert any(f"adapter-matmul kernel {said}, so the run uses its twin" in notice for notice in notices)
    assert not check(fail(AssertionError("it was checked again")))


def test_a_kernel_that_passes_is_used_and_is_checked_again_only_after_an_upgrade(check, monkeypatch):
    assert check(lambda x: x) and check(lambda x: 2 * x)
    monkeypatch.setattr(verdicts, "driver_version", lambda: "another")
    verdicts._file_for.cache_clear()
    assert not check(lambda x: 2 * x)


@pytest.mark.parametrize(
    "error",
    [KeyboardInterrupt(), torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")],
)
def test_an_interrupted_check_leaves_no_verdict(check, error):
    with pytest.raises(type(error)):
        check(fail(error))
    assert check(lambda x: x)


def test_a_kernel_that_crashed_its_process_is_not_tried_again(check, tmp_path, notices):
    left_on_disk = []
    check(lambda x: left_on_disk.append(next(tmp_path.glob("kernels/*.json")).read_text()) or x)
    next(tmp_path.glob("kernels/*.json")).write_text(left_on_disk[0])
    assert not check(lambda x: x) and any("ended the process" in notice for notice in notices)


def test_a_damaged_file_of_verdicts_is_written_afresh(check, tmp_path):
    check(lambda x: 2 * x)
    (file,) = tmp_path.glob("kernels/*.json")
    file.write_text('{"adapter')
    assert check(lambda x: x) and list(json.loads(file.read_text()).values()) == ["passed"]


def test_a_kernel_that_takes_the_gpu_with_it_ends_the_run_and_only_it_is_blamed(check, monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "cases_for", lambda *_: [CASE, Case(Kernel.NF4)])
    monkeypatch.setattr(verdicts, "read_back", fail(RuntimeError("an illegal memory access")))
    with pytest.raises(RunFailed, match="Run the command again, and it will use its twin"):
        check(fail(RuntimeError("an illegal memory access")))
    assert list(json.loads(next(tmp_path.glob("kernels/*.json")).read_text())) == [str(CASE)]


def test_code_that_fell_back_does_not_pass_for_compiled(monkeypatch):
    monkeypatch.setattr(twins._compiled_sample, "failure", "Python.h is missing")
    with pytest.raises(RunFailed, match=r"Python\.h"):
        twins.distance(Case(Kernel.COMPILED_CODE), HOST)


def test_a_bridged_delta_net_gives_the_same_result_from_its_plain_functions(tmp_path):
    sizes = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    source = make_model(tmp_path, "qwen3_next", num_experts=0, **sizes)
    model, ids = AutoModelForCausalLM.from_pretrained(source), torch.arange(20)[None]
    expected = model(ids, use_cache=False).logits
    use_plain_rule(model)
    assert [vars(net)["forward"] for net in delta_nets(model)] and torch.equal(
        model(ids, use_cache=False).logits, expected
    )
