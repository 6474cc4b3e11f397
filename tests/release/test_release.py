"""What was released keeps working. The `record*.py` scripts wrote the folders beside this file, each with
the code of the commit that the folder is named after."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import memtune
from memtune.config import catalog
from memtune.data.tokens.prompts import answer_limit
from memtune.export.gguf import OWN_TYPES
from memtune.methods.recipes import RECIPES
from memtune.reporting.log import read_metrics
from tests.release import record, record_agents, record_methods
from tests.support.training import LORA, SGD, assert_matches

RELEASE = Path(__file__).with_name("1ece2de")
RELEASED = json.loads(Path(__file__).with_name("3defb05").joinpath("interface.json").read_text())
UNDOCUMENTED = {("download", "--to"), ("migrate", "--output")}  # the release took them, and its manual did not say so
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
METHODS_RELEASE = Path(__file__).with_name("c7c94be")
AGENTS_RELEASE = Path(__file__).with_name("a592fdf")
# Each stored run's folder, its copy of a recipe, and its number of ranks.
RUNS = {name: (RELEASE, record.recipe_for(ranks), ranks) for name, (_, ranks, _) in record.RUNS.items()}
RUNS |= {name: (METHODS_RELEASE, f"{recipe}.py", 1) for name, (recipe, _) in record_methods.RUNS.items()}
RUNS |= {name: (AGENTS_RELEASE, f"{recipe}.py", 1) for name, (recipe, _) in record_agents.RUNS.items()}


@pytest.fixture
def release(name, assets, tmp_path, monkeypatch):
    """A copy of the folder that holds the run, as the working folder."""
    monkeypatch.chdir(shutil.copytree(RUNS[name][0], tmp_path / "release"))


def test_released_names_recipes_and_configs_still_exist():
    assert set(RELEASED["names"]) <= set(memtune.__all__)
    assert set(RELEASED["recipes"]) <= RECIPES.keys()
    assert set(RELEASED["configs"]) <= catalog.configs().keys()
    assert issubclass(memtune.UserError, Exception)


def test_a_config_is_made_from_any_of_the_released_keys():
    for name in (parameter["name"] for parameter in RELEASED["signatures"]["Config"]):
        value = object()
        assert getattr(memtune.Config(**{name: value}), name) is value


@pytest.mark.parametrize("name", sorted(RELEASED["signatures"].keys() - {"Config"}))
def test_a_released_call_keeps_its_meaning(name):
    then = RELEASED["signatures"][name]
    now = record.signature(functools.reduce(getattr, name.split("."), memtune))
    positional = [parameter["name"] for parameter in then if parameter["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert [parameter["name"] for parameter in now[: len(positional)]] == positional
    by_name = {parameter["name"]: parameter for parameter in now}
    for old in then:
        new = by_name.pop(old["name"])
        assert new["kind"] == old["kind"] and old["default"] in (None, new["default"])
    assert all(added["default"] is not None or added["kind"].startswith("VAR") for added in by_name.values())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_line_keeps_its_meaning(command):
    now = record.arguments_of(command)
    for name, old in RELEASED["commands"][command].items():
        if (command, name) in UNDOCUMENTED:
            continue
        new = now.pop(name)
        if (command, name) == ("generate", "--max-new-tokens"):  # now at least that, as CHANGELOG.md says
            new["default"] = repr(answer_limit([]))
        if (command, name) == ("export", "--quantize"):  # the command checks these, since llama.cpp's are many
            new["choices"] = [*OWN_TYPES, "q4_k_m"]
        assert (new["takes_value"], new["default"]) == (old["takes_value"], old["default"]), name
        assert set(old["choices"]) <= set(new["choices"]) and new["required"] <= old["required"], name
    assert not [name for name, added in now.items() if added["required"]]


def test_released_keys_take_the_values_that_they_took_and_a_new_default_is_in_the_changelog():
    now = record.config_keys()
    for key, old in RELEASED["keys"].items():
        new = now[key]
        assert new["default"] == old["default"] or f"`{key}` defaults to" in CHANGELOG.read_text(), key
        assert set(old.get("choices", [])) <= set(new.get("choices", old.get("choices", []))), key
        if key == "epochs":  # a fraction is allowed too now
            assert new["above"] < old["least"]
        else:
            assert all(new.get(limit) in (None, old.get(limit)) for limit in ("least", "above", "below")), key


def test_released_objects_keep_their_attributes(bench):
    config = bench.config("clip_grad_norm=1")
    data = memtune.Data(config)
    step = next(iter(data))
    engine = memtune.Engine(memtune.Model(config, data.vocabulary), config)
    result, batch = engine.train_step(step.batches, memtune.CrossEntropy(config)), step.batches[0]
    assert (len(data), step.number, len(data.tokenizer)) == (4, 1, 300)
    assert (result.lr, result.tokens) == (1e-3, batch.tokens) and result.loss > 0 and result.grad_norm > 0
    assert len(batch.input_ids) == len(batch.positions) == sum(batch.lengths) == batch.tokens
    assert torch.equal(batch.input_ids[batch.trained_rows + 1], batch.targets)
    assert batch.trained_tokens == len(batch.targets)


@pytest.mark.parametrize("mode", [[], LORA], ids=["full", "lora"])
def test_a_copy_of_the_released_recipe_matches_the_plain_loop(bench, mode):
    record.train(RELEASE / record.recipe_for(1), 1, *bench.arguments(*SGD, *mode, "save_every_n_steps=3"))
    assert_matches(memtune.load_config(bench.folder / "run-1/config.yaml"))


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.breadth(keep="^(full_8bit|qlora|dpo)$")
def test_a_released_run_resumes_to_where_the_release_would_have_ended(release, name, capfd):
    run, (_, recipe, ranks) = Path("runs", name), RUNS[name]
    saved = load_file(record.result_of(run))
    resume = ["--config", run / "config.yaml", "resume_from_checkpoint=true", f"max_steps={record.LAST_STEP}"]
    record.train(recipe, ranks, *resume)
    # In bf16, a last-bit difference between processors changes some of the roundings. Lost state would be 50% or more.
    tolerance = 0.1 if name == "full_8bit" else 0.01
    ours, expected = load_file(record.result_of(run)), load_file(f"expected/{name}/last_step.safetensors")
    assert ours.keys() == expected.keys()
    for key, last in expected.items():
        assert (ours[key] - last).float().norm() <= tolerance * (last - saved[key]).float().norm(), key
    losses = json.loads(Path(f"expected/{name}/losses.json").read_text())
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx(losses, abs=tolerance / 10)
    said = capfd.readouterr().err  # a rank is a process of its own
    assert "Resuming from" in said and "quantised again" not in said


@pytest.mark.parametrize("part", ["", "checkpoints/step-2"], ids=["run", "checkpoint"])
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.breadth(keep="full_8bit|qlora")
def test_a_released_run_exports_what_the_release_exported(release, command, name, part):
    assert command("export", Path("runs", name, part), "--to", "exported")[0] == 0
    ours = record.summary("exported/model.safetensors")
    expected = json.loads(Path(f"expected/{name}/export.json").read_text())
    assert ours.keys() == expected.keys()
    for key, tensor in expected.items():
        assert ours[key] == tensor | {"sums": pytest.approx(tensor["sums"], abs=1e-4)}, key
    assert command("generate", "exported", "tea", "--max-new-tokens=2", "--device=cpu")[0] == 0


def test_a_checkpoint_cuts_optimizer_state_where_the_release_did(bench):
    """Other cuts would make a released checkpoint's 8-bit state be quantised a second time."""
    cut = 1 << 23
    rows = (3 * cut + cut // 16) // 64  # a remainder below an eighth of a cut joins the piece before it
    job = [bench.model("tied"), "model.random_weights=true", f"model.overrides.vocab_size={rows}", "dtype=bf16"]
    job += ["dataset.source=synthetic", "dataset.max_seq_len=4", "max_steps=1", "save_every_n_steps=1"]
    config = bench.train(*job, "optimizer=memtune.optim.AdamW8bit")
    index = json.loads(Path(config.output_dir, "checkpoints/step-1/rank-0/index.json").read_text())
    pieces = [(piece["start"], piece["stop"]) for piece in index["pieces"] if "embed" in piece["name"]]
    assert pieces == [(0, cut), (cut, 2 * cut), (2 * cut, rows * 64)]
