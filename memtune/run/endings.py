"""A run that ends early: saving what can be saved, and saying truly what that is."""

import dataclasses
import gc
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from memtune.checkpoint.progress import Progress
from memtune.checkpoint.runs import list_checkpoints
from memtune.config import Config
from memtune.engine.engine import Engine
from memtune.errors import NonFiniteError, RunFailed, first_line, notice, sentence
from memtune.losses.loss import is_planned
from memtune.plan import search, text
from memtune.run import out_of_memory
from memtune.run.checkpoints import Checkpoints
from memtune.run.preparing import PreparedRun
from memtune.runtime import ranks
from memtune.runtime.memory import is_out_of_memory, release_cached
from memtune.scoring.scoring import MetricFailed

_SECONDS_FOR_OTHER_RANKS = 10
_LEANER = 0.85  # a restart's predicted peak, as a share of the one that did not fit


class Saved(NamedTuple):
    """What is left of a run that an error has ended."""

    words: str = ""
    can_resume: bool = False


def _diverged(checkpoints: Checkpoints, step: int, output: Path) -> Saved:
    """Describe what is left after the weights have diverged. No change of settings could resume from such weights."""
    words, saved = "The weights have diverged, so they are not saved.", list_checkpoints(output)
    if checkpoints.saved_step != step or step not in saved:
        return _what_is_saved(checkpoints.saved_step, words, output)
    words = f"The weights have diverged, and {saved.pop(step)} has them."
    if not saved:
        return Saved(f"{words} There is no earlier checkpoint.")
    return Saved(f"{words} Move it away: the last good checkpoint is {saved[max(saved)]}.", can_resume=True)


def _what_is_saved(saved_step: int, why_not_latest: str, output: Path) -> Saved:
    checkpoint = output / "checkpoints" / f"step-{saved_step}"
    if not saved_step:
        return Saved(f"{why_not_latest} There is no checkpoint." if why_not_latest else "")
    if why_not_latest:
        return Saved(
            f"{why_not_latest} The last good checkpoint is {checkpoint}, and the steps after it are lost.", True
        )
    return Saved(f"Step {saved_step} is saved, so the last good checkpoint is {checkpoint}.", True)


def rescue(
    error: BaseException,
    engine: Engine,
    checkpoints: Checkpoints,
    progress: Progress,
    catch_up: Callable[[], bool | None],
) -> Saved:
    """Save the weights if they are those of a whole step.

    `catch_up` brings `progress` to the weights' step. It returns whether that is the last step, or None if the weights
    belong to no step.
    """
    output, is_non_finite, why_not = Path(engine.config.output_dir), isinstance(error, NonFiniteError), ""
    if engine.steps_taken == checkpoints.saved_updates and not (is_non_finite and progress.step):
        return _what_is_saved(checkpoints.saved_step, "", output)
    if not ranks.all_arrive(_SECONDS_FOR_OTHER_RANKS):
        return _what_is_saved(checkpoints.saved_step, "Not every rank could save its part of the weights.", output)
    try:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the step's activations
        engine.drop_unfinished_step()
        gc.collect()
        release_cached(engine.device)
        states = ranks.all_gather((engine.steps_taken, engine.has_whole_weights))
        is_whole = set(states) == {(engine.steps_taken, True)}
        if is_whole and is_non_finite and engine.has_diverged():
            return _diverged(checkpoints, progress.step, output)
        if engine.steps_taken == checkpoints.saved_updates:
            return _what_is_saved(checkpoints.saved_step, "", output)
        if not is_whole or (is_last_step := catch_up()) is None:
            why_not = "The weights were part of the way through a step, so they are not saved."
        else:  # weights that gave an infinite loss may be close to diverging, so the checkpoint before them stays
            checkpoints.save_before_ending(is_last_step, prunes=not is_non_finite)
    except Exception as failure:  # the first error is the one to report
        why_not = f"The latest weights could not be saved: {sentence(first_line(failure))}"
        if first_line(failure) == first_line(error):
            why_not = "The latest weights are not saved."
    return _what_is_saved(checkpoints.saved_step, why_not, output)


def _ask_for_restart(prepared: PreparedRun, running: Config, saved: Saved) -> bool:
    """Ask for a restart if savers can lower the peak by a useful amount. Returns whether they can."""
    planner, budget = prepared.planner, prepared.budget
    peak = int(_LEANER * planner.estimate(running).device.total)
    if not (budget and search.fits(planner, prepared.plan.asked, dataclasses.replace(budget, peak=peak))):
        return False
    out_of_memory.ask_for_restart(running, planner.device, peak, saved.can_resume)
    return True


def explain(error: BaseException, saved: Saved, prepared: PreparedRun | None, running: Config) -> None:
    """Raise the error again with what is saved and what to try, if it is one that memtune knows."""
    if prepared and is_out_of_memory(error):
        planner, tokens = prepared.planner, prepared.data.max_tokens
        lines = [f"Out of memory. {saved.words}".strip()]
        if not is_planned(planner.loss):
            lines.append(
                "The plan does not count what your own loss takes. LogitsLoss runs a function of the logits in chunks."
            )
        if _ask_for_restart(prepared, running, saved):
            lines.append("Started again, the run goes on with more savers.")
        else:
            lines += [
                *text.breakdown(planner, planner.estimate(running, tokens)),
                *text.offers(planner, running, tokens),
            ]
            lines += [] if running.memory_budget else ["memory_budget=auto chooses savers that fit."]
        raise RunFailed("\n".join(lines)) from error
    how = "resume_from_checkpoint=true" if saved.can_resume else "overwrite=true"
    if isinstance(error, NonFiniteError):
        advice = f"Try a lower optimizer.lr, or clip_grad_norm=1, with {how}."
        raise RunFailed(f"{error} {saved.words or 'There is no checkpoint.'} {advice}") from error
    if saved.words and isinstance(error, MetricFailed):
        raise RunFailed(f"{error} {saved.words} Fix that, and add {how}.") from error
    if saved.words and isinstance(error, RunFailed):
        raise RunFailed(f"{error} {saved.words}") from error
    if saved.words:
        notice(saved.words)


def how_to_continue(saved_step: int, config: Config, overwrites: bool) -> str:
    if config.resume_from_checkpoint is True:
        how = ""
    elif config.resume_from_checkpoint is False:
        how = " with resume_from_checkpoint=true"
    elif overwrites:
        how = " without overwrite=true"
    else:
        how = " (with resume_from_checkpoint=true if you change a setting)"
    return f"Stopped, and saved step {saved_step}. To continue, run the same command{how}."
