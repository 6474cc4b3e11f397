"""`torch.compile` for functions of any number of rows, with a notice and eager execution where it cannot work."""

import functools
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from memtune.errors import first_line, notice
from memtune.runtime.device import has_gpu_kernels, has_native_bf16, is_host, is_present
from memtune.runtime.fast_kernels import Kernel, may_use

# With casts kept, a fused kernel rounds to bf16 where eager code does. Compiling in the calling process spares a
# pool of workers, each with its own copy of torch in host memory. Mixed-order reductions suit only some numbers of
# rows, so they would make a GPU compile again, in the middle of a run, for a batch that is shorter or longer.
_OPTIONS: dict[str, Any] = {"emulate_precision_casts": True, "compile_threads": 1, "triton.mix_order_reduction": False}
if platform.machine() == "x86_64":
    # Every compiler that can read torch's headers knows AVX. Asking it would take over a second of each run.
    _OPTIONS["cpp.vec_isa_ok"] = True
_HARMLESS_WARNINGS = "The .grad attribute of a Tensor that is not a leaf|CUDA libdevice not found|TensorFloat32 tensor"
_UNCOMPILED = "Running uncompiled, which is slower."
_failures: set[str] = set()


@functools.cache
def why_no_compiler(device: torch.device) -> str | None:
    """Why no kernel can be built for this device, by torch or by Triton, if that is known without trying."""
    if device.type == "cpu":
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
        return None if any(map(shutil.which, compilers)) else "no C++ compiler was found (install g++)"
    if device.type != "cuda":
        return f"torch has no compiler for {device.type}"
    if not has_native_bf16(device):
        return "torch does not compile bf16 code for this GPU"
    if not find_spec("triton"):
        return "triton is not installed"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # Triton builds its launcher with one
    return None if any(map(shutil.which, compilers)) else "no C compiler was found (install gcc)"


def why_cannot_compile(device: torch.device) -> str | None:
    """Why `torch.compile` is not used on this device."""
    if reason := why_no_compiler(device):
        return reason
    return None if is_host(device) or may_use(Kernel.COMPILED_CODE) else "compiled code failed its check on this GPU"


def runs_triton(kernel: Kernel, device: torch.device) -> bool:
    """Whether a hand-written Triton kernel is used. A GPU that is only planned for is taken to run it."""
    if not has_gpu_kernels(device):
        return False
    return may_use(kernel) and not (is_present(device) and why_no_compiler(device))


def _configure() -> None:
    """This comes before each call, since torch keeps its settings for each thread, and a GPU's backward pass has its own."""
    # A process that trains several models needs more graphs than the 8 that torch allows a function.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    # A backward pass that was compiled at its first use could fail where nothing can fall back.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # Or a graph with an adapter would be derived again in each run. The cache's key has both of its passes.
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True


def compile_in_pieces(function: Callable[..., Any]) -> Callable[..., Any]:
    """For another library's code, which may break the graph, and in which any size may follow the number of tokens."""
    compiled = torch.compile(function, dynamic=True, options=_OPTIONS | {"cpp.dynamic_threads": True})

    def run(*arguments: Any) -> Any:
        _configure()
        return compiled(*arguments)

    return run


class Compiled:
    """One compiled form of `function`, shared by all its callers.

    The first dimension of each tensor argument may change from call to call without a recompile. Other dimensions,
    and the parameters of a module argument, are fixed, so that kernels are built for their true sizes.

    `fallback` runs in the place of `function` where that cannot be compiled, if it would be wasteful uncompiled.
    """

    options = _OPTIONS

    def __init__(self, function: Callable[..., Any], fallback: Callable[..., Any] | None = None) -> None:
        self.function, self.fallback = function, fallback or function
        self.failure: str | None = None
        self.compiled: Callable[..., Any] | None = None

    def usable(self, device: torch.device) -> bool:
        if reason := why_cannot_compile(device):
            notice(f"compile=true does nothing here: {reason}. {_UNCOMPILED}")
        elif self.failure:
            notice(f"Compiling failed ({self.failure}). {_UNCOMPILED}")
            _failures.add(f"{self.function.__name__} did not compile ({self.failure})")
        return not reason and not self.failure

    def __call__(self, *arguments: Any) -> Any:
        tensors = list(_tensors_with_rows(arguments))
        # The compiler treats sizes 0 and 1 as special, and would build another graph for each.
        if not self.usable(tensors[0].device) or tensors[0].shape[0] < 2:
            return self.fallback(*arguments)
        _configure()
        if self.compiled is None:
            # Without `fullgraph`, torch would run uncompiled whatever it could not compile, and say nothing.
            self.compiled = torch.compile(self.function, fullgraph=True, dynamic=False, options=self.options)
        for tensor in tensors:
            if tensor.shape[0] > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
                return self.compiled(*arguments)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            self.failure = first_line(error)
        return Compiled.__call__(self, *arguments)  # this call reports the failure, and falls back


class CompiledForAnySize(Compiled):
    """For a kernel that runs on a norm's few rows and on a whole matrix alike.

    On a CPU, torch would build a kernel for one thread if its first input were small, and keep that one in its cache.
    """

    options = _OPTIONS | {"cpp.dynamic_threads": True}


def keeping_less(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with a backward pass that recomputes a matmul's input if a norm or an activation gives it.

    A block then keeps a third less. That does not help one that is recomputed, whose backward pass follows at once.
    """

    @functools.wraps(function)
    def with_its_own_graphs(*arguments: Any) -> Any:  # torch finds a graph by the code that it was asked to compile
        return function(*arguments)

    compiled = Compiled(with_its_own_graphs)

    def run(*arguments: Any) -> Any:
        with torch._functorch.config.patch(ban_recompute_materialized_backward=False):
            return compiled(*arguments)

    return run


def with_one_graph(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Use one compiled graph for training, checkpointing and validation alike.

    Without gradients it runs the training graph and drops what that saved. A second graph would take as long to
    compile, and might round differently from the recompute.
    """

    def as_leaf(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor) and argument.is_floating_point():
            return argument.detach().requires_grad_()
        return argument

    def run(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return compiled(*arguments)
        with torch.enable_grad():
            return tree_map_only(torch.Tensor, torch.Tensor.detach, compiled(*map(as_leaf, arguments)))

    return run


@Compiled
def _probe(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
    return tensor + 1, torch.compiler.is_compiling()


def why_uncompiled(device: torch.device) -> str | None:
    """Why some of what this process was asked to compile has run uncompiled, or None if all of it has run compiled."""
    _, is_compiled = _probe(torch.zeros(2, device=device))
    if reason := why_cannot_compile(device) or min(_failures, default=None):
        return reason
    return None if is_compiled else "torch's compiler is turned off"


def _tensors_with_rows(arguments: Sequence[Any]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            if argument.dim():
                yield argument
        elif isinstance(argument, tuple | list):
            yield from _tensors_with_rows(argument)
