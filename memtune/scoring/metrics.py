"""Loading the metrics and rewards that a user names, and checking that they suit the rows."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from memtune.config.functions import UserCode, function_name, refuse_taken_names
from memtune.data.chat.replies import Reply, read_plain
from memtune.data.tokens.prompts import Prompt
from memtune.errors import UserError, listing, suggestion
from memtune.runtime import ranks
from memtune.runtime.calls import CallLimits
from memtune.scoring import trl_form
from memtune.scoring.built_in import BESIDE_GENERATION, BUILT_IN, BadReference
from memtune.scoring.scoring import Form, MetricFailed, Scorer, Scores, Scoring, unscorable

_AT_CALLS = "tool_calls"
_TAKEN_NAMES = ("loss", "perplexity", "examples", "intervals", "base", "answer", "reference", "question", "row")


def _load(reference: str, setting: str, is_a_reward: bool, code: UserCode) -> Scorer:
    if ":" not in reference:
        if reference not in BUILT_IN:
            raise UserError(
                f"{setting}: there is no metric '{reference}'.{suggestion(reference, BUILT_IN)} "
                f"Use {listing(BUILT_IN)}, or my_file.py:function."
            )
        if is_a_reward and reference in BESIDE_GENERATION:
            return Scorer(BESIDE_GENERATION[reference], setting, is_built_in=True, is_thread_safe=True)
        return Scorer(
            BUILT_IN[reference], setting, is_built_in=True, at_calls=reference == _AT_CALLS and not is_a_reward
        )
    function = code.load(reference, setting)
    signature = inspect.signature(function)
    if trl_form.is_in_trl_form(signature):
        return Scorer(function, setting, Form.TRL)
    try:
        signature.bind("", {})
    except TypeError as error:
        raise UserError(f"{setting}: {reference} takes {signature}. {trl_form.BOTH_FORMS}") from error
    return Scorer(function, setting)


class Metrics:
    """`references` are built-in names, or functions as `file.py:function`. `setting` is where the user gave them."""

    def __init__(
        self,
        references: Sequence[str],
        setting: str,
        are_rewards: bool = False,
        code: UserCode | None = None,
        limits: CallLimits | None = None,
    ) -> None:
        self.scorers: dict[str, Scorer] = {}
        self.code, self.limits = code or UserCode(), limits or CallLimits()
        self._columns: list[str] = []
        self.step, self.steps = 0, 1  # how many of the run's steps have been taken, and how many it has
        self.add(references, setting, are_rewards)

    def add(self, references: Sequence[str], setting: str, are_rewards: bool = False) -> None:
        """A metric scores each row's last answer. Unless it is a reward, `tool_calls` scores each turn that has a call."""
        for reference in dict.fromkeys(references):
            self.add_scorer(reference, _load(reference, setting, are_rewards, self.code))

    def add_scorer(self, reference: str, scorer: Scorer) -> None:
        refuse_taken_names([reference], (*_TAKEN_NAMES, *self.scorers), scorer.setting)
        self.scorers[function_name(reference)] = scorer

    @property
    def asks_at_calls(self) -> bool:
        return any(scorer.at_calls for scorer in self.scorers.values())

    def checked(self, prompts: Iterable[Prompt], has_environments: bool = False) -> list[Prompt]:
        """Returns the prompts that a metric will score, or all if there is no metric. Rows that a metric is sure to fail on
        are refused now, before any answer is written."""
        scorers = self.scorers.values()
        scored = [prompt for prompt in prompts if not scorers or any(scorer.applies(prompt) for scorer in scorers)]
        self._columns = list(dict.fromkeys(str(name) for prompt in scored for name in prompt.row))
        for name, scorer in self.scorers.items():
            own = list(filter(scorer.applies, scored))
            if not own:
                lacks = "a tool call" if name == _AT_CALLS else "a good answer"
                raise UserError(f"{scorer.setting}: {name} has nothing to score, since no row has {lacks}.")
            if scorer.form is Form.TRL and (
                missing := trl_form.missing_arguments(scorer.function, self._columns, has_environments)
            ):
                raise UserError(
                    f"{scorer.setting}: {name} needs {listing(missing)}, and the rows have {listing(self._columns)}. "
                    f"{trl_form.BOTH_FORMS}"
                )
            for prompt in own if scorer.is_built_in else ():
                try:
                    scorer.function(read_plain(""), dict(prompt.row))
                except BadReference as error:
                    raise unscorable(name, scorer, prompt, error) from None
        return scored

    def scoring(self) -> Scoring:
        """What scores answers as they come."""
        return Scoring(self.scorers, self.limits, self._columns, self.step, self.steps)

    def scores(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> Scores:
        with self.scoring() as scoring:
            scoring.add(range(len(prompts)), prompts, answers)
            return scoring.finish()

    def try_out(self, prompt: Prompt) -> None:
        """Score a stand-in answer, so that a mistake in a function shows before the model has written anything."""
        answer = _trial_answer(prompt)
        try:
            self.scores([prompt], [answer])
        except MetricFailed as error:
            raise MetricFailed(f"{error} That was a trial before training, with the answer {answer!r:.40}.") from error


def _trial_answer(prompt: Prompt) -> Reply:
    """Returns a stand-in answer, for trying a metric before the model has written anything."""
    reference = prompt.row.get("reference") or "This is an answer."
    answer = copy.copy(reference) if isinstance(reference, Reply) else read_plain(str(reference))
    answer.ids = list(range(len(answer.split()) + 1))  # a real answer always has a token
    return answer


def on_all_ranks(score: Callable[[], Any]) -> list[Any]:
    """Call `score` on every rank, and return all their results. If a metric fails on any rank, all of them raise."""
    result, failure = None, None
    try:
        result = score()
    except MetricFailed as error:
        failure = error
    results, messages = zip(*ranks.all_gather((result, failure and str(failure))), strict=True)
    if failures := [message for message in messages if message]:
        raise failure or MetricFailed(failures[0])
    return list(results)
