"""However answers are batched, refilled, made to wait or cut into pieces, they are the same."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from memtune import CrossEntropy, Data, Engine, Model, UserError
from memtune.data.batching.batch import IGNORED, PackedBatch
from memtune.generation import prefill, step
from memtune.generation.answers import Answer, Stops
from memtune.generation.memory import GenerationSizes
from memtune.generation.scheduler import Scheduler
from memtune.losses.logprobs import token_logprobs
from memtune.models.kernels import cached_attention, cached_attention_on_cpu
from memtune.quant import few_rows
from tests.support.answers import assert_greedy_answers_match, draw_prompts, greedy_answer
from tests.support.families import ON_EXPERTS, make_family
from tests.support.tiny import make_model
from tests.support.training import LORA, stock_model

PROMPTS = draw_prompts([3, 30, 8, 0, 17, 8, 2], start=70) * 2 + draw_prompts([1, 12, 2, 1, 40])
OPTIONS = {"max_new_tokens": 20, "temperature": 1.0, "seed": 3, "stop_ids": range(0, 320, 11)}


def engine_for(bench, *overrides):
    config = bench.config(*overrides)
    return Engine(Model(config), config)


def source_of(tmp_path, family):
    if family in ("llama", "granite", "gemma2"):
        return f"model.source={make_model(tmp_path / family, family)}"
    return make_family(tmp_path, family)


def with_allotment(monkeypatch, **changes):
    allot = GenerationSizes.allot
    monkeypatch.setattr(GenerationSizes, "allot", lambda *arguments: allot(*arguments)._replace(**changes))


def as_on_a_gpu(monkeypatch):
    """Several steps run between reads, over tables and batches with much padding, and attention has a fixed shape."""
    monkeypatch.setitem(step.READ_EVERY, "cpu", 8)
    monkeypatch.setitem(step.ROWS, "cpu", step.ROWS["other"])
    monkeypatch.setattr(step, "is_host", lambda device: False)
    monkeypatch.setattr(cached_attention, "is_host", lambda device: False)


def assert_logprobs_are_those_of_training(engine, prompts, answers, temperature):
    examples = [
        (prompt + answer, [IGNORED] * len(prompt) + answer) for prompt, answer in zip(prompts, answers, strict=True)
    ]
    (expected,) = engine.forward(
        [PackedBatch.from_examples(examples)], lambda *arguments: token_logprobs(*arguments, temperature)
    )
    found = torch.tensor([logprob for answer in answers for logprob in answer.logprobs])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "phi4_mini", "granite", "gemma2", "gemma4", "gpt_oss"])
@pytest.mark.breadth(keep="llama|qwen3_5|phi4")
def test_answers_do_not_depend_on_the_batch_or_the_cache_or_the_shape_of_the_step(bench, tmp_path, monkeypatch, family):
    engine = engine_for(bench, source_of(tmp_path, family))
    expected = engine.generate(PROMPTS, **OPTIONS, batch_size=1)
    assert len(set(map(len, expected))) > 4
    monkeypatch.setattr(cached_attention_on_cpu, "_KEYS_FOR_A_CALL", 20)
    assert engine.generate(PROMPTS, **OPTIONS) == expected
    assert engine.generate(PROMPTS[:14], **OPTIONS, batch_size=5) == expected[:14]
    monkeypatch.setattr(prefill, "PREFILL_TOKENS", 25)
    monkeypatch.setattr("memtune.generation.scheduler._HEADROOM", 8)
    as_on_a_gpu(monkeypatch)
    assert engine.generate(PROMPTS, **OPTIONS, batch_size=9) == expected
    for slots in (170, 2):
        with_allotment(monkeypatch, slots=slots)
        assert engine.generate(PROMPTS, **OPTIONS) == expected


@pytest.mark.parametrize("held", [0, 3])
def test_streamed_weights_give_transformers_answers_however_many_stay(bench, tmp_path, monkeypatch, held):
    engine = engine_for(bench, "offload_weights=disk", f"offload_dir={tmp_path}")
    with_allotment(monkeypatch, held_units=held, rows=3)
    assert_greedy_answers_match(engine, stock_model(engine.config.model.source))
    assert not engine.loaded.weights.present


def test_with_no_memory_to_spare_every_prompt_is_still_answered(bench, monkeypatch):
    engine = engine_for(bench)
    expected = engine.generate(PROMPTS, **OPTIONS)
    monkeypatch.setattr(engine.loaded, "room", lambda: -1)
    assert engine.generate(PROMPTS, **OPTIONS) == expected


@pytest.mark.parametrize("copies", [0, 1 << 30], ids=["in place", "copied"])
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", []),
        ("llama", LORA),
        ("llama", [*LORA, "lora.quantize_base=true", "lora.use_dora=true", "lora.targets=[q_proj,v_proj,up_proj]"]),
        ("llama", [*LORA, "offload_weights=disk"]),
        ("granite", LORA),
        ("qwen3_5_moe_text", [*LORA, ON_EXPERTS, "lora.quantize_base=true"]),
    ],
)
@pytest.mark.breadth(keep="more0-in|more2-copied|more5-in")
def test_the_fixed_step_has_the_probabilities_of_training_after_each_optimizer_step(
    bench, tmp_path, monkeypatch, family, more, copies
):
    engine = engine_for(bench, source_of(tmp_path, family), f"offload_dir={tmp_path}", "optimizer.lr=0.02", *more)
    as_on_a_gpu(monkeypatch)
    with_allotment(monkeypatch, copies=copies)
    seen = []
    for one_step in list(Data(engine.config))[:3]:
        seen.append(engine.generate(PROMPTS[-6:], 10, 0.7, seed=0, top_k=20))
        assert_logprobs_are_those_of_training(engine, PROMPTS[-6:], seen[-1], 0.7)
        engine.train_step(one_step.batches, CrossEntropy(engine.config))
    assert seen[0] != seen[1] != seen[2]


def test_a_models_own_loop_gives_probabilities_too(bench, tmp_path):
    engine = engine_for(bench, f"model.source={make_model(tmp_path, 'bloom')}")
    prompts = draw_prompts([4, 4, 9])
    assert_logprobs_are_those_of_training(engine, prompts, engine.generate(prompts, 6), 1.0)


@pytest.mark.parametrize("more", [[], [*LORA, "lora.quantize_base=true"]], ids=["dense", "nf4"])
def test_a_cpu_without_bf16_converts_each_weight_once_for_all_the_tokens(bench, monkeypatch, more):
    engine, prompts = engine_for(bench, "dtype=bf16", *more), draw_prompts([5, 9, 2, 7])
    expected = engine.generate(prompts, 8, stop_ids=[])
    monkeypatch.setattr("memtune.runtime.device._native_bf16", lambda device: False)
    monkeypatch.setattr(few_rows, "linear", lambda *_: pytest.fail("A weight was converted for one step."))
    monkeypatch.setattr(engine.loaded, "room", lambda: 20 << 20)  # less than a cache for answers of full length
    for found, answer in zip(engine.generate(prompts, 10_000, stop_ids=range(0, 320, 5)), expected, strict=True):
        assert found.logprobs[0] == pytest.approx(answer.logprobs[0], abs=0.1)


def test_a_shared_start_is_computed_once_and_a_finished_answers_row_goes_to_the_next(bench):
    engine, prompts, computed = engine_for(bench), draw_prompts([4, 4, 4], start=100), []
    expected = [greedy_answer(stock_model(engine.config.model.source), prompt, 3) for prompt in prompts]
    first = min(range(3), key=lambda index: np.array(prompts[index]).tobytes())
    engine.model.decoder.model.embed_tokens.register_forward_hook(lambda _, __, x: computed.append(len(x)))
    engine.generate(prompts, 3, stop_ids=expected[first][:1], batch_size=2)
    assert computed == [100 + 3 + 3, 2, 3, 2, 2, 1]


def test_an_answer_ends_with_the_token_that_completes_a_stop_string(bench):
    engine = engine_for(bench)
    tokenizer, (whole,) = Data(engine.config).tokenizer, engine.generate(PROMPTS[:1], 12, 1.0, 0, stop_ids=[])
    texts = [tokenizer.decode(whole[:count]) for count in range(13)]
    string = next(texts[n + 1][len(texts[n]) - 1 :][:2] for n in range(3, 12) if texts[n + 1].startswith(texts[n]))
    (answer,) = engine.generate(
        PROMPTS[:1], 12, 1.0, 0, stop_ids=[], stop_strings=["never", string], tokenizer=tokenizer
    )
    assert answer == whole[: next(count for count, text in enumerate(texts) if string in text)] != whole
    with pytest.raises(UserError, match="stop_strings needs a tokenizer"):
        engine.generate(PROMPTS, stop_strings=["a"])
    with pytest.raises(UserError, match="none of them empty"):
        engine.generate(PROMPTS, stop_strings=[""], tokenizer=tokenizer)


def test_a_stop_string_is_seen_at_once_after_a_character_of_several_byte_tokens():
    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    stops, tokens = Stops([], ["\n"], PreTrainedTokenizerFast(tokenizer_object=backend)), list("a😀\n".encode())
    assert [stops.end(tokens[:count]) for count in range(1, 7)] == [False] * 5 + [True]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(1, 300)), min_size=1, max_size=25),
    st.integers(1, 17),
    st.integers(2, 900),
    st.none() | st.integers(5, 60),
)
def test_every_answer_finishes_and_its_slots_always_hold_its_own_tokens(shapes, rows, slots, expires_after):
    answers = [
        Answer(number, np.array([start] * 9 + [3 + number % 4] * own), limit, np.random.default_rng(0))
        for number, (start, own, limit) in enumerate(shapes)
    ]
    scheduler, contents = Scheduler(rows, slots, True, expires_after, lambda *_: None), {}
    scheduler.add(answers)
    while scheduler.waiting or scheduler.running:
        for answer, _, cached in scheduler.admit():
            contents |= zip(
                scheduler.slots[answer][cached:].tolist(), answer.all_tokens()[cached:-1].tolist(), strict=True
            )
        steps = scheduler.reserve(8)
        assert len(scheduler.running) <= rows
        for answer in scheduler.running:
            answer.extend([10 + answer.number] * steps, [0.0] * steps, Stops([]))
            contents |= zip(
                scheduler.slots[answer][-steps:].tolist(), answer.all_tokens()[-steps - 1 : -1].tolist(), strict=True
            )
        for answer in scheduler.running:
            assert [contents[slot] for slot in scheduler.slots[answer].tolist()] == answer.all_tokens()[:-1].tolist()
        scheduler.retire()
    assert [len(answer.tokens) for answer in answers] == [limit for *_, limit in shapes]
    assert 0 not in contents and scheduler._pool.free == scheduler.slot_count - 1
