"""The checks behind `memtune doctor`: each saver and optimizer against a plain `transformers` loop, on this device."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch

from memtune.config import Config, load_config
from memtune.config.libraries import import_library
from memtune.data.loader import Data
from memtune.engine.engine import Engine
from memtune.engine.model import Model
from memtune.errors import UserError
from memtune.losses import CrossEntropy
from memtune.optim.kinds import describe
from memtune.runtime.device import claim_device

_SHAPE = (
    "{hidden_size: 128, intermediate_size: 256, num_hidden_layers: 3, num_attention_heads: 4, "
    "num_key_value_heads: 2, vocab_size: 1024}"
)
_JOB = (
    f"model.overrides={_SHAPE}", "model.random_weights=true", "dataset.source=synthetic", "dataset.max_seq_len=48",
    "batch_size=2", "gradient_accumulation_steps=2", "max_steps=3", "lr_scheduler=null", "dtype=fp32", "compile=false",
    "optimizer=torch.optim.SGD", "optimizer.lr=0.1", "optimizer.momentum=0.9",
)  # fmt: skip
_ALL_SAVERS = "optimizer_in_bwd=true clip_grad_norm=0.5 offload_optimizer=host offload_weights=host"
_OPTIMIZERS = (
    "torch.optim.AdamW", "memtune.optim.AdamW", "memtune.optim.AdamW8bit", "bitsandbytes.optim.AdamW8bit",
    "bitsandbytes.optim.PagedAdamW", "bitsandbytes.optim.PagedAdamW8bit", "bitsandbytes.optim.AdEMAMix8bit",
    "bitsandbytes.optim.PagedAdEMAMix8bit", "torchao.optim.AdamW8bit", "torchao.optim.AdamW4bit", "torchao.optim.AdamWFp8",
)  # fmt: skip
# Each check's overrides, and how far the weights' change may be from the plain loop's, as a share of that change.
CHECKS: dict[str, float] = {
    "loss.chunk_tokens=16": 1e-3,
    "enable_activation_checkpointing=true": 1e-3,
    "enable_activation_offloading=true": 1e-3,
    "mlp_tile_tokens=32": 1e-3,
    "optimizer_in_bwd=true": 1e-3,
    "optimizer_in_bwd=true clip_grad_norm=0.5": 1e-3,
    "offload_optimizer=host": 1e-3,
    "offload_optimizer=disk": 1e-3,
    "offload_weights=host": 1e-3,
    "offload_weights=disk": 1e-3,
    "optimizer_step_on=host": 1e-3,
    _ALL_SAVERS: 1e-3,
    "compile=true": 1e-3,
    "dtype=bf16 optimizer.lr=0.5": 0.15,  # reaches the GPU's variable-length attention; rounding sets the tolerance
    "dtype=bf16 optimizer.lr=0.5 compile=true": 0.15,
    **{f"optimizer={path} optimizer.lr=1e-3 optimizer.eps=1e-6 {_ALL_SAVERS}": 0.03 for path in _OPTIMIZERS},
}


def _plain_loop(config: Config, model: Model, device: torch.device) -> tuple[dict[str, torch.Tensor], ...]:
    with contextlib.suppress(UserError):
        import_library("torchao")  # transformers would import it, and not quietly
    from transformers import AutoConfig, AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model.settings), dtype=torch.float32).to(device)
    source = model.tensors()
    first = {name: source.read(name, range(len(shape)), shape.dtype).float() for name, shape in model.shapes.items()}
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            parameter.copy_(first[name])
    kind = describe(config, device)
    groups = [{"params": [p]} | ({"weight_decay": 0.0} if p.dim() < 2 else {}) for p in reference.parameters()]
    optimizer = kind.component(groups, **kind.arguments)
    for step in Data(config):
        ids = torch.cat([batch.input_ids for batch in step.batches]).view(-1, config.dataset.max_seq_len).to(device)
        reference(ids, labels=ids).loss.backward()
        if config.clip_grad_norm:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), config.clip_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return first, {name: parameter.detach().cpu() for name, parameter in reference.named_parameters()}


def distance_from_plain_loop(overrides: Sequence[str], device: str, scratch: Path) -> float:
    config = load_config("smollm2_135M_full", [*_JOB, f"device={device}", f"output_dir={scratch}", *overrides])
    first, last = _plain_loop(config, Model(config), claim_device(device))
    with contextlib.closing(Engine(Model(config), config)) as engine:
        for step in Data(config):
            engine.train_step(step.batches, CrossEntropy(config))
        error = sum((engine.tensor(name).float() - last[name]).square().sum().item() for name in last)
    return (error / sum((last[name] - first[name]).square().sum().item() for name in last)) ** 0.5
