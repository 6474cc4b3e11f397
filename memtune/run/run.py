"""A run's bookkeeping. The recipe owns the loop and calls this; nothing here calls the recipe."""

import contextlib
import dataclasses
import statistics
import time
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from memtune.checkpoint import resume
from memtune.checkpoint.save import save_checkpoint
from memtune.checkpoint.saved import Progress, list_checkpoints
from memtune.config import Config
from memtune.config.sizes import format_size
from memtune.data import summary
from memtune.data.loader import Data, Step
from memtune.engine.engine import Engine, NonFiniteError, StepResult
from memtune.engine.model import Model
from memtune.errors import RunFailed, UserError, notice
from memtune.metrics.log import MetricsLog, check_loggers, warm_speed
from memtune.plan import text
from memtune.plan.estimate import Planner
from memtune.run import folder, preflight
from memtune.run.result import export_result
from memtune.run.signals import StopRequests
from memtune.runtime import ranks
from memtune.runtime.allocator import configure_allocators
from memtune.runtime.device import claim_device
from memtune.runtime.memory import is_out_of_memory, peak_memory
from memtune.runtime.progress import progress_bar


class Run:
    """The run in `config.output_dir`, as a context manager. With `distributed`, it joins torchrun's other ranks."""

    def __init__(self, config: Config, *, distributed: bool = False) -> None:
        configure_allocators()
        self.config, self._exits = config, contextlib.ExitStack()
        self._device = claim_device(config.device)
        if distributed and not ranks.joined():
            ranks.join(self._device)
        elif not distributed and ranks.launched() > 1:
            raise UserError("This recipe trains on one device. For several, use a distributed recipe.")
        folder.anchor_paths(config)
        check_loggers(config)
        self._checkpoint = folder.find_start(config)
        self._leader = ranks.rank() == 0
        ranks.barrier()  # every rank has seen the folder as it was
        if self._leader:
            self._exits.enter_context(folder.claim(config))
        ranks.barrier()
        self._progress = self._checkpoint.progress if self._checkpoint else Progress()
        self._planner: Planner | None = None
        self._interrupted = False
        self._saved_step = self._progress.step

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._exits.close()
        if isinstance(error, NonFiniteError):
            saved = list(list_checkpoints(Path(self.config.output_dir)).values())
            last = f"The last good checkpoint is {saved[-1]}." if saved else "There is no checkpoint."
            raise RunFailed(
                f"{error} That step changed no weight. {last} Try a lower optimizer.lr, or clip_grad_norm=1."
            )
        if error is not None and self._planner and is_out_of_memory(error):
            estimate = self._planner.estimate(self.config, self._data.most_tokens)
            lines = [
                *text.breakdown(self._planner, estimate),
                *text.offers(self._planner, self.config, self._data.most_tokens),
            ]
            raise RunFailed(
                "\n".join(["Out of memory.", *lines, "memory_budget=auto chooses savers that fit."])
            ) from error

    def load(self, model: Model, data: Data) -> Engine:
        """Check that the run fits, load the weights, and put the engine and the data where a resumed run left off."""
        config, checkpoint = self.config, self._checkpoint
        self._data, self._planner = data, Planner(model, self._device, ranks.count(), ranks.joined())
        if checkpoint:
            resume.check_settings(checkpoint, config, ranks.count())
            resume.check_data(checkpoint, config, data.fingerprint)
            if resume.validation_changed(checkpoint, config):
                notice("The validation data changed, so the search for its best loss starts again.")
                self._progress = dataclasses.replace(
                    self._progress, best_step=None, best_val_loss=None, validations_since_best=0
                )
            model.trained = checkpoint
            data.steps_done, data.rows_done = checkpoint.progress.step, checkpoint.progress.rows_done
            data.ended = self.should_stop()
            notice(f"Resuming from {checkpoint.folder}.")
        for line in summary.describe(data):
            notice(line)
        preflight.apply_budget(self._planner, config)
        estimate = self._planner.estimate(config, data.most_tokens)
        preflight.check_memory(self._planner, config, estimate, data.most_tokens)
        preflight.offer_spare_memory(self._planner, config, estimate, data.most_tokens)
        preflight.check_disk(self._planner, config, estimate)
        preflight.check_end_token(model, data)
        if config.profile_step and not data.steps_done < config.profile_step <= len(data):
            notice(f"profile_step={config.profile_step} does nothing: the run does not take that step.")
        self._engine = self._exits.enter_context(contextlib.closing(Engine(model, config)))
        self._engine.most_tokens = data.most_tokens
        if checkpoint:
            resume.restore_optimizer(self._engine, checkpoint)
        progress = self._progress
        progress.data, progress.vocabulary, progress.end_token = data.fingerprint, data.vocabulary, data.end_token
        if self._leader:
            metrics = MetricsLog(config, progress.step, started=folder.record(config))
            self._metrics = self._exits.enter_context(contextlib.closing(metrics))
        self._stops = self._exits.enter_context(contextlib.closing(StopRequests()))
        self._bar = self._exits.enter_context(progress_bar(total=len(data), initial=progress.step, unit="step"))
        self._begin_step()
        return self._engine

    def _begin_step(self) -> None:
        self._profiler = torch.profiler.profile() if self._progress.step + 1 == self.config.profile_step else None
        if self._profiler:
            self._profiler.start()
        self._started, self._seconds = time.perf_counter(), 0.0

    def _end_step(self) -> None:
        """Stop the clock, the first time it is called in a step: validation and saving are not training time."""
        if not self._seconds:
            self._seconds = time.perf_counter() - self._started
            if self._profiler:
                self._profiler.stop()
                name = f"trace-step-{self.config.profile_step}-rank-{ranks.rank()}.json"
                self._profiler.export_chrome_trace(str(Path(self.config.output_dir) / name))

    def validation_due(self, step: Step) -> bool:
        self._end_step()
        if (held := self.config.validation) is None:
            return False
        return step.number == len(self._data) or (
            step.number % held.every_n_steps == 0 if held.every_n_steps else step.ends_epoch
        )

    def log(self, step: Step, result: StepResult, **extra: float | None) -> None:
        """Record a finished step. `extra` figures go to metrics.jsonl too; `val_loss` also decides the best step."""
        self._end_step()
        progress, val_loss = self._progress, extra.get("val_loss")
        progress.step, progress.rows_done = step.number, step.rows_done
        if val_loss is not None:
            progress.validations_since_best += 1
            if progress.best_val_loss is None or val_loss < progress.best_val_loss:
                progress.best_step, progress.best_val_loss, progress.validations_since_best = step.number, val_loss, 0
        line: dict[str, Any] = {"step": step.number, "loss": result.loss, "lr": result.lr, "tokens": result.tokens}
        line["tokens_per_second"] = result.tokens / self._seconds
        line |= {name: ranks.largest(size) for name, size in peak_memory(self._device).items()}
        line |= {name: value for name, value in {"grad_norm": result.grad_norm, **extra}.items() if value is not None}
        if self._leader:
            self._metrics.write(line)
        self._bar.set_postfix_str(f"loss {result.loss:.3f}, {line['tokens_per_second']:,.0f} tokens/s", refresh=False)
        self._bar.update()
        self._interrupted = self._stops.on_any_rank() and step.number < len(self._data)
        self._begin_step()

    def checkpoint_due(self) -> bool:
        step, every, held = self._progress.step, self.config.save_every_n_steps, self.config.validation
        regular = bool(every) and (step % (every or 1) == 0 or step == len(self._data) or self.should_stop())
        return regular or self._interrupted or bool(held and held.keep_best and self._progress.best_step == step)

    def save_checkpoint(self) -> None:
        started = time.perf_counter()
        save_checkpoint(self._engine, self._progress, self._data.tokenizer)
        self._saved_step = self._progress.step
        self._started += time.perf_counter() - started

    def should_stop(self) -> bool:
        """Whether a signal asked for it, or validation has run out of patience."""
        held = self.config.validation
        return self._interrupted or bool(
            held and held.patience and self._progress.validations_since_best >= held.patience
        )

    def finish(self) -> None:
        """Export the model or adapter, and print the summary."""
        self._bar.close()
        progress = self._progress
        if self._interrupted:
            saved = f"saved step {self._saved_step}" if self._saved_step else "saved nothing"
            result = f"Stopped, and {saved}. To continue, run the same command with resume_from_checkpoint=true."
        elif preflight.will_export(self.config):
            result = f"{'Adapter' if self._engine.model.lora else 'Model'}: {export_result(self._engine, self._data, progress)}"
        else:
            result = "No model was written (export=true writes one)."
        if self._leader and (lines := self._metrics.lines):
            speed, span = (
                warm_speed(lines),
                max(1, len(lines) // 5),
            )  # one step's loss says more of its rows than of the run
            first, last = (statistics.fmean(line["loss"] for line in some) for some in (lines[:span], lines[-span:]))
            peak = format_size(peak_memory(self._device)["peak_memory_bytes"])
            print(
                f"{progress.step} step{'s' * (progress.step > 1)}. "
                f"Loss {first:.3f} -> {last:.3f}{f' (means of {span} steps)' * (span > 1)}, "
                f"{speed:,.0f} tokens/s, peak memory {peak}."
            )
            if progress.best_step:
                early = " Stopped early." if self.should_stop() and not self._interrupted else ""
                print(f"Best validation loss: {progress.best_val_loss:.4f}, at step {progress.best_step}.{early}")
            print(*summary.losses(self._data), result, sep="\n")
