"""`offload_tables`: a frozen table's rows are looked up on the host, and nothing else changes."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file

from memtune import Engine, Model
from tests.support.families import QWEN4, make_family
from tests.support.processes import on_ranks
from tests.support.stopping import assert_identical
from tests.support.tiny import make_model
from tests.support.training import LORA, SGD, draw_savers, recipe

ON_HOST = "offload_tables=true"


def model_with_tables(name, folder):
    if name == "gemma4":
        return make_family(folder, name)
    return f"model.source={make_model(folder / name, name, **(QWEN4 if name.startswith('qwen4') else {}))}"


@pytest.mark.parametrize(
    ("name", "tables"),
    [
        ("llama", ["embed_tokens"]),
        ("gemma4", ["embed_tokens_per_layer"]),
        ("qwen4_moe_text", ["embed_tokens", "ngram_embedding"]),
        ("qwen4_exp_text", ["embed_tokens", "ngram_embedding"]),  # its files hold the table in parts
    ],
)
@pytest.mark.breadth(keep="gemma4|qwen4_exp")
def test_the_weights_and_the_answers_are_the_same_and_no_table_is_loaded(bench, tmp_path, name, tables, device):
    job = [
        model_with_tables(name, tmp_path),
        *LORA,
        "max_steps=2",
        f"device={device}",
        *draw_savers(random.Random(name)),
    ]
    assert_identical(bench.train(*job, ON_HOST), bench.train(*job, "offload_tables=false"))
    plain, lean = (
        Engine(Model(config), config) for config in (bench.config(*job[:3]), bench.config(*job[:3], ON_HOST))
    )
    absent = [key for key, tensor in lean.model.decoder.named_parameters() if tensor.is_meta]
    assert [key.split(".")[-2] for key in absent] == tables
    assert all(torch.equal(lean.tensor(key), plain.tensor(key)) for key in absent)
    prompts = [list(range(10, 20)), [30, 31, 32]]
    assert lean.generate(prompts, 6, 0.0) == plain.generate(prompts, 6, 0.0)


def test_a_table_that_is_frozen_in_a_full_fine_tune_is_exported(bench, assets):
    config = bench.train("model.freeze=[embed_tokens]", ON_HOST, "max_steps=1")
    name = "model.embed_tokens.weight"
    ours, base = (load_file(f"{one}/model.safetensors") for one in (f"{config.output_dir}/model", assets / "untied"))
    assert torch.equal(ours[name], base[name])


def test_it_says_when_there_is_no_such_table(bench, notices):
    bench.train(ON_HOST, "max_steps=1")
    assert any("offload_tables does nothing here" in said for said in notices)


def train_all(bench, jobs):
    for job in jobs:
        recipe(distributed=True)(bench.config(*job))


@pytest.mark.slow
def test_sharded_ranks_leave_the_tables_out(bench, tmp_path):
    job = [model_with_tables("gemma4", tmp_path), *LORA, *SGD, "max_steps=2"]
    on_ranks(2, train_all, bench, jobs := [job, [*job, ON_HOST]])
    shared = bench.from_the_start()
    assert_identical(*(shared.config(*one) for one in jobs))


@pytest.mark.slow
def test_the_budget_takes_it_only_for_a_card_that_needs_it(command):
    def plan(budget):
        return command("plan", "--config", "gemma4_E4B_qlora", "device=cuda", "--budget", budget, "--json")[1]

    small, large = json.loads(plan("8GiB")), json.loads(plan("24GiB"))
    assert ON_HOST in small["overrides"] and not any("offload_weights" in one for one in small["overrides"])
    assert ON_HOST not in large["overrides"] and ON_HOST in large["further_savers"]
