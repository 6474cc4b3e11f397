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
    return getattr(model, "router_aux_loss_coef", 0) or getattr(
        model.config.get_text_config(), "router_aux_loss_coef", 0
    )


@contextlib.contextmanager
def router_logits(model: Any, block: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Collects the logits of the block's routers, each [tokens, experts], if they have a loss."""
    found: list[torch.Tensor] = []
    stated = (model.get_decoder()._can_record_outputs or {}).get("router_logits", []) if has_router_loss(model) else []
    with contextlib.ExitStack() as hooks:
        for where in stated if isinstance(stated, list) else [stated]:

            def keep(module: nn.Module, inputs: Any, output: Any, index: int = getattr(where, "index", 0)) -> None:
                found.append((output[index] if isinstance(output, tuple) else output).flatten(0, -2))

            kind: Any = getattr(where, "target_class", where)
            name = (getattr(where, "layer_name", None) or "").strip(".")
            for path, module in block.named_modules():
                if isinstance(module, kind) and (not name or f".{name}." in f".{path}."):
                    hooks.enter_context(module.register_forward_hook(keep))
        yield found


def router_loss(model: Any, logits: Sequence[torch.Tensor]) -> torch.Tensor:
    balance = sys.modules[type(model).__module__].load_balancing_loss_func
    chosen = model.config.get_text_config().num_experts_per_tok
    return router_loss_weight(model) * balance(tuple(logits), logits[0].shape[-1], chosen)
