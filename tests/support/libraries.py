"""Libraries that only some tests need. A machine with a GPU and no network may lack them."""

from importlib.util import find_spec

import pytest

OPTIONAL = (
    "bitsandbytes",
    "datasets",
    "gguf",
    "hatchling",
    "mlflow",
    "openpyxl",
    "peft",
    "PIL",
    "tensorboard",
    "torchao",
)


class Optional:
    """Stands for a module. Using it imports the module, or skips the test if that is absent."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # pytest asks these of everything in a test module
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


def absent_library_behind(error):
    """The optional library whose absence caused this error, if that is what did."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError):
            library = (error.name or "").partition(".")[0]
            if library in OPTIONAL and not find_spec(library):
                return library
        error = error.__cause__ or error.__context__
    return None
