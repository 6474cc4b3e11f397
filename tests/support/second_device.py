"""A device named `card`, written in Python. Its tensors hold real values and refuse to mix with the host's.

Importing this registers the device for good, so it is imported only in a process of its own (see on_card.py).
"""

import sys
import threading
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from memtune.runtime import copy_stream

_setup_privateuseone_for_python_backend(rename="card")
CARD = torch.device("card", 0)
_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.equal.default)
_COPY = torch.ops.aten.copy_.default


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


def _unwrapped(value, tensors):
    """The value with each of the card's tensors replaced by its values. Every tensor in it is added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.backing if type(value) is CardTensor else value
    return [_unwrapped(item, tensors) for item in value] if type(value) in (list, tuple) else value


def _wrapped(result, given):
    if isinstance(result, torch.Tensor):
        return given[id(result)] if id(result) in given else CardTensor(result)
    return type(result)(_wrapped(item, given) for item in result) if type(result) in (list, tuple) else result


def _run(op, args, kwargs):
    """Every operation comes through here, so it avoids torch's general, slow walk of nested values."""
    tensors = []
    plain_args = _unwrapped(args, tensors)
    plain_kwargs = {name: _unwrapped(value, tensors) for name, value in kwargs.items()}
    from_card = CardTensor in map(type, tensors)
    to_card = from_card if kwargs.get("device") is None else torch.device(kwargs["device"]).type == "card"
    if not (from_card or to_card):
        return op(*args, **kwargs)
    if from_card and op is not _COPY and any(type(tensor) is not CardTensor and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{op} mixes the card's tensors with the host's")
    if not to_card or op in _READS:
        Meter.reads += 1
    if not to_card:
        return op(*plain_args, **plain_kwargs)
    if kwargs.get("device") is not None:
        plain_kwargs["device"] = torch.device("cpu")
    given = {id(getattr(tensor, "backing", tensor)): tensor for tensor in tensors} if op._schema.is_mutable else {}
    return _wrapped(op(*plain_args, **plain_kwargs), given)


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
