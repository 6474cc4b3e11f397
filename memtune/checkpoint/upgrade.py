"""What the runs of earlier releases left unrecorded, and what they meant by it. Their files are never rewritten."""

import contextlib
import dataclasses
import datetime
import re
from pathlib import Path

from memtune.checkpoint.progress import Progress
from memtune.checkpoint.runs import read_record
from memtune.config import Config, syntax
from memtune.config.fields import flatten
from memtune.config.loading import read_saved
from memtune.config.schema import ModelConfig
from memtune.data.batching.held_out import RowRecord
from memtune.data.prepared import PreparedData
from memtune.errors import UserError
from memtune.hub.description import can_see, read_settings
from memtune.hub.download import place
from memtune.methods.registry import UNRECORDED_SETTINGS, method_of

# What runs did before there was such a key, where that is not the key's default.
_VALUES_OF_ABSENT_KEYS = {"lora.requantize": True, "lora.quantize_experts": False} | UNRECORDED_SETTINGS
# The first two releases kept no keys of rows, and held out a share of the places in a file.
UNRECORDED_ROWS = RowRecord(by_position=True)
_READ_IN_A_FOLDER = re.compile(
    r"(?!(test|dev|val|valid|validation|eval)\.md).*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|xlsx|txt|md)(\.gz)?",
    re.IGNORECASE,
)
# What a run wrote in `model/` or `adapter/`, before run.json listed those files.
RESULT_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_|(video_)?(pre)?processor_)?config\.json|README\.md|(LICEN[CS]E|NOTICE|USE_POLICY).*"
    r"|(adapter_model|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?|tokenizer\.(json|model.*)|vocab\.(json|txt)"
    r"|(special_tokens_map|added_tokens|tekken)\.json|merges\.txt|chat_template\.(jinja|json)|additional_chat_templates/.+"
)


def read_saved_config(path: Path) -> Config:
    return read_saved(path, _VALUES_OF_ABSENT_KEYS)


def upgraded_progress(recorded: Progress, config: Config) -> Progress:
    progress = dataclasses.replace(recorded)
    if not progress.updates:
        progress.updates = progress.step * method_of(config).updates_per_step
    if progress.trained_on_chat is None:
        progress.trained_on_chat = bool(progress.end_token)
    return progress


def is_from_first_release(progress: Progress) -> bool:
    return progress.data_origins is None


def _showed_no_images(model: ModelConfig, is_first_release: bool) -> bool:
    """The first release showed images only to Llama 3.2 Vision, and the second showed none to Gemma 4."""
    family = read_settings(model).get("model_type")
    return can_see(family) and family != "mllama" if is_first_release else family == "gemma4"


def ignored_images(progress: Progress, model: ModelConfig) -> bool:
    """Whether a checkpoint trained on text alone, though its config did not say so."""
    return progress.inputs is None and _showed_no_images(model, is_from_first_release(progress))


def run_ignored_images(run_folder: Path, model: ModelConfig) -> bool:
    """The same for a finished run. Neither of those releases recorded how it held rows out."""
    is_old = "rows_by_position" not in read_record(run_folder)
    return is_old and _showed_no_images(model, export_lacks_template_defaults(run_folder))


def validation_fingerprint(progress: Progress, old: Config, new: Config, data: PreparedData) -> list[str] | None:
    """Returns the recorded validation fingerprint. If there is none, that of `data` is assumed, unless the data has changed."""
    if progress.validation_data is not None:
        return progress.validation_data
    before, now = flatten(old), flatten(new)
    has_same_keys = all(
        place(before.get(key)) == place(now.get(key)) for key in ("validation.source", "validation.split")
    )
    return data.validation_fingerprint if has_same_keys and progress.data == data.fingerprint else None


def read_differently(data: PreparedData) -> str | None:
    """Says how a run that kept no keys of rows read less of its data than is read now, and what to do. None if it did not."""
    for cache in data.token_caches:
        if Path(cache.inputs.source.settings.source).expanduser().is_dir():
            for file in cache.files:
                if not _READ_IN_A_FOLDER.fullmatch(file.name):
                    return (
                        f"left out files such as {file.name}. Move those out of the folder, or name other rows to score with "
                        "dataset.source=FILE."
                    )
    if data.labels and data.tally.counts["second text"]:
        return "read only the first text of each row. Leave out the second, as in dataset.template.response=''."
    return None


def template_date(config: Config, run_folder: Path) -> str | None:
    """The date that a run's chat template wrote. If its config has none, that is the day on which it started."""
    if config.dataset.date:
        return config.dataset.date
    started = read_record(run_folder).get("started")
    return started and datetime.datetime.fromisoformat(started).astimezone().date().isoformat()


def has_unlisted_result(folder: Path) -> bool:
    """Whether a run's `model/` or `adapter/` holds its result, for a run that did not list the files."""
    if "finished_step" in read_record(folder.parent) and folder.is_dir():
        with contextlib.suppress(UserError, OSError):
            return folder.name == (
                "adapter" if syntax.read_file(folder.parent / "config.yaml").get("lora") else "model"
            )
    return False


def export_lacks_template_defaults(run_folder: Path) -> bool:
    """The first release did not write a run's system prompt into the exported template, nor `trained_on_chat` in run.json."""
    return read_record(run_folder).get("trained_on_chat") is None
