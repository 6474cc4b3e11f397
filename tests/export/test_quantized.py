"""Quantised exports: stock `transformers` loads them, `eval` scores them, and they hold the weights that training used."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from memtune import Engine, Result
from memtune.inference.opening import open_result
from memtune.models.kernels.experts import MATRICES, Experts
from memtune.quant.rounded import rounded_weight
from tests.support.families import make_family
from tests.support.rounding import MODELS, WIDE, is_rounded, wide_model
from tests.support.tiny import make_model, write_rows
from tests.support.training import LORA, metrics, stock_model

pytestmark = pytest.mark.needs("compressed_tensors", "gguf")
MODES = {"full": [], "lora": LORA, "qlora": [*LORA, "lora.quantize_base=true"]}
JOB = ["max_steps=2", "optimizer.lr=3e-3", "validation.share=0.2"]


def decompressed(folder, kind=AutoModelForCausalLM):
    settings = CompressedTensorsConfig(dequantize=True)
    model, report = kind.from_pretrained(folder, quantization_config=settings, output_loading_info=True)
    assert not any(report.values()), report
    return dict(model.named_parameters())


def used_in_training(run):
    """Each matrix as the run's layers multiply by it."""
    result = open_result(run)
    engine, found = Engine(model := result.model(), result.config), {}
    like = torch.empty(0, dtype=model.decoder.dtype)
    for path, module in model.decoder.named_modules():
        if getattr(module, "rounding", None):
            names = MATRICES if isinstance(module, Experts) else ["weight"]
            for name in names:
                weight = module.to_round() if name == "weight" else module.to_round(name)
                found[f"{path}.{name}"] = rounded_weight(weight, module.rounding, like)
    engine.close()
    return found


@pytest.mark.parametrize("kind", ["dense", "experts"])
@pytest.mark.parametrize(("quantize", "most_error"), [("int4", 0.12), ("fp8", 0.03)])
def test_stock_transformers_loads_a_quantised_folder(bench, tmp_path, command, kind, quantize, most_error):
    run = bench.train(wide_model(tmp_path, kind), *LORA, *JOB, "dtype=bf16").output_dir
    with Result(run) as result:
        plain, small = result.export(tmp_path / "plain"), result.export(tmp_path / "small", quantize=quantize)
    weights, exact = decompressed(small), stock_model(plain, dtype=torch.bfloat16)
    for name, weight in exact.named_parameters():
        error = (weights[name] - weight).float().norm() / weight.float().norm()
        assert most_error / 2 < error < most_error if is_rounded(name) else error == 0, name
    ids = torch.arange(10, 40)[None]
    served, expected = (model(ids).logits.float() for model in (AutoModelForCausalLM.from_pretrained(small), exact))
    assert (served - expected).norm() < 0.6 * expected.norm()  # a random model magnifies any change
    assert (small / "model.safetensors").stat().st_size < 0.65 * (plain / "model.safetensors").stat().st_size
    losses = [json.loads(command("eval", run, "--json", "--export", one)[1])["loss"] for one in (plain, small)]
    assert 0 < abs(losses[0] - losses[1]) < 0.3


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["dense", "experts"])
@pytest.mark.parametrize("grid", ["int4", "q4_0"])
@pytest.mark.breadth(keep="dense-lora-bf16|experts-full-bf16|int4-experts-qlora-fp32|q4_0-experts-lora-fp32")
def test_an_export_has_the_weights_that_training_used_to_the_bit(bench, tmp_path, command, grid, kind, mode, dtype):
    config = bench.train(wide_model(tmp_path, kind), f"quantize_aware={grid}", f"dtype={dtype}", *MODES[mode], *JOB)
    target, used = tmp_path / ("small" if grid == "int4" else "small.gguf"), used_in_training(config.output_dir)
    assert command("export", config.output_dir, "--to", target)[0] == 0
    if grid == "int4":
        read = decompressed(target).__getitem__
    else:
        from memtune.export.gguf.reading import GgufTensors
        from memtune.export.gguf.writing import GgufExport

        result = open_result(config.output_dir)
        read = GgufTensors(target, GgufExport(result.model(), result.vocabulary()))
        kinds = {
            tensor.tensor_type.name for name, tensor in read.stored.items() if "attn_q.weight" in name or "exps" in name
        }
        assert kinds == {"Q4_0"} and read.stored["token_embd.weight"].tensor_type.name in ("BF16", "F32")
    assert len(used) >= 12 and all(torch.equal(read(name).to(weight.dtype), weight) for name, weight in used.items())
    scored = json.loads(command("eval", config.output_dir, "--json", "--export", target)[1])
    assert scored["loss"] == pytest.approx(metrics(config)[-1]["val_loss"], abs=1e-5)


def test_eval_scores_what_a_gguf_file_holds(bench, tmp_path, command):
    run = bench.train(wide_model(tmp_path), *JOB).output_dir
    with Result(run) as result:
        files = [result.export(tmp_path / f"{name}.gguf", quantize=name) for name in ("f32", "q8_0", "q4_0")]
        exact, fine, coarse = (abs(result.evaluate(export=file)["loss"] - result.evaluate()["loss"]) for file in files)
    assert exact < 1e-6 < fine < coarse and not list(tmp_path.glob(".*.partial"))
    other = bench.train(wide_model(tmp_path), *JOB, "max_steps=1").output_dir
    assert "is not an export of this result" in command("eval", other, "--export", files[0])[2]
    assert "memtune eval RUN --export" in command("eval", files[0])[2]
    assert "is not an export of this model" in command("eval", bench.train(*JOB).output_dir, "--export", files[0])[2]


def test_a_layer_of_another_size_stays_as_it_is_and_the_export_says_so(tmp_path, command):
    model = wide_model(tmp_path, intermediate_size=192).partition("=")[2]
    status, _, said = command("export", model, "--to", tmp_path / "small", "--quantize", "int4")
    assert status == 0 and "does not suit int4 are not quantised: down_proj" in said
    name, served = "model.layers.1.mlp.down_proj.weight", AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    assert torch.allclose(served.get_parameter(name).float(), stock_model(model).get_parameter(name), rtol=0.01)


@pytest.mark.slow
@pytest.mark.breadth
@pytest.mark.parametrize(
    "family", ["phi4_mini", "gemma3", "gemma4_moe", "gpt_oss", "qwen3_5", "qwen3_5_moe", "mixtral"]
)
def test_other_families_load_with_the_weights_that_memtune_scores(tmp_path, family):
    is_bridged = family == "mixtral"
    source = make_model(tmp_path / family, family) if is_bridged else make_family(tmp_path, family).partition("=")[2]
    with Result(source) as result:
        small = result.export(tmp_path / "small", quantize="fp8")
    with Result(small) as result:
        expected = stock_model(result.export(tmp_path / "expanded"), dtype=torch.bfloat16)
    served, report = type(expected).from_pretrained(small, output_loading_info=True)
    assert not any(report.values()) and served(input_ids=torch.arange(10, 40)[None]).logits.isfinite().all()
    torch.testing.assert_close(decompressed(small, type(expected)), dict(expected.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "packed"),
    [
        ("gpt_neox", {}, 8),
        ("mixtral", {"num_local_experts": 4}, 32),
        ("qwen3_moe", MODELS["experts"][1] | {"moe_intermediate_size": 96}, 8),
    ],
)
def test_int4_loads_whatever_the_prefix_and_whether_or_not_the_experts_suit_it(tmp_path, family, settings, packed):
    source = make_model(tmp_path / family, family, **WIDE, **settings)
    with Result(source) as result:
        small = result.export(tmp_path / "small", quantize="int4")
    assert sum(key.endswith("_packed") for key in load_file(small / "model.safetensors")) == packed
    served, report = AutoModelForCausalLM.from_pretrained(small, output_loading_info=True)
    served(torch.arange(10, 40)[None])  # which expands the weights
    assert not any(report.values())
    for name, weight in stock_model(source).named_parameters():
        assert (served.get_parameter(name) - weight).norm() < 0.15 * weight.norm(), name


def test_a_copy_of_the_model_remembers_its_format_and_an_export_keeps_the_reference(bench, tmp_path, command):
    pairs = [{"prompt": f"sky {n}", "chosen": "blue tea", "rejected": "one"} for n in range(10)]
    job = [
        f"dataset.source={write_rows(tmp_path / 'pairs.jsonl', pairs)}",
        "preference.loss=dpo",
        "dataset.packed=false",
    ]
    run = bench.train(wide_model(tmp_path), "quantize_aware=int4", *job, *JOB).output_dir
    assert command("export", shutil.copytree(f"{run}/model", tmp_path / "copy"), "--to", tmp_path / "small")[0] == 0
    assert open_result(str(tmp_path / "copy")).config.quantize_aware == "int4"
    assert open_result(str(tmp_path / "small")).config.quantize_aware is None
    assert command("export", run, "--to", tmp_path / "own")[0] == 0
    own, exported = (
        json.loads(command("eval", run, "--json", *more)[1]) for more in ([], ["--export", tmp_path / "own"])
    )
    assert exported["margin"] == pytest.approx(own["margin"], abs=1e-4)
    settings = tmp_path / "own/config.json"
    settings.write_text(settings.read_text().replace('"num_bits": 4', '"num_bits": 8'))
    assert "does not fit the quantization_config" in command("generate", tmp_path / "own", "sky")[2]


def test_an_export_that_fails_leaves_nothing(bench, tmp_path, command):
    file = Path(wide_model(tmp_path).partition("=")[2], "model.safetensors")
    tensors = load_file(file)
    tensors["model.layers.1.mlp.down_proj.weight"][3, 3] = torch.inf
    save_file(tensors, file)
    before = set(tmp_path.iterdir())
    status, _, said = command("export", file.parent, "--to", tmp_path / "small", "--quantize", "int4")
    assert (
        status == 2 and "down_proj.weight has values that are not finite" in said and set(tmp_path.iterdir()) == before
    )
    for to, quantize, message in (("a.gguf", "int4", "is for a folder"), ("a", "q4_0", "export to")):
        assert message in command("export", file.parent, "--to", tmp_path / to, "--quantize", quantize)[2]
