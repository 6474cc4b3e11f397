"""Quantisation-aware training: its grids, its gradients, and what else runs through the rounded weights."""

import json

import pytest
import torch

from memtune import Result, UserError
from memtune.quant.formats import TILE_ELEMENTS
from memtune.quant.grids import GRIDS, exact_factors
from memtune.quant.rounded import Rounding, Weight, rounded_weight
from tests.support.processes import on_ranks
from tests.support.rounding import assert_gradients_match, wide_model
from tests.support.stopping import assert_identical
from tests.support.tiny import exchange, make_tokenizer
from tests.support.training import LORA, SGD, distance, metrics, recipe, stock_model


def awkward_weight(dtype):
    """With a group of zeros, one that is tiny, and one whose largest size has both signs."""
    weight = (0.05 * torch.randn(64, 256, generator=torch.Generator().manual_seed(0))).to(dtype)
    weight[0], weight[1], weight[2, 3], weight[2, 9], weight[3, 3], weight[3, 9] = 0, weight[1] / 1e4, 1, -1, -1, 1
    return weight


@pytest.mark.needs("gguf")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_q4_0_is_llama_cpps_grid(dtype):
    import gguf

    kind, weight = gguf.GGMLQuantizationType.Q4_0, awkward_weight(dtype)
    ours = GRIDS["q4_0"].codes_of(weight, dtype).values()
    for given in (weight.float(), ours):
        assert torch.equal(ours, torch.tensor(gguf.dequantize(gguf.quantize(given.numpy(), kind), kind)))


@pytest.mark.needs("compressed_tensors")
@pytest.mark.parametrize(("name", "preset"), [("int4", "W4A16"), ("fp8", "FP8_DYNAMIC")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_folders_grid_is_that_of_compressed_tensors(name, preset, dtype):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weight, settings = awkward_weight(dtype), preset_name_to_scheme(preset, []).weights
    scales, zeros = calculate_qparams(*weight.unflatten(1, (-1, GRIDS[name].group or 256)).aminmax(dim=2), settings)
    ours, theirs = GRIDS[name].codes_of(weight, dtype), fake_quantize(weight.float(), scales.float(), zeros, settings)
    assert torch.equal(ours.scales.squeeze(2), scales.float())
    # A value that lies half way between two codes may go to either.
    torch.testing.assert_close((ours.values() - weight).abs(), (theirs - weight).abs(), atol=1e-6, rtol=0)


def test_an_adapters_update_is_the_same_in_any_order():
    a, b = torch.randn(256, 96) * torch.logspace(-6, 0, 96), torch.randn(64, 256)
    exact_a, exact_b = exact_factors(a, b, 0.3)
    assert torch.equal((exact_b @ exact_a).double(), exact_b.double() @ exact_a.double())
    assert (exact_b @ exact_a - 0.3 * b @ a).norm() < 0.01 * (0.3 * b @ a).norm()


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["int4", "q4_0"])
@pytest.mark.breadth(keep="int4")
def test_compiled_rounding_and_rounding_in_tiles_are_the_same_to_the_bit(grid, monkeypatch):
    weight = Weight(awkward_weight(torch.bfloat16), "dense", (64, 256), (torch.randn(4, 256), torch.randn(64, 4), 0.01))
    whole = rounded_weight(weight, Rounding(grid, compiles=False), weight.stored)
    monkeypatch.setitem(TILE_ELEMENTS, "cpu", 256 * 64 // 2)
    assert torch.equal(rounded_weight(weight, Rounding(grid, compiles=True), weight.stored), whole)


@pytest.mark.parametrize("mode", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize(("kind", "grid"), [("dense", "int4"), ("dense", "q4_0"), ("experts", "int4")])
def test_gradients_pass_straight_through_under_drawn_savers(bench, tmp_path, kind, grid, mode):
    job = [wide_model(tmp_path, kind), f"quantize_aware={grid}", *mode]
    for seed in range(3):
        assert_gradients_match(bench, job, f"{kind} {grid} {mode} {seed}")


@pytest.mark.slow
@pytest.mark.breadth
@pytest.mark.parametrize("mode", [[], LORA], ids=["full", "lora"])
def test_compiled_blocks_give_those_gradients_too(bench, tmp_path, mode):
    assert_gradients_match(bench, [wide_model(tmp_path), "quantize_aware=int4", "compile=true", *mode], "compiled")


def train_all(bench, jobs):
    for job in jobs:
        recipe(distributed=True)(bench.config(*job))


@pytest.mark.slow
def test_two_ranks_take_the_step_that_one_does(bench, tmp_path):
    common = [wide_model(tmp_path), "quantize_aware=q4_0", *SGD, "max_steps=1"]
    jobs = [common, [*common, *LORA]]
    on_ranks(2, train_all, bench, jobs)
    shared = bench.from_the_start()
    for job, on_two in zip(jobs, [shared.config(*job) for job in jobs], strict=True):
        alone = shared.train(*job, "gradient_accumulation_steps=2")
        assert distance(on_two, alone) < 1e-4 and metrics(on_two)[0]["loss"] == pytest.approx(metrics(alone)[0]["loss"])


def test_a_run_resumes_and_plans_and_eval_sees_the_rounded_model(bench, tmp_path, command):
    job = [wide_model(tmp_path), "quantize_aware=int4", *LORA, "validation.share=0.2", "validation.every_n_steps=1"]
    whole, cut = bench.train(*job, "max_steps=3"), bench.train(*job, "max_steps=2", "save_every_n_steps=2")
    assert_identical(
        whole, bench.train(*job, "max_steps=3", f"output_dir={cut.output_dir}", "resume_from_checkpoint=true")
    )
    scores = [
        json.loads(command("eval", whole.output_dir, "--json", *more)[1]) for more in ([], ["quantize_aware=null"])
    ]
    assert scores[0]["loss"] == pytest.approx(metrics(whole)[-1]["val_loss"], abs=1e-5)
    assert abs(scores[0]["loss"] - scores[1]["loss"]) > 1e-3
    assert command("plan", *bench.arguments(*job, "device=cuda"))[0] == 0


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_answers_are_those_of_the_rounded_model(bench, tmp_path, kind, monkeypatch):
    run = bench.train(wide_model(tmp_path, kind), "quantize_aware=q4_0", *LORA, "max_steps=2").output_dir
    with Result(run) as result:
        stock, tokenizer = stock_model(result.export(tmp_path / "rounded")), make_tokenizer()
        expected = []
        for question in ("sky", "blue tea"):
            inputs = tokenizer.apply_chat_template(
                exchange(question, "")[:1], add_generation_prompt=True, return_tensors="pt"
            )
            ids = stock.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            expected.append(tokenizer.decode(ids))
        assert result.generate(["sky", "blue tea"], 12) == expected
        monkeypatch.setattr("memtune.generation.layers.copy_bytes", lambda *_: 1 << 60)  # as on a GPU
        assert result.generate(["sky", "blue tea"], 12) == expected


def test_a_model_can_be_its_own_teacher(bench, tmp_path):
    model = wide_model(tmp_path)
    job = [model, f"distillation.teacher={model.partition('=')[2]}", "distillation.ratio=1", "max_steps=1"]
    assert (
        metrics(bench.train(*job))[0]["loss"]
        < 1e-5
        < 1e-3
        < metrics(bench.train(*job, "quantize_aware=int4"))[0]["loss"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*LORA, "lora.use_dora=true"], "no place for DoRA or dropout"),
        (["matmul_dtype=int8"], "would round the weights again"),
        ([], "No layer of this model has a size that suits int4"),
    ],
)
def test_what_cannot_be_rounded_is_refused(bench, settings, message):
    with pytest.raises(UserError, match=message):
        bench.train("quantize_aware=int4", *settings)
