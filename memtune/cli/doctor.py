"""Print versions and conflicts, then check that each saver and optimizer gives the plain loop's result on this device.

It uses a tiny model with random weights, and downloads nothing.
"""

import argparse
import importlib.metadata
import platform
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from memtune.errors import RunFailed, UserError, first_line, log

_LIBRARIES = (
    "memtune",
    "torch",
    "torchao",
    "bitsandbytes",
    "transformers",
    "datasets",
    "safetensors",
    "huggingface_hub",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose overrides hold this text")


def _versions() -> Iterator[str]:
    from packaging.requirements import Requirement

    yield f"Python {platform.python_version()}"
    installed = {d.name.lower().replace("-", "_"): d for d in importlib.metadata.distributions()}
    for name in _LIBRARIES:
        yield f"{name} {installed[name].version}" if name in installed else f"CONFLICT: {name} is not installed"
        for need in map(Requirement, (installed[name].requires or []) if name in installed else []):
            found = installed.get(need.name.lower().replace("-", "_"))
            applies = not need.marker or need.marker.evaluate({"extra": ""})
            if found and applies and not need.specifier.contains(found.version, prereleases=True):
                yield f"CONFLICT: {name} needs {need.name}{need.specifier}, and {found.version} is installed"


def run(arguments: argparse.Namespace) -> None:
    print(*_versions(), sep="\n", flush=True)
    from memtune.run.selfcheck import CHECKS, distance_from_plain_loop
    from memtune.runtime.compiler import obstacle
    from memtune.runtime.device import claim_device, device_name, has_fp8, has_native_bf16

    device, failures = claim_device(arguments.device), 0
    checks = {overrides: tolerance for overrides, tolerance in CHECKS.items() if arguments.only in overrides}
    if not checks:
        raise UserError(f"No check holds '{arguments.only}'. Try offload, compile or an optimizer's name.")
    print(f"Device: {device_name(device)}, {'with' if has_native_bf16(device) else 'without'} native bf16")
    print(f"Compiler: {obstacle(device) or 'ready'}\n\nDistance from the plain loop's change in weights:", flush=True)
    log.disabled = True
    for overrides, tolerance in checks.items():
        if "Fp8" in overrides and not has_fp8(device):
            print(f"  skipped: this GPU has no fp8  {overrides}")
            continue
        # In the working folder, since the system's temporary one is often in memory, where disk offload is refused.
        with (
            tempfile.TemporaryDirectory(dir=".", prefix=".memtune-doctor-") as scratch,
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                distance = distance_from_plain_loop(overrides.split(), arguments.device, Path(scratch))
                passed, detail = distance <= tolerance, f"{distance:.1e}"
            except Exception as error:  # one broken library must not hide the other results
                passed, detail = False, first_line(error)
        failures += not passed
        print(f"  {'ok' if passed else 'FAILED':<7}{detail}  {overrides}", flush=True)
    if failures:
        raise RunFailed(f"{failures} of {len(checks)} checks failed. Avoid those settings on this machine.")
