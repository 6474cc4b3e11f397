"""Images in preference pairs and in GRPO's prompts, against `transformers`' own model."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from memtune import Data, UserError
from memtune.reporting.log import ROLLOUTS_FILE, read_lines
from tests.agents.test_episodes import trained_batches
from tests.support import vision
from tests.support.tiny import write_rows
from tests.support.training import LORA, SGD, assert_matches, examples_of, metrics, plain_loop, stock_model

pytestmark = [pytest.mark.slow, pytest.mark.needs("PIL")]
JOB = [*SGD, "optimizer.lr=0.01", "shuffle=false", "batch_size=3", "max_steps=2", "dataset.max_seq_len=200"]


def rows_with(tmp_path, **columns):
    """Two of them differ only in their images, and one has none."""
    images = [[vision.make_image(tmp_path / f"{seed}.png", seed)] for seed in (0, 3)]
    rows = [{"prompt": "sky" if own else "tea", "images": own} | columns for own in [*images, []]]
    return f"dataset.source={write_rows(tmp_path / 'rows.jsonl', rows)}"


def logprobs(model, batch):
    for (ids, labels), images in zip(examples_of(batch), batch.images, strict=True):
        logits = model(input_ids=ids[None], use_cache=False, **images).logits[0, :-1]
        yield -F.cross_entropy(logits, labels[1:], reduction="none")[labels[1:] >= 0]


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
@pytest.mark.breadth(keep="qwen3_vl")
def test_dpo_with_images_matches_a_plain_loop(bench, tmp_path, name):
    job = [vision.make_seeing_model(tmp_path, name)[0], rows_with(tmp_path, chosen="blue", rejected="one two"), *JOB]
    config = bench.train(*job, "preference.loss=dpo", *LORA, "optimizer.lr=0.1")
    reference = stock_model(config.model.source).requires_grad_(False)

    def loss(model, batches):
        (batch,) = batches
        gains = torch.stack(
            [own.sum() - old.sum() for own, old in zip(logprobs(model, batch), logprobs(reference, batch), strict=True)]
        )
        return -F.logsigmoid(config.preference.beta * (gains[0::2] - gains[1::2])).mean()

    assert sum(map(bool, next(iter(Data(config))).batches[0].images)) == 4
    assert_matches(config, plain_loop(config, step_loss=loss), tolerance=2e-3)
    in_full = bench.train(*job, "preference.loss=dpo")  # it keeps each reference under a key, which must know the image
    assert metrics(in_full)[0]["margin"] == pytest.approx(0, abs=1e-6) and metrics(in_full)[1]["loss"] < math.log(2)
    with pytest.raises(UserError, match="cannot be done with images"):
        bench.train(*job, "preference.loss=kto")


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3", "gemma3"])
@pytest.mark.breadth(keep="qwen3_vl")
def test_grpo_samples_and_trains_each_answer_with_its_images(bench, tmp_path, name):
    (tmp_path / "mine.py").write_text("def mine(answer, row): return sum(map(ord, answer))")
    job = [
        vision.make_seeing_model(tmp_path, name)[0],
        rows_with(tmp_path),
        *JOB,
        f"grpo.rewards=[{tmp_path}/mine.py:mine]",
    ]
    job += ["grpo.max_new_tokens=40", "grpo.mask_cut_off=false", "grpo.samples=24", "max_steps=1"]
    config, (batch,) = trained_batches(bench, *job)
    expected = torch.cat(list(logprobs(stock_model(config.model.source), batch)))
    torch.testing.assert_close(batch.token_columns["sampler"], expected, atol=1e-3, rtol=1e-3)
    assert metrics(config)[0]["sampler_gap"] < 1e-4 and 12 < sum(map(bool, batch.images)) <= 16
    assert 301 not in batch.targets and len(read_lines(Path(config.output_dir, ROLLOUTS_FILE))) == 24
