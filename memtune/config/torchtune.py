"""torchtune's supervised fine-tuning configs, as memtune's settings. Nothing else in memtune knows their form.

Each key is taken exactly once: to be translated, or to be reported as no longer needed. Whatever is left is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NoReturn

from memtune.config import fields, syntax
from memtune.errors import UserError, first_line, listing, suggestion

_SAME = (
    "batch_size", "gradient_accumulation_steps", "epochs", "max_steps_per_epoch", "shuffle", "seed", "device", "compile",
    "enable_activation_checkpointing", "enable_activation_offloading", "optimizer_in_bwd", "fsdp_cpu_offload",
    "fsdp_reshard_after_forward", "resume_from_checkpoint", "output_dir", "optimizer", "clip_grad_norm",
)  # fmt: skip
# By the reason. A section's name stands for all its keys.
_NEEDLESS = {
    "the model's folder describes the model and its tokenizer": (
        "tokenizer._component_", "tokenizer.path", "tokenizer.merges_file", "tokenizer.vocab_path", "tokenizer.merges_path",
        "tokenizer.image_size", "model.image_size", "model.tie_word_embeddings", "checkpointer.model_type",
    ),
    "results go to output_dir, and `memtune export` merges an adapter": (
        "checkpointer.output_dir", "checkpointer.recipe_checkpoint", "checkpointer.safe_serialization",
        "save_adapter_weights_only", "enable_async_checkpointing",
    ),
    "every step is logged to metrics.jsonl, with its peak memory": (
        "log_every_n_steps", "log_peak_memory_stats", "log_level", "metric_logger.log_dir", "metric_logger.filename",
        "metric_logger.organize_logs",
    ),
    "batches are never padded, and the loss is always chunked": ("collate_fn", "loss.num_output_chunks"),
    "memtune loads and shards a block at a time": (
        "custom_sharded_layers", "low_cpu_ram", "memory_efficient_fsdp_wrap", "tensor_parallel_plan",
    ),
}  # fmt: skip
_UNLIMITED_LENGTH = 4096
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
# For each builder: its usual source, its form, and torchtune's names for columns with their usual values.
_PAIR = {"input": "input", "output": "output"}
_DATASETS: dict[str, tuple[str | None, str, dict[str, str]]] = {
    "alpaca_dataset": ("tatsu-lab/alpaca", "alpaca", {}),
    "alpaca_cleaned_dataset": ("yahma/alpaca-cleaned", "alpaca", {}),
    "instruct_dataset": (None, "alpaca", _PAIR),
    "samsum_dataset": ("Samsung/samsum", "alpaca", {"input": "dialogue", "output": "summary"}),
    "grammar_dataset": ("liweili/c4_200m", "alpaca", _PAIR),
    "vqa_dataset": (None, "alpaca", _PAIR),
    "chat_dataset": (None, "messages", {}),
    "slimorca_dataset": ("Open-Orca/SlimOrca-Dedup", "messages", {}),
    "multimodal_chat_dataset": (None, "messages", {}),
    "llava_instruct_dataset": ("liuhaotian/LLaVA-Instruct-150K", "messages", {}),
    "the_cauldron_dataset": ("HuggingFaceM4/the_cauldron", "messages", {}),
    "text_completion_dataset": (None, "text", {}),
    "wikitext_dataset": ("EleutherAI/wikitext_document_level", "text", {"text": "page"}),
    "cnn_dailymail_articles_dataset": ("ccdv/cnn_dailymail", "text", {"text": "article"}),
}
_SUBSETS = {"wikitext_dataset": "wikitext-103-v1", "cnn_dailymail_articles_dataset": "3.0.0"}
_FILE_READERS = ("json", "csv", "parquet", "text")
_FOR_ALL_SOURCES = ("packed", "train_on_input", "system_prompt")


@dataclass
class Translation:
    values: dict[str, Any] = field(default_factory=dict)  # memtune's settings
    overrides: list[str] = field(default_factory=list)  # those that were in memtune's terms already
    needless: dict[str, list[str]] = field(default_factory=dict)  # keys, by the reason
    differences: list[str] = field(default_factory=list)

    def report(self) -> list[str]:
        lines = [f"No longer needed, since {reason}: {', '.join(keys)}." for reason, keys in self.needless.items()]
        return [*lines, *dict.fromkeys(self.differences)]


class _Keys:
    """What is still to be taken of a config, or of one data set in it."""

    def __init__(self, values: dict[str, Any], result: Translation, prefix: str = "") -> None:
        self.values, self.result, self.prefix = values, result, prefix
        self.asked: set[str] = set()

    def _holder(self, key: str) -> tuple[dict[str, Any], str]:
        self.asked.add(self.prefix + key)
        section, _, name = key.rpartition(".")
        holder = self.values.get(section) if section else self.values
        return holder if isinstance(holder, dict) else {}, name

    def take(self, key: str, default: Any = None) -> Any:
        holder, name = self._holder(key)
        value = holder.pop(name, None)
        return default if value is None else value

    def needless(self, reason: str, *keys: str) -> None:
        for key in keys:
            holder, name = self._holder(key)
            if name in holder:
                del holder[name]
                self.result.needless.setdefault(reason, []).append(self.prefix + key)

    def refuse(self, key: str, value: Any, reason: str) -> NoReturn:
        raise UserError(f"torchtune's {self.prefix}{key}={value} cannot be translated: {reason}.")

    def only(self, key: str, allowed: Any, reason: str) -> None:
        if (value := self.take(key, allowed)) != allowed:
            self.refuse(key, value, reason)

    def component(self, section: str, known: Sequence[str]) -> str | None:
        """The last part of a `_component_`, which must be one of torch's or torchtune's that is `known`."""
        key = f"{section}._component_".lstrip(".")
        if (path := self.take(key)) is None:
            return None
        if not str(path).startswith(("torchtune.", "torch.")) or (name := path.rpartition(".")[2]) not in known:
            self.refuse(key, path, f"memtune knows {', '.join(known)}")
        return name

    def finish(self) -> None:
        left = []
        for key, value in self.values.items():
            left += (
                [f"{self.prefix}{key}.{name}" for name in value] if isinstance(value, dict) else [f"{self.prefix}{key}"]
            )
        if left:
            hint = suggestion(left[0], self.asked) or " Remove each, or drop it with ~KEY."
            raise UserError(
                f"memtune has no counterpart of these keys of a torchtune config: {listing(left, 20)}.{hint}"
            )


def is_torchtune(values: dict[str, Any]) -> bool:
    return "checkpointer" in values or (isinstance(values.get("model"), dict) and "_component_" in values["model"])


def _is_memtunes(key: str, values: dict[str, Any]) -> bool:
    """Whether an override is for the translated settings. Those of the optimizer mean the same in both."""
    section, _, name = key.partition(".")
    if section == "optimizer":
        return True
    if not name:
        return key in fields.FIELDS and key not in (*_SAME, "dtype", "model", "dataset", "lr_scheduler", "loss")
    theirs = section == "dataset" and name in ("source", "name", "split", "packed", "train_on_input", "image_dir")
    return f"{section}.{name.partition('.')[0]}" in fields.FIELDS and not (
        theirs and isinstance(values.get(section), dict)
    )


def _overridden(values: dict[str, Any], overrides: Sequence[str], result: Translation) -> dict[str, Any]:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    for text in overrides:
        key, equals, written = text.removeprefix("~").partition("=")
        if _is_memtunes(key, values) or not (equals or text.startswith("~")):
            result.overrides.append(text)
            continue
        *parents, name = key.split(".")
        section = values
        for parent in parents:
            if section.get(parent) is None:
                section[parent] = {}
            if not isinstance(section := section[parent], dict):
                raise UserError(f"{parent} is not a section, so {key} cannot be set. Edit the file instead.")
        if text.startswith("~"):
            if name not in section:
                raise UserError(f"~{key} removes nothing: that key is not set.")
            del section[name]
            continue
        is_text = name.endswith(("_dir", "path", "_prompt")) and written != "null"
        value = None if written == "None" else written if is_text else syntax.parse(written, f"The override {key}")
        if isinstance(value, str) and isinstance(section.get(name), dict) and "_component_" in section[name]:
            section, name = section[name], "_component_"
        section[name] = value
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"An interpolation in the torchtune config cannot be resolved: {first_line(error)}.") from error
    return resolved


def _source(keys: _Keys) -> str:
    kind = keys.component("checkpointer", ("FullModelHFCheckpointer", "FullModelMetaCheckpointer"))
    if not (folder := keys.take("checkpointer.checkpoint_dir")):
        raise UserError("The torchtune config has no checkpointer.checkpoint_dir. Set it to the model's folder.")
    files = keys.take("checkpointer.checkpoint_files", [])
    for name in (
        [files.get("filename_format")] if isinstance(files, dict) else [files] if isinstance(files, str) else files
    ):
        if not re.fullmatch(r".*\.safetensors|pytorch_model.*\.bin|consolidated.*\.pth", str(name)):
            keys.refuse(
                "checkpointer.checkpoint_files", name, "memtune reads a Hugging Face folder's safetensors files"
            )
    if files:
        keys.result.needless["the folder's own safetensors files are read"] = ["checkpointer.checkpoint_files"]
    keys.only("checkpointer.adapter_checkpoint", None, "to continue an adapter, name its folder in lora.init_from")
    path = PurePath(str(folder))
    if kind == "FullModelMetaCheckpointer":
        if path.name != "original":
            keys.refuse("checkpointer._component_", kind, "give a Hugging Face folder and FullModelHFCheckpointer")
        keys.result.differences.append(f"Meta's files are not read: the same model's safetensors in {path.parent} are.")
        path = path.parent
    return str(path)


def _lora(keys: _Keys, family: str, quantized: bool) -> dict[str, Any]:
    lora: dict[str, Any] = {"rank": 8, "quantize_base": quantized}
    lora |= {ours: value for theirs, ours in _LORA.items() if (value := keys.take(f"model.{theirs}")) is not None}
    names = keys.take("model.lora_attn_modules", [])
    if not isinstance(names, list) or not all(name in ("q_proj", "k_proj", "v_proj", "output_proj") for name in names):
        keys.refuse("model.lora_attn_modules", names, "use a list of q_proj, k_proj, v_proj and output_proj")
    targets = [name.replace("output_proj", "o_proj") for name in names]
    vision = family == "llama3_2_vision"
    if keys.take("model.apply_lora_to_mlp"):
        targets += ["gate_proj", "up_proj", "down_proj", *["fc1", "fc2"] * vision]
    if keys.take("model.apply_lora_to_output"):
        targets += ["lm_head", *["multi_modal_projector"] * vision]
    if family in ("phi3", "phi4"):
        fused = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj") | dict.fromkeys(
            ("gate_proj", "up_proj"), "gate_up_proj"
        )
        targets = list(dict.fromkeys(fused.get(name, name) for name in targets))
        keys.result.differences.append(
            "Phi's q, k and v are one layer with one adapter, and so are gate and up, as in peft."
        )
    return lora | {"targets": targets}


def _model(keys: _Keys) -> dict[str, Any]:
    builder = keys.take("model._component_")
    found = re.fullmatch(r"torchtune\.models\.(\w+)\.(?:\w+\.)?(q?lora_)?\w+", str(builder))
    if not found or re.search("reward|classifier", builder):
        keys.refuse("model._component_", builder, "memtune knows the builders of language models in torchtune.models")
    values: dict[str, Any] = {"model": {"source": _source(keys)}}
    if found[2]:
        values["lora"] = _lora(keys, found[1], found[2] == "qlora_")
    if found[1] == "llama3_2_vision":
        values["model"]["freeze"] = []
        for part, modules in _VISION_PARTS.items():
            on, off = ("lora", "frozen") if found[2] else ("true", "false")
            mode = str(keys.take(f"model.{part}_trainable", off if part == "decoder" else on)).lower()
            if mode not in (on, off):
                keys.refuse(f"model.{part}_trainable", mode, f"use {on} or {off}")
            values["model"]["freeze"] += modules * (mode == off)
        if not found[2]:
            keys.result.differences.append(
                "The image token's embedding row trains with the decoder, not with the fusion layers."
            )
    return values


def _sources(values: Any, result: Translation, prefix: str) -> list[dict[str, Any]]:
    """One of torchtune's data sets: a source for each of its files."""
    keys = _Keys(values if isinstance(values, dict) else {}, result, prefix)
    if not (builder := keys.component("", list(_DATASETS))):
        raise UserError(f"The torchtune config has no {prefix}_component_. Name a builder, or a memtune config.")
    usual_source, form, usual_columns = _DATASETS[builder]
    source, files = keys.take("source", usual_source), keys.take("data_files")
    if (source in _FILE_READERS) != bool(files) or isinstance(files, dict):
        keys.refuse("data_files", files, f"give files on this machine, with a source of {', '.join(_FILE_READERS)}")
    if not isinstance(mapped := keys.take("column_map", {}), dict):
        keys.refuse("column_map", mapped, "write a mapping, such as {input: question, output: answer}")
    columns = usual_columns | mapped
    if "input" in usual_columns:
        columns["instruction"] = columns.pop("input")
    for key, ours in (("conversation_column", "messages"), ("column", "text")):
        columns |= {ours: name} if (name := keys.take(key)) else {}
    own = {
        "form": form,
        "columns": {ours: theirs for ours, theirs in columns.items() if ours != theirs},
        "name": keys.take("subset", keys.take("name", _SUBSETS.get(builder))),
        "split": keys.take("split", "train"),
        "image_dir": keys.take("image_dir"),
        "packed": keys.take("packed", False),
        "train_on_input": keys.take("train_on_input", builder.startswith("alpaca")),
        "system_prompt": keys.take("new_system_prompt"),
    }
    keys.only("add_eos", True, "memtune ends every document with the end token")
    keys.only("image_tag", "<image>", "mark an image's place with <image>")
    keys.needless("the style is recognised, and a long document is split", "conversation_style", "split_across_pack")
    keys.finish()
    notes = {
        "Alpaca rows are plain questions, with no preamble and no ### headings.": builder.startswith("alpaca"),
        "Conversations take the model's own chat template: `memtune preview` shows them.": form != "text",
        "new_system_prompt goes only to conversations that have no system turn.": own["system_prompt"],
        "A text file is one document, not one for each line.": source == "text",
    }
    result.differences += [note for note, applies in notes.items() if applies]
    return [{"source": name, **own} for name in (files if isinstance(files, list) else [files or source])]


def _dataset(keys: _Keys) -> dict[str, Any]:
    listed = keys.take("dataset")
    parts = (
        {f"dataset[{i}].": part for i, part in enumerate(listed)} if isinstance(listed, list) else {"dataset.": listed}
    )
    sources = [source for prefix, part in parts.items() for source in _sources(part, keys.result, prefix)]
    shared = {}
    for key in _FOR_ALL_SOURCES if sources else ():
        shared[key], *others = (source.pop(key) for source in sources)
        if any(other != shared[key] for other in others):
            keys.refuse(f"dataset[].{key}", "a mix of values", "memtune has one value for all sources")
    if (length := keys.take("tokenizer.max_seq_len")) is None:
        length = _UNLIMITED_LENGTH
        keys.result.differences.append(
            f"tokenizer.max_seq_len is not set, so it is {length}. Longer rows are cut, and counted."
        )
    keys.only("tokenizer.prompt_template", None, "write it as a chat template, in dataset.chat_template")
    keys.only("tokenizer.special_tokens_path", None, "list new tokens in dataset.special_tokens")
    sources = [{key: value for key, value in source.items() if value not in (None, {})} for source in sources]
    return (sources[0] if len(sources) == 1 else {"mix": sources}) | shared | {"max_seq_len": length}


def _training(keys: _Keys) -> dict[str, Any]:
    values = {key: value for key in _SAME if (value := keys.take(key)) is not None}
    values["dtype"] = keys.take("dtype", "fp32")
    if "seed" not in values:
        keys.result.differences.append("seed is not set, so it is 0: runs repeat exactly.")
    if keys.component("lr_scheduler", ("get_cosine_schedule_with_warmup",)):
        values["lr_scheduler"] = {"name": "cosine", "warmup_steps": keys.take("lr_scheduler.num_warmup_steps", 0)}
        keys.only("lr_scheduler.num_cycles", 0.5, "memtune's cosine falls once")
    keys.component("loss", ("CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "CrossEntropyLoss"))
    keys.only("loss.ignore_index", -100, "memtune marks untrained tokens itself")
    keys.only("tensor_parallel_dim", 1, "memtune has no tensor parallelism; it shards with FSDP2")
    if keys.take("fsdp.cpu_offload"):
        values["fsdp_cpu_offload"] = True
    if keys.take("ac_mode"):
        values["enable_activation_checkpointing"] = True
    keys.needless("checkpoint_blocks says how many blocks recompute", "ac_option")
    logger = keys.component("metric_logger", ("DiskLogger", "StdoutLogger", "TensorBoardLogger", "WandBLogger"))
    if logger in ("TensorBoardLogger", "WandBLogger"):
        values["log_to"] = [logger.removesuffix("Logger").lower()]
    wandb = [f"metric_logger.{name}" for name in ("project", "entity", "group", "name")]
    keys.needless("wandb reads WANDB_PROJECT and its like from the environment", *wandb * (logger == "WandBLogger"))
    if keys.take("profiler.enabled"):
        values["profile_step"] = keys.take("profiler.wait_steps", 5) + keys.take("profiler.warmup_steps", 5) + 1
    keys.needless("profile_step writes a trace of one step", "profiler")
    return values


def translate(values: dict[str, Any], overrides: Sequence[str] = ()) -> Translation:
    result = Translation()
    keys = _Keys(_overridden(values, overrides, result), result)
    result.values = _model(keys) | {"dataset": _dataset(keys)} | _training(keys)
    for reason, names in _NEEDLESS.items():
        keys.needless(reason, *names)
    for section in ("lr_scheduler", "loss", "metric_logger", "tokenizer", "fsdp"):  # may be null
        if not keys.values.get(section):
            keys.take(section)
    keys.finish()
    return result
