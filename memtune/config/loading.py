"""From a config's name and overrides to a checked `Config`."""

import copy
import dataclasses
import datetime
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtune.config import auto, fields, interpolation, syntax
from memtune.config.catalog import find_config
from memtune.config.components import settle_optimizer
from memtune.config.draft import Draft, Overrides
from memtune.config.functions import load_function
from memtune.config.schema import PYTHON_ROWS, Config, DatasetConfig, ScheduleConfig
from memtune.config.secrets import with_secrets, without_secrets
from memtune.config.sizes import parse_size
from memtune.errors import UserError, first_line, notice

# Prompts, templates and a recipe's own keys are kept as written: a `${` in them is no interpolation.
_VERBATIM_IN_DATASET = {"system_prompt": str, "chat_template": str, "template": dict, "chat_template_kwargs": dict}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}  # for a key that may also be `auto`


def _to_schema(values: dict[str, Any], reads_environment: bool = True) -> Config:
    from omegaconf import OmegaConf  # here, so that `memtune ls` does not wait for it
    from omegaconf.errors import OmegaConfBaseException

    values = copy.deepcopy(values)
    dataset, recipe = values.get("dataset") or {}, values.pop("recipe", None) or {}
    verbatim = {key: dataset.pop(key) for key, kind in _VERBATIM_IN_DATASET.items() if type(dataset.get(key)) is kind}
    mix = dataset["mix"] if isinstance(dataset.get("mix"), list) else []
    mix_templates = [
        entry.pop("template") if isinstance(entry, dict) and entry.get("template") else None for entry in mix
    ]
    for key, value in values.items():
        kind = fields.type_of(key)
        if dataclasses.is_dataclass(kind) and value is not None:
            values[key] = {**dataclasses.asdict(kind()), **value}  # type: ignore[operator]
    interpolation.check_growth(values)
    if not reads_environment:
        interpolation.refuse_resolvers(values)
    try:
        config = OmegaConf.to_object(OmegaConf.unsafe_merge(OmegaConf.structured(Config()), values))
    except OmegaConfBaseException as error:
        key = getattr(error, "full_key", None) or "A setting"
        about = f" ({fields.FIELDS[key].metadata['help']})" if key in fields.FIELDS else ""
        raise UserError(f"{key} has a value of the wrong kind: {first_line(error)}.{about}") from error
    assert isinstance(config, Config)
    config.resume_from_checkpoint = _BOOLEANS.get(
        str(config.resume_from_checkpoint).lower(), config.resume_from_checkpoint
    )
    config.epochs = int(config.epochs) if float(config.epochs).is_integer() else config.epochs
    config.dataset = dataclasses.replace(config.dataset, **verbatim)
    config.recipe = with_secrets(recipe, reads_environment)
    for entry, template in zip(config.dataset.mix, mix_templates, strict=False):
        if template is not None:
            entry["template"] = template
    return config


def _escape_dataset(values: dict[str, Any]) -> dict[str, Any]:
    """Escape the `dataset` section, or an entry of its mix, except for the keys that are read verbatim."""
    written = {
        key: value if key in _VERBATIM_IN_DATASET else interpolation.escaped(value) for key, value in values.items()
    }
    if values.get("mix"):
        written["mix"] = list(map(_escape_dataset, values["mix"]))
    return written


def _as_written(config: Config) -> dict[str, Any]:
    """What a file must hold to load to these settings."""
    values = auto.as_written(config)
    return interpolation.escaped(values) | {"dataset": _escape_dataset(values["dataset"]), "recipe": values["recipe"]}


def _follow_other_keys(values: dict[str, Any]) -> None:
    """Give the keys whose defaults depend on another key those defaults, where they are left out."""
    grpo, distillation = values.get("grpo"), values.get("distillation")
    if isinstance(grpo, dict) and (grpo.get("environment") or grpo.get("reward_model")):
        grpo.setdefault("rewards", [])
    if isinstance(distillation, dict) and distillation.get("on_policy") is True:
        distillation.setdefault("ratio", 1.0)
        distillation.setdefault("divergence", "reverse_kl")


def _check_relations(config: Config) -> None:
    if not config.model.source:
        raise UserError("No model is set. Add model.source=HUB_ID_OR_FOLDER.")
    if config.dataset.source and config.dataset.mix:  # with neither, the rows may yet come from Python
        raise UserError("Set exactly one of dataset.source (a file, folder, glob or hub id) and dataset.mix.")
    chunk = config.loss.chunk_tokens
    if chunk not in ("auto", None) and (type(chunk) is not int or chunk < 1):
        raise UserError(f"loss.chunk_tokens is {chunk!r}. Use a whole number above 0, auto or null.")
    examples = config.examples_per_step
    if examples not in (auto.AUTO, None) and (type(examples) is not int or examples < 1):
        raise UserError(f"examples_per_step is {examples!r}. Use a whole number above 0, auto or null.")
    if config.epochs == math.inf:
        raise UserError("epochs is infinite. Set a number of them, or max_steps.")
    if type(examples) is int and config.gradient_accumulation_steps > 1:
        raise UserError("examples_per_step and gradient_accumulation_steps both set the size of a step. Set one.")
    if not (type(config.resume_from_checkpoint) is bool or config.resume_from_checkpoint == "auto"):
        raise UserError(f"resume_from_checkpoint is {config.resume_from_checkpoint!r}. Use auto, true or false.")
    try:
        datetime.date.fromisoformat(config.dataset.date or "2025-01-31")
    except ValueError as error:
        raise UserError(f"dataset.date is '{config.dataset.date}'. Write it as 2025-01-31.") from error
    if config.memory_budget not in (None, "auto"):
        parse_size(str(config.memory_budget), "memory_budget")
    if config.quantize_aware and config.matmul_dtype != "auto":
        raise UserError("matmul_dtype would round the weights again after quantize_aware. Set matmul_dtype=auto.")
    if config.dataset.train_on_input and config.dataset.last_turn_only:
        raise UserError("dataset.train_on_input and dataset.last_turn_only contradict each other. Set one.")
    if config.lr_scheduler and config.lr_scheduler.warmup_steps and config.lr_scheduler.warmup_ratio is not None:
        raise UserError("lr_scheduler.warmup_steps and lr_scheduler.warmup_ratio contradict each other. Set one.")
    if config.lr_scheduler and ":" in config.lr_scheduler.name:
        if config.lr_scheduler != ScheduleConfig(config.lr_scheduler.name):
            raise UserError(
                "lr_scheduler.name is a function, which gives the whole schedule. Leave out the section's other keys."
            )
        load_function(config.lr_scheduler.name, "lr_scheduler.name")
    validation = config.validation
    if validation and (validation.share is not None) == bool(validation.source or validation.split):
        raise UserError("validation needs one kind of data: set validation.share, or validation.source or .split.")
    if validation and validation.split and config.dataset.mix and not validation.source:
        raise UserError("validation.split beside dataset.mix needs validation.source too.")


def read_config(config: str | Path | Mapping[str, Any] | Config, overrides: Overrides = ()) -> Config:
    """Load a config as `memtune.load_config` does, but without the training method's checks."""
    if isinstance(overrides, Iterator):
        overrides = list(overrides)
    if isinstance(overrides, str):
        raise UserError(f"overrides is one text. Give a list, as in {overrides.split()}, or a mapping.")
    if not isinstance(overrides, Mapping | None) and not all(isinstance(text, str) for text in overrides):
        raise UserError("overrides must be `key=value` texts, or a mapping of dotted keys. Data goes in rows=.")
    if isinstance(config, Config):
        config = _as_written(config)
    draft = Draft()
    if isinstance(config, Mapping):
        draft.add_mapping(config, overrides or ())
        name, subject = Path(config.get("extends") or "finetune").name.removesuffix(".yaml"), "This"
    else:
        path = find_config(str(config))
        draft.add_file(path, overrides or ())
        name, subject = path.stem, str(path)
    if draft.report:
        heading = f"{subject} is a torchtune config. `memtune migrate` writes it as memtune's."
        notice("\n  ".join([heading, *draft.report]))
    draft.values["output_dir"] = draft.values.get("output_dir") or f"runs/{name}"
    _follow_other_keys(draft.values)
    marked = {} if draft.report else auto.take_open_keys(draft.values)  # torchtune's configs leave nothing open
    loaded = _to_schema(draft.values)
    fields.check_limits(loaded)
    _check_relations(loaded)
    settle_optimizer(loaded, draft.inherited)
    auto.mark(loaded, marked)
    return loaded


def read_saved(path: Path, absent_keys: Mapping[str, Any]) -> Config:
    """A run's own config. Its optimizer is not imported: the result may be opened where that class is missing.

    `absent_keys` gives a value, by dotted key, to each key that the file lacks although it has the key's section.
    """
    draft = Draft()
    draft.add_file(path)
    for key, value in absent_keys.items():
        section, _, name = key.rpartition(".")
        if values := draft.values.get(section) if section else draft.values:
            values.setdefault(name, value)
    fields.check_limits(loaded := _to_schema(draft.values, reads_environment=False))
    return loaded


def with_options(dataset: DatasetConfig, options: dict[str, Any], where: str) -> DatasetConfig:
    """`dataset` with some keys replaced, which are checked as a config's own are."""
    values = {"dataset": _escape_dataset(auto.plain(dataclasses.asdict(dataset)) | options)}
    try:
        fields.check_keys(values)
        fields.check_limits(config := _to_schema(values))
    except UserError as error:
        raise UserError(f"In {where}: {error}") from error
    return config.dataset


def with_python_rows(config: Config) -> Config:
    """Returns the config for a run whose rows come from Python, in place of the data that it names."""
    dataset = dataclasses.replace(config.dataset, source=PYTHON_ROWS, mix=[], name=None, data_dir=None, streaming=False)
    return dataclasses.replace(config, dataset=dataset)


def to_yaml(config: Config) -> str:
    """The config as a file that loads to the same settings, given the environment variables that stand for its secrets."""
    return syntax.dump(_as_written(config) | {"recipe": without_secrets(config.recipe)})
