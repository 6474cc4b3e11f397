"""`torch.compile` for functions of any number of rows, with a notice and eager execution where it cannot work."""

import functools
import os
import shutil
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from memtune.errors import first_line, notice
from memtune.runtime.device import has_native_bf16

# With casts kept, a fused kernel rounds to bf16 where eager code does. Compiling in the calling process spares a
# pool of workers, each with its own copy of torch in host memory.
_OPTIONS: dict[str, Any] = {"emulate_precision_casts": True, "compile_threads": 1}


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled for this device, if that is known without trying."""
    if device.type == "cpu":
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
        return None if any(map(shutil.which, compilers)) else "no C++ compiler was found (install g++)"
    if device.type != "cuda":
        return f"torch has no compiler for {device.type}"
    if not has_native_bf16(device):
        return "torch does not compile bf16 code for this GPU"
    return None if find_spec("triton") else "triton is not installed"


class Compiled:
    """One compiled form of `function`, shared by all its callers.

    The first dimension of each tensor argument may change from call to call without a recompile. Other dimensions,
    and the parameters of a module argument, are fixed, so that kernels are built for their true sizes.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.failed = False
        self.compiled: Callable[..., Any] | None = None

    def usable(self, device: torch.device) -> bool:
        if reason := obstacle(device):
            notice(f"compile=true does nothing here: {reason}. Running uncompiled, which is slower.")
        return not reason and not self.failed

    def __call__(self, *arguments: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.dim()]
        # The compiler treats sizes 0 and 1 as special, and would build another graph for each.
        if not self.usable(tensors[0].device) or len(tensors[0]) < 2:
            return self.function(*arguments)
        if self.compiled is None:
            self.compiled = torch.compile(self.function, dynamic=False, options=_OPTIONS)
        for tensor in tensors:
            if len(tensor) > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
                return self.compiled(*arguments)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            self.failed = True
            notice(f"Compiling failed ({first_line(error)}). Running uncompiled, which is slower.")
            return self.function(*arguments)
