"""Building a `transformers` model without weights."""

import copy
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from memtune.config.libraries import import_models
from memtune.errors import UserError, first_line
from memtune.models.bridge.tracing import path_of
from memtune.models.kernels.experts import MATRICES, Experts, Gate, expert_paths
from memtune.quant.linear import Linear

_LARGE = 1 << 28  # elements; no table that a model works out for itself has as many


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A module makes its weight before that becomes a parameter, and a table may be larger than the host's memory."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if (
            function is torch.empty
            and (shape := function(*arguments, **options | {"device": "meta"})).numel() >= _LARGE
        ):
            return shape
        return function(*arguments, **options)


def has_only_a_vision_class(config: Any) -> bool:
    """Whether `transformers` can build the language model only together with its towers, as for Muse Glimmer."""
    transformers, kind = import_models(), type(config)
    sees = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return sees and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def build(config: Any, dtype: torch.dtype, trust_remote_code: bool, with_towers: bool, own_experts: bool) -> Any:
    """The model with its parameters on the meta device. The tables that it works out for itself, as RoPE's, are real.

    With `own_experts`, memtune's module takes the place of experts that are of the usual kind.
    """
    transformers = import_models()
    factory = transformers.AutoModelForCausalLM
    if with_towers:
        factory = transformers.AutoModelForImageTextToText
    elif config.is_encoder_decoder or not (
        trust_remote_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise UserError(f"The model's type is '{config.model_type}', which is not a causal language model.")
    try:
        with torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta), _LargeTensorsOnMeta():
            model = factory.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UserError(f"transformers cannot build this {config.model_type} model: {first_line(error)}") from error
    _plain_parameters(model, dtype)
    for path, module in list(model.named_modules()):
        if type(module) is nn.Linear or type(module).__name__ in ("Conv1D", "FalconLinear"):
            model.set_submodule(path, _as_memtune_linear(module))
    if own_experts:
        for path in expert_paths(model):
            if _are_usual_experts(module := model.get_submodule(path)):
                model.set_submodule(path, _as_memtune_experts(module))
    return model


def paths_in_whole_model(language_model: Any, config: Any) -> dict[str, str]:
    """Where a language model's decoder and head are in the model that also sees or hears."""
    transformers = import_models()
    classes = (getattr(transformers, name, None) for name in config.architectures or ())
    if (whole_class := next(classes, None)) in (None, type(language_model)):
        return {}
    with torch.device("meta"):
        whole = whole_class(copy.deepcopy(config))
    parts = {
        path_of(language_model, language_model.get_decoder()): path_of(whole, whole.get_decoder()),
        path_of(language_model, language_model.get_output_embeddings()): path_of(whole, whole.get_output_embeddings()),
    }
    return {ours: theirs for ours, theirs in parts.items() if ours and theirs and ours != theirs}


def _plain_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Make every stored tensor a parameter of at least one dimension, and give the trained ones one dtype, as the engine needs."""
    stored = model.state_dict(keep_vars=True)
    replacements: dict[int, nn.Parameter] = {}
    for name, tensor in stored.items():
        trains = tensor.requires_grad
        shape = torch.empty(tensor.shape or 1, dtype=dtype if trains else tensor.dtype, device="meta")
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, replacements.setdefault(id(tensor), nn.Parameter(shape, trains)))


def _as_memtune_linear(module: Any) -> Linear:
    """memtune's layer in the place of torch's, so that it can hold NF4 and take an adapter."""
    transposed = type(module).__name__ == "Conv1D"
    weight = nn.Parameter(module.weight.T.contiguous()) if transposed else module.weight
    layer = Linear(weight.shape[1], weight.shape[0], stored_transposed=transposed)
    layer.weight, layer.bias = weight, module.bias
    return layer


def _are_usual_experts(module: Any) -> bool:
    """Whether the module's experts are plain gated MLPs with no bias, going by the flags that `transformers` sets on it."""
    gate = getattr(type(module), "_apply_gate", None)
    is_unusual = getattr(module, "is_transposed", True) or getattr(module, "has_post_expert_norm", False)
    has_two_matrices = [name for name, _ in module.named_parameters()] == list(MATRICES)
    return has_two_matrices and not is_unusual and getattr(gate, "__name__", "") == "_default_apply_gate"


def _as_memtune_experts(module: Any) -> Experts:
    count, hidden_size, intermediate_size = module.down_proj.shape
    experts = Experts(count, hidden_size, intermediate_size, Gate(module.act_fn))
    for name in MATRICES:
        setattr(experts, name, getattr(module, name))
    return experts
