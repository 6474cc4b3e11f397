"""Linear layers in compiled code, on a CPU that has no bf16."""

import pytest
import torch
import torch.nn.functional as F

from memtune.quant import matmul
from memtune.quant.operators import linear
from memtune.runtime.compiler import Compiled

pytestmark = pytest.mark.slow


def gated(x, gate, up):
    x = x * 2
    return F.silu(linear(x, gate, len(gate))) * linear(x, up, len(up))


def inputs():
    torch.manual_seed(0)
    return [torch.randn(rows, 64).bfloat16().requires_grad_() for rows in (37, 48, 48)]


def test_conversions_that_the_compiler_fuses_change_no_result_and_save_nothing_in_fp32(monkeypatch):
    monkeypatch.setattr(matmul, "has_native_bf16", lambda device: False)
    tensors, saved, compiled = inputs(), [], Compiled(gated)
    compiled(*tensors)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        ours = compiled(*tensors)
    assert compiled.failure is None and set(saved) == {torch.bfloat16}
    plain = gated(*tensors)
    results = ([y, *torch.autograd.grad(y, tensors, torch.ones_like(y))] for y in (ours, plain))
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 4e-3 * expected.norm()


def test_a_graph_with_a_backward_pass_of_our_own_comes_from_the_cache_the_second_time(monkeypatch):
    monkeypatch.setattr(matmul, "has_native_bf16", lambda device: False)
    Compiled(gated)(*inputs())
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["aot_autograd"]
    hits = counts["autograd_cache_hit"]
    Compiled(gated)(*inputs())
    assert counts["autograd_cache_hit"] == hits + 1
