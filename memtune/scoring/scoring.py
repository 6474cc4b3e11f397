"""Scoring answers as they come, while others are still being written."""

import collections
import enum
import functools
import math
import numbers
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from memtune.data.chat.replies import Reply, read_plain
from memtune.data.tokens.prompts import Prompt
from memtune.errors import RunFailed, UserError, notice, with_its_line
from memtune.runtime import ranks
from memtune.runtime.calls import Caller, CallLimits, may_pass
from memtune.scoring import trl_form
from memtune.scoring.built_in import BadReference

Scores = dict[str, dict[int, float]]  # by the metric's name, and then by the number of each answer that it scores


class MetricFailed(RunFailed):
    """The user's function has raised, or returned no number. A run saves before it stops for this."""


class Form(enum.Enum):
    ONE_ANSWER = "f(answer, row) gives a number"
    TRL = "see `trl_form.py`"
    ENVIRONMENT = "f(environment) gives the call that gives the number"
    ALL_ANSWERS = (
        "f(prompts, answers) gives a number for each. It uses the device, so it is called once, after generation."
    )


class Scorer(NamedTuple):
    function: Callable[..., Any]
    setting: str  # where the user named it
    form: Form = Form.ONE_ANSWER
    is_built_in: bool = False
    is_thread_safe: bool = False
    at_calls: bool = False  # it scores each turn that calls a tool, and not a row's last answer

    def applies(self, prompt: Prompt) -> bool:
        return bool(getattr(prompt.row.get("reference"), "tool_calls", None)) if self.at_calls else prompt.is_last


class _Call(NamedTuple):
    name: str
    numbers: Sequence[int]  # of the answers that it scores
    future: Future


def unscorable(name: str, scorer: Scorer, prompt: Prompt, error: BadReference) -> UserError:
    return UserError(
        f"{scorer.setting}: {name} cannot score {prompt.where}: {error}. Fix the row, or use another metric."
    )


class Scoring:
    """Starts the calls for the answers that it is given, and collects their scores in an order that does not depend on time.

    A score of None says that a metric does not apply. An answer for which a call timed out to the last gets no score at all.
    """

    def __init__(
        self, scorers: Mapping[str, Scorer], limits: CallLimits, columns: Collection[str], step: int, steps: int
    ) -> None:
        self.caller, self._scorers, self._columns = Caller(limits), scorers, columns
        self._state = types.SimpleNamespace(global_step=step, max_steps=steps, is_world_process_zero=not ranks.rank())
        self._calls: list[_Call] = []
        self._given: dict[int, tuple[Prompt, Reply]] = {}
        # What functions in TRL's form have logged: figures by name, and columns by the number of the answer.
        self.figures = collections.defaultdict[str, list[float]](list)
        self.extras = collections.defaultdict[int, dict[str, Any]](dict)

    def __enter__(self) -> "Scoring":
        return self

    def __exit__(self, *_: object) -> None:
        self.caller.close()

    def _about_the_run(self, numbers: Sequence[int]) -> dict[str, Any]:
        def log_extra(column: str, values: Iterable[Any]) -> None:
            for number, value in zip(numbers, values, strict=False):
                self.extras[number][column] = value if isinstance(value, int | float | str | None) else str(value)

        def log_metric(name: str, value: float) -> None:
            self.figures[name].append(float(value))

        return {"trainer_state": self._state, "log_extra": log_extra, "log_metric": log_metric}

    def _start(self, name: str, numbers: Sequence[int], function: Callable[[], Any]) -> None:
        self._calls.append(_Call(name, numbers, self.caller.start_reward(function, self._scorers[name].is_thread_safe)))

    def _those_for(self, scorer: Scorer, numbers: Iterable[int]) -> tuple[list[int], list[Prompt], list[Reply]]:
        own = [number for number in numbers if scorer.applies(self._given[number][0])]
        return own, [self._given[number][0] for number in own], [self._given[number][1] for number in own]

    def add(self, numbers: Sequence[int], prompts: Sequence[Prompt], answers: Sequence[str]) -> None:
        """A function in TRL's form gets a group of these answers in each call."""
        for start in range(0, len(numbers), size := self.caller.limits.group):
            self._add_group(*(values[start : start + size] for values in (numbers, prompts, answers)))

    def _add_group(self, numbers: Any, prompts: Any, answers: Any) -> None:
        for number, prompt, answer in zip(numbers, prompts, answers, strict=True):
            self._given[number] = prompt, answer if isinstance(answer, Reply) else read_plain(answer)
        for name, scorer in self._scorers.items():
            own, own_prompts, replies = self._those_for(scorer, numbers)
            if scorer.form is Form.TRL and own:
                about_the_run = self._about_the_run(own)
                arguments = trl_form.arguments_for(scorer.function, own_prompts, replies, self._columns, about_the_run)
                self._start(name, own, functools.partial(scorer.function, **arguments))
            for number, prompt, reply in zip(own, own_prompts, replies, strict=True):
                if scorer.form is Form.ONE_ANSWER:
                    self._start(name, [number], functools.partial(scorer.function, reply, dict(prompt.row)))
                elif scorer.form is Form.ENVIRONMENT:
                    self._start(name, [number], scorer.function(reply.environment))

    def _failure(self, call: _Call, problem: str) -> MetricFailed:
        where = self._given[call.numbers[0]][0].where
        return MetricFailed(f"{self._scorers[call.name].setting}: on {where}, {call.name} {problem}")

    def _raised(self, call: _Call, error: BaseException) -> Exception:
        if isinstance(error, BadReference):
            return unscorable(call.name, self._scorers[call.name], self._given[call.numbers[0]][0], error)
        return self._failure(call, f"raised {with_its_line(error)}.")

    def _numbers_in(self, call: _Call, value: Any) -> list[float | None]:
        values, gives_a_list = [value], self._scorers[call.name].form in (Form.TRL, Form.ALL_ANSWERS)
        if gives_a_list:
            values = value.tolist() if hasattr(value, "tolist") else value
            if not (isinstance(values, list | tuple) and len(values) == len(call.numbers)):
                raise self._failure(
                    call, f"returned {value!r:.40}. It must return a list of {len(call.numbers)} numbers."
                )
        scores: list[float | None] = []
        for score in values:
            if getattr(score, "shape", None) in ((), (1,)):  # NumPy's, or a tensor
                score = score.item()
            # Only in TRL's form is None an answer. Elsewhere it is far more often a forgotten `return`.
            if not ((score is None and gives_a_list) or (isinstance(score, numbers.Real) and math.isfinite(score))):
                raise self._failure(call, f"returned {score!r:.40}. It must return a number.")
            scores.append(None if score is None else float(score))
        return scores

    def finish(self) -> Scores:
        """Wait for all the calls."""
        for name, scorer in self._scorers.items():
            own, prompts, replies = self._those_for(scorer, sorted(self._given))
            if scorer.form is Form.ALL_ANSWERS and own:
                self._calls.append(
                    _Call(name, own, self.caller.run_now(functools.partial(scorer.function, prompts, replies)))
                )
        scores: Scores = {name: {} for name in self._scorers}
        unscored: dict[int, Exception] = {}
        for call in sorted(self._calls, key=lambda call: call.numbers[0]):
            value, error = self.caller.outcome(call.future)
            if error is None:
                pairs = zip(call.numbers, self._numbers_in(call, value), strict=True)
                scores[call.name] |= {number: score for number, score in pairs if score is not None}
            elif may_pass(error):
                unscored |= dict.fromkeys(call.numbers, self._raised(call, error))
            else:
                raise self._raised(call, error) from error
        for failure in list(unscored.values())[:1]:
            if len(unscored) == len(self._given):
                raise MetricFailed(f"{failure} No answer could be scored, though each call was tried again.")
            notice(f"{failure} It was tried again, in vain, so such answers are left out.")
        return {name: {n: score for n, score in values.items() if n not in unscored} for name, values in scores.items()}
