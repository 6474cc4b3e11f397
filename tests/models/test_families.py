"""The native decoder's newer families, each held to the class that its config.json names."""

import dataclasses
import json
import random
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from memtune import Data, Engine, Model, PackedBatch, UserError, load_config
from memtune.hub.description import can_see
from memtune.models.kernels import delta_rule, example_attention
from memtune.models.native import families
from tests.models.test_bridge import IDS, JOB, SAVERS, reloaded
from tests.support import on_ranks as checks
from tests.support.answers import assert_greedy_answers_match
from tests.support.compiled import graphs_so_far, traced_only
from tests.support.families import NEWER_FAMILIES, ON_EXPERTS, WITH_EXPERTS, make_family
from tests.support.libraries import Optional
from tests.support.processes import on_ranks
from tests.support.training import LORA, assert_matches, draw_savers, exported, plain_loop, stock_model

peft = Optional("peft")

TOWERS = re.compile("visual|vision|projector|connector")


def with_adapters(name):
    return [*LORA, ON_EXPERTS] if name in WITH_EXPERTS else LORA


def assert_result_matches(config, oracle):
    """In full, the export is compared as `transformers` loads it, and its towers must be as they were."""
    if config.lora:
        return assert_matches(config, oracle)
    ours = {name: tensor.detach() for name, tensor in reloaded(Path(config.output_dir) / "model").named_parameters()}
    for name in filter(TOWERS.search, oracle.first):
        assert torch.equal(ours.pop(name), oracle.first[name])
    trained = {name: tensor for name, tensor in oracle.last.items() if not TOWERS.search(name)}
    assert_matches(config, dataclasses.replace(oracle, last=trained), ours=ours)


def own_logits(bench, *overrides):
    config = bench.config(*overrides)
    return Engine(Model(config), config).model.decoder(PackedBatch.from_examples([(IDS[0], IDS[0])]))


@pytest.mark.parametrize("name", NEWER_FAMILIES)
@pytest.mark.breadth(keep="-(qwen3_5_moe|gpt_oss|gemma4)$")
def test_packed_examples_and_generation_give_what_transformers_gives(bench, tmp_path, name, device, monkeypatch):
    monkeypatch.setattr(example_attention, "WINDOW_QUERIES", 16)
    monkeypatch.setitem(delta_rule.CHUNK_TOKENS, "cpu", 8)
    config = bench.config(make_family(tmp_path, name), f"device={device}")
    engine, reference = Engine(Model(config), config), stock_model(tmp_path / name)
    decoder = engine.model.decoder
    assert decoder.route == "native"
    examples = [torch.randint(300, (n,), generator=torch.Generator().manual_seed(n)) for n in (40, 1, 13)]
    ours = decoder(PackedBatch.from_examples([(ids, ids) for ids in examples]).to(torch.device(device))).cpu()
    torch.testing.assert_close(
        ours, torch.cat([reference(ids[None]).logits[0] for ids in examples]), atol=1e-4, rtol=1e-4
    )
    assert_greedy_answers_match(engine, reference)


@pytest.mark.slow
@pytest.mark.parametrize("name", NEWER_FAMILIES)
@pytest.mark.breadth(keep="-(qwen3_5_moe|gpt_oss|gemma4)$")
def test_a_full_fine_tune_matches_the_plain_loop_and_exports_whole(bench, tmp_path, name, device):
    job = [make_family(tmp_path, name), *JOB, "optimizer.lr=0.01", f"device={device}"]
    oracle = plain_loop(bench.config(*job))
    for savers in ([*SAVERS, "mlp_tile_tokens=50"], draw_savers(random.Random(name))):
        assert_result_matches(config := bench.train(*job, *savers), oracle)
    assert exported(config).keys() == load_file(tmp_path / name / "model.safetensors").keys()
    folder = Path(config.output_dir) / "model"
    torch.testing.assert_close(
        own_logits(bench, f"model.source={folder}"), reloaded(folder)(IDS).logits[0], atol=1e-4, rtol=1e-4
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("name", NEWER_FAMILIES)
@pytest.mark.breadth(keep="^(qwen3_5_moe|gemma4)$")
def test_adapters_match_peft_and_load_in_it_and_merge(bench, tmp_path, command, name):
    job = [make_family(tmp_path, name), *JOB, *with_adapters(name)]
    oracle = plain_loop(bench.config(*job))
    for savers in ([], draw_savers(random.Random(f"{name} with adapters"))):
        assert_matches(config := bench.train(*job, *savers), oracle)
    adapter = Path(config.output_dir) / "adapter"
    expected = peft.PeftModel.from_pretrained(stock_model(tmp_path / name), adapter)(IDS).logits[0]
    assert command("export", config.output_dir, "--to", tmp_path / "merged")[0] == 0
    continued = own_logits(bench, job[0], f"lora.init_from={adapter}")
    for logits in (reloaded(tmp_path / "merged")(IDS).logits[0], continued):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.breadth
def test_every_family_matches_the_plain_loop_on_two_ranks(bench, tmp_path):
    jobs = []
    for name in NEWER_FAMILIES:
        job, draw = (
            [make_family(tmp_path, name), *JOB, "batch_size=1"],
            random.Random(f"{name} on ranks"),
        )
        for mode in (["optimizer.lr=0.01"], with_adapters(name)):
            # A router's loss is taken over a micro-batch, so each has one row, here and in the plain loop.
            jobs.append([*job, *mode, "gradient_accumulation_steps=1", *draw_savers(draw, ("none", "host"))])
    on_ranks(2, checks.train_each, bench.from_the_start(), jobs)
    for number in range(1, len(jobs) + 1):
        config = load_config(bench.folder / f"run-{number}/config.yaml", ["gradient_accumulation_steps=2"])
        assert_result_matches(config, plain_loop(config))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "graphs"), [("qwen3_5_moe", 5), ("gpt_oss", 5), ("gemma4", 9)])
@pytest.mark.breadth(keep="gpt_oss")
def test_each_kind_of_block_is_traced_once_and_gives_the_same_result(bench, tmp_path, name, graphs):
    job = [make_family(tmp_path, name), *JOB, *with_adapters(name), "enable_activation_checkpointing=true"]
    torch.compiler.reset()
    before = graphs_so_far()
    with traced_only():
        config = bench.train(*job, "compile=true")
    assert graphs_so_far() - before <= graphs
    torch.testing.assert_close(exported(config), exported(bench.train(*job)), atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe", "mistral3"])
def test_shared_prefixes_give_the_same_result(bench, tmp_path, name):
    job = [make_family(tmp_path, name), *JOB, "optimizer.lr=0.01", "enable_activation_checkpointing=true"]
    assert Model(bench.config(*job)).decoder.why_no_sharing() is None
    torch.testing.assert_close(exported(bench.train(*job)), exported(bench.train(*job, "share_prefixes=false")))


@pytest.mark.parametrize(("name", "reason"), [("phi4_mini", "LongRoPE"), ("gpt_oss", "router")])
def test_prefixes_are_not_shared_where_that_would_change_the_result(bench, tmp_path, name, reason):
    assert reason in Model(bench.config(make_family(tmp_path, name))).decoder.why_no_sharing()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"),
        ("gemma4", "model.language_model.layers.4.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_the_decoder_has_no_use_for_are_exported_unchanged(bench, tmp_path, name, key):
    job, path = make_family(tmp_path, name), tmp_path / name / "model.safetensors"
    save_file(load_file(path) | {key: torch.arange(3.0)}, path)
    assert exported(bench.train(job, "max_steps=1"))[key].tolist() == [0, 1, 2]


def test_a_stray_tensor_in_a_text_tower_and_a_missing_expert_are_named(bench, tmp_path):
    job, path = make_family(tmp_path, "qwen3_moe"), tmp_path / "qwen3_moe/model.safetensors"
    save_file({key: t for key, t in load_file(path).items() if "layers.2.mlp.experts.1.up" not in key}, path)
    with pytest.raises(UserError, match=r"missing: model\.layers\.2\.mlp\.experts\.gate_up_proj"):
        bench.train(job)
    job, path = make_family(tmp_path, "qwen3_5"), tmp_path / "qwen3_5/model.safetensors"
    save_file(load_file(path) | {"model.language_model.stray": torch.ones(1)}, path)
    with pytest.raises(UserError, match=r"unexpected: model\.stray"):
        bench.train(job)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("gemma3", "model.freeze=[vision_tower]"),
        ("qwen3_5", "model.freeze=[visual]"),
        ("qwen3_moe", "model.freeze=[Qwen3MoeTopKRouter]"),
    ],
)
def test_a_config_that_names_what_only_transformers_has_takes_the_bridge(bench, tmp_path, notices, name, setting):
    job = make_family(tmp_path, name)
    assert Model(bench.config(job, setting)).decoder.route == "bridge"
    assert any("only transformers' own model has" in notice for notice in notices)
    with pytest.raises(UserError, match="'nothing' matches nothing"):
        Model(bench.config(job, "model.freeze=[nothing]"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "gemma3", "gpt_oss"])
@pytest.mark.parametrize("mode", [[], LORA], ids=["full", "lora"])
@pytest.mark.breadth(keep="lora-gemma3")
def test_a_run_that_began_on_the_bridge_resumes(bench, tmp_path, monkeypatch, name, mode):
    job = [make_family(tmp_path, name), *JOB, *mode, "optimizer.lr=0.01", "save_every_n_steps=1"]
    with monkeypatch.context() as as_released:
        as_released.setattr("memtune.loading.factory.missing_feature", lambda config: "another type")
        unbroken, first = bench.train(*job), bench.train(*job, "max_steps=1")
    resumed = bench.train(*job, "resume_from_checkpoint=true", f"output_dir={first.output_dir}")
    torch.testing.assert_close(exported(resumed), exported(unbroken), atol=1e-5, rtol=1e-3)


def test_a_setting_of_the_text_tower_can_be_overridden_by_its_own_name(bench, tmp_path):
    job = make_family(tmp_path, "qwen3_5")
    assert len(Model(bench.config(job, "model.overrides.num_hidden_layers=2")).decoder.block_paths) == 2
    with pytest.raises(UserError, match=r"num_hiden_layers is not a setting.*num_hidden_layers"):
        Model(bench.config(job, "model.overrides.num_hiden_layers=2"))


def test_a_batch_with_images_is_refused_by_a_text_tower(bench, tmp_path):
    config = bench.config(make_family(tmp_path, "gemma3"))
    batch = dataclasses.replace(next(iter(Data(config))).batches[0], images=({"pixel_values": torch.ones(1)},))
    with pytest.raises(UserError, match=r"model\.vision=true"):
        Engine(Model(config), config).forward([batch], lambda *_: None)


@pytest.mark.parametrize(
    ("config", "billions"),
    # As their makers publish them, less any vision or audio tower.
    [
        ("qwen3_30B_A3B_qlora", 30.5), ("gpt_oss_20B_qlora", 20.9), ("gpt_oss_120B_qlora", 116.8), ("gemma3_4B_lora", 3.88),
        ("gemma3_12B_qlora", 11.77), ("gemma3_27B_qlora", 27.0), ("gemma4_31B_qlora", 30.7), ("gemma4_26B_A4B_qlora", 25.2),
        ("phi4_mini_lora", 3.84), ("smollm3_3B_lora", 3.08), ("mistral_small_24B_qlora", 23.6),
    ],
)  # fmt: skip
@pytest.mark.breadth
def test_a_shipped_shape_has_its_models_number_of_parameters(config, billions):
    stored = Model(load_config(config), shape_only=True).stored
    assert sum(parameter.numel() for parameter in stored.parameters()) / 1e9 == pytest.approx(billions, rel=0.003)


@pytest.mark.breadth
def test_the_table_of_families_in_the_docs_is_true(command):
    """Each row that names a config is planned. Its types must be those that take its route."""
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if line.count("|") == 8][2:]
    listed = {kind for _, types, route, *_ in rows if route == "native" for kind in re.findall(r"`(\w+)`", types)}
    assert listed == {*families.FAMILIES, *families.TEXT_TOWERS} - {"qwen2_5_vl_text", "qwen3_vl_text"}
    for _, _, route, tiles, shares, images, example in (row for row in rows if row[-1]):
        name = example.strip("`")
        text_only = ["model.vision=null"]
        status, out, _ = command("plan", "--config", name, "--json", "device=cuda", *text_only)
        model = Model(load_config(name, text_only), shape_only=True)
        assert (status, json.loads(out)["model_route"]) == (0, route)
        found = (
            model.decoder.can_tile_mlp,
            model.decoder.why_no_sharing() is None,
            can_see(model.settings["model_type"]),
        )
        assert found == tuple(cell.startswith("yes") for cell in (tiles, shares, images)), name
