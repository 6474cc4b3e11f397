"""The process group. Every function here also works in a single process, where it is the only rank."""

import os
from typing import Any

import torch
import torch.distributed as dist

from memtune.errors import UserError


def join(device: torch.device) -> None:
    """Join the ranks that torchrun started."""
    if "RANK" not in os.environ:
        raise UserError("This recipe runs on several processes. Start it with `memtune run --nproc_per_node N`.")
    if not dist.is_initialized():
        # Counts and flags live on the host. Sending them over gloo keeps them from stalling the GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")


def leave() -> None:
    if joined():
        dist.destroy_process_group()


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if joined() else 0


def count() -> int:
    return dist.get_world_size() if joined() else 1


def total(tensor: torch.Tensor) -> torch.Tensor:
    """Sum over the ranks, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def largest(value: int) -> int:
    tensor = torch.tensor(value)
    if count() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def barrier() -> None:
    largest(0)


def shard_rows(rows: int, of_rank: int | None = None, of_count: int | None = None) -> range:
    """The rows of a tensor that a rank holds, as FSDP2 divides them. Late ranks may hold none."""
    each = -(-rows // (of_count or count()))
    start = each * (rank() if of_rank is None else of_rank)
    return range(min(start, rows), min(start + each, rows))


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, as a plain tensor that shares its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def launched() -> int:
    """How many processes torchrun started, whether or not this one has joined them."""
    return int(os.environ.get("WORLD_SIZE", 1))
