"""A run's bookkeeping. The recipe owns the loop and calls this; nothing here calls the recipe."""

import contextlib
import functools
from pathlib import Path
from types import TracebackType
from typing import Any

from memtune.checkpoint.resume import ignored_images
from memtune.checkpoint.runs import list_checkpoints
from memtune.checkpoint.save import save_checkpoint
from memtune.checkpoint.saved import Progress
from memtune.config import Config
from memtune.config.methods import settle_method
from memtune.config.paths import anchor_paths
from memtune.data import summary
from memtune.data.loader import Data, Step
from memtune.data.tokenizer_files import tokenizer_files
from memtune.engine.engine import Engine, StepResult
from memtune.engine.step import NonFiniteError
from memtune.errors import RunFailed, UserError, forget_notices
from memtune.evaluation.metrics import MetricFailed
from memtune.loading.model import Model
from memtune.losses.built_in import loss_for
from memtune.losses.loss import LossFunction
from memtune.methods.targets import Targets
from memtune.metrics.log import MetricsLog, as_figure, summarize, training_steps
from memtune.metrics.loggers import check_loggers
from memtune.plan import text
from memtune.run import folder, preflight
from memtune.run.clock import StepClock
from memtune.run.result import export_result
from memtune.run.setup import Setup, out_of_patience
from memtune.run.signals import StopRequests
from memtune.run.validation import Scorer, best_figure, note_validation, show_validation
from memtune.runtime import ranks
from memtune.runtime.allocator import configure_allocators
from memtune.runtime.device import claim_device
from memtune.runtime.memory import is_out_of_memory, peak_memory, reset_peak_memory
from memtune.runtime.progress import progress_bar


class Run:
    """The run in `config.output_dir`, as a context manager. With `distributed`, it joins torchrun's other ranks.

    `method` is the name of the config's section that the recipe reads. Another method's section is refused.
    After `load`, `run.config` also has the savers that a memory budget chose.
    """

    def __init__(self, config: Config, *, distributed: bool = False, method: str | None = None) -> None:
        configure_allocators()
        forget_notices()
        self.config, self._exits = config, contextlib.ExitStack()
        self._device = claim_device(config.device)
        reset_peak_memory(self._device)
        if distributed and not ranks.is_distributed():
            ranks.join(self._device)
        elif not distributed and ranks.launched_processes() > 1:
            raise UserError("This recipe trains on one device. For several, use a distributed recipe.")
        if not config.output_dir:
            raise UserError(
                "output_dir is not set. Make the config with load_config, which checks it and names a folder."
            )
        settle_method(config, method)
        anchor_paths(config)
        check_loggers(config)
        self._checkpoint = folder.find_start(config)
        if self._checkpoint and config.model.source == self._checkpoint.config.model.source:
            config.model.revision = config.model.revision or self._checkpoint.config.model.revision
        if self._checkpoint and config.model.vision is None and ignored_images(self._checkpoint, config):
            config.model.vision = False
        self._replaces_a_run = config.overwrite and not self._checkpoint
        self._is_first_rank = ranks.rank() == 0
        ranks.barrier()  # every rank has seen the folder as it was
        if self._is_first_rank:
            self._exits.enter_context(folder.claim(config))
        ranks.barrier()
        self._setup: Setup | None = None
        self._interrupted, self._saved_step, self._progress = False, 0, Progress()

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if isinstance(error, MetricFailed) and self._progress.step > self._saved_step:
                self.save_checkpoint()
        finally:
            self._exits.__exit__(kind, error, traceback)
        try:
            self._explain(error)
        finally:
            forget_notices()

    def _explain(self, error: BaseException | None) -> None:
        if isinstance(error, MetricFailed) and self._saved_step:
            raise RunFailed(
                f"{error} Step {self._saved_step} is saved. Fix that, and add resume_from_checkpoint=true."
            ) from error
        if isinstance(error, NonFiniteError):
            saved = list(list_checkpoints(Path(self.config.output_dir)).values())
            last = f"The last good checkpoint is {saved[-1]}." if saved else "There is no checkpoint."
            raise RunFailed(
                f"{error} That step changed no weight. {last} Try a lower optimizer.lr, or clip_grad_norm=1."
            )
        if error is not None and self._setup and is_out_of_memory(error):
            planner, tokens = self._setup.planner, self._data.max_tokens
            breakdown = text.breakdown(planner, planner.estimate(self.config, tokens))
            lines = [
                *breakdown,
                *text.offers(planner, self.config, tokens),
                "memory_budget=auto chooses savers that fit.",
            ]
            raise RunFailed("\n".join(["Out of memory.", *lines])) from error

    def load(
        self, model: Model, data: Data, loss: LossFunction | None = None, targets: Targets | None = None
    ) -> Engine:
        """Check that the run fits, load the weights, and put the engine and the data where a resumed run left off.

        The check counts the workspace of `loss`, and `validate` takes it. It defaults to the built-in loss for the
        config's method. `targets` is a method's `Reference`, `Teacher` or `Rollouts`, which is made ready too.
        """
        self._setup = setup = Setup(self.config, self._device, model, data, loss, self._checkpoint)
        self.config, self._data, self._progress = setup.config, data, setup.progress
        self._saved_step = steps_done = self._progress.step
        self._scorer, self._loss = Scorer(self.config, data), loss or loss_for(self.config)
        self._targets = self._exits.enter_context(contextlib.closing(targets or Targets()))
        self._targets.before_loading(setup.job())
        self._engine = self._exits.enter_context(contextlib.closing(setup.load_engine()))
        ranks.barrier()
        if self._is_first_rank:
            if self._replaces_a_run:  # it is kept until this one has taken a step
                folder.set_run_aside(Path(self.config.output_dir))
                self._exits.callback(folder.put_run_back, Path(self.config.output_dir))
            metrics = MetricsLog(self.config, steps_done, started=folder.record(self.config))
            self._metrics = self._exits.enter_context(metrics)
        self._targets.after_loading(self._engine)
        if self.config.validation and self.config.validation.at_start and not steps_done:
            self._validate_at_start()
        if self._progress.unscored is not None:
            self._finish_validation(self._progress.unscored)
        self._stops = self._exits.enter_context(contextlib.closing(StopRequests()))
        self._bar = self._exits.enter_context(progress_bar(total=len(data), initial=steps_done, unit="step"))
        self._clock = StepClock(self.config, steps_done + 1)
        self._exits.callback(lambda: self._clock.discard_profile())  # each step has a new clock
        return self._engine

    def _held_out_figures(self) -> dict[str, float]:
        if self.config.grpo:  # its loss says little, and its rewards are scored as metrics are
            return {}
        figures = self._engine.measure(map(self._targets, self._data.validation()), self._loss)
        return {f"val_{name}": value for name, value in figures.items()}

    def validate(self, step: Step) -> dict[str, float]:
        """If validation is due: the held-out means of the loss and its metrics, named for `log`."""
        return self._held_out_figures() if self.validation_due(step) else {}

    def _validate_at_start(self) -> None:
        """Step 0 is never the best, since there is nothing of it to keep."""
        figures = self._held_out_figures()
        figures |= self._scorer.score(self._engine, 0, figures)
        show_validation(self._progress, figures)
        if self._is_first_rank:
            self._metrics.write({"step": 0, **figures})

    def _finish_validation(self, figures: dict[str, float]) -> None:
        """The run was saved when a metric failed at this step."""
        scores = self._scorer.score(self._engine, self._progress.step, figures)
        self._progress.unscored = None
        note_validation(self._progress, figures | scores)
        show_validation(self._progress, figures | scores)
        if self._is_first_rank:
            self._metrics.add_to_last_line(scores)

    def validation_due(self, step: Step) -> bool:
        self._clock.stop()
        if (held := self.config.validation) is None:
            return False
        if step.number == len(self._data):
            return True
        return step.number % held.every_n_steps == 0 if held.every_n_steps else step.ends_epoch

    def log(self, step: Step, result: StepResult, **extra: Any) -> None:
        """Record a finished step, and score the held-out rows if that is due.

        `extra` figures go to metrics.jsonl too. `val_loss` decides the best step, unless a metric does.
        """
        extra = {name: as_figure(name, value) for name, value in extra.items()}
        seconds, progress = self._clock.stop(), self._progress
        progress.step, progress.rows_done = step.number, step.rows_done
        validation = {
            name: value for name, value in extra.items() if name.startswith("val_") and isinstance(value, int | float)
        }
        try:
            if self.validation_due(step):
                validation |= self._scorer.score(self._engine, step.number, validation)
        except MetricFailed:
            progress.unscored = validation
            self._write_line(step, result, seconds, extra)
            raise
        note_validation(progress, validation)
        show_validation(progress, validation)
        self._write_line(step, result, seconds, extra | validation)
        self._interrupted = self._stops.on_any_rank() and step.number < len(self._data)
        self._clock = StepClock(self.config, step.number + 1)

    def _write_line(self, step: Step, result: StepResult, seconds: float, extra: dict[str, Any]) -> None:
        line: dict[str, Any] = {"step": step.number, "loss": result.loss, "lr": result.lr, "tokens": result.tokens}
        line["tokens_per_second"] = result.tokens / seconds
        line |= {name: ranks.all_max(size) for name, size in peak_memory(self._device).items()}
        metrics = getattr(result, "metrics", {})  # a recipe may have made the result itself
        if taken := sorted(metrics.keys() & {*line, "grad_norm", "val_loss"}):
            raise UserError(f"The loss has a metric named '{taken[0]}', and so has the run. Give it another name.")
        figures = {"grad_norm": result.grad_norm, **metrics, **extra}
        line |= {name: value for name, value in figures.items() if value is not None}
        if self._is_first_rank:
            self._metrics.write(line)
            self._let_go_of_old_run()
        self._bar.set_postfix_str(f"loss {result.loss:.3f}, {line['tokens_per_second']:,.0f} tokens/s", refresh=False)
        self._bar.update()

    def _let_go_of_old_run(self) -> None:
        if self._replaces_a_run and self._is_first_rank:
            folder.discard_old_run(Path(self.config.output_dir))
            self._replaces_a_run = False

    def checkpoint_due(self) -> bool:
        step, every, held = self._progress.step, self.config.save_every_n_steps, self.config.validation
        if every and (step % every == 0 or step == len(self._data) or self.should_stop()):
            return True
        return self._interrupted or bool(held and held.keep_best and self._progress.best_step == step)

    def save_checkpoint(self) -> None:
        self._let_go_of_old_run()
        with self._clock.paused():
            save_checkpoint(self._engine, self.config, self._progress, self._tokenizer_files)
        self._saved_step = self._progress.step

    @functools.cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        if self._data.tokenizer is None or not self._is_first_rank:
            return {}
        return tokenizer_files(
            self._data.tokenizer, self._engine.model.base.folder, self.config.model.trust_remote_code
        )

    def should_stop(self) -> bool:
        """Whether a signal asked for it, or validation has run out of patience."""
        return self._interrupted or out_of_patience(self.config, self._progress)

    def finish(self) -> None:
        """Export the model or adapter, and print the summary."""
        self._clock.discard_profile()
        self._bar.close()
        self._let_go_of_old_run()
        progress = self._progress
        if self._interrupted:
            saved = f"saved step {self._saved_step}" if self._saved_step else "saved nothing"
            result = f"Stopped, and {saved}. To continue, run the same command with resume_from_checkpoint=true."
        elif preflight.will_export(self.config):
            result = (
                f"{'Adapter' if self.config.lora else 'Model'}: {export_result(self._engine, self._data, progress)}"
            )
        else:
            result = "No model was written (export=true writes one)."
        if self._is_first_rank and (lines := training_steps(self._metrics.lines)):
            print(summarize(lines, peak_memory(self._device)["peak_memory_bytes"]))
            if progress.best_step:
                early = " Stopped early." if self.should_stop() and not self._interrupted else ""
                print(
                    f"Best validation {progress.best_by}: {best_figure(progress)}, at step {progress.best_step}.{early}"
                )
            print(*summary.losses(self._data), result, sep="\n")
