"""Opening whatever a user points at: a run, a checkpoint, an adapter, a model folder or a hub id."""

import copy
import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memtune.api.model import Model
from memtune.checkpoint.damage import open_checkpoint
from memtune.checkpoint.ownership import result_paths
from memtune.checkpoint.pruning import hold
from memtune.checkpoint.runs import (
    REPLACED_RUN,
    RESULT_FOLDERS,
    RUN_FILE,
    finished_step,
    is_checkpoint,
    list_checkpoints,
    read_record,
)
from memtune.checkpoint.saved import Checkpoint
from memtune.checkpoint.trust import untrusted_functions
from memtune.checkpoint.upgrade import (
    export_lacks_template_defaults,
    ignored_images,
    read_saved_config,
    run_ignored_images,
)
from memtune.config import Config
from memtune.config.schema import DatasetConfig, LoraConfig, ModelConfig
from memtune.data.tokens.tokenizer import add_own_tokens, has_tokenizer, open_tokenizer
from memtune.errors import UserError, listing, notice
from memtune.export.description import Vocabulary
from memtune.export.huggingface import TRAINED_FOR
from memtune.hub import download
from memtune.hub.adapters import CONFIG_FILE
from memtune.hub.description import read_json_object
from memtune.loading.model import with_vision
from memtune.loading.score_head import stated_labels
from memtune.methods.classification.method import with_score_head
from memtune.peft.format import SavedAdapter
from memtune.runtime.locks import Lock

UNRECORDED = "unrecorded data"
_ATTEMPTS = 10
_NAME_THE_BASE = "Name the base model's folder or hub id with --base."


@dataclass
class Result:
    config: Config  # describes the trained model; from a run, it also has that run's data and settings
    tokenizer_folder: Path | None
    checkpoint: Checkpoint | None = None
    start: Config | None = None  # describes the model that its training began with, if that is known
    trained_on_chat: bool | None = None
    recipes: list[dict[str, Any]] = field(default_factory=list)  # those that trained it, if they are known
    lock: Lock | None = None  # it keeps a live run from removing the checkpoint
    lacks_template_defaults: bool = False
    run_folder: Path | None = None
    end_token: str | None = None  # that of its answers, if they went through the chat template, or had been through it
    untrusted: set[str] = field(default_factory=set)  # functions that its config names, and that must not run

    def close(self) -> None:
        if self.lock:
            self.lock.release()

    def refuse_untrusted(self, functions: Iterable[str | None], other_way: str) -> None:
        if named := sorted(self.untrusted.intersection(functions)):
            raise UserError(
                f"This run's config names Python code: {listing(named)}. There is no record that you trained it on this "
                f"machine, so that is not run. Read the code and add --trust-remote-code, or {other_way}."
            )

    @property
    def is_whole_model(self) -> bool:
        return not (self.checkpoint or self.config.lora)

    @property
    def steps_taken(self) -> int | None:
        if self.checkpoint:
            return self.checkpoint.progress.step
        return finished_step(self.run_folder) if self.run_folder else None

    @property
    def ignored_images(self) -> bool:
        """Whether its training left out any images in the data."""
        if self.start and self.start.model.vision is False:
            return True
        if self.checkpoint:
            return ignored_images(self.checkpoint.progress, self.config.model)
        return self.run_folder is not None and run_ignored_images(self.run_folder, self.config.model)

    def before_tuning(self) -> Config:
        """Returns `start`, after checking that it is known and that its base model can still be found."""
        if self.start is None:
            raise UserError(f"{self.config.model.source} does not say which model it was tuned from. {_NAME_THE_BASE}")
        _check_base(self.start)
        return self.start

    def model(self, with_images: bool = False) -> Model:
        config = with_vision(self.config) if with_images else self.config
        if self.checkpoint and config is not self.config:
            raise UserError(
                f"{self.checkpoint.folder} was trained without the vision tower. To show it images, write the whole "
                "model with `memtune export`, and use that."
            )
        model = Model(config, self.checkpoint.progress.vocabulary if self.checkpoint else 0)
        if self.checkpoint:
            model.start_from(self.checkpoint, self.checkpoint.weights)
        recorded = model.adapter.base_identity if model.adapter else None
        if self.checkpoint:
            recorded = self.checkpoint.progress.base
        if model.needs_base_weights and (difference := model.base.difference_from(recorded)):
            if model.base.has_weights_of(recorded):  # a longer context, say, may be what the user wants
                notice(f"This result may differ from what was trained: {difference}.")
            else:
                raise UserError(f"Cannot use this result: {difference}. {_NAME_THE_BASE}")
        return model

    def vocabulary(self) -> Vocabulary:
        tokenizer = (
            open_tokenizer(str(self.tokenizer_folder), self.config.model.trust_remote_code)
            if self.tokenizer_folder
            else None
        )
        if tokenizer is not None:
            add_own_tokens(tokenizer, self.config.dataset.special_tokens)  # earlier releases hid them all from replies
        if self.checkpoint is None:
            return Vocabulary(tokenizer, needs_defaults=self.lacks_template_defaults)
        return Vocabulary(tokenizer, self.checkpoint.progress.end_token, bool(self.trained_on_chat))


def _set_base(config: Config, base: str | None) -> None:
    if base and base != config.model.source:
        config.model.source, config.model.revision = base, None


def _check_base(config: Config) -> None:
    source = config.model.source
    if not (Path(source).expanduser().is_dir() or download.is_hub_id(source)):
        raise UserError(f"The base model is no longer in {source}. {_NAME_THE_BASE}")


def _find_base(config: Config, base: str | None) -> None:
    _set_base(config, base)
    if not base:
        _check_base(config)


def _tokenizer_folder(config: Config, result_folder: Path) -> Path | None:
    if has_tokenizer(result_folder):
        return result_folder
    if config.model.random_weights:
        return None
    folder = download.fetch_model(config.model)
    return folder if has_tokenizer(folder) else None


def _adapter_config(source: str) -> Config:
    adapter = SavedAdapter(source)
    trained_on = adapter.trained_on
    if not (base := adapter.settings.get("base_model_name_or_path")):
        raise UserError(f"{adapter.folder / CONFIG_FILE} names no base model. Set base_model_name_or_path there.")
    lora = LoraConfig(
        quantize_base=trained_on.get("quantize_base") == "True",
        quantize_experts=trained_on.get("quantize_experts") == "True",
    )
    model = ModelConfig(base, revision=adapter.settings.get("revision"))
    model.image_processor = json.loads(trained_on.get("image_processor", "{}"))
    model.overrides = json.loads(trained_on.get("overrides", "{}"))
    config = Config(model=model, lora=lora, dataset=DatasetConfig(UNRECORDED), dtype=trained_on.get("dtype", "auto"))
    config.quantize_aware = trained_on.get("quantize_aware")
    return with_score_head(config, adapter.labels) if adapter.labels else config


def open_result(
    source: str, trust_remote_code: bool = False, base: str | None = None, may_load_start: bool = False
) -> Result:
    """Open a result. `base` is where its base model is now, if that has moved. A whole model uses it only with `may_load_start`.

    Whether a model's own code runs is the caller's decision, never that of a config.yaml found beside it.
    """
    result = _open(source, base)
    if base and result.is_whole_model and not may_load_start:
        notice(f"--base does nothing here: {source} is a whole model.")
    if base and result.start is None:
        result.start = Config(model=ModelConfig(base))
    result.config.model.trust_remote_code = trust_remote_code
    if not trust_remote_code:
        result.untrusted = untrusted_functions(result.config, result.run_folder)
    if result.start:
        _set_base(result.start, base)
        result.start.model.trust_remote_code = trust_remote_code
    return result


def _latest_of_run(run: Path) -> Path | None:
    """Returns a run's exported result, or its latest checkpoint if that is newer."""
    saved, finished = list_checkpoints(run), finished_step(run)
    later = [path for step, path in saved.items() if step > finished]
    results = [run / name for name in RESULT_FOLDERS if result_paths(run, name)]
    unrecorded = [run / name for name in RESULT_FOLDERS if any((run / name).glob("*.safetensors"))]
    return next(iter([*later[-1:], *results, *reversed(saved.values()), *unrecorded]), None)


def _find_and_lock(folder: Path) -> tuple[Path, Lock | None]:
    """What to open for a folder, and a lock on it if it is a checkpoint. A live run may remove one as it is found."""
    is_a_run = (folder / RUN_FILE).is_file()
    for _ in range(_ATTEMPTS):
        target = (_latest_of_run(folder) or _latest_of_run(folder / REPLACED_RUN)) if is_a_run else folder
        if target is None:
            continue
        if target.parent.name != "checkpoints" and not is_checkpoint(target):
            return target, None
        if lock := hold(target):
            return target, lock
    if is_a_run:
        raise UserError(f"The run in {folder} left no model, adapter or checkpoint.")
    raise UserError(f"Its run has just removed {folder}. Name the run's folder, for its latest checkpoint.")


def _open(source: str, base: str | None) -> Result:
    if source.lower().endswith(".gguf") and Path(source).expanduser().is_file():
        raise UserError(f"{source} is for llama.cpp. To score it, name its run: memtune eval RUN --export {source}")
    named = download.fetch(source, download.DESCRIPTION)
    folder, lock = _find_and_lock(named)
    if folder != named:
        source = str(folder)
        if folder.is_relative_to(named / REPLACED_RUN):
            notice(f"The new run in {named} has saved nothing yet, so this uses the one that it is to replace.")
        elif lock:
            notice(f"The run exported nothing at its latest step, so this uses {folder}.")
    if is_checkpoint(folder):
        checkpoint = open_checkpoint(folder)
        config, progress = checkpoint.config, checkpoint.progress
        _find_base(config, base)
        tokenizer_folder = _tokenizer_folder(config, folder / "tokenizer")
        result = Result(config, tokenizer_folder, checkpoint, config, progress.trained_on_chat, progress.recipes, lock)
        run_folder = folder.absolute().parent.parent
        result.run_folder = run_folder if (run_folder / RUN_FILE).is_file() else None
        return dataclasses.replace(result, end_token=progress.end_token)
    run_config = read_saved_config(folder.parent / "config.yaml") if (folder.parent / RUN_FILE).is_file() else None
    if (folder / CONFIG_FILE).is_file():
        config = run_config if run_config and run_config.lora else _adapter_config(source)
        start: Config | None = copy.deepcopy(config)
        assert config.lora is not None
        config.lora.init_from, config.model.freeze = source, []  # the adapter's tensors say which layers it has
        _find_base(config, base)
    elif (folder / "config.json").is_file():
        start, config = copy.deepcopy(run_config), run_config or Config(dataset=DatasetConfig(UNRECORDED))
        config.model, config.lora = ModelConfig(source), None
        if not run_config:
            settings = read_json_object(folder / "config.json")
            config.quantize_aware = settings.get(TRAINED_FOR)
            config = with_score_head(config, labels) if (labels := stated_labels(settings)) else config
    else:
        raise UserError(f"{source} is not a run, a checkpoint, an adapter or a model: it has none of their files.")
    record = read_record(folder.parent)
    tokenizer_folder = _tokenizer_folder(config, folder)
    result = Result(config, tokenizer_folder, None, start, record.get("trained_on_chat"), record.get("recipes", []))
    result.run_folder, result.end_token = folder.parent if run_config else None, record.get("end_token")
    return dataclasses.replace(result, lacks_template_defaults=export_lacks_template_defaults(folder.parent))
