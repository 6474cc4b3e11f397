"""From a config's name and overrides to a checked `Config`."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memtune.config import fields, syntax, torchtune
from memtune.config.catalog import find_config
from memtune.config.components import settle_optimizer
from memtune.config.schema import Config, DatasetConfig
from memtune.config.sizes import parse_size
from memtune.errors import UserError, first_line, listing, notice


class Draft:
    """Settings as written, while files and overrides are laid over one another."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.inherited: set[str] = set()  # optimizer arguments that were written for an earlier class
        self.name_is_from_file = False  # whether dataset.name was written for data that an override may replace
        self.report: list[str] = []  # of what became of a torchtune config

    def add_file(self, path: Path, overrides: Sequence[str] = (), children: tuple[Path, ...] = ()) -> None:
        if path.resolve() in children:
            raise UserError(f"{path} extends itself, through {listing(map(str, children))}. Remove one `extends:`.")
        values = syntax.read_file(path)
        if parent := values.pop("extends", None):
            self.add_file(find_config(str(parent), beside=path), children=(*children, path.resolve()))
        try:
            if torchtune.is_torchtune(values):
                translation = torchtune.translate(values, overrides)
                values, overrides, self.report = translation.values, translation.overrides, translation.report()
            self._merge(values)
            self.name_is_from_file = True
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        for override in overrides:
            self.add_override(override)

    def add_override(self, text: str) -> None:
        key, equals, written = text.partition("=")
        if key.startswith("~") and not equals:
            return self._remove(key[1:])
        if not equals or not key:
            raise UserError(f"'{text}' is not an override. Write key=value, or ~key to reset a key.")
        kind = fields.type_of(key)
        value: Any
        if written.strip() in ("null", "None"):
            value = None
        elif kind is str:  # text is kept whole, whatever YAML would make of it
            value = written[1:-1] if re.fullmatch(r"'[^']*'|\"[^\"]*\"", written) else written
        elif kind is list and not written.lstrip().startswith(("[", "{")):
            value = [item.strip() for item in written.split(",") if item.strip()]
        else:
            value = syntax.parse(written, f"The override {key}")
        for name in reversed(key.split(".")):
            value = {name: value}
        self._merge(value)

    def _remove(self, key: str) -> None:
        free = fields.type_of(key) is Any and key not in fields.FIELDS
        *parents, name = key.split(".")
        section = self.values
        for parent in parents:
            section = section[parent] if isinstance(section.get(parent), dict) else {}
        if free and name not in section:
            raise UserError(f"~{key} removes nothing: that key is not set.")
        section.pop(name, None)

    def _merge(self, values: dict[str, Any]) -> None:
        if isinstance(values.get("optimizer"), str):
            values["optimizer"] = {"_component_": values["optimizer"]}
        if isinstance(values.get("lr_scheduler"), str):
            values["lr_scheduler"] = {"name": values["lr_scheduler"]}
        _refuse_list_items(values)
        fields.check_keys(values)
        optimizer = values.get("optimizer") or {}
        if "_component_" in optimizer:
            self.inherited |= set(self.values.get("optimizer") or {}) | {"lr"}
        self.inherited -= set(optimizer)
        self._replace_data(values.get("dataset") or {}, self.values.get("dataset") or {})
        _overlay(self.values, values)

    def _replace_data(self, new: dict[str, Any], old: dict[str, Any]) -> None:
        """Naming the data replaces the parent's data."""
        self.name_is_from_file &= "name" not in new and bool(old.get("source") or old.get("mix"))
        for key, other in (("source", "mix"), ("mix", "source")):
            if new.get(key) and other not in new:
                old.pop(other, None)
            if new.get(key, old.get(key)) != old.get(key) and self.name_is_from_file and old.get("name"):
                notice(f"Dropped dataset.name={old.pop('name')}, which was written for other data.")


def _refuse_list_items(values: dict[str, Any], prefix: str = "") -> None:
    for name, value in values.items():
        if isinstance(value, dict) and f"{prefix}{name}" in fields.FIELDS:
            if fields.type_of(f"{prefix}{name}") is list and any(str(key).isdigit() for key in value):
                raise UserError(f"{prefix}{name} is a list. Override it whole, as in {prefix}{name}=[a,b].")
            _refuse_list_items(value, f"{prefix}{name}.")


def _overlay(base: dict[str, Any], top: dict[str, Any]) -> None:
    for key, value in top.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _overlay(base[key], value)
        else:
            base[key] = value


def _to_schema(values: dict[str, Any]) -> Config:
    from omegaconf import OmegaConf  # here, so that `memtune ls` does not wait for it
    from omegaconf.errors import OmegaConfBaseException

    values = copy.deepcopy(values)
    # Prompts and templates are text: OmegaConf must not take a `${` in them for an interpolation.
    dataset = values.get("dataset") or {}
    verbatim = {key: dataset.pop(key) for key in ("system_prompt", "chat_template") if type(dataset.get(key)) is str}
    for key, value in values.items():
        kind = fields.type_of(key)
        if dataclasses.is_dataclass(kind) and value is not None:
            values[key] = {**dataclasses.asdict(kind()), **value}  # type: ignore[operator]
    try:
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config()), values))
    except OmegaConfBaseException as error:
        key = getattr(error, "full_key", None) or "A setting"
        about = f" ({fields.FIELDS[key].metadata['help']})" if key in fields.FIELDS else ""
        raise UserError(f"{key} has a value of the wrong kind: {first_line(error)}.{about}") from error
    assert isinstance(config, Config)
    config.dataset = dataclasses.replace(config.dataset, **verbatim)
    return config


def _check_relations(config: Config) -> None:
    if not config.model.source:
        raise UserError("No model is set. Add model.source=HUB_ID_OR_FOLDER.")
    if bool(config.dataset.source) == bool(config.dataset.mix):
        raise UserError("Set exactly one of dataset.source (a file, folder, glob or hub id) and dataset.mix.")
    chunk = config.loss.chunk_tokens
    if chunk not in ("auto", None) and (type(chunk) is not int or chunk < 1):
        raise UserError(f"loss.chunk_tokens is {chunk!r}. Use a whole number above 0, auto or null.")
    if config.memory_budget not in (None, "auto"):
        parse_size(str(config.memory_budget), "memory_budget")
    if config.dataset.train_on_input and config.dataset.last_turn_only:
        raise UserError("dataset.train_on_input and dataset.last_turn_only contradict each other. Set one.")
    held = config.validation
    if held and (held.share is not None) == bool(held.source or held.split):
        raise UserError("validation needs one kind of data: set validation.share, or validation.source or .split.")
    if held and held.split and not (held.source or config.dataset.source):
        raise UserError("validation.split beside dataset.mix needs validation.source too.")


def load_config(config: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Load a built-in config or a YAML file, apply `key=value` overrides, and check the result."""
    path = find_config(str(config))
    draft = Draft()
    draft.add_file(path, overrides)
    if draft.report:
        notice("\n  ".join([f"{path} is a torchtune config. `memtune migrate` writes it as memtune's.", *draft.report]))
    draft.values["output_dir"] = draft.values.get("output_dir") or f"runs/{path.stem}"
    loaded = _to_schema(draft.values)
    fields.check_limits(loaded)
    _check_relations(loaded)
    settle_optimizer(loaded, draft.inherited)
    return loaded


def load_saved(path: Path) -> Config:
    """A run's own config. Its optimizer is not imported: the result may be opened where that class is missing."""
    draft = Draft()
    draft.add_file(path)
    fields.check_limits(loaded := _to_schema(draft.values))
    return loaded


def with_options(dataset: DatasetConfig, options: dict[str, Any], where: str) -> DatasetConfig:
    """`dataset` with some keys replaced, which are checked as a config's own are."""
    values = {"dataset": dataclasses.asdict(dataset) | options}
    try:
        fields.check_keys(values)
        fields.check_limits(config := _to_schema(values))
    except UserError as error:
        raise UserError(f"In {where}: {error}") from error
    return config.dataset


def to_yaml(config: Config) -> str:
    """The config as a file that loads to the same settings."""
    return syntax.dump(dataclasses.asdict(config))
