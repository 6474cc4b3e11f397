"""torchtune's losses, and the second model that DPO and distillation have there."""

from typing import Any

from memtune.config.torchtune.keys import Keys
from memtune.config.torchtune.model import checkpoint_folder

_CROSS_ENTROPIES = ("CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "CrossEntropyLoss")


def _second_model(keys: Keys, section: str) -> str:
    folder = checkpoint_folder(keys, section)
    unused = ("model_type", "output_dir", "recipe_checkpoint", "safe_serialization")
    keys.needless("that model is only read, and its folder describes it", *(f"{section}.{name}" for name in unused))
    return folder


def _preference(keys: Keys, model: str) -> dict[str, Any]:
    section = {"beta": keys.take("loss.beta", 0.1), "label_smoothing": keys.take("loss.label_smoothing", 0.0)}
    if keys.values.get("ref_checkpointer") and (reference := _second_model(keys, "ref_checkpointer")) != model:
        section["reference"] = reference
    return section


def _distillation(keys: Keys) -> dict[str, Any]:
    keys.component("kd_loss", ("ForwardKLWithChunkedOutputLoss", "ForwardKLLoss"))
    keys.only("kd_loss.ignore_index", -100, "memtune marks untrained tokens itself")
    keys.needless(
        "the teacher's folder describes it, and the loss is always chunked",
        "teacher_model._component_",
        "kd_loss.num_output_chunks",
    )
    keys.result.differences.append(
        "The divergence leaves out the teacher's own entropy, so the logged loss is lower. The gradients are the same."
    )
    return {"teacher": _second_model(keys, "teacher_checkpointer"), "ratio": keys.take("kd_ratio", 0.5)}


def translate_method(keys: Keys, model: str) -> dict[str, Any]:
    """`model` is the folder of the model that trains."""
    loss = keys.component("loss", (*_CROSS_ENTROPIES, "DPOLoss"))
    keys.only("loss.ignore_index", -100, "memtune marks untrained tokens itself")
    if loss == "DPOLoss":
        return {"preference": _preference(keys, model)}
    if "teacher_checkpointer" in keys.values:
        return {"distillation": _distillation(keys)}
    return {}
