"""Checks that take a moment before the weights load, instead of failing an hour in."""

import os
import shutil
from pathlib import Path

import torch

from memtune.checkpoint.runs import list_checkpoints
from memtune.config import Config
from memtune.config.sizes import format_size
from memtune.data.loader import Data
from memtune.engine.engine import offload_folder
from memtune.errors import UserError, notice
from memtune.loading.model import Model
from memtune.plan import advice, search, text
from memtune.plan.estimate import Estimate, Planner
from memtune.runtime.memory import device_capacity, host_capacity

_INSIST = "check_memory=false runs it anyway."


def will_export(config: Config) -> bool:
    return not config.model.random_weights if config.export is None else config.export


def check_memory(planner: Planner, config: Config, estimate: Estimate, tokens: int) -> None:
    needs = [("host memory", estimate.host * planner.local_ranks, estimate.host * planner.local_ranks, host_capacity())]
    if planner.device.type != "cpu" and (capacity := device_capacity(planner.device)):
        needs.append(("GPU memory", estimate.device.total, estimate.device_needs(planner.device), capacity))
    for what, peak, comfortable, capacity in needs:
        shortfall = (
            f"This run is predicted to need {format_size(comfortable)} of {what}, and {format_size(capacity)} is free."
        )
        if 0.95 * peak > capacity and config.check_memory:  # by more than the planner's error
            details = [*text.breakdown(planner, estimate), *text.offers(planner, config, tokens)]
            raise UserError("\n".join([shortfall, *details, f"memory_budget=auto chooses savers that fit. {_INSIST}"]))
        if comfortable > capacity:
            notice(f"{shortfall} It may run out.")


def offer_spare_memory(planner: Planner, config: Config, estimate: Estimate, tokens: int) -> None:
    """If the run leaves much of the card free, say which overrides would spend that on speed."""
    if config.memory_budget or planner.device.type == "cpu":
        return
    capacity, needs = device_capacity(planner.device), estimate.device_needs(planner.device)
    if capacity is None or needs > 0.8 * capacity:
        return
    if changes := advice.faster_settings(planner, config, search.Budget(capacity), tokens):
        notice(
            f"This run needs {format_size(needs)} of the {format_size(capacity)} that is free on the GPU. "
            f"For the same result sooner, add: {' '.join(search.as_overrides(changes))}"
        )


def _checkpoints_to_come(config: Config) -> int:
    """The most that will be on the disk at once, besides those that are there."""
    keeps_best = config.validation and config.validation.keep_best
    if not (config.save_every_n_steps or keeps_best):
        return 0
    kept = config.keep_last_n_checkpoints + (1 if keeps_best else 0)
    count = max(1, kept + 1 - len(list_checkpoints(Path(config.output_dir))))  # one more exists during a save
    if config.max_steps and config.save_every_n_steps and not keeps_best:
        return min(count, -(-config.max_steps // config.save_every_n_steps))
    return count


def check_disk(planner: Planner, config: Config, estimate: Estimate) -> None:
    total, state, output = planner.sizes.total, planner.state_sizes(config), Path(config.output_dir)
    results = _checkpoints_to_come(config) * (total.gradients + (state.stored + state.paged) * planner.ranks)
    if will_export(config):
        results += total.gradients if config.lora else total.weights
    needs = [(output, results, "output_dir")]
    if estimate.disk:
        offload = offload_folder(config)
        try:
            offload.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot create offload_dir {offload}: {error.strerror}. Choose another.") from error
        on_same_disk = results if os.stat(offload).st_dev == os.stat(output).st_dev else 0
        needs.append((offload, estimate.disk * planner.local_ranks + on_same_disk, "offload_dir"))
    for folder, size, setting in needs:
        if size > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"The run needs {format_size(size)} of disk in {folder}, and {format_size(free)} is free. "
                f"Free some, set {setting} to another disk, or keep fewer checkpoints."
            )


def check_end_token(model: Model, data: Data) -> None:
    """With a frozen embedding, a model cannot learn to write a token that its pre-training never used."""
    embedding, head = model.decoder.embedding_weight, model.decoder.head_weight
    if not data.end_token or head in model.trained_names or not model.lora or model.config.model.random_weights:
        return
    if any(name.startswith(f"{model.decoder.head_path}.lora_") for name in model.trained_names):
        return
    token, source = data.tokenizer.convert_tokens_to_ids(data.end_token), model.tensors()
    size = len(model.stored.get_parameter(model.stored.head_weight))
    if token >= size:
        return
    near = range(max(0, token - 16), min(size, token + 16))
    in_head = source.read(embedding if model.decoder.tied else head, near, torch.float32)
    likeness = torch.cosine_similarity(in_head, in_head[None, token - near.start])
    twins = int((likeness > 0.999).sum()) > 1  # rows that nothing ever told apart
    row = source.read(embedding, range(token, token + 1), torch.float32)
    usual = source.read(embedding, range(size // 2, min(size, size // 2 + 256)), torch.float32)
    tables = ",".join(name.split(".")[-2] for name in (embedding, head))
    if row.norm() < 0.05 * usual.norm(dim=1).median() or twins:
        fix = "Merge the saved adapter, and start a new one with" if model.adapter else "Add"
        notice(
            f"The end-of-turn token {data.end_token} looks untrained in this model, and LoRA leaves its row frozen, "
            f"so answers may never stop. {fix} lora.also_train=[{tables}], or use an instruct model."
        )
