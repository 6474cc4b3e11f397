"""Building a `transformers` model without weights, and running it with stand-ins for some of its parts."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from memtune.errors import UserError, first_line
from memtune.models.linear import Linear
from memtune.runtime.description import sees_images


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def build(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model with its parameters on the meta device. The tables that it works out for itself, as RoPE's, are real."""
    import transformers

    factory = transformers.AutoModelForCausalLM
    if sees_images({"model_type": config.model_type}):
        factory = transformers.AutoModelForImageTextToText
    elif config.is_encoder_decoder or not (
        trust_remote_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise UserError(f"The model's type is '{config.model_type}', which is not a causal language model.")
    try:
        with torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta):
            model = factory.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UserError(f"transformers cannot build this {config.model_type} model: {first_line(error)}") from error
    _plain_parameters(model, dtype)
    for path, module in list(model.named_modules()):
        if type(module) is nn.Linear or type(module).__name__ in ("Conv1D", "FalconLinear"):
            model.set_submodule(path, _own_linear(module))
    return model


def _plain_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Make every stored tensor a parameter with rows, and those that train of one type, as the engine needs them."""
    stored = model.state_dict(keep_vars=True)
    replacements: dict[int, nn.Parameter] = {}
    for name, tensor in stored.items():
        trains = tensor.requires_grad
        shape = torch.empty(tensor.shape or 1, dtype=dtype if trains else tensor.dtype, device="meta")
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, replacements.setdefault(id(tensor), nn.Parameter(shape, trains)))


def _own_linear(module: Any) -> Linear:
    """memtune's layer in the place of torch's, so that it can hold NF4 and take an adapter."""
    transposed = type(module).__name__ == "Conv1D"
    weight = nn.Parameter(module.weight.T.contiguous()) if transposed else module.weight
    with torch.device("meta"):
        layer = Linear(weight.shape[1], weight.shape[0])
    layer.weight, layer.bias, layer.stored_transposed = weight, module.bias, transposed
    return layer


def bare_options(model: Any) -> dict[str, bool]:
    """For a call in which the model should collect nothing from its blocks."""
    config = model.config.get_text_config()
    asked = [
        key for key in ("output_router_logits", "output_hidden_states", "output_attentions") if getattr(config, key, 0)
    ]
    return dict.fromkeys(("use_cache", *asked), False)


class _StandIn(nn.Module):
    def __init__(self, real: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__.update(real=real, forward=function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["real"], name)  # a model may ask a block what kind it is


@contextlib.contextmanager
def standing_in(model: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """For a while, the modules at these paths are functions."""
    real = {path: model.get_submodule(path) for path in functions}
    try:
        for path, function in functions.items():
            model.set_submodule(path, _StandIn(real[path], function))
        yield
    finally:
        for path, module in real.items():
            model.set_submodule(path, module)


@contextlib.contextmanager
def zero_weights(model: nn.Module) -> Iterator[None]:
    """For a while, the model runs on the host. Its weights are pages of zeros that are only read, so take no memory."""
    slots = [(m, name, p) for m in model.modules() for name, p in m.named_parameters(recurse=False)]
    zeros = torch.from_numpy(np.zeros(max(p.nbytes for *_, p in slots), np.uint8))
    try:
        for module, name, p in slots:
            setattr(module, name, nn.Parameter(zeros[: p.nbytes].view(p.dtype).view(p.shape), p.requires_grad))
        with torch.random.fork_rng([]):
            yield
    finally:
        for module, name, p in slots:
            setattr(module, name, p)
