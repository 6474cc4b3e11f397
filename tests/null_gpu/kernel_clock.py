"""Puts every kernel on the null GPU's clock, and not only the matmuls and copies that the stub charges by itself.

A kernel takes the longer of its arithmetic and its memory traffic, at the card's full rates, and at least two
microseconds. Watching every operator slows the host, so measure the host's time in another step.
"""

import collections
import contextlib
import ctypes
import sys
import threading

import torch
import torch.distributed as dist
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from tests.null_gpu import kernel_costs
from tests.null_gpu.counters import driver, live_counters

SHORTEST_KERNEL = 2e-6
_ARITHMETIC, _TO_CARD, _TO_HOST = range(3)  # of `Engine`
_CUDA_TYPES = {torch.float16: 2, torch.bfloat16: 14}  # of `cudaDataType`, in which fp32 is 0
_NATIVE = ("aten", "prims", "bitsandbytes", "inductor", "_C", "xformers")  # operators that launch kernels by themselves
_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
_OnReplay = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _occupy(engine, seconds, stream=None):
    driver().null_gpu_occupy((stream or torch.cuda.current_stream()).cuda_stream, engine, seconds)


class _Collective(dist.Work):
    """As with NCCL, waiting makes the current stream wait, and not the host."""

    def __init__(self, done):
        super().__init__()
        self.done = done

    def wait(self, timeout=None):
        torch.cuda.current_stream().wait_event(self.done)
        return True


class _Graph:
    """The kernels of a CUDA graph: the seconds of those that always take the same time, and what prices each of the others."""

    def __init__(self):
        self.spent, self.varying = collections.Counter(), []


class _Clock(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, example_tokens, names):
        super().__init__()
        self.spent, self.example_tokens = collections.Counter(), example_tokens
        self.thread, self.names = threading.local(), names
        self.graphs = collections.defaultdict(_Graph)
        self.link_stream, self.collectives = torch.cuda.Stream(), []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def charge(self, cost, launches=1, cublas_seconds=0.0):
        """`cublas_seconds` is the arithmetic that the stub has charged already."""
        graph = self.graphs[key] if (key := driver().null_gpu_capturing()) else None
        if callable(cost):  # it depends on the values in the kernel's tensors when that runs
            return graph.varying.append(cost) if graph else self.charge(cost())
        spent = graph.spent if graph else self.spent
        arithmetic = cost.flops / driver().null_gpu_flops_rate(_CUDA_TYPES.get(cost.dtype, 0))
        seconds = max(arithmetic, cost.traffic / driver().null_gpu_memory_rate(), SHORTEST_KERNEL * launches)
        if cublas_seconds or cost.kind == "matmuls":
            live_counters().flops += cost.flops
            spent["matmuls"] += arithmetic + cublas_seconds
            spent["matmuls waiting for memory"] += max(0, seconds - arithmetic - cublas_seconds)
        else:
            spent[cost.kind] += seconds
        _occupy(_ARITHMETIC, max(0, seconds - cublas_seconds))
        if paging := cost.managed * driver().null_gpu_paged_share() / driver().null_gpu_link_rate():
            self.spent["paging"] += 2 * paging  # the kernel waits while pages leave, and then while its own arrive
            _occupy(_TO_HOST, paging)
            _occupy(_TO_CARD, paging)
        return None

    def on_replay(self, key):
        """The stub charges the time that was recorded with the graph."""
        assert key in self.graphs, (
            "this graph was captured before the clock began to watch, so its kernels would be free"
        )
        self.spent.update(self.graphs[key].spent)
        for cost in self.graphs[key].varying:
            self.charge(cost)

    def on_launch(self, name, arguments):
        """The stub calls this for every kernel. Those of Triton are known by the call on Python's stack that launches them."""
        name = (name or b"").decode()
        if "kDequantizeBlockwise" in name:
            return self._charge_launch(name, kernel_costs.of_dequantising(name, arguments))
        if "gemm_4bit" in name:
            return self._charge_launch(name, kernel_costs.of_4_bit_matmul(sys._getframe(1)))
        frame = sys._getframe(1)
        while frame := frame.f_back:
            if frame.f_code is CachingAutotuner.run.__code__:
                kernel, args = frame.f_locals["self"], frame.f_locals["args"]
                cost = kernel_costs.of_compiled_kernel(kernel, args, self.example_tokens)
                return self._charge_launch("flex_attention" if cost.flops else kernel.fn.__name__, cost)
            if frame.f_code is JITFunction.run.__code__:
                kernel, bound = frame.f_locals["self"], frame.f_locals["bound_args"]
                return self._charge_launch(kernel.fn.__name__, kernel_costs.of_triton_kernel(kernel, bound))
            if frame.f_code is _Clock._run_operator.__code__:
                return None
        return self._charge_launch(name, kernel_costs.Cost("unknown kernels", 0))

    def _charge_launch(self, name, cost):
        self.names.add(name)
        self.charge(cost)
        self.thread.charged = getattr(self.thread, "charged", 0) + 1

    def _run_operator(self, operator, args, kwargs):
        counters = live_counters()
        launches, arithmetic = counters.launches - getattr(self.thread, "charged", 0), counters.matmul_seconds
        result = operator(*args, **kwargs)
        if launches := counters.launches - getattr(self.thread, "charged", 0) - launches:
            cost = kernel_costs.of_operator(operator, args, kwargs, result)
            self.names.add(f"{operator.name()} in {cost.dtype}" if cost.flops else operator.name())
            arithmetic = counters.matmul_seconds - arithmetic
            if arithmetic and launches > 1:  # it copied an operand, or what it adds to, before the matmul
                self.charge(kernel_costs.Cost("other kernels", 2 * kernel_costs.size_of(result)), launches - 1)
                launches = 1
            self.charge(cost, launches, arithmetic)
        return result

    def _run_collective(self, operator, args, kwargs):
        """In a ring of N cards, each sends and receives (N - 1) / N of the whole tensor, and twice that for a sum."""
        result, name = operator(*args, **kwargs), operator.name()
        group = next(dist.ProcessGroup.unbox(one) for one in args if isinstance(one, torch.ScriptObject))
        size = max(kernel_costs.size_of(args[0]), kernel_costs.size_of(args[1]))
        if not size:
            return result
        seconds = (2 if "allreduce" in name else 1) * size * (1 - 1 / group.size()) / driver().null_gpu_link_rate()
        self.spent["collectives, beside the kernels"] += seconds
        self.link_stream.wait_stream(torch.cuda.current_stream())
        _occupy(_TO_CARD, seconds, self.link_stream)
        self.collectives.append(work := _Collective(self.link_stream.record_event()))
        arguments = dict(zip((one.name for one in operator._schema.arguments), args, strict=False)) | kwargs
        if not arguments.get("async_op", True):
            work.wait()
        return (*result[:-1], work.boxed())

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if set(types) - {torch.Tensor}:  # a subclass of tensor, whose own operators come back here
            return NotImplemented
        if not isinstance(operator, torch._ops.OpOverload) or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":
            return self._run_collective(operator, args, kwargs)
        if operator.namespace not in _NATIVE or operator.name() == "bitsandbytes::gemm_4bit":
            # It is written in Python, so the operators and the kernels that it calls are charged.
            for key in (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CompositeExplicitAutograd):
                if operator.has_kernel_for_dispatch_key(key):
                    with self:
                        return operator._op_dk(key, *args, **kwargs)
        return self._run_operator(operator, args, kwargs)


@contextlib.contextmanager
def every_kernel(example_tokens=2048, names=None):
    """Within this context every kernel takes time. It yields a counter of the seconds that each kind of kernel has taken.

    `example_tokens` is the length of an example, for FlexAttention, whose arguments do not show it. The name of each
    kernel, or of its operator, is added to the set `names`.
    """
    clock, failures = _Clock(example_tokens, set() if names is None else names), []

    @contextlib.contextmanager
    def listening(name, signature, function):
        @torch.compiler.disable
        def call(*arguments):
            try:
                function(*arguments)
            except Exception as error:  # ctypes would print it, and go on
                failures.append(error)

        callback, listener = signature(call), ctypes.c_void_p.in_dll(driver(), name)
        listener.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield
        finally:
            listener.value = None

    on_launch = listening("null_gpu_on_launch", _OnLaunch, clock.on_launch)
    with on_launch, listening("null_gpu_on_replay", _OnReplay, clock.on_replay), clock:
        yield clock.spent
    if failures:
        raise failures[0]
