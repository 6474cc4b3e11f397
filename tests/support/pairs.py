"""Data for `pairwise_recipe.py`, and the plain loop that it is held to."""

import random

import torch
import torch.nn.functional as F

from memtune import Data
from tests.support import pairwise_recipe
from tests.support.tiny import WORDS, write_rows
from tests.support.training import SGD, assert_matches, examples_of, metrics, plain_loop, stock_model, summed_loss

BETA = 0.05


def pairs_job(folder, rows=11):
    draw = random.Random(0)

    def words():
        return " ".join(draw.choices(WORDS, k=draw.choice([1, 2, 9, 30])))

    pairs = [{"prompt": words(), "chosen": words(), "rejected": words(), "margin": row / 8} for row in range(rows)]
    return [
        f"dataset.source={write_rows(folder / 'pairs.jsonl', pairs)}",
        f"recipe.beta={BETA}",
        *SGD,
        "optimizer.lr=0.02",
    ]


def assert_matches_plain_pairs(config, prepare=None):
    """The reference is a second model, and each sequence goes through `transformers` alone."""
    reference, advantages = stock_model(config.model.source).requires_grad_(False), []
    if prepare:
        prepare(reference)

    def step_loss(model, batches):
        examples = [example for batch in batches for example in examples_of(batch)]
        gains = torch.stack([summed_loss(reference, *example) - summed_loss(model, *example) for example in examples])
        margins = torch.cat([batch.sequence_columns["margin"] for batch in batches])[::2]
        advantage = BETA * (gains[::2] - gains[1::2])
        advantages.append(advantage.mean().item())
        return -F.logsigmoid(advantage - margins).mean()

    data = Data(config, to_sample=pairwise_recipe.to_sample)
    assert_matches(config, plain_loop(config, prepare=prepare, data=data, step_loss=step_loss), loss_tolerance=1e-4)
    torch.testing.assert_close([line["advantage"] for line in metrics(config)], advantages, atol=1e-4, rtol=0)
    assert max(map(abs, advantages)) > 0.01
