"""What a method holds besides the model that trains: a frozen model, or the cache of the answers that it samples."""

from typing import NamedTuple

import torch

from memtune.config.schema import Config
from memtune.data.rows.samples import SampleShape
from memtune.generation.memory import Allotment, Demand, most_rows
from memtune.generation.sampling import Sampling
from memtune.losses import CrossEntropy
from memtune.methods.second_model import SecondModel
from memtune.plan.activations import Sharing, activations
from memtune.plan.sizes import Sizes
from memtune.runtime.device import is_host


class FrozenMemory(NamedTuple):
    """What a frozen model takes, in bytes on each rank."""

    weights: int = 0  # on the device all the time
    activations: int = 0  # also on the device all the time
    passing_weights: int = 0  # while it runs, between two training steps
    passing_activations: int = 0
    place: str = "none"  # where the rest of its weights are
    offloaded: int = 0
    on_host: int = 0  # a reward model's weights, which are streamed


class Generation(NamedTuple):
    """What a step's answers ask for, and what they get."""

    demand: Demand
    allotment: Allotment
    fetched: int  # the bytes of weights that each token still has to fetch


def _forward_pass(sizes: Sizes, config: Config, device: torch.device, tokens: int, sharing: Sharing) -> tuple[int, int]:
    """The bytes that a block takes with no backward pass to follow, and those that a micro-batch holds between blocks."""
    per_batch = activations(sizes, CrossEntropy(config), config, device, tokens, sharing, keeps_graphs=False)
    return per_batch.saved + per_batch.conversion + per_batch.hidden, per_batch.hidden + per_batch.context


def frozen_model(
    sizes: Sizes, second: SecondModel, device: torch.device, sharded: bool, tokens: int, sharing: Sharing
) -> FrozenMemory:
    config = second.config
    place = config.offload_weights or "none"
    if place == "host" and is_host(device):
        place = "none"
    is_fetched, count = place != "none" or sharded, config.gradient_accumulation_steps
    weights = sizes.total.shard_weights if place == "none" else 0
    block, between = _forward_pass(sizes, config, device, tokens, sharing)
    passing = (
        max(sizes.embedding.weights, sizes.head.weights, sizes.block.weights) + sizes.block.weights if is_fetched else 0
    )
    final_states = 0
    if second.keeps_head:
        final_states = count * max(tokens, sharing.loss_rows) * sizes.hidden_size * sizes.itemsize
        if is_fetched:
            weights, passing = weights + sizes.head.weights, passing - sizes.head.weights
    offloaded = 0 if place == "none" else sizes.total.shard_weights
    return FrozenMemory(
        weights, final_states, passing, block + between * (count if is_fetched else 1), place, offloaded
    )


def rollout_demand(config: Config, shape: SampleShape, sampling: Sampling, shares: bool) -> Demand:
    """What generating a step's answers asks for, if every prompt and every answer is as long as it may be."""
    prompts, prompt = config.batch_size * config.gradient_accumulation_steps, config.dataset.max_seq_len
    answers, longest = prompts * shape.answers, shape.longest_example(prompt)
    if shape.turns:  # an episode that has waited for room is prefilled again
        return Demand(
            answers, most_rows(answers, sampling) * longest, longest, longest, answers * longest, shape.written(prompt)
        )
    computed = prompts if shares else answers
    slots = min(computed * prompt + answers * (longest - prompt), most_rows(answers, sampling) * longest + prompt)
    return Demand(answers, slots, prompt, longest, computed * (prompt - 1), shape.answer_tokens)
