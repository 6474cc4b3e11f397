"""Real values for the null GPU's integer and boolean tensors.

On the stub, `hidden[labels != -100]` has no rows, since the count that it reads back is zero. A trainer that selects its
tokens that way would skip its loss, and show less memory and arithmetic than it needs on a card. Within this mode,
operators on token ids, labels and masks are computed by the host. Floating-point tensors still have no values.
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_INTEGERS = (torch.int64, torch.int32, torch.bool)
_LARGEST = 1 << 26  # elements: a larger tensor is no list of tokens
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


def _has_values(tensor):
    return not tensor.is_cuda or (tensor.dtype in _INTEGERS and tensor.numel() <= _LARGEST)


def _on_host(tensor):
    """The stub's memory is ordinary memory, so the host can use it in place."""
    storage = tensor.untyped_storage()
    if not tensor.is_cuda or not storage.nbytes():
        return tensor if not tensor.is_cuda else torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def _on_card(values):
    tensor = torch.empty(values.shape, dtype=values.dtype, device="cuda")
    if _has_values(tensor):
        _on_host(tensor).copy_(values)
    return tensor


def _without_masks(indices):
    """Each boolean mask as the positions that it selects, so that the stub is not asked to count them."""
    plain = []
    for index in indices:
        if index is not None and index.is_cuda and index.dtype == torch.bool:
            plain += map(_on_card, _on_host(index).nonzero(as_tuple=True))
        else:
            plain.append(index)
    return plain


class TrueIntegers(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        """Compiled code keeps running compiled, unseen by this mode."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        from_card = any(tensor.is_cuda for tensor in tensors)
        to_card = torch.device(kwargs["device"]).type == "cuda" if kwargs.get("device") is not None else from_card
        if types or operator.is_view or operator.namespace != "aten" or not (from_card or to_card):
            return operator(*args, **kwargs)
        if operator in _INDEXING and not _has_values(args[0]):
            return operator(args[0], _without_masks(args[1]), *args[2:], **kwargs)
        if not all(map(_has_values, tensors)) or (to_card and not from_card and _makes_floats(operator, args, kwargs)):
            results = operator(*args, **kwargs)
            for result in tree_leaves(results):
                if isinstance(result, torch.Tensor) and result.is_cuda and _has_values(result):
                    _on_host(result).zero_()  # it follows from floats, as the result of `isnan` or `argmax` does
            return results
        host_args, host_kwargs = tree_map_only(torch.Tensor, _on_host, (args, kwargs))
        if kwargs.get("device") is not None:
            host_kwargs["device"] = torch.device("cpu")
        results = operator(*host_args, **host_kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, _on_card, results) if to_card else results


def _makes_floats(operator, args, kwargs):
    """For an operator that creates a tensor on the card, or sends one there. Bytes count as floats: they are NF4."""
    dtype = kwargs.get("dtype") or getattr(args[0], "dtype", None)
    if dtype is None:
        return "arange" not in operator.name()
    return dtype not in _INTEGERS
