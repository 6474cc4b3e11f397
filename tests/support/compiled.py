"""Whether compiled code really ran. memtune falls back to uncompiled code, which gives the same results."""

import torch


def graphs_so_far():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def traced_only():
    """Graphs are traced in both passes, and then run with no C++ built. For a test of what is traced, where others test
    the same kernels."""
    return torch.compiler.set_stance(force_backend="aot_eager")
