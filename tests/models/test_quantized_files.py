"""MXFP4 and FP8 checkpoints, each held to `transformers`' own decoding."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from memtune import Model, UserError
from memtune.quant import mxfp4
from tests.models.test_bridge import IDS, JOB, SAVERS, reloaded
from tests.models.test_decoder import edit_config
from tests.models.test_families import own_logits
from tests.support.families import ON_EXPERTS, make_family
from tests.support.libraries import Optional
from tests.support.training import LORA, assert_matches, exported, plain_loop, stock_model

peft = Optional("peft")


def quantized_copy(folder, quantize, settings):
    """`quantize(key, tensor)` gives the stored tensors and their values, or None. The original gets those values."""
    copy, plain, stored = (
        shutil.copytree(folder, folder.with_name("quantized")),
        load_file(folder / "model.safetensors"),
        {},
    )
    for key, tensor in plain.items():
        parts, plain[key] = quantize(key, tensor) or ({key: tensor}, tensor)
        stored |= parts
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    save_file(stored, copy / "model.safetensors", {"format": "pt"})
    edit_config(copy, quantization_config=settings)
    return copy


def drawn_mxfp4(key, tensor):
    if tensor.dim() < 3:
        return None
    count, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, convert_moe_packed_tensors(
        blocks, scales, dtype=torch.float32
    )


def in_fp8(block):
    def quantize(key, tensor):
        if not key.endswith(("proj.weight", "experts.gate_up_proj", "experts.down_proj")) or "vis" in key:
            return None
        *stack, height, width = tensor.shape
        rows, columns = block or (height, width)
        scales = torch.rand(*stack, -(-height // rows), -(-width // columns)) / 200 + 0.002
        each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :width]
        codes = (tensor / each).to(torch.float8_e4m3fn)
        parts = {key: codes, f"{key}_scale_inv": scales if block else scales.squeeze()}
        if not block:
            parts[key.replace("weight", "activation_scale")] = torch.ones(())
        return parts, codes.float() * each

    return quantize


@pytest.fixture
def gpt_oss(tmp_path):
    """The same model in 32 bits and in MXFP4."""
    plain = make_family(tmp_path, "gpt_oss")
    return plain, f"model.source={quantized_copy(tmp_path / 'gpt_oss', drawn_mxfp4, {'quant_method': 'mxfp4'})}"


def test_mxfp4_experts_are_expanded_or_kept_with_the_same_values(bench, tmp_path, gpt_oss, notices):
    expected = stock_model(tmp_path / "gpt_oss")(IDS).logits[0]
    for mode in ([], ["lora.quantize_experts=true"]):
        torch.testing.assert_close(own_logits(bench, gpt_oss[1], *mode), expected, atol=1e-4, rtol=1e-4)
    assert sum("expanded to 16 bits" in notice for notice in notices) == 1
    held = Model(bench.config(gpt_oss[1], "lora.quantize_experts=true")).shapes["model.layers.0.mlp.experts.down_proj"]
    assert held.nbytes * 8 == 4.25 * 4 * 64 * 32


@pytest.mark.slow
def test_adapters_on_mxfp4_experts_match_peft_and_merge(bench, tmp_path, gpt_oss, command):
    job = [*JOB, *LORA, ON_EXPERTS]
    config = bench.train(gpt_oss[1], *job, "lora.quantize_experts=true", *SAVERS)
    assert_matches(config, plain_loop(bench.config(gpt_oss[0], *job)))
    assert command("export", config.output_dir, "--to", tmp_path / "merged")[0] == 0
    adapted = peft.PeftModel.from_pretrained(stock_model(tmp_path / "gpt_oss"), Path(config.output_dir) / "adapter")
    torch.testing.assert_close(reloaded(tmp_path / "merged")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)


def test_quantising_to_mxfp4_keeps_values_that_it_can_hold():
    _, values = drawn_mxfp4("", torch.empty(1, 64, 5))
    weight = values[0].T
    assert torch.equal(mxfp4.dequantize(mxfp4.quantize(weight), 64, torch.float32), weight)


@pytest.mark.parametrize(
    ("name", "block"),
    [("mistral3", None), ("qwen3_moe", [16, 32]), ("qwen3_5_moe", [24, 24]), ("gemma4_moe", [16, 16])],
)
def test_an_fp8_model_trains_and_exports_as_its_values_would(bench, tmp_path, name, block):
    plain = make_family(tmp_path, name)
    folder = quantized_copy(tmp_path / name, in_fp8(block), {"quant_method": "fp8", "weight_block_size": block})
    config = bench.train(f"model.source={folder}", "max_steps=1")
    torch.testing.assert_close(exported(config), exported(bench.train(plain, "max_steps=1")), atol=0, rtol=0)
    assert "quantization_config" not in json.loads(Path(config.output_dir, "model/config.json").read_text())


def test_missing_or_misfit_scales_are_refused(bench, tmp_path):
    make_family(tmp_path, "smollm3")
    folder = quantized_copy(
        tmp_path / "smollm3", in_fp8([16, 16]), {"quant_method": "fp8", "weight_block_size": [32, 32]}
    )
    with pytest.raises(UserError, match="do not fit weight_block_size"):
        bench.train(f"model.source={folder}")
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {key: tensor for key, tensor in tensors.items() if "1.mlp.up_proj.weight_scale" not in key},
        folder / "model.safetensors",
    )
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj\.weight in 8 bits, and no scales"):
        bench.train(f"model.source={folder}")
