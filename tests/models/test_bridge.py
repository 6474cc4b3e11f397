"""Models of other families, each held to a plain loop over its own `transformers` class."""

import dataclasses
import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import memtune
from memtune import Data, Engine, Model, PackedBatch, UserError
from memtune.export import huggingface
from memtune.hub import download
from memtune.loading.files import ModelFiles
from memtune.models.bridge import layouts
from tests.support.compiled import graphs_so_far, traced_only
from tests.support.families import ROUTED, TOWER, WINDOWS
from tests.support.libraries import Optional
from tests.support.processes import on_ranks
from tests.support.tiny import SHAPE, make_model, make_tokenizer, write_rows
from tests.support.training import (
    LORA,
    SGD,
    assert_matches,
    draw_savers,
    exported,
    metrics,
    plain_loop,
    stock_model,
    through_nf4,
)

peft = Optional("peft")

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FAMILIES = {
    "gpt2": NO_DROPOUT,
    "gpt_neox": {},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOWS,
    "phi3": {"pad_token_id": 3},
    "granite": {
        "logits_scaling": 3.0,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.1,
    },
    "cohere": {"logit_scale": 0.3},
    "olmo2": {},
    "mixtral": {**ROUTED, "num_local_experts": 4, "sliding_window": 9},
    "olmoe": {**ROUTED, "num_experts": 4, "pad_token_id": 3},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},  # no attention at all
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},  # a convolution in packed blocks
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "head_dim": 16,
    },
    "bloom": {},  # its blocks return tuples, and it cannot be packed
    "vaultgemma": {**WINDOWS, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},  # caps, in the bridge
}
SAVERS = [
    "optimizer_in_bwd=true", "enable_activation_checkpointing=true", "offload_optimizer=disk", "offload_weights=disk",
    "loss.chunk_tokens=7",
]  # fmt: skip
JOB = [*SGD, "batch_size=2", "gradient_accumulation_steps=2", "max_steps=2"]
IDS = torch.arange(9, 40)[None]


def source(tmp_path, family, **settings):
    return f"model.source={make_model(tmp_path / 'source', family, **{**FAMILIES.get(family, {}), **settings})}"


def reloaded(folder, **options):
    model, report = stock_model(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_model_matches(config, oracle=None, **options):
    """Files may spell or split tensors differently from the model, so compare what `transformers` loads."""
    ours = reloaded(Path(config.output_dir) / "model", **options)
    assert_matches(config, oracle, ours={name: tensor.detach() for name, tensor in ours.named_parameters()})
    return ours


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.breadth(keep="gpt2|mixtral|lfm2")
def test_each_family_matches_the_plain_loop_and_its_export_reloads(bench, tmp_path, family, device, notices):
    job = [source(tmp_path, family), *JOB, f"device={device}"]
    oracle = plain_loop(bench.config(*job))
    for savers in ([], SAVERS, draw_savers(random.Random(family))):
        stock = assert_model_matches(config := bench.train(*job, *savers), oracle)
    assert exported(config).keys() == load_file(tmp_path / "source/model.safetensors").keys()
    trained = bench.config(f"model.source={config.output_dir}/model")
    engine = Engine(Model(trained), trained)
    torch.testing.assert_close(
        engine.model.decoder(PackedBatch.from_examples([(IDS[0], IDS[0])])), stock(IDS).logits[0], atol=1e-4, rtol=1e-5
    )
    assert not [notice for notice in notices if "one stage" in notice]
    assert any("like length" in notice for notice in notices) == (family in ("bloom", "mamba2"))
    greedy = stock.generate(IDS, max_new_tokens=5, do_sample=False, eos_token_id=None)[0, -5:]
    assert engine.generate(IDS, 5, stop_ids=[]) == [greedy.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [("gpt2", ["lora.use_dora=true"]), ("phi3", []), ("granite", ["lora.quantize_base=true"]), ("mixtral", [])],
)
@pytest.mark.breadth(keep="gpt2")
def test_adapters_match_peft_and_merge(bench, tmp_path, command, family, more):
    job = [source(tmp_path, family), *JOB, *LORA, *more]
    prepare = through_nf4 if family == "granite" else lambda model: None
    oracle = plain_loop(bench.config(*job), prepare=prepare)
    for savers in ([], SAVERS):
        assert_matches(config := bench.train(*job, *savers), oracle)
    prepare(base := stock_model(tmp_path / "source"))
    adapted = peft.PeftModel.from_pretrained(base, Path(config.output_dir) / "adapter")
    assert command("export", config.output_dir, "--to", tmp_path / "merged")[0] == 0
    torch.testing.assert_close(reloaded(tmp_path / "merged")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)


def test_peft_loads_the_default_adapters_of_a_mamba_model(bench, tmp_path, command):
    config = bench.train(source(tmp_path, "nemotron_h"), *JOB, "lora.rank=4")
    adapted = peft.PeftModel.from_pretrained(stock_model(tmp_path / "source"), Path(config.output_dir) / "adapter")
    assert command("export", config.output_dir, "--to", tmp_path / "merged")[0] == 0
    torch.testing.assert_close(reloaded(tmp_path / "merged")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)


def test_a_module_can_have_the_name_of_a_method_of_the_bridge(bench, tmp_path):
    """RWKV calls its output layer `head`."""
    assert_model_matches(bench.train(source(tmp_path, "rwkv"), *JOB, *SAVERS))


def test_a_router_loss_is_the_same_when_examples_are_padded(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "candidates", lambda *_: [layouts.BY_LENGTH, layouts.ALONE])
    assert_model_matches(bench.train(source(tmp_path, "mixtral"), *JOB))


def test_a_router_loss_that_is_off_is_mentioned(bench, tmp_path, notices):
    assert_model_matches(bench.train(source(tmp_path, "mixtral", output_router_logits=False), *JOB))
    assert any("output_router_logits=true" in notice for notice in notices)


def test_a_models_own_dropout_is_replayed_by_a_recompute(bench, tmp_path):
    job = [source(tmp_path, "gpt2", **dict.fromkeys(NO_DROPOUT, 0.2)), *JOB]
    plain, saving = bench.train(*job), bench.train(*job, *SAVERS)
    torch.testing.assert_close(exported(plain), exported(saving), atol=1e-6, rtol=0)
    assert abs(metrics(plain)[0]["loss"] - plain_loop(plain)[2][0]) > 1e-3


def test_a_mixer_that_memtune_does_not_recognise_is_never_packed(bench, tmp_path, notices, monkeypatch):
    monkeypatch.setattr("memtune.models.bridge.recurrent._NAMES", ())
    job = [source(tmp_path, "lfm2", layer_types=["conv", "full_attention", "conv"], pad_token_id=3), *JOB]
    assert Model(bench.config(*job)).decoder.layout == layouts.BY_LENGTH
    # Nor does one slip through the check with real weights.
    monkeypatch.setattr(layouts, "candidates", lambda *_: [layouts.PACKED, layouts.BY_LENGTH, layouts.ALONE])
    assert_model_matches(bench.train(*job))
    assert any("like length" in notice for notice in notices)


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        HOOK
"""
CHANGES_ITS_LOGITS = "self.register_forward_hook(lambda _, __, out: type(out)(logits=out.logits.abs()))"

# The last block reads what the first one left behind, as a block that borrows keys and values does.
SHARES_A_TENSOR = """self.model.layers[0].mlp.register_forward_hook(lambda _, __, out: setattr(self, "kept", out))
        self.model.layers[2].mlp.register_forward_hook(lambda _, __, out: out + self.kept)"""


def own_code(tmp_path, hook):
    folder = make_model(tmp_path / "source")
    (folder / "own.py").write_text(CODE.replace("HOOK", hook))
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        ("pass", None),
        (CHANGES_ITS_LOGITS, "the original's loss"),
        (SHARES_A_TENSOR, "the original's gradients"),
        ("self.model.layers[2].mlp = self.model.layers[1].mlp", "share weights"),
    ],
)
def test_remote_code_runs_only_if_trusted_and_as_one_stage_if_it_must(bench, tmp_path, command, notices, hook, reason):
    job = [f"model.source={own_code(tmp_path, hook)}", *JOB]
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        bench.train(*job)
    if reason == "share weights":
        assert reason in Model(bench.config(*job, "model.trust_remote_code=true")).decoder.one_stage_reason
        return
    for savers in ([], SAVERS):
        config = bench.train(*job, *savers, "model.trust_remote_code=true")
        assert_model_matches(config, trust_remote_code=True)
    assert [reason in notice for notice in notices if "one stage" in notice] == ([True, True] if reason else [])
    assert command("generate", config.output_dir, "tea", "--max-new-tokens=2")[0] == 2
    assert command("generate", config.output_dir, "tea", "--max-new-tokens=2", "--trust-remote-code")[0] == 0


@pytest.mark.slow
@pytest.mark.breadth
def test_a_model_that_gives_up_its_stages_is_read_once_and_matches_on_two_ranks(bench, tmp_path, monkeypatch):
    job = [f"model.source={own_code(tmp_path, CHANGES_ITS_LOGITS)}", *JOB, "model.trust_remote_code=true"]
    reads, read = [], ModelFiles.read
    monkeypatch.setattr(ModelFiles, "read", lambda files, name, *rest: reads.append(name) or read(files, name, *rest))
    engine = Engine(Model(config := bench.config(*job)), config)
    assert engine.model.decoder.one_stage_reason and sorted(reads) == sorted(engine.model.shapes)
    for saver, layout in itertools.product(["optimizer_in_bwd=true", "clip_grad_norm=0.5"], ["shard", "replicate"]):
        config = bench.config(*job, saver, f"data_parallel={layout}")
        assert "one stage" in on_ranks(2, memtune.train, config)
        assert_model_matches(dataclasses.replace(config, batch_size=4), trust_remote_code=True)


def test_an_export_keeps_the_sources_names_in_shards_and_grows_for_new_tokens(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 200_000)
    job, path = [source(tmp_path, "gpt2", vocab_size=300), *JOB], tmp_path / "source/model.safetensors"
    save_file({key.removeprefix("transformer."): t for key, t in load_file(path).items()}, path, {"format": "pt"})
    folder = Path(bench.train(*job, "dataset.special_tokens=[<new>]").output_dir) / "model"
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() == load_file(path).keys() and len(set(files.values())) > 2
    assert reloaded(folder)(IDS).logits.shape[-1] == 301


def test_tensors_that_the_model_does_not_load_are_exported_unchanged(bench, tmp_path):
    job, path = source(tmp_path, "gpt2"), tmp_path / "source/model.safetensors"
    save_file(load_file(path) | {(key := "transformer.h.0.attn.bias"): torch.ones(3, dtype=torch.bool)}, path)
    assert exported(bench.train(job))[key].tolist() == [True] * 3


def test_a_model_with_a_tower_trains_on_text_and_leaves_the_tower_alone(bench, tmp_path):
    job = source(
        tmp_path,
        "gemma3",
        text_config=SHAPE | WINDOWS | {"hidden_activation": "silu"},
        vision_config=TOWER,
        mm_tokens_per_image=4,
    )
    config = bench.train(job, *JOB, *SAVERS)
    assert not [name for name in Model(config).trained_names if "language_model" not in name and "lm_head" not in name]
    config.model.freeze = ["vision_tower", "multi_modal_projector"]
    assert_model_matches(config)
    assert exported(config).keys() == load_file(tmp_path / "source/model.safetensors").keys()


def test_a_table_grows_for_the_tokenizers_own_extra_tokens_only_if_they_occur(bench, tmp_path):
    job = source(tmp_path, "llama", vocab_size=300)
    (tokenizer := make_tokenizer()).add_tokens(["<extra>"])
    tokenizer.save_pretrained(tmp_path / "source")
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "tea <extra>"}])
    assert [Data(bench.config(job, *more)).vocabulary for more in ([], [f"dataset.source={rows}"])] == [300, 301]


def test_a_missing_expert_is_named(bench, tmp_path):
    job, path = source(tmp_path, "mixtral"), tmp_path / "source/model.safetensors"
    save_file(
        {key: t for key, t in load_file(path).items() if "layers.1.block_sparse_moe.experts.2.w1" not in key}, path
    )
    with pytest.raises(UserError, match=r"missing: model\.layers\.1\.mlp\.experts\.gate_up_proj"):
        bench.train(job)


@pytest.mark.slow
@pytest.mark.breadth
def test_the_real_distilgpt2_fine_tunes_and_reloads(bench):
    try:
        download.fetch(name := "distilbert/distilgpt2", (*download.DESCRIPTION, *download.WEIGHTS))
    except UserError as error:
        pytest.skip(str(error))
    config = bench.train(f"model.source={name}", *SGD, "optimizer.lr=3e-3", "dataset.max_rows=2", "max_steps=3")
    ids = torch.tensor([[21017, 11787, 25, 198]])  # "### User:\\n"
    tuned, base = reloaded(Path(config.output_dir) / "model"), AutoModelForCausalLM.from_pretrained(name)
    assert metrics(config)[-1]["loss"] < metrics(config)[0]["loss"]
    assert not torch.allclose(tuned(ids).logits, base(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["olmo2", "lfm2"])
@pytest.mark.breadth(keep="olmo2")
def test_blocks_compile_once_for_any_length_and_match_the_plain_loop(bench, tmp_path, notices, family):
    settings = {"layer_types": ["conv", "full_attention", "conv"]} if family == "lfm2" else {}
    job = [f"model.source={make_model(tmp_path / family, family, **settings)}", *JOB, *LORA, "compile=true"]
    job += ["dataset.packed=false", "checkpoint_blocks=2"]
    with traced_only():
        before, config = graphs_so_far(), bench.train(*job, "max_steps=4")
        graphs = graphs_so_far()
        bench.train(*job, "max_steps=4", "seed=1", "model.overrides.num_hidden_layers=3")
    assert 2 < graphs - before < 16 and graphs_so_far() - graphs < 2
    assert not any("uncompiled" in said for said in notices)
    assert_matches(config)


def test_a_table_that_is_larger_than_the_host_can_be_planned(bench, tmp_path, command):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 4, "ple_layer_ids": [2]}
    settings |= {"ple_embed_dim": 8192, "eos_token_id": 1, "vocab_size": 320}  # 305 GiB
    AutoConfig.for_model("qwen4_moe_text", **settings).save_pretrained(tmp_path)
    job = [f"model.source={tmp_path}", "model.random_weights=true", "dataset.source=synthetic", "dtype=bf16", *LORA]
    assert Model(bench.config(*job)).decoder.route == "bridge"
    assert json.loads(command("plan", *bench.arguments(*job), "--json")[1])["model_route"] == "bridge"


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], LORA], ids=["full", "lora"])
def test_a_model_with_only_a_vision_class_trains_on_text_without_its_tower(bench, tmp_path, command, more):
    if "muse_glimmer" not in CONFIG_MAPPING:
        pytest.skip("it needs a newer transformers")
    parts = {"text_config": SHAPE | {"head_dim": 16}, "vision_config": TOWER | {"num_hidden_layers": 2}}
    folder = make_model(tmp_path / "source", "muse_glimmer", **parts, out_hidden_size=64, projector_hidden_size=16)
    config = bench.train(f"model.source={folder}", *JOB, *SAVERS, *more)
    assert Model(config).decoder.route == "bridge" and not [name for name in Model(config).shapes if "vision" in name]
    if more:
        assert_matches(config)
    else:
        oracle, ours = plain_loop(config), dict(reloaded(Path(config.output_dir) / "model").named_parameters())
        for name in [name for name in ours if "vision" in name]:
            assert torch.equal(ours.pop(name), oracle.last.pop(name))
        assert_matches(config, oracle, ours=ours)
    assert command("export", config.output_dir, "--to", tmp_path / "merged")[0] == 0
    assert reloaded(tmp_path / "merged").state_dict().keys() == reloaded(folder).state_dict().keys()
