"""torchtune's `model` and `checkpointer` sections."""

import re
from pathlib import PurePath
from typing import Any

from memtune.config.torchtune.keys import Keys
from memtune.errors import UserError

_LORA = {
    "lora_rank": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "use_dora": "use_dora",
    "quantize_base": "quantize_base",
}
_VISION_PARTS = {
    "decoder": ["MllamaSelfAttentionDecoderLayer", "embed_tokens", "language_model.norm", "lm_head"],
    "encoder": ["vision_model.transformer", "vision_model.*_embedding", "layernorm_pre", "layernorm_post"],
    "fusion": ["global_transformer", "multi_modal_projector", "MllamaCrossAttentionDecoderLayer"],
}


def checkpoint_folder(keys: Keys, section: str = "checkpointer") -> str:
    kind = keys.component(section, ("FullModelHFCheckpointer", "FullModelMetaCheckpointer"))
    if not (folder := keys.take(f"{section}.checkpoint_dir")):
        raise UserError(f"The torchtune config has no {section}.checkpoint_dir. Set it to the model's folder.")
    files = keys.take(f"{section}.checkpoint_files", [])
    if isinstance(files, dict):
        names = [files.get("filename_format")]
    else:
        names = [files] if isinstance(files, str) else files
    for name in names:
        if not re.fullmatch(r".*\.safetensors|pytorch_model.*\.bin|consolidated.*\.pth", str(name)):
            keys.refuse(f"{section}.checkpoint_files", name, "memtune reads a Hugging Face folder's safetensors files")
    if files:
        keys.result.needless.setdefault("the folder's own safetensors files are read", []).append(
            f"{section}.checkpoint_files"
        )
    keys.only(f"{section}.adapter_checkpoint", None, "to continue an adapter, name its folder in lora.init_from")
    path = PurePath(str(folder))
    if kind == "FullModelMetaCheckpointer":
        if path.name != "original":
            keys.refuse(f"{section}._component_", kind, "give a Hugging Face folder and FullModelHFCheckpointer")
        keys.result.differences.append(f"Meta's files are not read: the same model's safetensors in {path.parent} are.")
        path = path.parent
    return str(path)


def _lora(keys: Keys, family: str, quantized: bool) -> dict[str, Any]:
    lora: dict[str, Any] = {"rank": 8, "quantize_base": quantized}
    lora |= {ours: value for theirs, ours in _LORA.items() if (value := keys.take(f"model.{theirs}")) is not None}
    names = keys.take("model.lora_attn_modules", [])
    if not isinstance(names, list) or not all(name in ("q_proj", "k_proj", "v_proj", "output_proj") for name in names):
        keys.refuse("model.lora_attn_modules", names, "use a list of q_proj, k_proj, v_proj and output_proj")
    targets = [name.replace("output_proj", "o_proj") for name in names]
    vision = family == "llama3_2_vision"
    if keys.take("model.apply_lora_to_mlp"):
        targets += ["gate_proj", "up_proj", "down_proj"]
        if vision:
            targets += ["fc1", "fc2"]
    if keys.take("model.apply_lora_to_output"):
        targets.append("lm_head")
        if vision:
            targets.append("multi_modal_projector")
    if family in ("phi3", "phi4"):
        fused = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj") | dict.fromkeys(
            ("gate_proj", "up_proj"), "gate_up_proj"
        )
        targets = list(dict.fromkeys(fused.get(name, name) for name in targets))
        keys.result.differences.append(
            "Phi's q, k and v are one layer with one adapter, and so are gate and up, as in peft."
        )
    return lora | {"targets": targets}


def translate_model(keys: Keys) -> dict[str, Any]:
    builder = keys.take("model._component_")
    parts = re.fullmatch(r"torchtune\.models\.(?P<family>\w+)\.(?:\w+\.)?(?P<adapter>q?lora_)?\w+", str(builder))
    if not parts or re.search("reward|classifier", builder):
        keys.refuse("model._component_", builder, "memtune knows the builders of language models in torchtune.models")
    values: dict[str, Any] = {"model": {"source": checkpoint_folder(keys)}}
    if parts["adapter"]:
        values["lora"] = _lora(keys, parts["family"], parts["adapter"] == "qlora_")
    if parts["family"] == "llama3_2_vision":
        values["model"]["freeze"] = []
        for part, modules in _VISION_PARTS.items():
            on, off = ("lora", "frozen") if parts["adapter"] else ("true", "false")
            mode = str(keys.take(f"model.{part}_trainable", off if part == "decoder" else on)).lower()
            if mode not in (on, off):
                keys.refuse(f"model.{part}_trainable", mode, f"use {on} or {off}")
            if mode == off:
                values["model"]["freeze"] += modules
        if not parts["adapter"]:
            keys.result.differences.append(
                "The image token's embedding row trains with the decoder, not with the fusion layers."
            )
    return values
