"""One of memtune's jobs for `benchmarks.gpu_speed`. Its arguments are the job and the number of cards. It prints the figures."""

from memtune import Config, CrossEntropy, Data, Engine, load_config  # isort: skip (it sets the allocator up before torch loads)

import contextlib
import dataclasses
import json
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.kernel_times import Reading, cost_of, figures, kernel_times
from memtune.api.choices import for_model
from memtune.config import auto
from memtune.config.fields import with_values
from memtune.data.batching.batch import IGNORED, PackedBatch
from memtune.data.batching.prefixes import examples_of
from memtune.doctor.speed import ThrowawayModel
from memtune.methods import GrpoLoss
from memtune.methods.registry import method_of
from memtune.methods.supervised import Supervised
from memtune.models.kernels.verdicts import check_kernels
from memtune.plan.budget import budget_here, choose_savers
from memtune.plan.engine import Plan
from memtune.plan.estimate import Planner
from memtune.runtime import ranks
from memtune.runtime.device import claim_device
from tests import null_gpu

_WARM_UP_STEPS, _TIMED_STEPS = 2, 3
_PROMPT_TOKENS, _DECODED_TOKENS = 512, 16


def _train(engine: Engine, config: Config, data: Data) -> dict[str, Any]:
    if not isinstance(method_of(config), Supervised):
        sys.exit("A train job is a step of supervised training or of GRPO. Name a config for one of those.")
    batches, loss = next(iter(data)).batches, CrossEntropy(config)

    def step() -> None:
        engine.train_step(batches, loss)

    plain = [cost_of(step) for _ in range(_WARM_UP_STEPS + _TIMED_STEPS)][_WARM_UP_STEPS:]
    with kernel_times(config.dataset.max_seq_len):  # a step's last copies overlap the next, so this one is not counted
        step()
    with kernel_times(config.dataset.max_seq_len) as spent:
        watched = cost_of(step)
    median = Reading(*(sorted(values)[len(values) // 2] for values in zip(*plain, strict=True)))
    return figures(engine.last_result.tokens, median, watched, spent, torch.cuda.max_memory_allocated())


def _decode(engine: Engine, answers: int) -> dict[str, Any]:
    """One more token of every answer, as the difference between short answers and longer ones."""
    prompts, lengths = [[10 + row] * _PROMPT_TOKENS for row in range(answers)], (2, 2 + _DECODED_TOKENS)

    def write(tokens: int) -> Reading:
        return cost_of(lambda: engine.generate(prompts, tokens, 1.0, seed=0, stop_ids=[]))

    def per_token(short: Reading, long: Reading) -> Reading:
        return Reading(*(max(0, value) / _DECODED_TOKENS for value in long.since(short)))

    for tokens in lengths:  # to compile
        write(tokens)
    # The host's time for the prompts is in both, and varies by more than that of all the tokens. So the least of a few counts.
    plain = [min((write(tokens) for _ in range(5)), key=lambda one: one.host_seconds) for tokens in lengths]
    watched, spent = [], []
    for tokens in lengths:
        with kernel_times(_PROMPT_TOKENS) as kinds:
            watched.append(write(tokens))
        spent.append(kinds)
    kinds = {kind: (spent[1][kind] - spent[0][kind]) / _DECODED_TOKENS for kind in spent[1]}
    return figures(answers, per_token(*plain), per_token(*watched), kinds, torch.cuda.max_memory_allocated())


def _grpo(engine: Engine, config: Config, data: Data) -> dict[str, Any]:
    """A step whose answers are all of full length, and all trained. The host's time is added for generation, which waits for it."""
    assert config.grpo is not None
    grpo, loss = config.grpo, GrpoLoss(config)
    prompts = [[ids.tolist() for ids in examples_of(batch)] for batch in next(iter(data)).batches]
    asked = [prompt for of_batch in prompts for prompt in of_batch for _ in range(grpo.generations)]

    def batch_for(of_batch: list[list[int]]) -> PackedBatch:
        """The null GPU samples the same token every time, so the answers that are trained come from here."""
        answers = [[10 + turn] * grpo.max_new_tokens for turn in range(grpo.generations)]
        examples = [(prompt + answer, [IGNORED] * len(prompt) + answer) for prompt in of_batch for answer in answers]
        batch = PackedBatch.from_examples(examples, [grpo.generations] * len(of_batch))
        return batch.with_columns(by_token={"advantage": torch.ones(batch.trained_tokens)})

    def generate() -> None:
        engine.generate(asked, grpo.max_new_tokens, grpo.temperature, stop_ids=[], batch_size=grpo.answers_at_once)

    def train() -> None:
        engine.train_step(list(map(batch_for, prompts)), loss)

    for _ in range(_WARM_UP_STEPS):
        generating, training = cost_of(generate), cost_of(train)
    with kernel_times(config.dataset.max_seq_len + grpo.max_new_tokens) as spent:
        watched = cost_of(generate), cost_of(train)
    seconds = generating.seconds, training.seconds
    if null_gpu.is_loaded():
        seconds = watched[0].seconds + generating.host_seconds, max(watched[1].seconds, training.host_seconds)
    plain, tokens = generating.plus(training), len(asked) * grpo.max_new_tokens
    line = figures(tokens, plain, watched[0].plus(watched[1]), spent, torch.cuda.max_memory_allocated())
    parts = {"generating": round(seconds[0], 1), "training": round(seconds[1], 1)}
    return line | {"tokens_per_second": round(tokens / sum(seconds)), "seconds": parts}


def _engine_as_in_a_run(model: ThrowawayModel, config: Config, data: Data) -> Engine:
    """The budget of a run may also divide a step into smaller micro-batches, which that of an `Engine` by itself may not."""
    may_divide, device = auto.is_open(config.batch_size), claim_device(config.device)
    check_kernels(model.decoder, device, config.compile)
    config, planner = for_model(data.config, model), Planner(model, device, ranks.world_size())
    budget = budget_here(planner, config, may_divide)
    if budget and null_gpu.is_loaded():  # pinned memory is never touched there, so this host's does not limit it
        budget = dataclasses.replace(budget, host=None)
    chosen = with_values(config, choose_savers(planner, config, budget))
    data.set_batch_size(chosen.batch_size)
    return Engine(model, chosen, plan=Plan(planner, config))


def _join(cards: int) -> None:
    """On the null GPU, this process is the first of the ranks, and their collectives take time but move nothing."""
    if not null_gpu.is_loaded():
        return ranks.join(claim_device("cuda"))
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=cards, store=FakeStore())


def main() -> None:
    (task, name, *overrides), cards = sys.argv[1].split(), int(sys.argv[2])
    if cards > 1:
        _join(cards)
    with tempfile.TemporaryDirectory(dir=".", prefix=".gpu-speed-") as folder:
        job = ["model.random_weights=true", "dataset.source=synthetic", "device=cuda", "max_steps=3"]
        config = load_config(name, [*job, f"output_dir={folder}", *overrides])
        model, data = ThrowawayModel(config), Data(config)
        with contextlib.closing(_engine_as_in_a_run(model, config, data)) as engine:
            if task != "train":
                line = _decode(engine, int(task.removeprefix("decode:")))
            else:
                line = (_grpo if config.grpo else _train)(engine, engine.config, data)
    # The other ranks' tokens are not in the count, unless they were trained on real cards.
    if null_gpu.is_loaded() or task != "train" or config.grpo:
        line["tokens_per_second"] *= cards
    if ranks.rank() == 0:
        print(json.dumps(line))


if __name__ == "__main__":
    main()
