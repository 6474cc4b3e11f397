"""Opening whatever a user points at: a run, a checkpoint, an adapter, a model folder or a hub id."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

from memtune.checkpoint.damage import is_checkpoint, open_checkpoint
from memtune.checkpoint.runs import RUN_FILE, finished_step, list_checkpoints
from memtune.checkpoint.saved import Checkpoint
from memtune.config import Config
from memtune.config.loading import load_saved
from memtune.config.schema import DatasetConfig, LoraConfig, ModelConfig
from memtune.data.tokenizer import has_tokenizer, open_tokenizer
from memtune.errors import UserError, notice
from memtune.export.description import Vocabulary
from memtune.hub import download
from memtune.hub.adapters import CONFIG_FILE
from memtune.hub.description import read_json_object
from memtune.loading.model import Model
from memtune.loading.score_head import stated_labels, stated_task
from memtune.peft.format import SavedAdapter

UNRECORDED = "unrecorded data"
_NAME_THE_BASE = "Name the base model's folder or hub id with --base."


@dataclass
class Result:
    config: Config  # describes the trained model; from a run, it also has that run's data and settings
    tokenizer_folder: Path | None
    checkpoint: Checkpoint | None = None
    start: Config | None = None  # describes the model that its training began with, if that is known
    trained_on_chat: bool | None = None

    @property
    def is_whole_model(self) -> bool:
        return not (self.checkpoint or self.config.lora)

    def before_tuning(self) -> Config:
        """`start`, for a caller that is going to load it."""
        if self.start is None:
            raise UserError(f"{self.config.model.source} does not say which model it was tuned from. {_NAME_THE_BASE}")
        _check_base(self.start)
        return self.start

    def model(self, with_images: bool = False) -> Model:
        model = Model(self.config, self.checkpoint.progress.vocabulary if self.checkpoint else 0)
        if with_images and not model.sees:
            if self.checkpoint:
                raise UserError(
                    f"{self.checkpoint.folder} was trained without the vision tower. To show it images, write the whole "
                    "model with `memtune export`, and use that."
                )
            model = model.seeing()
        if self.checkpoint:
            model = model.holding(self.checkpoint.weights).with_trained(self.checkpoint)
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
        if self.checkpoint is None:
            # An export's template has its run's defaults already, unless the first release wrote it. That release
            # did not record `trained_on_chat` either.
            return Vocabulary(tokenizer, needs_defaults=self.trained_on_chat is None)
        progress = self.checkpoint.progress
        trained_on_chat = bool(progress.end_token) if progress.trained_on_chat is None else progress.trained_on_chat
        return Vocabulary(tokenizer, progress.end_token, trained_on_chat)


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


def _tokenizer_folder(config: Config, own: Path) -> Path | None:
    if has_tokenizer(own):
        return own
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
    config = Config(model, lora, DatasetConfig(UNRECORDED), dtype=trained_on.get("dtype", "auto"))
    config.classification = stated_task(adapter.labels) if adapter.labels else None
    return config


def open_result(
    source: str, trust_remote_code: bool = False, base: str | None = None, may_load_start: bool = False
) -> Result:
    """`base` is where the base model is now, if it has moved. A whole model needs that only with `may_load_start`.

    Whether a model's own code runs is the caller's decision, never that of a config.yaml found beside it.
    """
    result = _open(source, base)
    if base and result.is_whole_model and not may_load_start:
        notice(f"--base does nothing here: {source} is a whole model.")
    if base and result.start is None:
        result.start = Config(ModelConfig(base))
    result.config.model.trust_remote_code = trust_remote_code
    if result.start:
        _set_base(result.start, base)
        result.start.model.trust_remote_code = trust_remote_code
    return result


def _open(source: str, base: str | None) -> Result:
    folder = download.fetch(source, download.DESCRIPTION)
    if (folder / RUN_FILE).is_file():
        saved, finished = list_checkpoints(folder), finished_step(folder)
        later = [path for step, path in saved.items() if step > finished]
        places = [*later[-1:], folder / "model", folder / "adapter", *reversed(saved.values())]
        if (found := next((place for place in places if place.is_dir()), None)) is None:
            raise UserError(f"The run in {folder} left no model, adapter or checkpoint.")
        folder, source = found, str(found)
        if later:
            notice(f"The run exported nothing at its latest step, so this uses {found}.")
    if is_checkpoint(folder):
        checkpoint = open_checkpoint(folder)
        _find_base(checkpoint.config, base)
        tokenizer_folder = _tokenizer_folder(checkpoint.config, folder / "tokenizer")
        return Result(
            checkpoint.config, tokenizer_folder, checkpoint, checkpoint.config, checkpoint.progress.trained_on_chat
        )
    of_run = load_saved(folder.parent / "config.yaml") if (folder.parent / RUN_FILE).is_file() else None
    if (folder / CONFIG_FILE).is_file():
        config = of_run if of_run and of_run.lora else _adapter_config(source)
        start: Config | None = copy.deepcopy(config)
        assert config.lora is not None
        config.lora.init_from, config.model.freeze = source, []  # the adapter's tensors say which layers it has
        _find_base(config, base)
    elif (folder / "config.json").is_file():
        start, config = copy.deepcopy(of_run), of_run or Config(dataset=DatasetConfig(UNRECORDED))
        config.model, config.lora = ModelConfig(source), None
        if not of_run and (labels := stated_labels(read_json_object(folder / "config.json"))):
            config.classification = stated_task(labels)
    else:
        raise UserError(f"{source} is not a run, a checkpoint, an adapter or a model: it has none of their files.")
    trained_on_chat = read_json_object(folder.parent / RUN_FILE).get("trained_on_chat") if of_run else None
    return Result(config, _tokenizer_folder(config, folder), None, start, trained_on_chat)
