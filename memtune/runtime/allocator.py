"""Allocator settings. They must be made before torch allocates, so this module does not import it."""

import contextlib
import ctypes
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_MAPPING_BYTES = 2 << 20


def configure_allocators() -> None:
    """Make freed memory reusable on CUDA and really freed on the host. Settings that the user made stay."""
    if sys.platform != "linux":
        return
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    # By default glibc moves buffers of up to 32 MiB into a heap that fragments and never shrinks. With a mapping
    # each, resident memory follows live tensors; huge pages then spare most of the faults on fresh mappings.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        with contextlib.suppress(AttributeError):  # another C library
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
            libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)
