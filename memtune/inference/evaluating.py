"""`memtune eval`: a model's loss on a config's data, and the scores of its answers."""

import contextlib
import dataclasses
import functools
import gc
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from memtune.agents.player import Player
from memtune.api.data import Data, with_findings
from memtune.api.model import Model
from memtune.config import Config
from memtune.config.fields import with_values
from memtune.config.functions import code_of_the_run, forget_code, refuse_taken_names
from memtune.data import summary
from memtune.data.chat.replies import conversation_of
from memtune.data.tokens.prompts import answer_limit
from memtune.engine.engine import Engine
from memtune.errors import NonFiniteError, UserError, notice, notices_about
from memtune.generation.sampling import Sampling
from memtune.inference.answering import answer_all, check_lengths
from memtune.inference.engine import open_engine, with_output_dir, with_weights_where_they_fit
from memtune.inference.eval_request import Request, generates_answers, metric_references, open_request
from memtune.inference.eval_rows import rows_to_score
from memtune.inference.exporting import with_weights_of
from memtune.inference.opening import Result
from memtune.inference.output_files import check_writable
from memtune.inference.playing import play_all
from memtune.inference.predictions import holds_predictions, write_predictions
from memtune.methods.annotator import Job
from memtune.methods.registry import method_of
from memtune.plan.budget import budget_here, choose_savers
from memtune.plan.estimate import Planner
from memtune.runtime.device import claim_device, is_host
from memtune.runtime.progress import progress_bar
from memtune.scoring.intervals import interval
from memtune.scoring.metrics import Metrics
from memtune.scoring.scoring import Scores


@dataclass
class _Outcome:
    """One model's results in an evaluation."""

    means: dict[str, float]  # of the loss and its metrics
    answers: Sequence[str]
    scores: Scores = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = dict(self.means)
        scored = {name: list(scores.values()) for name, scores in self.scores.items() if scores}
        figures |= {name: statistics.fmean(scores) for name, scores in scored.items()}
        return figures | {"intervals": {name: interval(scores) for name, scores in scored.items()}}

    def prediction(self, index: int) -> dict[str, Any]:
        answer, scores = self.answers[index], {name: scores.get(index) for name, scores in self.scores.items()}
        return {"answer": answer} | scores | conversation_of(answer)


def _open_data(config: Config, tokenizer: Any, request: Request) -> Data:
    """Try each way that the method has to read the data. If none works, raise the first one's error."""
    errors = []
    for candidate in method_of(config).configs_for_other_data() if request.names_other_data else [config]:
        try:
            return Data(candidate, tokenizer, rows=request.rows)
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _model(config: Config, data: Data) -> Model:
    return Model(with_findings(config, data), data.vocabulary)


def _start(result: Result, config: Config, request: Request) -> Config | None:
    """The model that training began with, which is also the usual reference of a preference loss."""
    if request.against_base or (method_of(config).compares_with_start and result.start):
        return result.before_tuning()
    if request.base and result.is_whole_model:
        notice(f"--base does nothing here: {request.source} is a whole model, and --against-base is not given.")
    return result.start


class Evaluation:
    """Evaluates on the rows that `rows_to_score` chooses. All is checked before weights load.

    `kept_engine` gives an engine with the result's weights that outlives the evaluation. It is told whether there are images.
    """

    def __init__(self, request: Request, kept_engine: Callable[[bool], Engine] | None = None) -> None:
        self.request, self._kept_engine, self._exits = request, kept_engine, contextlib.ExitStack()
        forget_code()
        result, config = open_request(request)
        self.result = result
        references, code, asked = metric_references(config, request), code_of_the_run(), method_of(config)
        self.metrics = Metrics(references, "--metric", code=code, limits=asked.call_limits())
        self.metrics.step = self.metrics.steps = (result and result.steps_taken) or 1
        self._toolbox = asked.toolbox(code)
        if not request.metrics:
            asked.add_rewards(self.metrics, self._toolbox)
        generates = generates_answers(config, request)
        self._reward_method = None if request.metrics else method_of(config)  # its rewards are the metrics
        self.data = data = _open_data(config, result.vocabulary().tokenizer if result else None, request)
        config, method = data.config, method_of(data.config)
        refuse_taken_names(references, method.loss_figures, "--metric")
        if self._toolbox:  # the limit on an episode may have followed the data
            self._toolbox.settings = method.agent() or self._toolbox.settings
        self.start = _start(result, config, request) if result else config
        for line in summary.losses(data):
            notice(line)
        self.rows, self.prompts = rows_to_score(data, result, request), []
        if generates:
            self.prompts = self.metrics.checked(
                data.prompts(self.rows, self.metrics.asks_at_calls), bool(self._toolbox and self._toolbox.environment)
            )
        usual_limit = self._reward_method.shape.answer_tokens if self._reward_method else 0
        usual_limit = method.shape.answer_tokens if self._toolbox else usual_limit
        self.sampling = Sampling(request.max_new_tokens or usual_limit or answer_limit(self.prompts))
        if request.max_new_tokens and (not self.prompts or method.has_score_head):
            notice("--max-new-tokens does nothing here: no answer is generated.")
        if request.predictions:
            files = [
                file for rows in (data.training, self.rows) for source in rows.corpus.sources for file in source.files
            ]
            check_writable(
                request.predictions,
                "--predictions",
                files,
                functools.partial(holds_predictions, self.metrics.scorers),
            )
        if result is None:
            self.models = [_model(config, data)]
        else:
            scored = dataclasses.replace(result, config=config)
            if request.export:
                scored = self._exits.enter_context(with_weights_of(request.export, scored))
            self.models = [scored.model(data.has_images)]
        check_lengths(self.models[0], self.prompts)
        if result and request.against_base:
            start = result.before_tuning()
            untuned = dataclasses.replace(config, model=start.model, lora=start.lora, quantize_aware=None)
            self.models.append(_model(untuned, data))

    def _evaluate(self, model: Model, is_the_result: bool) -> _Outcome:
        config, data, means, answers = model.config, self.data, {}, []
        if config.memory_budget not in (None, "auto"):
            planner = Planner(model, claim_device(config.device))
            config = with_values(config, choose_savers(planner, config, budget_here(planner, config, may_divide=True)))
        if not self._kept_engine:
            config = with_weights_where_they_fit(config, model)
        if is_the_result:  # an export is rounded already, but a reference model must still be rounded as in training
            config = dataclasses.replace(config, quantize_aware=data.config.quantize_aware)
        data.set_batch_size(config.batch_size)
        with with_output_dir(config) as config, contextlib.ExitStack() as exits:
            method, steps = method_of(config), functools.partial(data.in_order, self.rows)
            loss, annotator = method.loss_and_annotator()

            def load_engine() -> Engine:
                if self._kept_engine and is_the_result:
                    return self._kept_engine(data.has_images)
                return exits.enter_context(open_engine(model, config, model.stop_ids(data.tokenizer, data.end_token)))

            exits.callback(annotator.close)
            second = method.second_model(model, is_host(claim_device(config.device)))
            job = Job(config, model, data, load_engine, second, steps, self.start, is_untrained=False, kept=None)
            engine = annotator.load(job)
            if method.has_validation_loss:
                shown = progress_bar(steps(), total=-(-len(self.rows) // data.rows_per_step), leave=False)
                means = engine.measure(map(annotator.for_scoring, shown), loss)
            if not math.isfinite(means.get("loss", 0)):
                raise NonFiniteError(
                    f"The loss is {means['loss']}: the weights have diverged. Evaluate an earlier checkpoint."
                )
            if method.perplexity_figure in means:
                means["perplexity"] = math.exp(min(means[method.perplexity_figure], 700))
            if self.prompts and self._toolbox:
                player = Player(engine, data.tokenizer, data.processor, self._toolbox)
                return _Outcome(means, *play_all(player, self.prompts, self.sampling, self.metrics))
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
        write_predictions(self.request.predictions, lines)

    def run(self) -> dict[str, Any]:
        outcomes: list[_Outcome] = []
        try:
            while self.models:  # one at a time, since a model holds its weights once they are loaded
                with notices_about(["Tuned", "Before tuning"][len(outcomes)] if self.request.against_base else ""):
                    outcomes.append(self._evaluate(self.models.pop(0), is_the_result=not outcomes))
                gc.collect()
                if not self._toolbox:  # an agent's episodes were scored as they ended
                    outcomes[-1].scores = self.metrics.scores(self.prompts, outcomes[-1].answers)
                if self._reward_method:
                    outcomes[-1].scores |= self._reward_method.total_scores(outcomes[-1].scores)
        finally:  # the answers are kept even if a metric fails
            self._exits.close()
            if self.result:
                self.result.close()
            if outcomes and self.request.predictions:
                self._write_predictions(*outcomes)
        for name in (name for name, scores in outcomes[0].scores.items() if not scores):
            notice(f"{name} has no score, since it returned None for every answer.")
        figures = outcomes[0].figures() | {"examples": len(self.rows.corpus.sample_sizes)}
        return figures | ({"base": outcomes[1].figures()} if self.request.against_base else {})
