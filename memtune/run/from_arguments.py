"""The config with which `memtune train` goes from a model and its data to a result."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memtune.api.choices import for_model
from memtune.api.config import load_config
from memtune.api.model import Model
from memtune.checkpoint.runs import RUN_FILE, has_finished, is_checkpoint
from memtune.checkpoint.upgrade import read_saved_config
from memtune.config import Config
from memtune.config.auto import BATCH_KEYS
from memtune.config.fields import on_resume
from memtune.config.schema import FREE, SYNTHETIC
from memtune.data.tokens.cache import read_inputs
from memtune.data.tokens.encoder import Encoder
from memtune.errors import UserError
from memtune.hub.adapters import CONFIG_FILE
from memtune.hub.description import read_settings
from memtune.hub.download import place, split_revision
from memtune.loading.quantized import file_format
from memtune.methods.detection import HEADER_NAMES, SAMPLED_ROWS, detect_method
from memtune.methods.registry import SECTIONS, method_of
from memtune.plan.advice import fits_without_streaming
from memtune.plan.budget import budget_here
from memtune.plan.estimate import Planner
from memtune.runtime.device import parse_device

RUNS = Path("runs")
_COMMAND_FILE = ".command"  # digests of the model and the data that a folder was named for, and of the rest


class _AnyRows(Encoder):
    header_names = HEADER_NAMES


def _start(model: str, full: bool) -> dict[str, Any]:
    """Returns the `model` and `lora` sections. An earlier run's adapter is trained further, and so is its whole model."""
    folder, lora = Path(model).expanduser(), None if full else dict[str, Any]()
    if not ((folder / RUN_FILE).is_file() or (folder / CONFIG_FILE).is_file() or is_checkpoint(folder)):
        source, revision = (model, None) if folder.exists() else split_revision(model)
        return {"model": {"source": source, "revision": revision}, "lora": lora}
    from memtune.inference.opening import open_result

    result = open_result(model)
    result.close()
    earlier = result.config
    if result.checkpoint or (earlier.lora and full):
        what = "has only a checkpoint" if result.checkpoint else "is an adapter, and --full needs a whole model"
        raise UserError(f"{model} {what}. Write one with `memtune export {model} --to FOLDER`, and train that.")
    if earlier.lora:
        lora = {key: getattr(earlier.lora, key) for key in ("init_from", "quantize_base", "quantize_experts")}
    return {"model": dataclasses.asdict(earlier.model), "lora": lora, "quantize_aware": earlier.quantize_aware}


def _name(source: str) -> str:
    name = Path(split_revision(source)[0]).name
    name = re.sub(r"\.(jsonl?|ndjson|[ct]sv|parquet|xlsx|txt|md)(\.gz)?$", "", name, flags=re.IGNORECASE)
    return re.sub(r"[^\w.-]+", "_", name).strip("._")[:60] or "data"


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


class Request:
    """What `memtune train` was asked for. `config` is ready to run, and `lines` say what was decided."""

    def __init__(self, model: str, data: str, full: bool, devices: int, overrides: Sequence[str]) -> None:
        self._overrides, self.lines = list(overrides), list[str]()
        self._values: dict[str, Any] = {"dataset": {"source": data}, "lr_scheduler": "auto", "validation": "auto"}
        self._values |= _start(model, full)
        self.config = self._load()
        if full and self.config.lora:
            raise UserError("--full trains no adapters. Leave it out, or leave out the lora keys.")
        reason, fingerprint = self._choose_method()
        self._digests = [_digest([place(model), place(data), full]), _digest([fingerprint, self._shaping_overrides()])]
        self._has_made_folder = False
        if not self._sets("output_dir"):
            self._values["output_dir"] = str(self._folder(f"{_name(model)}-{_name(data)}"))
        self.config = self._load()
        self.lines.append(f"Method: {reason}, {self._choose_weights(devices)}")
        self.lines.append(f"Folder: {self.config.output_dir}")

    def _load(self) -> Config:
        # The arguments are names, in which `${` is no interpolation.
        return load_config(json.loads(json.dumps(self._values).replace("${", r"\\${")), self._overrides)

    def _sets(self, key: str) -> bool:
        return any(re.match(rf"~?{re.escape(key)}(\W|$)", override) for override in self._overrides)

    def _choose_method(self) -> tuple[str, str]:
        """Returns the method's name with any reason for it, and a fingerprint of the data."""
        settings, method = self.config.dataset, method_of(self.config)
        if settings.source in (SYNTHETIC, ""):
            return method.name, ""
        if settings.transform or settings.streaming:  # or all rows would be read twice
            settings = dataclasses.replace(settings, max_rows=min(settings.max_rows or SAMPLED_ROWS, SAMPLED_ROWS))
        inputs = read_inputs(settings, None, None, method.row_format().encoder if method.section else _AnyRows)
        named, fingerprint = set(filter(self._sets, SECTIONS)), inputs.source.fingerprint()
        try:
            detected = detect_method(inputs.rows(), settings)
        except UserError:
            if named:  # the run itself says if the rows do not suit that method
                return method.name, fingerprint
            raise
        if named <= detected.settings.keys():  # the user's keys add to the section
            self._values |= detected.settings
        return method_of(self._load()).name if named else detected.reason, fingerprint

    def _shaping_overrides(self) -> dict[str, str]:
        """Returns the last value of each key that shapes the result. The batch keys do so by sizing a step."""
        given = dict(override.partition("=")[::2] for override in self._overrides)
        return {key: value for key, value in given.items() if key in BATCH_KEYS or on_resume(key.lstrip("~")) != FREE}

    def _folder(self, name: str) -> Path:
        """Returns the folder of this same run if it is unfinished, and else a new one.

        With `resume_from_checkpoint=true`, any run of this model on this data will do, and the latest is taken.
        """
        files = sorted(RUNS.glob(f"{name}*/{_COMMAND_FILE}"), key=lambda file: file.stat().st_mtime, reverse=True)
        for file in files:
            if file.read_text().split() == self._digests and not has_finished(file.parent):
                return file.parent
        for file in files if self.config.resume_from_checkpoint is True else ():
            if file.read_text().split()[:1] == self._digests[:1]:
                return file.parent
        folders = (RUNS / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return next(folder for folder in folders if not folder.exists())

    def _needs_quantizing(self, devices: int) -> bool:
        model = Model(self.config, shape_only=True)
        config, planner = for_model(self.config, model), Planner(model, parse_device(self.config.device), devices)
        budget = budget_here(planner, config, may_divide=True)
        return bool(budget and not config.offload_weights and not fits_without_streaming(planner, config, budget))

    def _choose_weights(self, devices: int) -> str:
        """Choose between LoRA and QLoRA, and return the end of a sentence that says which."""
        config, saved = self.config, Path(self.config.output_dir).expanduser() / "config.yaml"
        if not config.lora:
            return "in full."
        why, lora = "", self._values["lora"]
        if not (self._sets("lora.quantize_base") or config.lora.init_from):
            stored = read_settings(config.model).get("quantization_config")
            if saved.is_file() and not config.overwrite:  # a run that has begun keeps its choice
                earlier = read_saved_config(saved).lora
                lora["quantize_base"] = bool(earlier and earlier.quantize_base)
            elif stored and file_format(stored) == "NF4":
                lora["quantize_base"], why = True, ", since the model is stored in 4 bits"
            else:
                if stored and file_format(stored) == "MXFP4":
                    lora["quantize_experts"] = True
                    self.config = self._load()
                if self._needs_quantizing(devices):
                    lora["quantize_base"] = True
                    why = ", since LoRA would have to stream the 16-bit weights (lora.quantize_base=false does that)"
        self.config = self._load()
        assert self.config.lora is not None
        return f"with {'QLoRA' if self.config.lora.quantize_base else 'LoRA'}{why}."

    def claim_folder(self) -> None:
        """Mark a folder that memtune has named, so that the same command finds it again."""
        if not self._sets("output_dir"):
            folder = Path(self.config.output_dir)
            try:
                self._has_made_folder = not folder.exists()
                folder.mkdir(parents=True, exist_ok=True)
                (folder / _COMMAND_FILE).write_text(" ".join(self._digests))
            except OSError as error:
                raise UserError(f"Cannot write to {folder}: {error.strerror}. Set output_dir.") from error

    def remove_unused_folder(self) -> None:
        folder = Path(self.config.output_dir)
        files = list(folder.iterdir()) if self._has_made_folder and folder.is_dir() else []
        if files and {file.name for file in files} <= {_COMMAND_FILE, ".lock"}:
            for file in files:
                file.unlink()
            folder.rmdir()
