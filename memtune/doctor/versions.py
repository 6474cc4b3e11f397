"""The versions of the libraries that are installed, and their conflicts."""

import importlib.metadata
import platform
from collections.abc import Iterator

_LIBRARIES = (
    "memtune",
    "torch",
    "triton",
    "torchao",
    "bitsandbytes",
    "transformers",
    "datasets",
    "safetensors",
    "huggingface_hub",
)


def describe_versions() -> Iterator[str]:
    from packaging.requirements import Requirement

    yield f"Python {platform.python_version()}"
    # Reversed, so that of two copies of a library, the one that Python imports is kept.
    found_in_order = reversed(list(importlib.metadata.distributions()))
    installed = {d.name.lower().replace("-", "_"): d for d in found_in_order}
    for name in _LIBRARIES:
        if name not in installed:
            yield f"{name} is not installed"
            continue
        yield f"{name} {installed[name].version}"
        for need in map(Requirement, installed[name].requires or []):
            found = installed.get(need.name.lower().replace("-", "_"))
            applies = not need.marker or need.marker.evaluate({"extra": ""})
            if found and applies and not need.specifier.contains(found.version, prereleases=True):
                yield f"CONFLICT: {name} needs {need.name}{need.specifier}, and {found.version} is installed"
