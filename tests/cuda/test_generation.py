"""Generating on a card."""

import contextlib

import pytest
import torch

from memtune import Engine
from memtune.config.sizes import GiB
from memtune.doctor.speed import ThrowawayModel
from memtune.runtime.compiler import why_uncompiled
from tests.cuda.steps import compiles_here, empty_the_card, short_config, work_of


def prompts(count, shared, own):
    return [[1] * shared + [2 + number] * (own + number) for number in range(count)]


@contextlib.contextmanager
def engine_for(name, *overrides):
    empty_the_card()
    config = short_config(name, *overrides)
    with contextlib.closing(Engine(ThrowawayModel(config), config)) as engine:
        yield engine


@pytest.mark.parametrize(
    "job",
    [
        pytest.param("llama3_8B_qlora", marks=pytest.mark.every_card),
        "llama3_8B_offload",
        "qwen3_5_9B_qlora",
        "gpt_oss_20B_qlora",
        "gemma2_9B_lora",
    ],
)
def test_generation_waits_for_the_card_only_every_eight_tokens_and_compiles_no_more(job):
    with engine_for(job) as engine:

        def generate(count, tokens):
            answers = engine.generate(prompts(count, 64, 20), tokens, 0.7, top_p=0.9, stop_ids=[])
            assert list(map(len, answers)) == [tokens] * count

        generate(5, 2)
        with torch.compiler.set_stance("fail_on_recompile"):
            work = work_of(generate, 7, 16)
        generate(1, 2)
        assert work is None or work.syncs == 2
        assert why_uncompiled(engine.device) is None or not compiles_here()


def test_the_batch_is_cut_to_what_the_budget_holds():
    """All at once, the keys alone would take 2.2 GiB."""
    with engine_for("llama3_8B_qlora", "memory_budget=4GiB", "compile=false") as engine:
        torch.cuda.reset_peak_memory_stats()
        assert len(engine.generate(prompts(128, 0, 1000), 2, stop_ids=[])) == 128
        assert torch.cuda.max_memory_allocated() < 3.5 * GiB
