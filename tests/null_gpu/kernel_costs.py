"""What one kernel asks of the card: the bytes that it reads and writes, and the arithmetic that cuBLAS does not count."""

import ctypes
import math
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from memtune.generation.step import READ_EVERY
from tests.null_gpu.counters import driver

_MANAGED = 4  # of `MemoryKind`
_GATHERS = {"index_select", "embedding", "index", "gather", "take"}  # they read only what they return
_SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}
_ONLY_WRITE = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "_foreach_copy_"}
_ONLY_SHAPE = {"zeros_like", "ones_like", "full_like", "rand_like", "new_zeros", "new_ones", "new_full"}


class Cost(NamedTuple):
    kind: str
    traffic: float  # bytes to and from the card's memory
    flops: float = 0
    dtype: torch.dtype = torch.float32  # of the arithmetic's operands
    managed: int = 0  # the bytes of its tensors that the driver may have paged out


def _is_managed(tensor):
    return not tensor.is_cuda and driver().memory_kind(tensor.data_ptr()) == _MANAGED


def _tensors(*values):
    found = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in found if tensor.is_cuda or _is_managed(tensor)]


def size_of(*values):
    """The bytes of the card's tensors among these values. One that is broadcast counts as it is stored."""
    return sum(
        tensor.element_size()
        * torch.Size(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
        for tensor in _tensors(*values)
    )


def _attention(name, arguments, traffic):
    """Examples are taken to be as long as the longest. The backward pass has five matmuls, and the forward pass two."""
    q, k = arguments["query"], arguments["key"]
    if q.dim() == 3:
        queries, keys = arguments["max_q"], arguments["max_k"]
    elif name.startswith("_scaled_dot"):
        queries, keys = q.shape[2], k.shape[2]
    else:
        queries, keys = arguments.get("max_seqlen_q") or q.shape[1], arguments.get("max_seqlen_k") or k.shape[1]
    if arguments.get("is_causal") or arguments.get("custom_mask_type"):
        keys -= queries / 2
    if (window := arguments.get("window_size_left") or -1) > 0:
        keys = min(keys, window)
    return Cost("attention", traffic, (10 if "backward" in name else 4) * q.numel() * keys, q.dtype)


def of_operator(operator, args, kwargs, result):
    """A torch operator reads its inputs and writes its results. One that changes a tensor in place does both to that."""
    name, schema = operator.name().split("::")[1].split(".")[0], operator._schema
    arguments = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    changed = [one for one in schema.arguments if one.alias_info and one.alias_info.is_write and one.name in arguments]
    written = [arguments[one.name] for one in changed]
    unread = {one.name for one in changed if one.is_out or one.name == "out" or name in _ONLY_WRITE}
    read = [] if name in _ONLY_SHAPE else [value for key, value in arguments.items() if key not in unread]
    fresh = [tensor for tensor in _tensors(result) if not any(tensor is other for other in _tensors(written))]
    traffic = size_of(read, written, fresh)
    if name in _GATHERS:
        traffic = 2 * size_of(result)
    elif name in _SCATTERS:
        traffic = 2 * size_of(args[1:])
    if "attention" in name and "query" in arguments:
        return _attention(name, arguments, traffic)
    managed = size_of([tensor for tensor in _tensors(args, kwargs) if _is_managed(tensor)])
    return Cost("other kernels", traffic, managed=managed)


def of_compiled_kernel(kernel, args, example_tokens):
    """One of Inductor's kernels, whose arguments' names say which are both read and written."""
    arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    traffic = size_of(args, [value for name, value in arguments.items() if name.startswith("in_out_ptr")])
    if "arg_Q" in arguments:  # FlexAttention, whose mask is causal within each example
        q = arguments["arg_Q"]
        return Cost("attention", traffic, (5 if "arg_DO" in arguments else 2) * q.numel() * example_tokens, q.dtype)
    return Cost("compiled kernels", traffic)


def _adapted_matmul(arguments):
    rows, columns = arguments["out"].shape
    inner = arguments["inner"] + -(-arguments["rank"] // arguments["TILE_RANK"]) * arguments["TILE_RANK"]
    return Cost("matmuls", size_of(arguments), 2 * rows * columns * inner, arguments["x"].dtype)


def _grouped_matmul(arguments):
    """The runs are taken to be of one length. Each ends in a tile of rows that is half empty, on average."""
    x, out, runs = arguments["x"], arguments["out"], len(arguments["bounds"]) - 1
    share = arguments["count"] / runs  # of the runs, and so of the rows, that this launch takes
    rows = share * (len(x) + min(runs, len(x)) * arguments["TILE_ROWS"] / 2)
    matrices = size_of([arguments.get(name) for name in ("right", "codes", "scales", "outer")]) * min(1, len(x) / runs)
    flops = 2 * rows * max(16, arguments["WIDTH"]) * max(16, arguments["INNER"])
    return Cost("matmuls", share * size_of(x, out) + matrices, flops, out.dtype)


def _grouped_outer_sums(arguments):
    left, height, width = arguments["left"], max(16, arguments["HEIGHT"]), max(16, arguments["WIDTH"])
    return Cost("matmuls", size_of(arguments), 2 * len(left) * height * width, left.dtype)


def _cached_attention(arguments):
    """It reads the keys that each answer has. Their number is the one that the host last sent, and the steps since."""
    q, keys, positions = arguments["q"], arguments["keys"], arguments["positions"]
    sent = (ctypes.c_long * len(positions)).from_address(positions.data_ptr())
    others, token_bytes = size_of(q, arguments["parts"], arguments["log_sums"]), 2 * keys[0].nbytes + 4
    flops_for_a_key = 4 * arguments["KV_HEADS"] * arguments["TILE_GROUP"] * arguments["TILE_DIM"]
    window, dtype = arguments["WINDOW"] or math.inf, q.dtype

    def cost():
        count = sum(min(position + READ_EVERY["other"], window) for position in sent)
        return Cost("attention", others + count * token_bytes, count * flops_for_a_key, dtype)

    return cost


def _nf4_matmul(arguments):
    flops = 2 * arguments["TILE_ROWS"] * arguments["INNER"] * arguments["WIDTH"]
    return Cost("matmuls", size_of(arguments), flops, arguments["x"].dtype)


_OWN_KERNELS = {
    "_nf4_matmul_kernel": _nf4_matmul,
    "_cached_attention_kernel": _cached_attention,
    "_join_splits_kernel": lambda arguments: Cost("attention", size_of(arguments)),
    "_adapted_matmul_kernel": _adapted_matmul,
    "_grouped_matmul_kernel": _grouped_matmul,
    "_grouped_4_bit_matmul_kernel": _grouped_matmul,
    "_grouped_outer_sums_kernel": _grouped_outer_sums,
}


def of_triton_kernel(kernel, arguments):
    """A hand-written kernel passes over each of its tensors once. Arithmetic is known only for memtune's own."""
    if kernel.fn.__module__.startswith("memtune."):
        return _OWN_KERNELS[kernel.fn.__name__](dict(arguments))
    return Cost("Triton kernels", size_of(list(arguments.values())))


def of_dequantising(name, arguments):
    """bitsandbytes' kernel, known by its C++ arguments, since it is also launched outside any operator of its own."""
    count = ctypes.cast(arguments[5], ctypes.POINTER(ctypes.c_int))[0]
    if name.startswith("_Z20kDequantizeBlockwiseIf"):  # the scales, from 8 bits to fp32
        return Cost("dequantising", 5 * count)
    return Cost("dequantising", (0.5 + 4 / 64 + 2) * count)


def of_4_bit_matmul(frame):
    """bitsandbytes' kernel for a few rows, known by the call on Python's stack that launches it. Its tiles have 16 rows or more."""
    while frame.f_code.co_name != "_gemm_4bit_kernel_impl":
        frame = frame.f_back
    given = frame.f_locals
    tensors = [given[name] for name in ("A", "B", "absmax", "absmax_8bit", "out")]
    return Cost("matmuls", size_of(tensors), 2 * -(-given["M"] // 16) * 16 * given["N"] * given["K"], given["A"].dtype)
