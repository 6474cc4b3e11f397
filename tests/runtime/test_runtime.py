import os
import re
import shutil
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import memtune
from memtune.runtime import compiler, ranks
from memtune.runtime.allocator import configure_allocators
from memtune.runtime.device import claim_device
from tests.support.compiled import traced_only
from tests.support.processes import in_own_process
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


def test_the_caches_of_a_cpus_kernels_are_bounded_unless_the_user_sized_them(monkeypatch):
    monkeypatch.setattr(os, "environ", {"LRU_CACHE_CAPACITY": "500"})
    configure_allocators()
    assert (os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]) == ("64", "500")


@pytest.mark.falls_back
def test_with_no_compiler_training_says_so_once_and_runs_uncompiled(bench, monkeypatch, notices):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(compiler, "why_no_compiler", compiler.why_no_compiler.__wrapped__)
    assert_matches(bench.train(*SGD, "compile=true"))
    assert sum("no C++ compiler" in said for said in notices) == 1


@pytest.mark.falls_back
def test_a_compiler_that_fails_gives_a_notice_and_the_uncompiled_result(monkeypatch, notices):
    def broken(graph, inputs):
        raise RuntimeError("no Python.h")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=broken))
    assert compiler.Compiled(lambda x: x + 1)(torch.ones(3)).tolist() == [2, 2, 2]
    assert "Running uncompiled" in notices[0]


@pytest.mark.falls_back
def test_code_that_torch_would_silently_leave_uncompiled_gives_a_notice_and_takes_its_fallback(notices):
    def with_a_break(x):
        torch._dynamo.graph_break()
        return x + 1

    assert compiler.Compiled(with_a_break, fallback=lambda x: x + 5)(torch.ones(3)).tolist() == [6, 6, 6]
    assert "Running uncompiled" in notices[0] and "with_a_break" in compiler.why_uncompiled(torch.device("cpu"))


def test_another_thread_such_as_that_of_a_gpus_backward_pass_compiles_more_than_eight_graphs():
    compiled = compiler.Compiled(lambda x: x + 1, fallback=lambda x: x)
    with traced_only(), ThreadPoolExecutor(1) as thread:
        compiled(torch.zeros(2))
        results = list(thread.map(compiled, [torch.zeros(2, width) for width in range(2, 12)]))
    assert all(result.all() for result in results)


def test_a_cpu_build_of_torch_beside_a_gpu_is_named_with_what_to_install(monkeypatch, notices):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert claim_device("auto").type == "cpu" and not notices
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    assert claim_device("auto").type == "cpu" and "takes the CPU" in notices[0] and "Install a CUDA build" in notices[0]
    with pytest.raises(memtune.UserError, match="built without CUDA"):
        claim_device("cuda")


def test_a_plan_for_the_device_that_is_here_knows_whether_it_fits(command, device):
    status, out, _ = command("plan", "--config", "smollm2_135M_full", f"device={device}")
    assert status == 0 and "It fits what is free here" in out


def test_expandable_segments_stay_off_under_wsl2(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "uname", lambda: types.SimpleNamespace(release="6.6.87.2-microsoft-standard-WSL2"))
    configure_allocators()
    assert "PYTORCH_ALLOC_CONF" not in os.environ


def _join_alone():
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    ranks.join(torch.device("cpu"))
    assert torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout.days >= 7


@pytest.mark.slow
def test_ranks_wait_for_each_other_far_longer_than_any_export_takes():
    in_own_process(_join_alone)
