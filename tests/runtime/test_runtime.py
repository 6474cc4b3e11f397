import os
import re
from pathlib import Path

import pytest
import torch

import memtune
from memtune.runtime import compiler
from memtune.runtime.allocator import configure_allocators
from tests.support.training import SGD, assert_matches


def test_only_the_runtime_says_torch_cuda():
    package = Path(memtune.__file__).parent
    assert {path.parent.name for path in package.rglob("*.py") if re.search(r"torch\.cuda\b", path.read_text())} == {
        "runtime"
    }


@pytest.mark.parametrize("own", [{}, {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}])
def test_expandable_segments_are_set_unless_the_user_set_the_allocator(own, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(own))
    configure_allocators()
    assert os.environ.get("PYTORCH_ALLOC_CONF") == (None if own else "expandable_segments:True")


def test_with_no_compiler_training_says_so_once_and_runs_uncompiled(bench, monkeypatch, notices):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(compiler, "obstacle", compiler.obstacle.__wrapped__)
    assert_matches(bench.train(*SGD, "compile=true"))
    assert sum("no C++ compiler" in said for said in notices) == 1


def test_a_compiler_that_fails_gives_a_notice_and_the_uncompiled_result(monkeypatch, notices):
    def broken(graph, inputs):
        raise RuntimeError("no Python.h")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=broken))
    assert compiler.Compiled(lambda x: x + 1)(torch.ones(3)).tolist() == [2, 2, 2]
    assert "Running uncompiled" in notices[0]


def test_a_plan_for_the_device_that_is_here_knows_whether_it_fits(command, device):
    status, out, _ = command("plan", "--config", "smollm2_135M_full", f"device={device}")
    assert status == 0 and "It fits what is free here" in out
