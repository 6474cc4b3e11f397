"""A run's bookkeeping. The recipe owns the loop and calls this; nothing here calls the recipe."""

import contextlib
import sys
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from memtune.api.data import Data
from memtune.checkpoint.code import read_recipe
from memtune.checkpoint.kept import check_kept, read_kept
from memtune.checkpoint.progress import Progress
from memtune.config import Config
from memtune.config.functions import forget_code
from memtune.data import summary
from memtune.data.loader import Step
from memtune.engine.engine import Engine, StepResult
from memtune.errors import NonFiniteError, UserError, forget_notices, notice
from memtune.loading.model import ModelSpec
from memtune.losses.loss import LossFunction
from memtune.methods.annotator import BatchAnnotator
from memtune.methods.registry import method_of
from memtune.optim.schedule import own_schedule
from memtune.reporting.log import as_figure
from memtune.reporting.loggers import check_loggers
from memtune.run import endings, folder, preflight
from memtune.run.checkpoints import Checkpoints
from memtune.run.clock import StepClock
from memtune.run.preparing import PreparedRun
from memtune.run.records import Records
from memtune.run.resolving import fill_in, keep_earlier_choices
from memtune.run.result import export_result
from memtune.run.signals import StopRequests
from memtune.run.start import check_folder, find_start
from memtune.run.step_log import StepLog
from memtune.run.validation import Validation, out_of_patience
from memtune.runtime import ranks
from memtune.runtime.allocator import configure_allocators
from memtune.runtime.device import claim_device
from memtune.runtime.files import writing
from memtune.runtime.memory import reset_peak_memory
from memtune.scoring.scoring import MetricFailed

Kept = TypeVar("Kept")


class Run:
    """The run in `config.output_dir`, as a context manager. With `distributed`, it joins torchrun's other ranks.

    `method` is the name of the config's section that the recipe reads. Another method's section is refused.
    After `load`, `run.config` also has the savers that a memory budget chose.
    """

    def __init__(self, config: Config, *, distributed: bool = False, method: str | None = None) -> None:
        configure_allocators()
        forget_notices()
        self.config = config
        self._device = claim_device(config.device)
        reset_peak_memory(self._device)
        if distributed and not ranks.is_distributed():
            ranks.join(self._device)
        elif not distributed and ranks.launched_processes() > 1:
            raise UserError("This recipe trains on one device. For several, use a distributed recipe.")
        fill_in(config, method)
        check_loggers(config)
        own_schedule(config)  # so that a mistake in it shows before the weights load
        self._recipe = read_recipe(sys._getframe(1))
        self._output, self._overwrites = Path(config.output_dir), config.overwrite
        check_folder(config)
        with contextlib.ExitStack() as exits:
            ranks.barrier()  # every rank has seen the folder as it was
            with ranks.failing_together():
                if ranks.rank() == 0:
                    exits.enter_context(folder.claim(self._output))
            self._start = find_start(config)
            keep_earlier_choices(config, self._start)
            saved = self._start.checkpoint
            self._saved_states = read_kept(saved.folder / f"rank-{ranks.rank() % saved.ranks}") if saved else {}
            self._exits = exits.pop_all()
        self._prepared: PreparedRun | None = None
        self._stops: StopRequests | None = None  # from the end of `load` on
        self._progress, self._kept = Progress(), dict[str, Any]()
        self._interrupted = self._clock_has_run_out = self._said_due = False
        self._is_validating = self._has_finished = False

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            try:
                saved = self._save_unsaved_steps(error)
            finally:
                self._exits.__exit__(kind, error, traceback)
            if error:
                endings.explain(error, saved, self._prepared, self._engine.config if self._stops else self.config)
            elif self._stops:
                self._stops.pass_on()
        finally:
            forget_notices()
            forget_code()

    def _save_unsaved_steps(self, error: BaseException | None) -> endings.Saved:
        if not (error and self._stops) or self._stops.is_urgent or self._has_finished:
            return endings.Saved()
        return endings.rescue(error, self._engine, self._checkpoints, self._progress, self._catch_up_with_engine)

    def _catch_up_with_engine(self) -> bool | None:
        """Count a step that the recipe has taken and not logged. See `endings.rescue` for the result."""
        progress, unlogged = self._progress, self._engine.steps_taken - self._logged_updates
        if unlogged == self._updates_in_a_step and self._engine.last_result:
            step = self._data.step_after(progress.step, progress.rows_done)
            self._count(step)
            self._step_log.write(step, self._engine.last_result, self._clock.stop(), {})
        elif unlogged:
            return None
        progress.validation_failed = self._is_validating and progress.unscored is None
        return progress.step == len(self._data) or out_of_patience(self.config, progress)

    def load(
        self, model: ModelSpec, data: Data, loss: LossFunction | None = None, targets: BatchAnnotator | None = None
    ) -> Engine:
        """Check that the run fits, load the weights, and put the engine and the data where a resumed run left off.

        The check counts the workspace of `loss`, and `validate` takes it. It defaults to the built-in loss for the
        config's method. `targets` is a method's `Reference`, `Teacher` or `Rollouts`, which is made ready too.
        """
        self._prepared = prepared = PreparedRun(self.config, self._device, model, data, loss, self._start, self._recipe)
        self.config, self._data, self._progress = prepared.config, data, prepared.progress
        config, progress, enter = self.config, self._progress, self._exits.enter_context
        annotator = enter(contextlib.closing(targets or BatchAnnotator()))
        self._validation = validation = Validation(config, data, progress, loss, annotator)
        self._engine = engine = annotator.load(prepared.job(self._exits))
        replaces_a_run = self._start.replaces_a_run
        self._records = records = enter(Records(prepared, self._recipe, annotator, validation, replaces_a_run))
        if not replaces_a_run:
            records.open()
        if config.validation and config.validation.at_start and not progress.step:
            records.write({"step": 0, **validation.at_start(engine)})
        if progress.unscored is not None or progress.validation_failed:
            records.add_to_last_step(validation.repeat(engine, self._recipe.is_built_in))
        self._checkpoints = Checkpoints(
            prepared.saved_config, engine, data, progress, records, prepared.save_plan, self._kept
        )
        self._logged_updates, self._updates_in_a_step = engine.steps_taken, method_of(config).updates_per_step
        self._step_log = enter(contextlib.closing(StepLog(records, progress, len(data), self._device)))
        self._clock = StepClock(config, progress.step + 1)
        self._exits.callback(lambda: self._clock.discard_profile())  # each step has a new clock
        self._stops = enter(contextlib.closing(StopRequests()))
        return self._engine

    def keep(self, name: str, thing: Kept) -> Kept:
        """Save `thing.state_dict()` with each checkpoint. If the run resumes, this gives it back now. Returns `thing`.

        Each rank keeps its own. On more ranks than before, the further ones get copies of the others'.
        """
        if not all(callable(getattr(thing, method, None)) for method in ("state_dict", "load_state_dict")):
            raise UserError(f"run.keep needs an object with state_dict and load_state_dict, and '{name}' lacks one.")
        if name in self._kept:
            raise UserError(f"run.keep has been given the name '{name}' twice. Give each thing its own.")
        kept: Any = thing
        check_kept(name, kept)
        if checkpoint := self._start.checkpoint:
            if name in self._saved_states:
                kept.load_state_dict(self._saved_states.pop(name))
            else:
                notice(f"{checkpoint.folder} has no state for '{name}', so that starts afresh.")
        self._kept[name] = thing
        return thing

    def validate(self, step: Step) -> dict[str, float]:
        """If validation is due: the held-out means of the loss and its metrics, named for `log`."""
        return self._validation.loss_figures(self._engine) if self.validation_due(step) else {}

    def validation_due(self, step: Step) -> bool:
        self._stop_clock()
        self._is_validating = self._validation.is_due(step)
        return self._is_validating

    def _stop_clock(self) -> float:
        """Returns the step's seconds. Stopping the clock may write a trace, so the folder must be this run's by then."""
        if self._engine.steps_taken:
            self._records.open()
        return self._clock.stop()

    def _count(self, step: Step) -> None:
        self._records.open()
        self._progress.step, self._progress.rows_done = step.number, step.rows_done
        self._updates_in_a_step = self._engine.steps_taken - self._logged_updates or self._updates_in_a_step
        self._logged_updates, self._said_due = self._engine.steps_taken, False

    def log(self, step: Step, result: StepResult, **extra: Any) -> None:
        """Record a finished step, and score the held-out rows if that is due.

        `extra` figures go to metrics.jsonl too. `val_loss` decides the best step, unless a metric does.
        """
        extra = {name: as_figure(name, value) for name, value in extra.items()}
        seconds, progress = self._stop_clock(), self._progress
        self._count(step)
        validation = {
            name: value for name, value in extra.items() if name.startswith("val_") and isinstance(value, int | float)
        }
        try:
            if self.validation_due(step):
                validation |= self._validation.score(self._engine, step.number, validation)
        except Exception as error:
            if isinstance(error, NonFiniteError):  # a resume must not take these figures up again
                extra = {name: value for name, value in extra.items() if name not in validation}
                validation = {}
            progress.unscored = validation
            if isinstance(error, MetricFailed | NonFiniteError) or ranks.world_size() == 1:  # no rank waits here alone
                self._step_log.write(step, result, seconds, extra)
            raise
        if self._is_validating and not validation and self._validation.method.has_validation_loss:
            notice("Validation is due, and the recipe logged no val_loss. Pass **run.validate(step) to run.log.")
        self._is_validating = False
        self._validation.record(validation)
        self._step_log.write(step, result, seconds, extra | validation)
        if step.number == 1:  # a state that began empty now shows what it holds
            for name, thing in self._kept.items():
                check_kept(name, thing)
        assert self._stops is not None
        self._interrupted = self._stops.on_any_rank() and step.number < len(self._data)
        self._clock_has_run_out = bool(ranks.all_max(self._checkpoints.clock_has_run_out()))
        self._clock = StepClock(self.config, step.number + 1)

    def _regular_checkpoint_due(self) -> bool:
        step, every, validation = self._progress.step, self.config.save_every_n_steps, self.config.validation
        if every and (step % every == 0 or step == len(self._data) or out_of_patience(self.config, self._progress)):
            return True
        return bool(validation and validation.keep_best and self._progress.best_step == step)

    def _clock_checkpoint_due(self) -> bool:
        """A new best step is saved in the same way, if that costs little. `finish` decides about the last step."""
        is_best = self._progress.best_step == self._progress.step and self._checkpoints.keeps_best
        return (self._clock_has_run_out or is_best) and self._progress.step < len(self._data)

    def checkpoint_due(self) -> bool:
        self._said_due = self._regular_checkpoint_due() or self._interrupted or self._clock_checkpoint_due()
        return self._said_due

    def save_checkpoint(self) -> None:
        self._records.open()
        with self._clock.paused():
            if self._regular_checkpoint_due() or not self._said_due:  # the recipe has its own reason
                self._checkpoints.save_as_asked()
            elif self._interrupted:
                self._checkpoints.save_before_ending(is_last_step=False)
            else:
                self._checkpoints.save_by_clock()
        self._clock_has_run_out = self._said_due = False

    def should_stop(self) -> bool:
        """Whether a signal has asked the run to stop, or validation has run out of patience."""
        return self._interrupted or out_of_patience(self.config, self._progress)

    def finish(self) -> None:
        """Export the model or adapter, and print the summary."""
        self._clock.discard_profile()
        self._step_log.close()
        self._records.open()
        self._engine.check_last_step()
        if self._interrupted:
            if self._checkpoints.saved_step < self._progress.step:  # the recipe may not save by itself
                self._checkpoints.save_before_ending(is_last_step=False)
            result = endings.how_to_continue(self._checkpoints.saved_step, self.config, self._overwrites)
        else:
            result = self._write_result()
        exports_best = bool(self.config.validation and self.config.validation.keep_best) and not self._interrupted
        stopped_early = self.should_stop() and not self._interrupted
        self._step_log.print_summary(stopped_early, exports_best, [*summary.losses(self._data), result])

    def _write_result(self) -> str:
        exports, result = preflight.will_export(self.config), "No model was written (export=true writes one)."
        self._checkpoints.save_last_step()
        if exports:
            target = export_result(self._engine, self._data, self._progress)
            result = f"{'Adapter' if self.config.lora else 'Model'}: {target}"
        with writing(self._output):
            if ranks.rank() == 0:
                folder.record_finish(self.config, self._progress, exports)
        self._has_finished = True
        if exports:
            self._checkpoints.remove_what_the_export_replaces()
        return result
