"""Resolves the config's saver settings into what the engine does. The planner reads the same result."""

from dataclasses import dataclass

import torch

from memtune.config.schema import Config
from memtune.engine.state_queue import LARGEST_WINDOW
from memtune.errors import UserError
from memtune.models.stages import StagedModel
from memtune.optim.groups import Optimizers
from memtune.runtime.device import has_fp8, has_gpu_kernels, has_native_bf16, is_host, is_present


@dataclass(frozen=True)
class Savers:
    layer_major: bool  # a step's micro-batches go through each stage together
    recomputed_blocks: int  # how many blocks are recomputed, counted from the first
    keeps_graphs: bool  # some blocks are not recomputed
    keeps_attention: bool  # a recomputed block keeps its attention's output beside its input
    inputs: str  # where the inputs of recomputed blocks rest: none (on the device) or host
    in_backward: bool
    step_immediately: bool  # a gradient is stepped as soon as it is complete, since no norm is awaited
    pending_gradients: str  # where gradients wait for their norm, when stepping in backward must also clip
    state: str
    weights: str
    streamed: bool  # a single device fetches each block from where `weights` says
    resident_blocks: int  # but for this many
    step_on_host: bool
    reads_tables_whole: bool  # see `StateQueue`
    notices: tuple[str, ...]


def step_device(config: Config, device: torch.device, sharded: bool) -> torch.device:
    on_host = (
        config.optimizer_step_on == "host" or config.fsdp_cpu_offload or (sharded and config.offload_weights == "host")
    )
    return torch.device("cpu") if on_host else device


def one_stage_notice(decoder: StagedModel) -> str:
    return (
        f"The model runs as one stage, since {decoder.one_stage_reason}. So it has no checkpointing, activation "
        "offload or chunked loss, and all its weights and gradients are on the device during a pass."
    )


def shares_prefixes(config: Config, decoder: StagedModel) -> bool:
    return config.share_prefixes and decoder.why_no_sharing() is None


def no_sharing_notice(decoder: StagedModel) -> str | None:
    reason = decoder.why_no_sharing()
    return reason and f"Prefixes are not shared, since {reason}."


def _refuse_what_cannot_be_exact(config: Config, optimizers: Optimizers, weights: str, sharded: bool) -> None:
    if sharded and weights == "disk":
        raise UserError(
            "offload_weights=disk cannot hold shards. Use fsdp_cpu_offload=true, or data_parallel=replicate."
        )
    for backend in optimizers.backends:
        if sharded and not backend.elementwise:
            raise UserError(
                f"{backend.name} needs whole tensors, so it cannot step on shards. Use an AdamW, or data_parallel=replicate."
            )
        if not backend.separable and (config.optimizer_in_bwd or weights != "none"):
            raise UserError(
                f"{backend.name}'s step depends on all parameters at once, so it cannot run block by block. "
                "Set optimizer_in_bwd=false offload_weights=none, or use another optimizer."
            )


def _check_matmul_dtype(config: Config, device: torch.device, decoder: StagedModel, notices: list[str]) -> None:
    setting = f"matmul_dtype={config.matmul_dtype}"
    if config.matmul_dtype == "auto":
        return
    if has_gpu_kernels(device) and is_present(device) and not has_native_bf16(device):
        raise UserError(f"{setting} needs an Ampere GPU or a newer one. Set matmul_dtype=auto.")
    if config.matmul_dtype == "fp8" and not has_fp8(device):
        raise UserError(f"{setting} needs an Ada GPU (RTX 40) or a newer one. Set matmul_dtype=int8.")
    if is_host(device):
        notices.append(f"On a CPU, {setting} rounds as a GPU would, and is no faster.")
    elif not (config.compile and decoder.can_compile):
        notices.append(f"The blocks run uncompiled, so {setting} takes more memory, and may be no faster.")


def _idle_on_a_cpu(config: Config, state: str, weights: str) -> list[str]:
    host_savers = {
        "offload_optimizer=host": state == "host",
        "fsdp_cpu_offload" if config.fsdp_cpu_offload else "offload_weights=host": weights == "host",
        "optimizer_step_on=host": config.optimizer_step_on == "host",
        "enable_activation_offloading": config.enable_activation_offloading,
    }
    return [setting for setting, is_set in host_savers.items() if is_set]


def _recomputed_blocks(config: Config, blocks: int, grouped: bool, streamed: bool, notices: list[str]) -> int:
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
    recomputed = 0
    if checkpointing:
        recomputed = blocks if config.checkpoint_blocks is None else min(blocks, config.checkpoint_blocks)
    if streamed and config.checkpoint_blocks is None:
        if config.enable_activation_checkpointing is False:
            notices.append(
                "offload_weights checkpoints every block: a kept graph would hold its weights on the device."
            )
        return blocks
    if streamed and recomputed < (least := blocks - (config.resident_blocks or 0)):
        notices.append(f"offload_weights checkpoints {least} blocks, since only a resident one can keep its graph.")
        return least
    return recomputed


def resolve_savers(
    config: Config, device: torch.device, decoder: StagedModel, optimizers: Optimizers, sharded: bool, has_tables: bool
) -> Savers:
    """`has_tables` says whether the decoder has `frozen_tables`, which take too long to find for each setting that a plan tries."""
    notices: list[str] = []
    blocks, on_cpu = len(decoder.block_paths), is_host(device)
    _check_matmul_dtype(config, device, decoder, notices)
    if not blocks:
        notices.append(one_stage_notice(decoder))
    elif config.mlp_tile_tokens and not decoder.can_tile_mlp:
        notices.append("mlp_tile_tokens does nothing here: only the native decoder's MLP runs in tiles.")
    if config.offload_tables and not has_tables:
        notices.append("offload_tables does nothing here: each embedding trains, or is the output head too.")
    if not sharded and not config.fsdp_reshard_after_forward:
        notices.append("fsdp_reshard_after_forward does nothing here: the weights are not sharded.")

    weights, state = config.offload_weights or "none", config.offload_optimizer or "none"
    if config.fsdp_cpu_offload and weights == "none":
        weights = "host"
    _refuse_what_cannot_be_exact(config, optimizers, weights, sharded)
    for backend in optimizers.backends:
        if backend.separable and not backend.is_known:
            notices.append(
                f"These savers have {backend.name} step a part of the model at a time. That was exact in a short trial, "
                "and is right if the class updates each tensor from that tensor alone."
            )
    if config.offload_optimizer is None and any(backend.offloads_unasked for backend in optimizers.backends):
        notices.append("The optimizer's state is kept on the host, in place of paging: offload_optimizer=host.")
        state = "host"
    if state != "none" and all(backend.paged for backend in optimizers.backends):
        name = optimizers.default.name
        notices.append(f"{name} pages its state to the host by itself, so offload_optimizer={state} is not used.")
        state = "none"
    if on_cpu and (idle := _idle_on_a_cpu(config, state, weights)):
        notices.append(f"On a CPU the host is the device, so this saves nothing: {', '.join(idle)}. Disk offload does.")
    if on_cpu and weights == "host" and not sharded:
        weights = "none"
    step_on_host = is_host(step_device(config, device, sharded)) and not on_cpu
    if state == "host" and (on_cpu or step_on_host):
        state = "none"  # it is already where it is used

    in_backward, streamed = bool(config.optimizer_in_bwd), weights != "none" and not sharded
    layer_major = in_backward or streamed or sharded
    if config.resident_blocks and not streamed:
        notices.append("resident_blocks does nothing here: it is for offload_weights on one device.")
    grouped = layer_major and config.gradient_accumulation_steps > 1
    recomputed_blocks = _recomputed_blocks(config, blocks, grouped, streamed, notices)
    keeps_attention = bool(config.keep_attention and recomputed_blocks and decoder.can_keep_attention)
    if config.keep_attention and not keeps_attention:
        notices.append("keep_attention does nothing here: it is for blocks of the native decoder that recompute.")
    offload_inputs = grouped if config.enable_activation_offloading is None else config.enable_activation_offloading

    pending_gradients = "none"
    if in_backward and config.clip_grad_norm is not None:
        if "disk" in (state, weights):
            pending_gradients = "disk"
        elif on_cpu:
            notices.append(
                "Clipping holds every gradient until the norm is known: on a CPU, add offload_optimizer=disk."
            )
        elif not (sharded and weights == "host"):  # those shards' gradients are on the host already
            pending_gradients = "host"
    # The embedding's state can arrive early where the blocks' inputs have left it room. A run that offloads more than its
    # state is after the lowest peak, and has a busy link.
    step_immediately = in_backward and config.clip_grad_norm is None
    input_bytes = blocks * config.batch_size * config.dataset.max_seq_len * decoder.hidden_size * decoder.dtype.itemsize
    offloads_state_alone = state == "host" and weights == "none" and not offload_inputs
    return Savers(
        layer_major=layer_major,
        recomputed_blocks=recomputed_blocks,
        keeps_graphs=recomputed_blocks < blocks,
        keeps_attention=keeps_attention,
        inputs="host" if offload_inputs and not on_cpu else "none",
        in_backward=in_backward,
        step_immediately=step_immediately,
        pending_gradients=pending_gradients,
        state=state,
        weights=weights,
        streamed=streamed,
        resident_blocks=min(config.resident_blocks or 0, blocks) if streamed else 0,
        step_on_host=step_on_host,
        reads_tables_whole=step_immediately and offloads_state_alone and input_bytes >= LARGEST_WINDOW,
        notices=tuple(notices),
    )
