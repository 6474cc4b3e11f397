"""Checks that need several ranks. `processes.on_ranks` runs them."""

import itertools
import random
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memtune import CrossEntropy, Data, Engine, Model, PackedBatch, UserError
from memtune.engine import sharding
from memtune.hub.tensor_files import SafetensorsFiles
from memtune.optim import layout
from memtune.runtime import ranks
from memtune.runtime.compiler import why_uncompiled
from tests.support.answers import draw_prompts, greedy_answer
from tests.support.compiled import traced_only
from tests.support.training import LORA, SGD, draw_job, draw_savers, recipe, stock_model, summed_loss
from tests.support.vision import make_image_data

EIGHT_BIT = [f"{library}.optim.AdamW8bit" for library in ("memtune", "torchao", "bitsandbytes")]
LATE_REDUCTIONS = [
    ["optimizer_in_bwd=true", "gradient_accumulation_steps=2", "offload_optimizer=disk"],
    ["optimizer_in_bwd=true", "tied", "fsdp_reshard_after_forward=false"],
    ["optimizer_in_bwd=true", "clip_grad_norm=0.3", "validation={share: 0.1, every_n_steps: 1}"],
    [*LORA, "enable_activation_checkpointing=true"],
]


def train(bench, *overrides):
    recipe(distributed=True)(config := bench.config(*overrides))
    return config


def train_each(bench, jobs):
    for job in jobs:
        train(bench, *job)


def drawn_mixes(bench):
    """The caller holds each run to the plain loop."""
    layout.BUCKET_ELEMENTS = 8192
    for seed in range(8):
        draw = random.Random(10 * ranks.world_size() + seed)
        own = [
            f"fsdp_reshard_after_forward={draw.choice([True, False])}",
            f"fsdp_cpu_offload={draw.choice([True, False])}",
        ]
        own += (
            ["~max_steps", "epochs=1", "dataset.max_rows=13", "validation={share: 0.01, every_n_steps: 2}"]
            if seed % 2
            else ["max_steps=3"]
        )
        train(bench, *draw_job(draw, bench), *draw_savers(draw, places=["none"]), *own)
    # Only one rank has a row at the end.
    seven = [*SGD, "dataset.packed=false", "dataset.max_rows=7", "~max_steps", "epochs=1"]
    train(bench, *seven, *LORA, "lora.quantize_base=true", "lora.use_dora=true", "optimizer_in_bwd=true")
    if ranks.world_size() == 2:
        with traced_only():
            train(bench, *seven, "compile=true", "gradient_accumulation_steps=3")
            assert why_uncompiled(torch.device("cpu")) is None
    else:
        train(bench, *seven, "batch_size=2")
    for setting, message in (
        ("optimizer=torch.optim.Adafactor", "needs whole tensors"),
        ("offload_weights=disk", "cannot hold shards"),
    ):
        with pytest.raises(UserError, match=message):
            bench.count = 100
            train(bench, setting)


def late_reductions(bench):
    """A GPU's order of work, in which a unit is stepped after the next one's backward pass, here with real values."""
    sharding.overlaps_reductions = lambda device: True
    for job in LATE_REDUCTIONS:
        train(bench, *SGD, "max_steps=3", *(bench.model(word) if word == "tied" else word for word in job))


def awkward_job(bench, path):
    """Its embedding has 1,601 rows, which divide into blocks of 256 as a whole and not on a shard."""
    shape = (
        "model.overrides={vocab_size: 1601, hidden_size: 256, intermediate_size: 8, head_dim: 4, num_hidden_layers: 1}"
    )
    return [
        shape,
        "model.random_weights=true",
        "export=true",
        f"optimizer={path}",
        "optimizer.eps=1e-6",
        "save_every_n_steps=2",
    ]


def one_row_job(bench, path):
    """Rank 1 gives adapters of one row, so every other rank's shard of them is empty."""
    shape = "model.overrides={hidden_size: 4096, intermediate_size: 8, head_dim: 4, num_hidden_layers: 1}"
    return [*awkward_job(bench, path), shape, "lora.rank=1", "lora.targets=[up_proj]", "full_precision_params=[lora_B]"]


def awkward_shards(bench):
    """For each job: an unbroken run, one that is resumed, and one that is left at its checkpoint for the caller."""
    read = SafetensorsFiles.read
    with torch.compiler.set_stance("force_eager"):
        for path in EIGHT_BIT:
            for job in (awkward_job(bench, path), one_row_job(bench, path)):
                train(bench, *job)
                first = train(bench, *job, "max_steps=2")
                bench.count -= 1
                train(bench, *job, "resume_from_checkpoint=true", f"output_dir={first.output_dir}")
                train(bench, *job, "max_steps=2")
            # Weights that arrive with other strides, as a transposed tensor's do.
            SafetensorsFiles.read = lambda *arguments: read(*arguments).t().contiguous().t()
            first = train(bench, f"optimizer={path}", "max_steps=2", "save_every_n_steps=2")
            bench.count -= 1
            train(bench, f"optimizer={path}", "resume_from_checkpoint=true", f"output_dir={first.output_dir}")
            SafetensorsFiles.read = read
    with traced_only():  # its real step, which it compiles
        train(bench, *awkward_job(bench, "torchao.optim.AdamWFp8"), "max_steps=1", "min_size_for_low_bit=100000")


def resumed_on_other_ranks(bench):
    """Continues, on three ranks, the runs that the caller left at a checkpoint on one."""
    with torch.compiler.set_stance("force_eager"):
        for path in ["torch.optim.AdamW", *EIGHT_BIT]:
            train(bench, *awkward_job(bench, path), "resume_from_checkpoint=true")


def bridged(bench):
    """In each step of the image data, one rank has an image and the other has none."""
    data = (
        make_image_data(bench.folder / "images.jsonl", (1, 0, 0, 1))
        if not ranks.rank()
        else bench.folder / "images.jsonl"
    )
    ranks.barrier()
    small, large = (
        [bench.model(f"vision-{side}"), f"dataset.source={data}", "shuffle=false", "max_steps=2"] for side in (4, 40)
    )
    # A router loss is taken over a micro-batch, so each has one example, here and in the plain loop.
    train(bench, f"model.source={bench.folder / 'source'}", *SGD, "dataset.packed=false", "optimizer_in_bwd=true")
    train(bench, *small, *SGD, "enable_activation_checkpointing=true")
    train(bench, *small, *SGD, *LORA, "lora.targets=[all-linear,vision_model]")
    with torch.compiler.set_stance("force_eager"):
        for path in EIGHT_BIT:
            train(
                bench,
                *large,
                f"optimizer={path}",
                "optimizer.eps=1e-6",
                "optimizer.weight_decay=0",
                "optimizer_in_bwd=true",
            )


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.counts[op.__name__.partition(".")[0].strip("_")] += 1
        return op(*args, **(kwargs or {}))


def collectives_and_shards(bench):
    found, rows_read, read = [], Counter(), SafetensorsFiles.read

    def counted(files, name, rows, dtype):
        rows_read[name] += len(rows)
        return read(files, name, rows, dtype)

    SafetensorsFiles.read = counted
    for overrides in (
        ["gradient_accumulation_steps=1"],
        ["gradient_accumulation_steps=8"],
        ["fsdp_reshard_after_forward=false"],
    ):
        rows_read.clear()
        config = bench.config(*overrides, "optimizer_in_bwd=true", "dataset.packed=false")
        engine, batches = Engine(Model(config), config), next(iter(Data(config))).batches
        assert len(batches) == config.gradient_accumulation_steps
        assert rows_read == {name: len(shape) // 2 for name, shape in engine.model.shapes.items()}
        with Collectives() as mode:
            engine.train_step(batches, CrossEntropy(config))
        found.append(mode.counts)
        held = sum(ranks.local(p).numel() for p in engine.model.decoder.parameters())
        assert 2 * held == sum(shape.numel() for shape in engine.model.shapes.values())
    # Three blocks and the embedding are gathered twice and the head once. Two sums carry the token count and the loss.
    assert found[0] == found[1] == {"allgather_base": 9, "reduce_scatter_base": 5, "allreduce": 2}, found
    assert found[2]["allgather_base"] == 5

    config = bench.config("~max_steps", "epochs=1", "batch_size=2", "dataset.packed=false")
    seen = torch.zeros(2, dtype=torch.int64)
    for step in (data := Data(config)):
        seen += torch.tensor([sum(b.tokens for b in step.batches), sum(len(b.lengths) for b in step.batches)])
    assert abs(seen[0] / data.training.tokens.sum() - 0.5) < 0.1
    assert ranks.all_sum(seen).tolist() == [data.training.tokens.sum(), 23]

    engine, ids = Engine(Model(config), config), list(range(9, 30))
    batch = PackedBatch.from_examples([(ids, [-100] * len(ids) if ranks.rank() else ids)])
    expected = summed_loss(stock_model(config.model.source), torch.tensor(ids), torch.tensor(ids)) / (len(ids) - 1)
    assert engine.train_step([batch], CrossEntropy(config)).loss == pytest.approx(expected.item(), abs=1e-5)


def generation(bench, folders):
    """The ranks have other prompts, which end at other times, and then one has none at all. The weights
    are gathered once, and then for each token, since one rank has no room for them."""
    for folder in folders:
        config, reference = bench.config(f"model.source={folder}"), stock_model(folder).eval()
        engine, prompts = Engine(Model(config), config), draw_prompts([[4, 9, 2], [6]][ranks.rank()])
        for own, room in itertools.product((prompts, [] if ranks.rank() else prompts), (1 << 30, ranks.rank() << 30)):
            limit, engine.loaded.room = 3 + 2 * ranks.rank(), lambda room=room: room
            expected = [greedy_answer(reference, ids, limit) for ids in own]
            assert engine.generate(own, limit, stop_ids=[], batch_size=2) == expected


def scored_validation(bench, job):
    train(bench, *job)


def each_job(bench, jobs):
    for job in jobs:
        bench.train(*job)
