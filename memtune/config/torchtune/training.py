"""torchtune's settings for the loop: the batch, the schedule, logging and profiling."""

from typing import Any

from memtune.config.torchtune.keys import SAME, Keys

_FORMAT_BY_GROUP_SIZE = {128: "int4", 32: "q4_0"}


def _quantize_aware(keys: Keys) -> dict[str, Any]:
    """torchtune's weight-only quantiser is for torchao's own kernel. The format that serves in its place has its group size."""
    if not (path := keys.take("quantizer._component_")):
        keys.take("quantizer")
        return {}
    if not str(path).rpartition(".")[2].startswith("Int4WeightOnlyQATQuantizer"):
        reason = (
            "memtune rounds only weights, as Int4WeightOnlyQATQuantizer does. Name that, with a groupsize of 128 or 32"
        )
        keys.refuse("quantizer._component_", path, reason)
    if (size := keys.take("quantizer.groupsize", 256)) not in _FORMAT_BY_GROUP_SIZE:
        keys.refuse("quantizer.groupsize", size, "int4 has groups of 128, and q4_0 has groups of 32")
    keys.only("fake_quant_after_n_steps", 0, "memtune rounds from the first step")
    name = _FORMAT_BY_GROUP_SIZE[size]
    keys.result.differences.append(
        f"The weights are rounded to {name}'s symmetric grid, as `memtune export` writes them."
    )
    return {"quantize_aware": name}


def translate_training(keys: Keys) -> dict[str, Any]:
    values = {key: value for key in SAME if (value := keys.take(key)) is not None}
    if values.get("resume_from_checkpoint") is False:  # every config of torchtune's says so, and none means "refuse"
        del values["resume_from_checkpoint"]
    values["dtype"] = keys.take("dtype", "fp32")
    if "seed" not in values:
        keys.result.differences.append("seed is not set, so it is 0: runs repeat exactly.")
    if keys.component("lr_scheduler", ("get_cosine_schedule_with_warmup",)):
        values["lr_scheduler"] = {"name": "cosine", "warmup_steps": keys.take("lr_scheduler.num_warmup_steps", 0)}
        keys.only("lr_scheduler.num_cycles", 0.5, "memtune's cosine falls once")
    keys.only("tensor_parallel_dim", 1, "memtune has no tensor parallelism; it shards with FSDP2")
    if keys.take("fsdp.cpu_offload"):
        values["fsdp_cpu_offload"] = True
    if keys.take("ac_mode"):
        values["enable_activation_checkpointing"] = True
    keys.needless("checkpoint_blocks says how many blocks recompute", "ac_option")
    logger = keys.component("metric_logger", ("DiskLogger", "StdoutLogger", "TensorBoardLogger", "WandBLogger"))
    if logger in ("TensorBoardLogger", "WandBLogger"):
        values["log_to"] = [logger.removesuffix("Logger").lower()]
    if logger == "WandBLogger":
        wandb = [f"metric_logger.{name}" for name in ("project", "entity", "group", "name")]
        keys.needless("wandb reads WANDB_PROJECT and its like from the environment", *wandb)
    if keys.take("profiler.enabled"):
        values["profile_step"] = keys.take("profiler.wait_steps", 5) + keys.take("profiler.warmup_steps", 5) + 1
    keys.needless("profile_step writes a trace of one step", "profiler")
    return values | _quantize_aware(keys)
