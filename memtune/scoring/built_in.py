"""The built-in metrics. A metric takes an answer and its row, and returns a number, of which more is better."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

from memtune.data.chat.replies import Reply, read_plain
from memtune.scoring import math_process
from memtune.scoring.numbers import final_number, reference_number

Metric = Callable[[str, dict[str, Any]], Any]
_FENCE = re.compile(r"```(?:json[5c]?)?(.*?)```", re.DOTALL | re.IGNORECASE)
# A letter or a digit of a script that puts spaces between its words.
_IN_A_WORD = (
    r"(?:[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ua4cf\uac00-\ud7af\uff00-\uffef]"
    r"|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"  # and the accents and Indic vowel signs that join them
)


class BadReference(Exception):
    """The row has no answer of the kind that a built-in metric compares with."""


def _as_reply(text: Any) -> Reply:
    return text if isinstance(text, Reply) else read_plain(str(text))


def _reference(row: dict[str, Any]) -> Reply:
    if "reference" not in row:
        raise BadReference("it has no answer to compare with")
    return _as_reply(row["reference"])


def _parsed(text: str) -> Any:
    """Parse JSON. Numbers are wrapped in tuples, since Python takes true to equal 1."""

    def wrapped(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    return json.loads(text, parse_int=wrapped, parse_float=wrapped)


def tool_calls(answer: str, row: dict[str, Any]) -> bool:
    """Calls in one turn are made together, so their order does not count."""
    made, expected = (_parsed(json.dumps(reply.tool_calls)) for reply in (_as_reply(answer), _reference(row)))
    return len(made) == len(expected) and all(made.count(call) == expected.count(call) for call in expected)


def _on_text(is_right: Callable[[str, str], bool], takes_any_listed: bool = True) -> Metric:
    """Returns a metric that compares the texts of an answer and its reference, and any tool calls that the reference has."""

    def metric(answer: str, row: dict[str, Any]) -> bool:
        reply, reference = _as_reply(answer), _reference(row)
        if reference.tool_calls:
            return tool_calls(reply, row)
        if reference.reasoning and not reference.text:
            raise BadReference("its answer is only reasoning")
        texts = (reference.accepted if takes_any_listed else ()) or [reference.text]
        verdicts, problem = [], None
        for text in texts:
            try:
                verdicts.append(is_right(reply.text, text.strip()))
            except BadReference as error:  # another of the listed answers may serve
                problem = error
        if problem and not verdicts:
            raise problem
        return any(verdicts)

    return metric


def _is_equal(text: str, reference: str) -> bool:
    return unicodedata.normalize("NFC", text) == unicodedata.normalize("NFC", reference)


def _contains(text: str, reference: str) -> bool:
    """The reference must not be a part of a longer word or number."""
    if not reference:
        raise BadReference("its answer is empty, and every text contains that")
    text, reference = (unicodedata.normalize("NFC", either) for either in (text, reference))
    before = f"(?<!{_IN_A_WORD})" if re.match(_IN_A_WORD, reference) else ""
    after = f"(?!{_IN_A_WORD})" if re.match(_IN_A_WORD, reference[-1]) else ""
    if reference[0].isdecimal():
        before += rf"(?<!\d[.,/:])(?<!(?<!{_IN_A_WORD})[-\u2212\u2013.])"
    if reference[-1].isdecimal():
        after += r"(?!\.\d*[1-9]|[,/:]\d)"
    return bool(re.search(before + re.escape(reference) + after, text))


def _has_number(text: str, reference: str) -> bool:
    if (expected := reference_number(reference)) is None:
        raise BadReference("its answer does not end with a plain number (the math metric takes any expression)")
    return final_number(text) == expected


def _in_mathematics(compare: Callable[[str, str], bool | None]) -> Metric:
    def is_same(text: str, reference: str) -> bool:
        if (verdict := compare(text, reference)) is None:
            raise BadReference("its answer has no number or expression")
        return verdict

    return _on_text(is_same)


def _values_in(text: str) -> Iterator[str]:
    """Yields each outermost JSON list or object in a text, but none from inside one that is malformed or cut off."""
    depth = start = 0
    for token in re.finditer(r'"(?:\\.|[^"\\\n])*"|[][{}]', text):
        if token[0] in "[{":
            start, depth = start if depth else token.start(), depth + 1
        elif token[0] in "]}" and depth:
            depth -= 1
            if not depth:
                yield text[start : token.end()]


def _json_in(text: str) -> Any:
    """Parse a text that is JSON, or else its last code fence that is, or else the one object or list in its prose."""

    def parsed(candidates: Iterable[str]) -> list[Any]:
        values = []
        for candidate in candidates:
            with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
                values.append(_parsed(candidate))
        return values

    if values := parsed([text]) or parsed(_FENCE.findall(text)):
        return values[-1]
    values = parsed(_values_in(text))
    values = [value for value in values if isinstance(value, dict)] or values  # [1] may be a footnote
    if not values or any(value != values[0] for value in values):
        raise ValueError("no JSON, or several")
    return values[0]


def _has_json(text: str, reference: str) -> bool:
    try:
        expected = _json_in(reference)
    except ValueError as error:
        raise BadReference("its answer is not JSON") from error
    try:
        return _json_in(text) == expected
    except ValueError:
        return False


BUILT_IN: dict[str, Metric] = {
    "exact_match": _on_text(_is_equal),
    "contains": _on_text(_contains),
    "number": _on_text(_has_number),
    "math": _in_mathematics(math_process.compare),
    "json": _on_text(_has_json, takes_any_listed=False),
    "tool_calls": tool_calls,
}
# What these names stand for as rewards. They are safe in any thread.
BESIDE_GENERATION: dict[str, Metric] = {"math": _in_mathematics(math_process.compare_in_own_process)}
