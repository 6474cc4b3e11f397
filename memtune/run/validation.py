"""What a run does with its held-out rows: their loss, scores and sample answers, and choosing the best step."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from memtune.agents.player import Player
from memtune.agents.toolbox import Toolbox
from memtune.api.data import Data
from memtune.checkpoint.progress import Progress
from memtune.config import Config
from memtune.config.functions import code_of_the_run
from memtune.data.chat.replies import conversation_of
from memtune.data.loader import Step
from memtune.data.tokens.prompts import Prompt, answer_limit
from memtune.engine.engine import Engine
from memtune.errors import NonFiniteError
from memtune.generation.sampling import Sampling
from memtune.inference.answering import answer_all
from memtune.inference.playing import play_all
from memtune.losses.loss import LossFunction
from memtune.methods.annotator import BatchAnnotator
from memtune.methods.registry import method_of
from memtune.runtime import ranks
from memtune.runtime.progress import show
from memtune.scoring.metrics import Metrics, on_all_ranks
from memtune.scoring.scoring import MetricFailed, Scores


def validation_metrics(config: Config) -> tuple[Metrics, Toolbox | None]:
    """What a run scores its held-out rows with, which includes its method's rewards, and the tools that it answers them with."""
    references, method, code = (
        config.validation.metrics if config.validation else [],
        method_of(config),
        code_of_the_run(),
    )
    others = [reference for reference in references if reference not in method.rewards]
    metrics, toolbox = Metrics(others, "validation.metrics", code=code, limits=method.call_limits()), None
    if config.validation:
        method.add_rewards(metrics, toolbox := method.toolbox(code))
    return metrics, toolbox


def out_of_patience(config: Config, progress: Progress) -> bool:
    patience = config.validation.patience if config.validation else None
    return patience is not None and progress.validations_since_best >= patience


class Validation:
    """A run's validation. The constructor reads the rows and tries the metrics, so that a mistake shows before weights load.

    All ranks call its methods together. The names of its figures start with `val_`.
    """

    def __init__(
        self, config: Config, data: Data, progress: Progress, loss: LossFunction | None, annotator: BatchAnnotator
    ) -> None:
        self.settings, self.method = config.validation, method_of(config)
        self.metrics, self.toolbox = validation_metrics(config)
        self.data, self.progress, self.annotator = data, progress, annotator
        self.metrics.steps = len(data)
        self.loss = loss or self.method.loss_and_annotator()[0]
        self._new_samples: list[dict[str, Any]] = []
        self.prompts: list[Prompt] = []
        settings, has_metrics = self.settings, bool(self.metrics.scorers)
        if not (settings and data.held_out and (has_metrics or settings.samples)):
            return
        prompts = data.prompts(data.held_out, self.metrics.asks_at_calls)
        prompts = itertools.islice(prompts, None if has_metrics else settings.samples)
        self.prompts = self.metrics.checked(prompts, bool(self.toolbox and self.toolbox.environment))
        self.sampling = Sampling(
            settings.max_new_tokens or self.method.shape.answer_tokens or answer_limit(self.prompts)
        )
        self.samples = settings.samples
        if self.prompts and not self.toolbox:
            on_all_ranks(lambda: None if ranks.rank() else self.metrics.try_out(self.prompts[0]))

    def is_due(self, step: Step) -> bool:
        if self.settings is None:
            return False
        every = self.settings.every_n_steps
        return (step.number % every == 0 if every else step.ends_epoch) or step.number == len(self.data)

    def loss_figures(self, engine: Engine) -> dict[str, float]:
        if not (self.settings and self.method.has_validation_loss):
            return {}
        figures = engine.measure(map(self.annotator.for_scoring, self.data.validation()), self.loss)
        return {f"val_{name}": value for name, value in figures.items()}

    def at_start(self, engine: Engine) -> dict[str, float]:
        """Validate before training, as step 0. That is never the best step, since there is nothing of it to keep."""
        figures = self.loss_figures(engine)
        figures |= self.score(engine, 0, figures)
        _show_figures(self.progress, figures)
        return figures

    def repeat(self, engine: Engine, recipe_is_built_in: bool) -> dict[str, float]:
        """Validate again after resuming from a step whose validation failed. A recipe's own figures cannot be computed again."""
        progress = self.progress
        figures = progress.unscored or {}
        if progress.validation_failed and recipe_is_built_in:
            figures = self.loss_figures(engine)
        figures |= self.score(engine, progress.step, figures)
        progress.unscored, progress.validation_failed = None, False
        self.record(figures)
        return figures

    def _check_finite(self, figures: dict[str, float]) -> None:
        """Weights that give no number on the held-out rows must not pass for a result, let alone the best."""
        for name in ("val_loss", f"val_{self.progress.best_by}"):
            if not math.isfinite(figures.get(name, 0)):
                raise NonFiniteError(
                    f"The validation {name.removeprefix('val_')} at step {self.progress.step} is {figures[name]}."
                )

    def record(self, figures: dict[str, float]) -> None:
        """Show the present step's figures, which may be a new best."""
        _note_best(self.progress, figures, self.settings.best_margin if self.settings else 0)
        _show_figures(self.progress, figures)

    def _answers_and_scores(self, engine: Engine) -> tuple[Sequence[str], Scores]:
        """Each answer is scored by one rank alone: a metric may be random, and ranks must agree on the best step."""
        if self.toolbox:
            player = Player(engine, self.data.tokenizer, self.data.processor, self.toolbox)
            return play_all(player, self.prompts, self.sampling, self.metrics)
        answers = answer_all(engine, self.data.tokenizer, self.prompts, self.sampling, "validation.max_new_tokens")
        scores, *_ = on_all_ranks(lambda: None if ranks.rank() else self.metrics.scores(self.prompts, answers))
        return answers, scores

    def score(self, engine: Engine, step: int, figures: dict[str, float]) -> dict[str, float]:
        """Each metric's mean over the model's answers.

        `figures` are the step's other validation figures. The names of a recipe's own are not known before now.
        """
        self._check_finite(figures)
        if not self.prompts:
            return {}
        for name, scorer in self.metrics.scorers.items():
            if f"val_{name}" in figures:
                raise MetricFailed(
                    f"{scorer.setting}: the recipe also logs 'val_{name}'. Give the metric another name."
                )
        self.metrics.step = step
        answers, scores = self._answers_and_scores(engine)
        samples = [
            {"step": step, "question": prompt.question, "reference": prompt.row.get("reference", ""), "answer": answer}
            | conversation_of(answer)
            for prompt, answer in zip(self.prompts[: self.samples], answers, strict=False)
        ]
        scores |= self.method.total_scores(scores)
        means = {name: statistics.fmean(values.values()) for name, values in scores.items() if values}
        if samples and ranks.rank() == 0:
            self._new_samples += samples
            for sample in samples:
                show(f"  {_brief(sample['question'])} -> {_brief(sample['answer'])}")
        return {f"val_{name}": mean for name, mean in means.items()}

    def take_samples(self) -> list[dict[str, Any]]:
        """Returns the sample answers that were collected since the last call."""
        samples, self._new_samples = self._new_samples, []
        return samples


def _brief(text: object) -> str:
    one_line = " ".join(str(text).split())
    return one_line if len(one_line) <= 56 else f"{one_line[:53]}..."


def _note_best(progress: Progress, figures: dict[str, float], margin: float) -> None:
    """Count the present step's validation, which may be a new best. Of two equal scores, the lower loss wins, and then the later."""
    loss, score = figures.get("val_loss"), None
    if progress.best_by != "loss":
        score = figures.get(f"val_{progress.best_by}")
    if (loss if progress.best_by == "loss" else score) is None:
        return

    def badness(score: float | None, loss: float | None) -> tuple[float, float]:
        return -(score or 0), math.inf if loss is None else loss

    lowest = progress.best_val_loss if progress.lowest_val_loss is None else progress.lowest_val_loss
    now, best = badness(score, loss), badness(progress.best_score, lowest)
    is_better = not progress.best_step or now < best
    progress.validations_since_best = 0 if is_better else progress.validations_since_best + 1
    progress.lowest_val_loss = loss if is_better else lowest
    if is_better or (now[0] == best[0] and now[1] <= best[1] + margin):
        progress.best_step, progress.best_val_loss, progress.best_score = progress.step, loss, score


def best_figure(progress: Progress) -> str:
    return f"{progress.best_val_loss if progress.best_by == 'loss' else progress.best_score:.4f}"


def _show_figures(progress: Progress, figures: dict[str, float]) -> None:
    parts = {name.removeprefix("val_"): f"{value:.4f}" for name, value in figures.items()}
    if progress.best_step not in (None, progress.step) and progress.best_by in parts:
        parts[progress.best_by] += f" (best: {best_figure(progress)})"
    if parts:
        show(f"Step {progress.step}: validation " + ", ".join(f"{name} {text}" for name, text in parts.items()))
