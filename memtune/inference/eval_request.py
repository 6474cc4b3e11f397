"""What `memtune eval` was asked for, and the result and config that this comes to."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memtune.api.config import load_config
from memtune.config import Config, syntax
from memtune.config.schema import PYTHON_ROWS, SUBSET_KEYS
from memtune.data.batching.mixing import source_settings
from memtune.errors import UserError
from memtune.inference.opening import UNRECORDED, Result, open_result
from memtune.methods.registry import method_of

_ADVICE_FOR_MODEL_KEYS = {
    "model.trust_remote_code": "Use --trust-remote-code.",
    "model.source": "If its base has moved, use --base.",
}
_FLAGS_FOR_VALIDATION_KEYS = {"metrics": "--metric", "max_new_tokens": "--max-new-tokens"}


@dataclass
class Request:
    source: str | None  # a result; with none, the model is the config's
    config_name: str | None
    overrides: Sequence[str]
    trust_remote_code: bool
    base: str | None
    metrics: Sequence[str]
    predictions: Path | None
    against_base: bool
    max_new_tokens: int | None
    rows: Any = None  # from Python, in place of a source
    export: Path | None = None  # of the result, whose weights are scored in the place of its own

    def sets(self, *keys: str) -> bool:
        return any(re.match(rf"~?{re.escape(key)}(\W|$)", override) for key in keys for override in self.overrides)

    @property
    def names_other_data(self) -> bool:
        return self.names_another_source or self.sets("dataset.split", "dataset.name", "dataset.data_dir")

    @property
    def names_another_source(self) -> bool:
        return self.rows is not None or self.sets("dataset.source", "dataset.mix")


def _config(result: Result | None, request: Request) -> Config:
    """The named config, or else the one that the result was trained with. The model is always the result's."""
    config_name, overrides = request.config_name, request.overrides
    if request.names_other_data:  # all of that data, not a share of it
        is_another_source = request.names_another_source
        resets = [f"~dataset.{key}" for key in ("max_rows", *(("split", *SUBSET_KEYS) if is_another_source else ()))]
        overrides = ["validation=null", *resets, *overrides]
    if not request.sets("examples_per_step"):  # small steps would only make it slow
        overrides = ["examples_per_step=null", *overrides]
    if result is None:
        return load_config(str(config_name), overrides)
    # The run's optimizer and schedule may be missing here, or be code that must not run, and its budget was for training.
    untrained = dataclasses.replace(
        result.config, optimizer=Config().optimizer, param_groups=[], lr_scheduler=None, memory_budget=None, recipe={}
    )
    as_its_export_runs = ["matmul_dtype=auto", f"quantize_aware={result.config.quantize_aware or 'null'}"]
    config = load_config(config_name or untrained, [*as_its_export_runs, *overrides])
    # The rows that came from Python are gone, but a validation source can be read without them.
    if config.dataset.source == PYTHON_ROWS and (validation := config.validation) and validation.source:
        dataset = dataclasses.replace(config.dataset, source=validation.source, split=validation.split or "train")
        config = dataclasses.replace(config, dataset=dataset, validation=None)
    asked, trained = method_of(config), method_of(result.config)
    if trained.has_score_head:
        config = trained.applied_to(asked)
    elif asked.has_score_head:
        raise UserError(
            f"{request.source} is no classifier, so it has no score head to evaluate. Add {asked.section}=null."
        )
    model = dataclasses.replace(result.config.model, vision=False) if result.ignored_images else result.config.model
    return dataclasses.replace(config, model=model, lora=result.config.lora)


def metric_references(config: Config, request: Request) -> list[str]:
    """The metrics that were asked for. With none, a method's rewards score the answers."""
    return [name for name in request.metrics if not (name == "accuracy" and method_of(config).has_score_head)]


def generates_answers(config: Config, request: Request) -> bool:
    return bool(metric_references(config, request) or method_of(config).rewards_key or request.predictions)


def _refuse_idle_overrides(request: Request) -> None:
    for override in request.overrides:
        key, _, value = override.partition("=")
        if request.source and re.match(r"~?(model|lora)\b", key):
            fix = _ADVICE_FOR_MODEL_KEYS.get(key, "Leave it out.")
            raise UserError(f"{override} cannot change {request.source}, which is evaluated as it is. {fix}")
        section = syntax.parse(value, f"The override {key}") if key == "validation" else None
        for name, flag in _FLAGS_FOR_VALIDATION_KEYS.items():
            if key == f"validation.{name}" or (isinstance(section, dict) and name in section):
                raise UserError(f"validation.{name} is for a run's own validation. With eval, use {flag}.")


def open_request(request: Request) -> tuple[Result | None, Config]:
    _refuse_idle_overrides(request)
    result = None
    if request.source:
        result = open_result(request.source, request.trust_remote_code, request.base, may_load_start=True)
    config = _config(result, request)
    if result and generates_answers(config, request):
        # Weights that had to be streamed for training may well fit now. The overrides still have the last word.
        result.config = dataclasses.replace(
            result.config, offload_weights=None, resident_blocks=None, offload_tables=None, fsdp_cpu_offload=False
        )
        config = _config(result, request)
    if request.trust_remote_code:
        config.model.trust_remote_code = True
    if config.dataset.source == UNRECORDED and request.rows is None:
        raise UserError("Name the data to evaluate on: dataset.source=FILE.")
    if result and not request.config_name:
        if not (result.config.validation or request.names_other_data or request.sets("validation")):
            raise UserError(
                f"{request.source} held no rows out, and a score on the rows that it trained on would flatter it. Name the "
                "rows to score: dataset.source=FILE, or dataset.split=test. To hold some out, train with validation.share=0.05."
            )
        transforms = [settings.transform for settings, _ in source_settings(config.dataset)]
        given = [override.partition("=")[2] for override in request.overrides]
        result.refuse_untrusted(set(transforms) - set(given), "go without it: dataset.transform=null")
        method = method_of(config)
        if method.rewards and not (request.metrics or request.sets(method.rewards_key)):
            result.refuse_untrusted(method.rewards, "name other metrics with --metric")
        if agent := method.agent():
            result.refuse_untrusted(agent.code, "name the config to evaluate with in --config")
    return result, config
