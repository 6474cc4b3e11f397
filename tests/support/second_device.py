"""A device named `card`, written in Python. Its tensors hold real values and refuse to mix with the host's.

Importing this registers the device for good, so it is imported only in a process of its own (see on_card.py).
"""

import sys
import threading
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from memtune.runtime import copy_stream

_setup_privateuseone_for_python_backend(rename="card")
CARD = torch.device("card", 0)
_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.equal.default)


class Meter:
    """Live bytes on the card, host bytes reserved for transfers, and how often the host waited for a value."""

    live = peak = host = reads = 0
    seen = set()  # noqa: RUF012

    @classmethod
    def track(cls, storage):
        if storage.nbytes() and storage.data_ptr() not in cls.seen:
            cls.seen.add(storage.data_ptr())
            cls.live += storage.nbytes()
            cls.peak = max(cls.peak, cls.live)
            weakref.finalize(storage, cls.forget, storage.data_ptr(), storage.nbytes())

    @classmethod
    def forget(cls, address, size):
        cls.seen.discard(address)
        cls.live -= size


class CardTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=CARD, **layout)
        tensor.backing = values
        Meter.track(values.untyped_storage())
        return tensor

    def __repr__(self):
        return f"CardTensor({self.backing})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


def _run(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_card = any(isinstance(tensor, CardTensor) for tensor in tensors)
    strangers = [tensor for tensor in tensors if not isinstance(tensor, CardTensor) and tensor.dim()]
    if from_card and strangers and op is not torch.ops.aten.copy_.default:
        raise RuntimeError(f"{op} mixes the card's tensors with the host's")
    to_card = from_card if kwargs.get("device") is None else torch.device(kwargs["device"]).type == "card"
    if not (from_card or to_card):
        return op(*args, **kwargs)
    Meter.reads += from_card and (op in _READS or not to_card)
    if to_card and kwargs.get("device") is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    given = {id(getattr(tensor, "backing", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map_only(CardTensor, lambda tensor: tensor.backing, (args, kwargs))

    def wrap(result):
        if not isinstance(result, torch.Tensor) or not to_card:
            return result
        return given[id(result)] if op._schema.is_mutable and id(result) in given else CardTensor(result)

    return tree_map(wrap, op(*args, **kwargs))


class OnCard(TorchDispatchMode):
    """Within this, tensors can be created on the card and moved to it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


class LateTransfer(copy_stream.Transfer):
    def __init__(self, owner, copies):
        self.owner = owner
        # A device tensor that its owner lets go of may be reused at once, so the copy_stream must not keep it alive.
        self.copies = [tuple(_Watched(t) if isinstance(t, CardTensor) else t for t in pair) for pair in copies]
        self.uploads, self.waited = any(isinstance(target, _Watched) for target, _ in self.copies), False
        # It follows the copies in its own direction, and those in the other that the device has waited for.
        self.follows = [earlier for earlier in owner.queue if earlier.waited or earlier.uploads == self.uploads]

    def _finish(self, host_too):
        caller = sys._getframe(2)
        site = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
        LateCopyStream.sites.add(site)
        with self.owner.lock, _disable_current_modes(), torch.no_grad():
            if site != LateCopyStream.removed:
                self._advance(completely=host_too or self.uploads)

    @property
    def uses_device(self):
        return any(isinstance(tensor, _Watched) for pair in self.copies for tensor in pair)

    def _advance(self, completely):
        """After `wait`, the device may reuse a download's source, but the host cannot yet see its result."""
        if self not in self.owner.queue or (self.waited and not completely):
            return
        for earlier in self.follows:
            earlier._advance(completely)
        self.waited = True
        self.copies = [
            (target, source.get().clone() if isinstance(source, _Watched) else source) for target, source in self.copies
        ]
        if completely:
            for target, source in self.copies:
                (target.get() if isinstance(target, _Watched) else target).copy_(source)
            self.owner.queue.remove(self)
            self.follows = []

    def wait(self):
        self._finish(host_too=False)

    def synchronize(self):
        self._finish(host_too=True)


class _Watched:
    def __init__(self, tensor):
        values = tensor.backing
        self.storage = weakref.ref(values.untyped_storage())
        self.dtype, self.layout = values.dtype, (values.storage_offset(), values.shape, values.stride())

    def get(self):
        assert self.storage() is not None, "a tensor was released while a copy was using it"
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class LateCopyStream(copy_stream.CopyStream):
    """Copies happen in order within each direction, and as late as the waits allow. Until then their targets read NaN."""

    sites, removed, last = set(), None, None

    def __init__(self, device):
        super().__init__(device)
        self.queue, self.lock = [], threading.RLock()
        LateCopyStream.last = self

    def host_buffer(self, size):
        Meter.host += size
        return torch.full((size,), 255, dtype=torch.uint8)

    def copy(self, copies, after=None):
        with self.lock, _disable_current_modes():
            busy = {
                t.untyped_storage().data_ptr()
                for x in self.queue
                for pair in x.copies
                for t in pair
                if isinstance(t, torch.Tensor)
            }
            for target, source in copies:
                assert isinstance(target, CardTensor) != isinstance(source, CardTensor)
                values = getattr(target, "backing", target)
                if values.untyped_storage().data_ptr() not in busy:
                    values.reshape(-1).view(torch.uint8).fill_(255)
            self.queue.append(LateTransfer(self, copies))
            return self.queue[-1]


copy_stream.COPY_STREAMS["card"] = LateCopyStream
