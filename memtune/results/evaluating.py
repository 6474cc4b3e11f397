"""`memtune eval`: a model's loss on a config's data, and the scores of its answers."""

import contextlib
import dataclasses
import functools
import gc
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memtune.config import Config, load_config, syntax
from memtune.config.methods import loss_figures, method_of, needs_reference, refuse_taken_names, supervised
from memtune.config.schema import PYTHON_ROWS, SUBSET_KEYS
from memtune.data import summary
from memtune.data.loader import Data
from memtune.engine.sampling import Sampling
from memtune.errors import UserError, notice
from memtune.evaluation.answering import answer_all
from memtune.evaluation.metrics import Metrics, interval, weighted_rewards
from memtune.loading.model import Model
from memtune.losses import Loss
from memtune.losses.built_in import loss_for
from memtune.methods import DistillationLoss, Reference, Teacher
from memtune.methods.targets import Job, Targets
from memtune.plan.budget import within_budget
from memtune.plan.estimate import Planner
from memtune.results.inference import open_engine, with_output_dir, with_weights_where_they_fit
from memtune.results.opening import UNRECORDED, Result, open_result
from memtune.results.output_files import check_writable, write_lines
from memtune.runtime.device import claim_device
from memtune.runtime.progress import progress_bar

_OWN_FLAGS = {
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

    @property
    def names_other_data(self) -> bool:
        return any(override.startswith("dataset.source=") for override in self.overrides)


@dataclass
class _Outcome:
    """Of one model."""

    means: dict[str, float]  # of the loss and its metrics
    answers: list[str]
    scores: dict[str, list[float]] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = dict(self.means)
        figures |= {name: statistics.fmean(scores) for name, scores in self.scores.items()}
        return figures | {"intervals": {name: interval(scores) for name, scores in self.scores.items()}}

    def prediction(self, index: int) -> dict[str, Any]:
        return {"answer": self.answers[index], **{name: scores[index] for name, scores in self.scores.items()}}


def _config(result: Result | None, request: Request) -> Config:
    """The named config, or else the one that the result was trained with. The model is always the result's."""
    config_name, overrides = request.config_name, request.overrides
    if request.names_other_data:  # all of that data, not a share of it
        resets = [f"~dataset.{key}" for key in ("max_rows", "split", *SUBSET_KEYS)]
        overrides = ["validation=null", *resets, *overrides]
    if result is None:
        return load_config(str(config_name), overrides)
    # The run's optimizer may be missing here, and its budget has chosen its savers already.
    untrained = dataclasses.replace(result.config, optimizer=Config().optimizer, param_groups=[], memory_budget=None)
    config = load_config(config_name or untrained, ["matmul_dtype=auto", *overrides])  # as its export will run
    if config.dataset.source == PYTHON_ROWS and (held := config.validation) and held.source:  # which needs no rows
        dataset = dataclasses.replace(config.dataset, source=held.source, split=held.split or "train")
        config = dataclasses.replace(config, dataset=dataset, validation=None)
    if config.classification and not result.config.classification:
        raise UserError(
            f"{request.source} is no classifier, so it has no score head to evaluate. Add classification=null."
        )
    config.classification = result.config.classification
    return dataclasses.replace(config, model=result.config.model, lora=result.config.lora)


def _metric_references(config: Config, request: Request) -> tuple[list[str], str]:
    """The metrics that score the answers, and the setting that names them. GRPO's rewards are the default."""
    references = [name for name in request.metrics if not (name == "accuracy" and config.classification)]
    if config.grpo and not references:
        return config.grpo.rewards, "grpo.rewards"
    return references, "--metric"


def _generates(config: Config, request: Request) -> bool:
    references, _ = _metric_references(config, request)
    return bool(references or request.predictions)


def _refuse_idle_overrides(request: Request) -> None:
    for override in request.overrides:
        key, _, value = override.partition("=")
        if request.source and re.match(r"~?(model|lora)\b", key):
            fix = _OWN_FLAGS.get(key, "Leave it out.")
            raise UserError(f"{override} cannot change {request.source}, which is evaluated as it is. {fix}")
        section = syntax.parse(value, f"The override {key}") if key == "validation" else None
        for name, flag in _FLAGS_FOR_VALIDATION_KEYS.items():
            if key == f"validation.{name}" or (isinstance(section, dict) and name in section):
                raise UserError(f"validation.{name} is for a run's own validation. With eval, use {flag}.")


def _open(request: Request) -> tuple[Result | None, Config]:
    _refuse_idle_overrides(request)
    result = None
    if request.source:
        result = open_result(request.source, request.trust_remote_code, request.base, may_load_start=True)
    config = _config(result, request)
    if result and _generates(config, request):
        # Weights that had to be streamed for training may well fit now. The overrides still have the last word.
        result.config = dataclasses.replace(result.config, offload_weights=None, fsdp_cpu_offload=False)
        config = _config(result, request)
    if request.trust_remote_code:
        config.model.trust_remote_code = True
    if config.dataset.source == UNRECORDED:
        raise UserError("Name the data to evaluate on: dataset.source=FILE.")
    return result, config


def _open_data(config: Config, tokenizer: Any, is_other_data: bool) -> Data:
    """Other data for a model that was trained on pairs or prompts may have plain answers, which give a plain loss."""
    if not (is_other_data and (config.preference or config.grpo)):
        return Data(config, tokenizer)
    first, second = (config, supervised(config)) if config.preference else (supervised(config), config)
    try:
        return Data(first, tokenizer)
    except UserError as error:
        with contextlib.suppress(UserError):
            return Data(second, tokenizer)
        raise error


def _loss_and_targets(config: Config) -> tuple[Loss, Targets]:
    if config.distillation:
        teacher = Teacher()
        return DistillationLoss(config, teacher), teacher
    return loss_for(config), Reference() if config.preference else Targets()


def _with_perplexity(means: dict[str, float], config: Config) -> dict[str, float]:
    """Under distillation `loss` is a mix, and under preference training it is no cross-entropy at all."""
    name = {None: "loss", "distillation": "cross_entropy", "preference": "chosen_loss"}.get(method_of(config))
    return means | ({"perplexity": math.exp(min(means[name], 700))} if name in means else {})


def _model(config: Config, data: Data) -> Model:
    model = Model(config, data.vocabulary)
    if data.labels:
        model = model.with_labels(data.labels)
    return model.seeing() if data.has_images else model


def _start(result: Result, config: Config, request: Request) -> Config | None:
    """The model that training began with, which is also the usual reference of a preference loss."""
    is_reference = needs_reference(config) and not (config.preference and config.preference.reference)
    if request.against_base or (is_reference and result.start):
        return result.before_tuning()
    if request.base and result.is_whole_model:
        notice(f"--base does nothing here: {request.source} is a whole model, and --against-base is not given.")
    return result.start


class Evaluation:
    """On the validation data if there is any, and else on the data. All is checked before any weight is loaded."""

    def __init__(self, request: Request) -> None:
        self.request = request
        result, config = _open(request)
        references, setting = _metric_references(config, request)
        self.metrics, generates = Metrics(references, setting), _generates(config, request)
        self.grpo = None if request.metrics else config.grpo
        usual_limit = self.grpo.max_new_tokens if self.grpo else Sampling.max_new_tokens
        self.sampling = Sampling(request.max_new_tokens or usual_limit)
        self.data = data = _open_data(
            config, result.vocabulary().tokenizer if result else None, request.names_other_data
        )
        config = data.config
        refuse_taken_names(references, loss_figures(config), setting)
        self.start = _start(result, config, request) if result else config
        for line in summary.losses(data):
            notice(line)
        self.rows = data.held_out or data.training
        self.prompts = list(data.prompts(self.rows)) if generates else []
        if request.max_new_tokens and (not self.prompts or config.classification):
            notice("--max-new-tokens does nothing here: no answer is generated.")
        self.metrics.check(self.prompts)
        if request.predictions:
            files = [
                file for rows in (data.training, self.rows) for source in rows.corpus.sources for file in source.files
            ]
            check_writable(request.predictions, "--predictions", files)
        if result is None:
            self.models = [_model(config, data)]
            return
        self.models = [dataclasses.replace(result, config=config).model(data.has_images)]
        if request.against_base:
            start = result.before_tuning()
            self.models.append(_model(dataclasses.replace(config, model=start.model, lora=start.lora), data))

    def _ask(self, model: Model) -> _Outcome:
        config, data, means, answers = model.config, self.data, {}, []
        if config.memory_budget:
            config = within_budget(Planner(model, claim_device(config.device)), config)
        if self.prompts:
            config = with_weights_where_they_fit(config, model)
        data.set_batch_size(config.batch_size)
        loss, targets = _loss_and_targets(config)
        steps = functools.partial(data.in_order, self.rows)
        with with_output_dir(config) as config, contextlib.closing(targets):
            targets.before_loading(Job(config, model, data, steps, self.start, is_untrained=False, folder=None))
            with open_engine(model, config, model.stop_ids(data.tokenizer, data.end_token)) as engine:
                targets.after_loading(engine)
                if not config.grpo:
                    shown = progress_bar(steps(), total=-(-len(self.rows) // data.rows_per_step), leave=False)
                    means = _with_perplexity(engine.measure(map(targets, shown), loss), config)
                if self.prompts:
                    answers = answer_all(engine, data.tokenizer, self.prompts, self.sampling, "--max-new-tokens")
        return _Outcome(means, answers)

    def _write_predictions(self, tuned: _Outcome, base: _Outcome | None = None) -> None:
        lines = []
        for index, prompt in enumerate(self.prompts):
            line = {
                "row": prompt.where,
                "question": prompt.question,
                "reference": prompt.row.get("reference"),
                **tuned.prediction(index),
            }
            lines.append(line | ({"base": base.prediction(index)} if base else {}))
        assert self.request.predictions is not None
        write_lines(self.request.predictions, lines)

    def run(self) -> dict[str, Any]:
        outcomes = []
        try:
            while self.models:  # one at a time, since a model holds its weights once they are loaded
                outcomes.append(self._ask(self.models.pop(0)))
                gc.collect()
                outcomes[-1].scores = self.metrics.scores(self.prompts, outcomes[-1].answers)
                if self.grpo:
                    outcomes[-1].scores["reward"] = weighted_rewards(self.grpo, outcomes[-1].scores)
        finally:  # the answers are kept even if a metric fails
            if outcomes and self.request.predictions:
                self._write_predictions(*outcomes)
        figures = outcomes[0].figures() | {"examples": len(self.rows.corpus.sample_sizes)}
        return figures | ({"base": outcomes[1].figures()} if self.request.against_base else {})
