"""The null GPU: a stub CUDA driver whose kernels do nothing, under the real CUDA 13 build of torch.

It needs Linux on x86-64, and gcc. To run anything on it:

    .venv-cuda/bin/python -m tests.null_gpu -m memtune run full_finetune_single_device --config ...

These environment variables describe the card. The defaults are an RTX 4090's, but for its memory.

    NULLGPU_NAME          none  the card that it stands for, by which the planner knows its rates
    NULLGPU_SM            89    compute capability
    NULLGPU_GIB           80    memory
    NULLGPU_COUNT         1     number of cards
    NULLGPU_TFLOPS        165   speed of matmuls in 16 bits, doubled in fp8 and int8
    NULLGPU_FP32_TFLOPS   83    speed of matmuls in fp32
    NULLGPU_MEMORY_GBPS   920   speed of the card's memory
    NULLGPU_GBPS          25    speed of the link in each direction
    NULLGPU_HOST          0     1: the clock also counts the process's CPU time
    NULLGPU_PIN_MIB       none  a limit on pinned host memory, as under WSL2
    NULLGPU_NO_PAGING     0     1: managed memory is refused, as it can be under WSL2
    NULLGPU_NO_EXPANDING  0     1: torch's expandable segments fail, as on some virtual GPUs
    NULLGPU_NO_GRAPHS     0     1: every capture of a CUDA graph fails
    NULLGPU_OLD_DRIVER    0     1: the driver is too old for this torch
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_SOURCES = Path(__file__).parent
_REPLACED = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13")


def _package_folder(name):
    return Path(find_spec(name).submodule_search_locations[0])


def _functions_in(*arguments):
    listing = subprocess.check_output(["nm", "--defined-only", *arguments], text=True)
    return set(re.findall(r" T ((?:__)?cu\w+)", listing))


def _build(folder):
    """One library stands for the driver, the runtime and cuBLAS. Whatever the C files leave out just succeeds."""
    headers, libraries = (_package_folder("nvidia.cu13") / name for name in ("include", "lib"))
    compiler_headers = _package_folder("triton") / "backends/nvidia/include"  # the runtime's package lacks these

    def gcc(*arguments):
        subprocess.run(
            ["gcc", "-O1", "-fPIC", f"-I{headers}", f"-I{compiler_headers}", *arguments], cwd=folder, check=True
        )

    gcc("-c", *(_SOURCES / name for name in ("device.c", "memory.c", "clock.c", "blas.c")))
    objects = sorted(folder.glob("*.o"))
    names = _functions_in("--dynamic", *(libraries / name for name in _REPLACED))
    names |= set(re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text()))
    names -= _functions_in(*objects)
    names.discard("cuCtxGetDevice_v2")  # torch would prefer it to the stub's cuCtxGetDevice, and get no answer
    aliases = [f'int {name}(void) __attribute__((alias("succeed")));' for name in sorted(names)]
    (folder / "rest.c").write_text("\n".join(["static int succeed(void) { return 0; }", *aliases]))
    gcc("-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", *objects, "rest.c", "-ldl")
    gcc("-shared", "-o", "libnvidia-ml.so.1", _SOURCES / "nvml.c")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def environment(**card):
    """The environment of a process on the null GPU, as in `environment(sm=75, gib=16)`. Builds the stub if need be."""
    home = Path(sys.prefix, "null_gpu")
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))) + Path(__file__).read_bytes()
    built = home / hashlib.sha1(sources).hexdigest()[:12]
    if not built.is_dir():
        home.mkdir(exist_ok=True)
        _build(partial := Path(tempfile.mkdtemp(dir=home)))
        partial.rename(built)
    return {
        "MEMTUNE_TRUSTED_KERNELS": "all",  # no kernel has values here, so each would fail its check
        **os.environ,
        **{f"NULLGPU_{name.upper()}": str(value) for name, value in card.items()},
        "LD_PRELOAD": str(built / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(built),
        "TRITON_LIBCUDA_PATH": str(built),
        "OMP_NUM_THREADS": "1",
        "THP_MEM_ALLOC_ENABLE": "0",
        # Kernels that were tuned on a stub must never be found by a real card.
        "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
        "TRITON_CACHE_DIR": str(home / "triton"),
    }


def is_loaded():
    return "null_gpu" in os.environ.get("LD_PRELOAD", "")
