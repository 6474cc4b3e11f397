"""From the saver settings as written to what the engine does. The planner reads the same answer."""

from dataclasses import dataclass

import torch

from memtune.config.schema import Config
from memtune.errors import UserError
from memtune.models.decoder import Decoder
from memtune.models.staged import Staged
from memtune.optim.kinds import OptimizerKind


@dataclass(frozen=True)
class Savers:
    layer_major: bool  # a step's micro-batches go through each stage together
    recomputed_blocks: int  # counted from the first
    inputs: str  # where the inputs of those blocks rest: none (on the device) or host
    in_backward: bool
    at_once: bool  # a gradient is stepped as soon as it is complete, since no norm is awaited
    parked_gradients: str  # where gradients wait for their norm, when stepping in backward must also clip
    state: str
    weights: str
    streamed: bool  # one device fetches each block from there
    step_on_host: bool
    notices: tuple[str, ...]


def step_device(config: Config, device: torch.device, sharded: bool) -> torch.device:
    on_host = (
        config.optimizer_step_on == "host" or config.fsdp_cpu_offload or (sharded and config.offload_weights == "host")
    )
    return torch.device("cpu") if on_host else device


def overlaps_reductions(device: torch.device) -> bool:
    """Whether a sharded unit's gradient is reduced during the next unit's backward pass. A CPU has no streams for it."""
    return device.type == "cuda"


def resolve_savers(config: Config, device: torch.device, decoder: Staged, kind: OptimizerKind, sharded: bool) -> Savers:
    notices, blocks = [], len(decoder.block_paths)
    if not blocks:
        notices.append(
            f"The model runs as one stage, since {decoder.unsplittable}. So it has no checkpointing, activation "
            "offload or chunked loss, and all its weights and gradients are on the device during a pass."
        )
    elif config.mlp_tile_tokens and not isinstance(decoder, Decoder):
        notices.append("mlp_tile_tokens does nothing here: only the native decoder's MLP runs in tiles.")
    on_cpu, name = device.type == "cpu", kind.component.__name__
    weights, state = config.offload_weights or "none", config.offload_optimizer or "none"
    if config.fsdp_cpu_offload and weights == "none":
        weights = "host"
    if sharded and weights == "disk":
        raise UserError("offload_weights=disk works on one device. With several, use fsdp_cpu_offload=true.")
    if sharded and not kind.elementwise:
        raise UserError(f"{name} needs whole tensors, so it cannot step on shards. Use an AdamW, or a single device.")
    if not sharded and not config.fsdp_reshard_after_forward:
        notices.append("fsdp_reshard_after_forward does nothing on a single device.")
    step_on_host = step_device(config, device, sharded).type == "cpu" and not on_cpu
    in_backward = bool(config.optimizer_in_bwd)
    if not kind.separable and (in_backward or weights != "none"):
        raise UserError(
            f"{name}'s step depends on all parameters at once, so it cannot run block by block. "
            "Set optimizer_in_bwd=false offload_weights=none, or use another optimizer."
        )
    if kind.paged and state != "none":
        notices.append(f"{name} pages its state to the host by itself, so offload_optimizer={state} is not used.")
        state = "none"
    if on_cpu:
        host_savers = {
            "offload_optimizer=host": state == "host",
            "fsdp_cpu_offload" if config.fsdp_cpu_offload else "offload_weights=host": weights == "host",
            "optimizer_step_on=host": config.optimizer_step_on == "host",
            "enable_activation_offloading": config.enable_activation_offloading,
        }
        if idle := [setting for setting, asked in host_savers.items() if asked]:
            notices.append(
                f"On a CPU the host is the device, so this saves nothing: {', '.join(idle)}. Disk offload does."
            )
        weights = "none" if weights == "host" and not sharded else weights
    if state == "host" and (on_cpu or step_on_host):
        state = "none"  # it is already where it is used

    streamed = weights != "none" and not sharded
    layer_major = in_backward or streamed or sharded
    grouped = layer_major and config.gradient_accumulation_steps > 1
    checkpointing = config.enable_activation_checkpointing
    if config.enable_activation_offloading:
        if checkpointing is False:
            notices.append("enable_activation_offloading moves blocks' inputs, so it turns checkpointing on.")
        checkpointing = True
    elif checkpointing is None:
        checkpointing = grouped or config.checkpoint_blocks is not None
    if not checkpointing and config.checkpoint_blocks:
        notices.append("checkpoint_blocks does nothing with enable_activation_checkpointing=false.")
    if (config.checkpoint_blocks or 0) > blocks > 0:
        notices.append(f"checkpoint_blocks is {config.checkpoint_blocks}, and the model has {blocks}: all recompute.")
    recomputed = min(blocks, blocks if config.checkpoint_blocks is None else config.checkpoint_blocks) * checkpointing
    if streamed and recomputed < blocks:
        if config.enable_activation_checkpointing is False or config.checkpoint_blocks is not None:
            notices.append(
                "offload_weights checkpoints every block: a kept graph would hold its weights on the device."
            )
        recomputed = blocks
    offload_inputs = grouped if config.enable_activation_offloading is None else config.enable_activation_offloading

    parked = "none"
    if in_backward and config.clip_grad_norm is not None:
        shards_on_host = sharded and weights == "host"
        parked = "disk" if "disk" in (state, weights) else "none" if on_cpu or shards_on_host else "host"
        if on_cpu and parked == "none":
            notices.append(
                "Clipping holds every gradient until the norm is known: on a CPU, add offload_optimizer=disk."
            )
    inputs = "host" if offload_inputs and not on_cpu else "none"
    at_once = in_backward and config.clip_grad_norm is None
    return Savers(
        layer_major,
        recomputed,
        inputs,
        in_backward,
        at_once,
        parked,
        state,
        weights,
        streamed,
        step_on_host,
        tuple(notices),
    )
