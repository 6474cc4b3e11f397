"""Scores for answers. A metric takes an answer's text and its row, and returns a number, of which more is better."""

import inspect
import json
import math
import numbers
import re
import statistics
import traceback
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from memtune.config.functions import function_name, load_function
from memtune.config.methods import refuse_taken_names
from memtune.config.schema import Config, GrpoConfig
from memtune.data.prompts import Prompt
from memtune.errors import RunFailed, UserError, first_line, listing, suggestion
from memtune.runtime import ranks

Metric = Callable[[str, dict[str, Any]], Any]
_TAKEN_NAMES = ("loss", "perplexity", "examples", "intervals", "base", "answer", "reference", "question", "row")
# A minus after a digit or a letter is a dash. A comma belongs to a number only before exactly three digits.
_NUMBER = re.compile(
    r"(?:(?<!\w)[-\u2212][$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?", re.ASCII
)
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_Z = statistics.NormalDist().inv_cdf(0.975)


class MetricFailed(RunFailed):
    """The user's function has raised, or returned no number. A run saves before it stops for this."""


class _BadReference(Exception):
    """The row has no answer of the kind that a built-in metric compares with."""


def _said(text: str) -> str:
    """What follows any reasoning."""
    return text.rpartition("</think>")[2].strip()


def _reference(row: dict[str, Any]) -> str:
    if "reference" not in row:
        raise _BadReference("it has no answer to compare with")
    return _said(str(row["reference"]))


def _last_number(text: str) -> Decimal | None:
    found = list(_NUMBER.finditer(text := text.replace("{,}", ",")))  # as LaTeX writes a comma
    values = [Decimal(re.sub("[,$€£]", "", match[0]).replace("\u2212", "-")) for match in found[-2:]]
    if len(values) == 2 and text[found[-2].end() : found[-1].start()] == "/" and values[1]:
        return values[0] / values[1]
    return values[-1] if values else None


def _parsed(text: str) -> Any:
    """Numbers are wrapped, since Python takes true for 1."""
    fenced = _FENCE.fullmatch(text)

    def wrapped(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    return json.loads(fenced[1] if fenced else text, parse_int=wrapped, parse_float=wrapped)


def exact_match(answer: str, row: dict[str, Any]) -> bool:
    return _said(answer) == _reference(row)


def contains(answer: str, row: dict[str, Any]) -> bool:
    if not _reference(row):
        raise _BadReference("its answer is empty, and every text contains that")
    return _reference(row) in _said(answer)


def number(answer: str, row: dict[str, Any]) -> bool:
    if (expected := _last_number(_reference(row))) is None:
        raise _BadReference("its answer has no number")
    return _last_number(_said(answer)) == expected


def json_match(answer: str, row: dict[str, Any]) -> bool:
    try:
        expected = _parsed(_reference(row))
    except (ValueError, ArithmeticError) as error:
        raise _BadReference("its answer is not JSON") from error
    try:
        return _parsed(_said(answer)) == expected
    except (ValueError, ArithmeticError, RecursionError):
        return False


BUILT_IN: dict[str, Metric] = {"exact_match": exact_match, "contains": contains, "number": number, "json": json_match}


def _load(reference: str, setting: str) -> Metric:
    if ":" not in reference:
        if reference not in BUILT_IN:
            raise UserError(
                f"{setting}: there is no metric '{reference}'.{suggestion(reference, BUILT_IN)} "
                f"Use {listing(BUILT_IN)}, or my_file.py:function."
            )
        return BUILT_IN[reference]
    function = load_function(reference, setting)
    try:
        inspect.signature(function).bind("", {})
    except TypeError as error:
        raise UserError(f"{setting}: {reference} must take two arguments, (answer, row).") from error
    return function


def weighted_rewards(grpo: GrpoConfig, scores: dict[str, list[float]]) -> list[float]:
    """Each answer's reward."""
    weights = grpo.reward_weights or [1.0] * len(grpo.rewards)
    by_answer = zip(*(scores[function_name(reference)] for reference in grpo.rewards), strict=True)
    return [sum(weight * score for weight, score in zip(weights, own, strict=True)) for own in by_answer]


class Metrics:
    """`references` are built-in names, or functions as `file.py:function`. `setting` is where the user gave them."""

    def __init__(self, references: Sequence[str], setting: str) -> None:
        self.functions: dict[str, Metric] = {}
        self.settings: dict[str, str] = {}  # by the metric's name
        self.add(references, setting)

    def add(self, references: Sequence[str], setting: str) -> None:
        for reference in dict.fromkeys(references):
            refuse_taken_names([reference], (*_TAKEN_NAMES, *self.functions), setting)
            name = function_name(reference)
            self.functions[name], self.settings[name] = _load(reference, setting), setting

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse rows that a built-in metric cannot score, before any answer is written."""
        for name, function in self.functions.items():
            if function in BUILT_IN.values():
                for prompt in prompts:
                    self._score(name, "", prompt)

    def _score(self, name: str, answer: str, prompt: Prompt) -> float:
        try:
            score = self.functions[name](answer, dict(prompt.row))
        except _BadReference as error:
            raise UserError(
                f"{self.settings[name]}: {name} cannot score {prompt.where}: {error}. Fix the row, or use another metric."
            ) from None
        except (Exception, SystemExit) as error:  # a reward may run the code that the model wrote
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise MetricFailed(
                f"{self.settings[name]}: on {prompt.where}, {name} raised {type(error).__name__}: {first_line(error)} "
                f"({frame.filename}, line {frame.lineno})."
            ) from error
        if getattr(score, "shape", None) in ((), (1,)):  # NumPy's, or a tensor
            score = score.item()
        if not (isinstance(score, numbers.Real) and math.isfinite(score)):
            raise MetricFailed(
                f"{self.settings[name]}: on {prompt.where}, {name} returned {score!r:.40}. It must return a number."
            )
        return float(score)

    def scores(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> dict[str, list[float]]:
        """By the metrics' names, with a score for each answer."""
        pairs = list(zip(answers, prompts, strict=True))
        return {name: [self._score(name, *pair) for pair in pairs] for name in self.functions}


def validation_metrics(config: Config) -> Metrics:
    """What a run scores its held-out rows with. Under GRPO that includes the rewards."""
    references = config.validation.metrics if config.validation else []
    metrics = Metrics(references, "validation.metrics")
    if config.validation and config.grpo:
        metrics.add([reward for reward in config.grpo.rewards if reward not in references], "grpo.rewards")
    return metrics


def trial_answer(prompt: Prompt) -> str:
    """For trying a metric before the model has written anything."""
    return str(prompt.row.get("reference") or "This is an answer.")


def on_all_ranks(score: Callable[[], Any]) -> list[Any]:
    """Each rank's result. If a metric fails on any of them, all raise."""
    result, failure = None, None
    try:
        result = score()
    except MetricFailed as error:
        failure = error
    results, messages = zip(*ranks.all_gather((result, failure and str(failure))), strict=True)
    if failures := [message for message in messages if message]:
        raise failure or MetricFailed(failures[0])
    return list(results)


def interval(scores: Sequence[float]) -> list[float]:
    """The 95% interval of their mean. For a share it is Wilson's, which stays right near 0 and 1."""
    count, mean = len(scores), statistics.fmean(scores)
    if set(scores) <= {0, 1}:
        spread = _Z * math.sqrt(mean * (1 - mean) * count + _Z**2 / 4)
        low, high = ((mean * count + _Z**2 / 2 + side) / (count + _Z**2) for side in (-spread, spread))
        return [min(max(low, 0.0), mean), max(min(high, 1.0), mean)]
    spread = _Z * statistics.stdev(scores) / math.sqrt(count) if count > 1 else 0.0
    return [mean - spread, mean + spread]
