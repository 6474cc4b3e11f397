import collections

import pytest
import torch
from transformers import AutoModelForCausalLM

from memtune import Engine, Model, UserError
from memtune.generation.sampling import Sampling
from tests.support import on_ranks as checks
from tests.support.answers import assert_greedy_answers_match, draw_prompts, greedy_answer
from tests.support.processes import on_ranks
from tests.support.tiny import make_model
from tests.support.training import LORA

BRIDGED = {
    "gpt2": {},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.3},
    "mixtral": {"num_local_experts": 4, "sliding_window": 9},
    "bloom": {},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
}
PROMPTS = draw_prompts([5, 12, 1, 7])


def engine_for(bench, *overrides):
    config = bench.config(*overrides)
    return Engine(Model(config), config)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("savers", [[], ["offload_weights=disk"]], ids=["resident", "streamed"])
@pytest.mark.parametrize("family", ["llama", *BRIDGED])
@pytest.mark.breadth(keep="llama|qwen3_5")
def test_a_batch_of_mixed_lengths_gets_transformers_answers(bench, tmp_path, family, savers, device):
    folder = make_model(tmp_path / family, family, **BRIDGED.get(family, {}))
    engine = engine_for(bench, f"model.source={folder}", f"device={device}", f"offload_dir={tmp_path}", *savers)
    assert (engine.model.decoder.route == "native") == (family == "llama")
    assert_greedy_answers_match(engine, stock(folder))


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["lora.quantize_base=true", "offload_weights=disk"], ["lora.use_dora=true"]])
@pytest.mark.parametrize("family", ["llama", "granite"])
@pytest.mark.breadth(keep="llama-more1")
def test_adapters_answer_as_their_merged_export_does_and_can_be_turned_off(bench, tmp_path, command, family, more):
    job = [f"model.source={make_model(tmp_path / family, family)}", *LORA, *more]
    run = bench.train(*job, "optimizer.lr=0.03").output_dir
    assert command("export", run, "--to", tmp_path / "merged")[0] == 0
    engine = engine_for(bench, *job, f"lora.init_from={run}", f"offload_dir={tmp_path}")
    assert_greedy_answers_match(engine, stock(tmp_path / "merged"))
    untrained = engine_for(bench, *job, f"offload_dir={tmp_path}").generate(PROMPTS, 6)
    assert engine.generate(PROMPTS, 6, adapters=False) == untrained != engine.generate(PROMPTS, 6)


def test_sampling_follows_its_seed_and_leaves_torchs_generator_alone(bench):
    engine, state = engine_for(bench), torch.get_rng_state()
    seeded = [engine.generate(PROMPTS[:1] * 2, 8, 1.0, seed) for seed in (0, 0, 1)]
    assert seeded[0] == seeded[1] != seeded[2] and seeded[0][0] != seeded[0][1]
    unseeded = [engine.generate(PROMPTS, 8, 1.0) for _ in range(2)]
    assert torch.equal(torch.get_rng_state(), state)
    assert unseeded[0] != unseeded[1] and engine_for(bench).generate(PROMPTS, 8, 1.0) == unseeded[0]


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1.0}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1.0, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1.0, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1.0, "top_p": 0.5, "top_k": 2}, [0, 1, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_their_shares(options, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1000, -1)
    tokens, logprobs = Sampling(**options).choose(logits, (torch.arange(1000) + 0.5) / 1000)
    counts, temperature = collections.Counter(tokens.tolist()), max(options["temperature"], 1e-9)
    torch.testing.assert_close(logprobs, (logits[0] / temperature).log_softmax(-1)[tokens])
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(shares, abs=2e-3)


def test_the_models_own_stop_tokens_end_an_answer_and_its_sampling_settings_do_not_apply(bench, tmp_path):
    folder = make_model(tmp_path / "model", "bloom")
    expected = greedy_answer(stock(folder), PROMPTS[0], 4)
    (folder / "generation_config.json").write_text(
        f'{{"eos_token_id": [1, {expected[-1]}], "repetition_penalty": 9.0}}'
    )
    assert engine_for(bench, f"model.source={folder}").generate(PROMPTS[:1], 10**12) == [
        expected[: expected.index(expected[-1]) + 1]
    ]


def test_an_answer_ends_where_a_table_of_positions_does(bench, tmp_path):
    engine = engine_for(bench, f"model.source={make_model(tmp_path / 'model', 'gpt2')}")
    assert list(map(len, engine.generate(draw_prompts([254, 3]), 6, stop_ids=[]))) == [3, 6]
    with pytest.raises(UserError, match="Prompt 1 has 257 tokens, and the model has 256 positions"):
        engine.generate(draw_prompts([257]))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[5], []], {}, "Prompt 2 is empty"),
        (["text"], {}, "not a list of token ids"),
        ([5, 6], {}, "not a list of token ids"),
        ([[5, 320]], {}, "ids from 5 to 320, and the model has 320 tokens"),
        ([[5]], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ([[5]], {"temperature": -1}, "temperature is -1"),
        ([[5]], {"top_p": 0}, "top_p is 0"),
        ([[5]], {"top_k": 0}, "top_k is 0"),
    ],
)
def test_bad_arguments_are_refused_by_name(bench, prompts, options, message):
    with pytest.raises(UserError, match=message):
        engine_for(bench).generate(prompts, **options)


@pytest.mark.slow
def test_sharded_weights_give_the_same_answers(bench, tmp_path):
    folders = [
        make_model(tmp_path / family, family, **BRIDGED.get(family, {})) for family in ("llama", "granite", "bloom")
    ]
    on_ranks(2, checks.generation, bench, folders)
