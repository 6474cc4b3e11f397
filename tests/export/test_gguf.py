import json
import re
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from memtune.export.gguf.splitting import APPROXIMATED, PRE_TOKENIZERS
from tests.support import families, vision
from tests.support.answers import draw_prompts
from tests.support.libraries import Optional
from tests.support.llama_cpp import needs_llama_cpp, serving
from tests.support.tiny import CHATML, exchange, make_model, write_rows
from tests.support.tokenizer_kinds import TEXTS, byte_level, sentencepiece
from tests.support.training import LORA, metrics, stock_model

gguf = Optional("gguf")
LONG = {"max_position_embeddings": 8192}
THINKING = "{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def rope(kind, original=1024, **settings):
    parameters = {"rope_type": kind, "rope_theta": 1e4, "original_max_position_embeddings": original, **settings}
    return LONG | {"rope_parameters": parameters}


def whole(family, **text):
    settings = families.NEWER_FAMILIES[family][1]
    return settings | {"text_config": settings["text_config"] | text}


LLAMA_3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
DELTA_NET = {"linear_key_head_dim": 16, "rms_norm_eps": 1e-10}  # llama.cpp adds that epsilon in another place
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
PHI = LONG | {"pad_token_id": 44, "original_max_position_embeddings": 4096}
PHI["rope_parameters"] = families.LONG_ROPE | {"original_max_position_embeddings": 4096}
GEMMA2 = families.WINDOWS | {"query_pre_attn_scalar": 16, "norm_weight": 0.0}
GEMMA2 |= {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
GEMMA4 = families.GEMMA4 | {"norm_weight": 0.5}
GPT_OSS = families.WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
# Those with LONG have scaled RoPE, and are also asked past 4,096 positions.
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama 3": ("llama", LLAMA_3 | {"tie_word_embeddings": True}),
    "llama, linear": ("llama", LONG | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "smollm3": ("smollm3", rope("yarn", factor=8.0) | {"num_hidden_layers": 5, "pad_token_id": 44}),
    "mistral": ("mistral", {"sliding_window": 256, "max_position_embeddings": 512}),
    "ministral 3": (
        "mistral3",
        whole(
            "mistral3",
            **rope("yarn", factor=8.0, beta_fast=16.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
        ),
    ),
    "qwen2": ("qwen2", rope("yarn", factor=8.0, attention_factor=1.4)),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 32, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5", whole("qwen3_5", **DELTA_NET) | {"norm_weight": 0.5}),
    "qwen3_5_moe": ("qwen3_5_moe", whole("qwen3_5_moe", **DELTA_NET) | {"norm_weight": 0.5}),
    "gemma3": ("gemma3", whole("gemma3", **LONG, rope_parameters=GEMMA_ROPE, query_pre_attn_scalar=40)),
    "gemma3_text": ("gemma3_text", families.WINDOWS | {"final_logit_softcapping": 2.0, "norm_weight": 0.0}),
    "phi3": ("phi3", PHI),
    "qwen2_5_vl": families.NEWER_FAMILIES["qwen2_5_vl"],
    "qwen3_vl": families.NEWER_FAMILIES["qwen3_vl"],
    "gemma2": ("gemma2", GEMMA2),
    "gemma2, yarn": ("gemma2", GEMMA2 | rope("yarn", factor=8.0)),
    "gemma4": ("gemma4", whole("gemma4", **LONG, vocab_size_per_layer_input=330) | {"norm_weight": 0.5}),
    "gemma4_moe": ("gemma4_text", families.NEWER_FAMILIES["gemma4_moe"][1] | {"norm_weight": 0.5}),
    "gemma4, on the bridge": ("gemma4", whole("gemma4", attention_dropout=0.1) | {"norm_weight": 0.5}),
    "gemma4_unified": (
        "gemma4_unified_text",
        GEMMA4 | families.KEYS_AS_VALUES | {"final_logit_softcapping": None, "tie_word_embeddings": False},
    ),
    "gpt_oss": ("gpt_oss", GPT_OSS | rope("yarn", factor=8.0) | {"tie_word_embeddings": True}),
}


def export(command, source, target, *options):
    status, _, error = command("export", source, "--to", target, *options)
    assert status == 0, error
    return target


def assert_same_probabilities(file, folder, length, tolerance=2e-3):
    reference, (ids,) = stock_model(folder).eval(), draw_prompts([length])
    if reference.config.model_type == "gemma2":  # the default attention leaves out its cap on scores
        reference.set_attn_implementation("eager")
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1)
    with serving(file, context=length + 8) as server:
        found = server.log_probabilities(ids, len(expected), printable=server.tokens("a")[0])
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.breadth(keep="^(llama|qwen3_moe)$")
def test_llama_cpp_gives_transformers_probabilities(command, tmp_path, name):
    family, settings = FAMILIES[name]
    folder = make_model(tmp_path / "model", family, **settings)
    file = export(command, folder, tmp_path / "model.gguf", "--quantize", "f32")
    is_scaled = LONG.items() <= settings.get("text_config", settings).items()
    tolerance = 1e-2 if name.startswith("gemma") else 2e-3  # llama.cpp looks GELU up in a table of fp16
    for length in (40, 4200) if is_scaled else (40,):
        assert_same_probabilities(file, folder, length, tolerance)


@needs_llama_cpp
@pytest.mark.slow
def test_gpt_oss_runs_with_a_truncated_yarn_and_the_export_says_so(command, tmp_path):
    published, truncated = (
        make_model(tmp_path / str(truncate), "gpt_oss", **GPT_OSS | rope("yarn", factor=8.0, truncate=truncate))
        for truncate in (False, True)
    )
    status, _, said = command("export", published, "--to", tmp_path / "model.gguf", "--quantize", "f32")
    assert status == 0 and "as if its YaRN had truncate=true" in said
    assert_same_probabilities(tmp_path / "model.gguf", truncated, 200)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full", "lora"])
@pytest.mark.parametrize(
    "name", ["gemma2", "gemma4", "gemma4_moe", "gemma4_unified", "gpt_oss", "qwen2_5_vl", "qwen3_vl"]
)
@pytest.mark.breadth(keep="gpt_oss-lora")
def test_a_run_that_trained_for_q4_0_scores_the_same_from_its_file(bench, command, tmp_path, name, mode):
    family, settings = FAMILIES[name]
    job = [f"model.source={make_model(tmp_path / 'model', family, **settings)}", *(LORA if mode == "lora" else [])]
    config = bench.train(*job, "quantize_aware=q4_0", "max_steps=2", "optimizer.lr=3e-3", "validation.share=0.2")
    file = export(command, config.output_dir, tmp_path / "model.gguf")
    matrices = re.compile(r"(attn_q|_exps)\.weight")
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors if matrices.search(tensor.name)}
    assert kinds == {"Q4_0"}
    scored = json.loads(command("eval", config.output_dir, "--json", "--export", file)[1])
    assert scored["loss"] == pytest.approx(metrics(config)[-1]["val_loss"], abs=1e-5)
    merged = export(command, config.output_dir, tmp_path / "merged")
    assert_same_probabilities(file, merged, 20, 0.25)  # llama.cpp rounds the activations to 8 bits


@pytest.mark.needs("PIL")
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_vl", "qwen2_5_vl", "idefics3"])
@pytest.mark.breadth(keep="gemma3")
def test_adapters_that_trained_on_images_give_the_file_of_their_merged_model(bench, command, tmp_path, name):
    data = f"dataset.source={vision.make_image_data(tmp_path / 'images.jsonl')}"
    job = [vision.make_seeing_model(tmp_path, name)[0], data, "dataset.max_seq_len=200", *LORA, "max_steps=2"]
    run = bench.train(*job).output_dir
    status, _, said = command("export", run, "--to", tmp_path / "run.gguf", "--quantize", "f32")
    assert status == 0 and "cannot be shown images" in said, said
    export(command, export(command, run, tmp_path / "merged"), tmp_path / "merged.gguf", "--quantize", "f32")
    found, wanted = (
        {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(tmp_path / file).tensors}
        for file in ("run.gguf", "merged.gguf")
    )
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("source", ["", "checkpoints/step-4"])
def test_a_run_is_merged_and_asked_as_it_was_trained(bench, command, tmp_path, source):
    template = "dataset.chat_template=" + json.dumps(
        "{{ bos_token }}" + CHATML.replace("<|im_end|>", "<|done|>") + THINKING
    )
    job = [*LORA, "lora.quantize_base=true", "optimizer.lr=0.03", "save_every_n_steps=4", template]
    run = bench.train(
        *job,
        "dataset.system_prompt=Say tea.",
        "dataset.chat_template_kwargs.enable_thinking=false",
        "dataset.special_tokens=['<|done|>']",
    ).output_dir
    file, merged = (
        export(command, f"{run}/{source}", tmp_path / "model.gguf"),
        export(command, run, tmp_path / "merged"),
    )
    assert_same_probabilities(file, merged, 40)
    tokenizer, question = AutoTokenizer.from_pretrained(merged), exchange("sky", "")[:1]
    expected = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(expected).startswith("<s><|im_start|>system\nSay tea.<|done|>")
    with serving(file) as server:
        assert server.tokens(server.ask("apply-template", messages=question)["prompt"], add_special=True) == expected
        ending = [[tokenizer.convert_tokens_to_ids("<|done|>"), 1000]]
        assert server.ask("completion", prompt=expected, logit_bias=ending, n_predict=3)["stop_type"] == "eos"
    modelfile = (tmp_path / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./model.gguf\n") and 'PARAMETER stop "<|done|>"' in modelfile
    assert r'{{ "<|im_start|>system\nSay tea.<|done|>\n<|im_start|>user\n" }}' in modelfile and "<s>" not in modelfile


def with_tokenizer(folder, tokenizer):
    make_model(folder, vocab_size=512)
    tokenizer.save_pretrained(folder)
    return folder


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("kind", [*PRE_TOKENIZERS.values(), "gemma", "llama2", "mistral", "phi3"])
@pytest.mark.breadth
def test_llama_cpp_gives_transformers_tokens(command, tmp_path, kind):
    splits = next((key for key, name in PRE_TOKENIZERS.items() if name == kind), None)
    tokenizer = byte_level(*splits) if splits else sentencepiece(kind)
    file = export(command, with_tokenizer(tmp_path / "model", tokenizer), tmp_path / "phi3.gguf")
    if splits:
        assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == kind
    with serving(file) as server:
        for text in (*TEXTS, "<think>so"):
            if kind in APPROXIMATED:
                text = text.replace("नमस्ते", "")
            turns = [*exchange(text, text), {"role": "user", "content": "a"}]
            chat = server.ask("apply-template", messages=turns)["prompt"]
            assert (
                server.tokens(chat, add_special=True)
                == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            )
            if kind != "mistral":  # which adds a space before plain text alone
                assert server.tokens(text) == tokenizer(text, add_special_tokens=False)["input_ids"]


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tolerance"), [("f16", 0.01), ("bf16", 0.08), ("q8_0", 0.15), ("q4_0", 1.5), ("q4_k_m", 1.5)]
)
def test_each_quantization_runs_and_stays_near(command, tmp_path, kind, tolerance):
    folder = make_model(
        tmp_path / "model", hidden_size=256, intermediate_size=256, num_hidden_layers=1, norm_weight=0.5
    )
    file = export(command, folder, tmp_path / "out/model.gguf", "--quantize", kind.upper())
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["output_norm.weight"]) == (kind.upper().removesuffix("_M"), "F32")
    assert sorted(path.name for path in file.parent.iterdir()) == ["Modelfile", "model.gguf"]
    assert_same_probabilities(file, folder, 20, tolerance)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_moe"])
def test_llama_quantize_gives_experts_mxfp4(command, tmp_path, name):
    family, settings = FAMILIES[name]
    folder = make_model(tmp_path / "model", family, **settings)
    file = export(command, folder, tmp_path / "model.gguf", "--quantize", "mxfp4_moe")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert (kinds["blk.0.ffn_up_exps.weight"], kinds["blk.0.attn_q.weight"]) == ("MXFP4", "Q8_0")
    assert_same_probabilities(file, folder, 20, 1.5)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gpt2", {}, "its type is gpt2"),
        ("llama", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("qwen2", LLAMA_3, "no rope_type=llama3"),
        ("qwen2", rope("yarn", factor=8.0, beta_fast=8.0), "beta_fast"),
        ("qwen3", {"attention_bias": True}, "no bias for self_attn.o_proj"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}, "only some of its layers"),
        ("smollm3", {"no_rope_layers": [1, 0, 1], "pad_token_id": 44}, "no_rope_layers"),
        (
            "gemma3_text",
            {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
            "regular intervals",
        ),
        ("gemma2", GEMMA2 | {"query_pre_attn_scalar": 40}, "query_pre_attn_scalar=40"),
        ("gemma2", GEMMA2 | {"attn_logit_softcapping": None}, "no attn_logit_softcapping"),
        ("gemma2", GEMMA2 | {"tie_word_embeddings": False}, "output head is not its embedding"),
        ("gemma2", GEMMA2 | {"layer_types": ["full_attention"] * 3}, "no layer with a sliding window"),
        ("gemma4_unified_text", GEMMA4 | {"num_kv_shared_layers": 2}, "keys of another layer"),
        ("gemma4_unified_text", GEMMA4 | {"attention_bias": True}, "no bias for self_attn.q_proj"),
        ("gemma4_unified_text", GEMMA4 | {"rope_parameters": GEMMA_ROPE}, "rope_type=linear"),
        ("gpt_oss", GPT_OSS | {"swiglu_limit": 0.8}, "swiglu_limit=0.8"),
        ("qwen2", rope("yarn", factor=8.0, truncate=False), "truncate=false"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(command, tmp_path, family, settings, reason):
    status, _, error = command(
        "export", make_model(tmp_path / "model", family, **settings), "--to", tmp_path / "a.gguf"
    )
    assert status == 2 and reason in error and "convert_hf_to_gguf.py" in error and not (tmp_path / "a.gguf").exists()


def test_an_unknown_tokenizer_is_refused(command, tmp_path):
    folder = with_tokenizer(tmp_path / "model", byte_level([r"\w+|\W+"], False))
    status, _, error = command("export", folder, "--to", tmp_path / "a.gguf")
    assert status == 2 and "splits text into words in a way" in error


@needs_llama_cpp
@pytest.mark.slow
def test_a_tokenizer_may_skip_merges_only_where_they_give_the_same_token(command, tmp_path):
    (splits,) = (splits for (splits, _), name in PRE_TOKENIZERS.items() if name == "gpt-4o")
    harmony = byte_level(splits, True)
    folder = with_tokenizer(tmp_path / "model", harmony)
    with serving(export(command, folder, tmp_path / "a.gguf")) as server:
        for text in filter(str.isascii, TEXTS):
            assert server.tokens(text) == harmony(text, add_special_tokens=False)["input_ids"]
    described = json.loads((folder / "tokenizer.json").read_text())
    described["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(described))
    assert "ignore_merges=True" in command("export", folder, "--to", tmp_path / "b.gguf")[2]


def test_gemma_4_shows_the_marks_of_its_thoughts_and_keeps_its_merges(command, tmp_path):
    folder = make_model(tmp_path / "model", "gemma4_unified_text", **GEMMA4, vocab_size=512)
    tokenizer = sentencepiece("gemma")
    tokenizer.add_tokens(marks := ["<|channel>", '<|"|>', "<|turn>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    fields = gguf.GGUFReader(export(command, folder, tmp_path / "a.gguf")).fields
    kinds = [fields["tokenizer.ggml.token_type"].contents(number) for number in tokenizer.convert_tokens_to_ids(marks)]
    assert kinds == [gguf.TokenType.USER_DEFINED, gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    assert fields["tokenizer.ggml.merges"].contents() == [" ".join(pair) for pair in merges]


@pytest.mark.parametrize(("condition", "differs"), [("enable_thinking", True), ("enable_thinking is not false", False)])
def test_the_export_says_if_llama_server_would_turn_thinking_on(command, tmp_path, condition, differs):
    template = CHATML + THINKING.replace("enable_thinking is not false", condition)
    status, _, said = command("export", make_model(tmp_path / "model", template=template), "--to", tmp_path / "a.gguf")
    assert status == 0 and ("--reasoning off" in said) == differs


def test_nothing_is_written_over(command, assets, tmp_path):
    export(command, assets / "tied", tmp_path / "a.gguf")
    assert "exists" in command("export", assets / "tied", "--to", tmp_path / "a.gguf")[2]
    export(command, assets / "tied", tmp_path / "b.gguf")
    assert [(tmp_path / name).read_text().split()[1] for name in ("Modelfile", "b.Modelfile")] == [
        "./a.gguf",
        "./b.gguf",
    ]
    assert "output.weight" not in [tensor.name for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors]


def test_options_that_cannot_work_say_what_to_do(command, assets, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert (
        "llama-quantize on the PATH"
        in command("export", assets / "tied", "--to", tmp_path / "a.gguf", "--quantize", "q4_k_m")[2]
    )
    assert "is for a GGUF file" in command("export", assets / "tied", "--to", tmp_path / "a", "--quantize", "q8_0")[2]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["", "checkpoints/step-1"])
def test_a_system_prompt_that_no_row_was_given_is_not_written(bench, command, tmp_path, source):
    rows = write_rows(tmp_path / "plain.jsonl", [{"text": "sky blue"}])
    job = [f"dataset.source={rows}", "dataset.system_prompt=Never.", "max_steps=1", "save_every_n_steps=1"]
    file = export(command, f"{bench.train(*job).output_dir}/{source}", tmp_path / "model.gguf")
    assert gguf.GGUFReader(file).fields["tokenizer.chat_template"].contents() == CHATML
