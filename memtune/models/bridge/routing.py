"""The loss that keeps a mixture of experts balanced. It needs the routers' logits from every block."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn


def has_router_loss(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False) and router_loss_weight(model))


def router_loss_weight(model: Any) -> float:
    if not any("expert" in name or "router" in name for name, _ in model.named_parameters()):
        return 0  # a family's config has the setting even if the model is dense
    in_config = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
    return getattr(model, "router_aux_loss_coef", 0) or in_config


def _recorders(model: Any) -> list[Any]:
    """The recorders with which `transformers` finds this model's routers, or none if the routers have no loss."""
    if not has_router_loss(model):
        return []
    stated = (model.get_decoder()._can_record_outputs or {}).get("router_logits", [])
    return stated if isinstance(stated, list) else [stated]


@contextlib.contextmanager
def router_logits(model: Any, block: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Collects the logits of the block's routers, each [tokens, experts], if they have a loss."""
    logits: list[torch.Tensor] = []
    with contextlib.ExitStack() as hooks:
        for recorder in _recorders(model):

            def keep(module: nn.Module, inputs: Any, output: Any, index: int = getattr(recorder, "index", 0)) -> None:
                logits.append((output[index] if isinstance(output, tuple) else output).flatten(0, -2))

            router_class: Any = getattr(recorder, "target_class", recorder)
            name = (getattr(recorder, "layer_name", None) or "").strip(".")
            for path, module in block.named_modules():
                if isinstance(module, router_class) and (not name or f".{name}." in f".{path}."):
                    hooks.enter_context(module.register_forward_hook(keep))
        yield logits


def router_loss(model: Any, logits: Sequence[torch.Tensor]) -> torch.Tensor:
    balance = sys.modules[type(model).__module__].load_balancing_loss_func
    experts_per_token = model.config.get_text_config().num_experts_per_tok
    return router_loss_weight(model) * balance(tuple(logits), logits[0].shape[-1], experts_per_token)
