"""Whether compiled code really ran. memtune falls back to uncompiled code, which gives the same results."""

import torch


def graphs_so_far():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
