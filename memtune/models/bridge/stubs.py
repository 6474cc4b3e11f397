"""Running a `transformers` model with stubs in the place of its modules or its weights."""

import contextlib
import logging
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

_MAP_NORESERVE = 0x4000  # or Linux would refuse a table that is larger than the host's memory


def bare_options(model: Any) -> dict[str, bool]:
    """Keyword arguments that turn off the model's cache, and whatever its config has it collect from the blocks."""
    config = model.config.get_text_config()
    asked = [
        key for key in ("output_router_logits", "output_hidden_states", "output_attentions") if getattr(config, key, 0)
    ]
    return dict.fromkeys(("use_cache", *asked), False)


class _Stub(nn.Module):
    def __init__(self, real: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__.update(real=real, forward=function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["real"], name)  # a model may ask a block what kind it is


@contextlib.contextmanager
def stubbed(model: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Temporarily replace the modules at these paths with functions."""
    real = {path: model.get_submodule(path) for path in functions}
    try:
        for path, function in functions.items():
            model.set_submodule(path, _Stub(real[path], function))
        yield
    finally:
        for path, module in real.items():
            model.set_submodule(path, module)


@contextlib.contextmanager
def zero_weights(model: nn.Module) -> Iterator[None]:
    """Temporarily give the model zero weights on the host. They are pages that are only read, so they take no memory."""
    slots = [(m, name, p) for m in model.modules() for name, p in m.named_parameters(recurse=False)]
    pages = mmap.mmap(
        -1, max(p.nbytes for *_, p in slots), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    )
    zeros = torch.frombuffer(pages, dtype=torch.uint8)
    transformers_log = logging.getLogger("transformers")
    level = transformers_log.level
    try:
        for module, name, p in slots:
            values = zeros[: p.nbytes].view(p.dtype).view(p.shape)
            if p.dtype == torch.int64:  # a model may divide by these, as by the sizes of its tables
                values = torch.ones_like(values)
            setattr(module, name, nn.Parameter(values, p.requires_grad))
        transformers_log.setLevel(logging.ERROR)  # it would warn that its GPU kernels cannot run on the host
        with torch.random.fork_rng([]):
            yield
    finally:
        transformers_log.setLevel(level)
        for module, name, p in slots:
            setattr(module, name, p)
