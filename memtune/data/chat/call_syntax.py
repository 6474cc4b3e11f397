"""Reading tool calls out of an answer. Their syntax is learnt from sample calls, as a chat template writes them.

A call is a name and then its arguments, which are either one JSON object or a key and a value in turn. All the text
around those comes from the samples.
"""

import ast
import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from memtune.data.chat.template import TAG

Call = dict[str, Any]  # its `name` and its `arguments`
NAME = "zqxjname"
_KEYS, _TEXTS, _NUMBERS = ("zqxjka", "zqxjkb"), ("zqxjva", "zqxjvb"), (7319, 8427)
_ANY_NAME, _ANY_KEY = r"[\w.-]+", r"""([^\n<>(){}\[\]"',=]+?)"""
_WORD = re.compile(rf"{TAG}|\w+|\S")
_JSON = json.JSONDecoder(strict=False)
_CONSTANTS = {"True": True, "False": False, "None": None}
_PYTHON_TEXT = re.compile(r"'(?:\\.|[^'\\])*'", re.DOTALL)


def pattern_of(fragment: str) -> str:
    """A regular expression for a template's text, with any spaces between its words, and any name, id or number."""
    words = []
    for word in _WORD.findall(fragment):
        if word == NAME or re.fullmatch(r"call\d{5}", word):
            words.append(_ANY_NAME)
        else:
            words.append(r"\d+" if word.isdecimal() else re.escape(word))
    return r"\s*".join(words)


def common_end(texts: Sequence[str]) -> str:
    """The words that all the texts end with."""
    count = len(os.path.commonprefix([_WORD.findall(text)[::-1] for text in texts]))
    return texts[0][list(_WORD.finditer(texts[0]))[-count].start() :] if count else ""


def _match(pattern: str, text: str, at: int) -> re.Match | None:
    return re.compile(rf"\s*{pattern}", re.DOTALL).match(text, at)


def _literal(text: str, at: int, quote: str) -> tuple[Any, int]:
    """Read a value in JSON's or Python's notation, whose texts may also stand between `quote`s. Returns it, and its end."""
    at = len(text) - len(text[at:].lstrip())
    if len(quote) > 1 and text.startswith(quote, at):
        stop = text.index(quote, at + len(quote))
        return text[at + len(quote) : stop], stop + len(quote)
    if found := _PYTHON_TEXT.match(text, at):
        return ast.literal_eval(found[0].replace("\n", r"\n")), found.end()
    if found := _match("(True|False|None)", text, at):
        return _CONSTANTS[found[1]], found.end()
    if not text.startswith(("[", "{"), at):
        return _JSON.raw_decode(text, at)
    is_list, items, at = text[at] == "[", [], at + 1
    while not (end := _match(r"\]" if is_list else r"\}", text, at)):
        key = None
        if not is_list:
            bare = _match(r"([\w$.-]+)(?=\s*:)", text, at)
            key, at = (bare[1], bare.end()) if bare else _literal(text, at, quote)
            at = text.index(":", at) + 1
        value, at = _literal(text, at, quote)
        items.append(value if is_list else (key, value))
        at = comma.end() if (comma := _match(",", text, at)) else at
    return items if is_list else dict(items), end.end()


class _Ends(NamedTuple):
    """The patterns of what may follow a call."""

    next_call: str | None  # up to the next one's name
    last: str


class _Pairs(NamedTuple):
    """What is written around arguments that are a key and a value in turn."""

    before_text: str  # from a key to its value, if that is a text
    after_text: str
    before_other: str
    between: str  # from a value to the next key
    escapes: bool  # a text is written as a literal


class CallSyntax:
    """`write` returns an answer with these calls, or None if the template writes them in another syntax than one call.
    `opening` is what stands before the first call's name."""

    def __init__(self, write: Callable[[list[dict[str, Any]]], str | None], opening: str) -> None:
        def after_name(*arguments: dict[str, Any]) -> str:
            return (write(list(arguments)) or "").partition(NAME)[2]

        self.opening_text = opening
        self.opening = re.compile(pattern_of(opening) + rf"\s*(?={_ANY_NAME})")
        numbers = dict(zip(_KEYS, _NUMBERS, strict=True))
        one, two = after_name(numbers), after_name(numbers, numbers)
        self.pairs: _Pairs | None = None
        if as_json := re.search(rf'\{{\s*"{_KEYS[0]}": ?{_NUMBERS[0]},[^}}]*\}}', one):
            lead, end = one[: as_json.start()], as_json.end()
            # A model may put more in a header than the template does.
            self.lead = pattern_of(lead) if '"' in lead else rf"(?:{pattern_of(lead)}|[^{{}}]{{0,64}}(?=\{{))"
        else:
            lead, before_other, between, last = re.split("|".join([*_KEYS[:1], str(_NUMBERS[0]), _KEYS[1]]), one)
            self.lead, end = pattern_of(lead), len(one) - len(last.partition(str(_NUMBERS[1]))[2])
            with_texts = after_name(dict(zip(_KEYS, _TEXTS, strict=True)))
            _, before_text, after_text, _ = re.split("|".join([_KEYS[0], _TEXTS[0], _KEYS[1]]), with_texts)
            escapes = r"zqxj\nzqxj" in after_name({_KEYS[0]: "zqxj\nzqxj"})
            self.pairs = _Pairs(before_text, after_text.removesuffix(between), before_other, between, escapes)
        self.ends = self._ends(one, two, end)
        self.ends_with_no_arguments = self._ends(after_name({}), after_name({}, {}), 0)

    @staticmethod
    def _ends(one: str, two: str, start: int) -> _Ends:
        """`one` and `two` are answers with that many calls, from after the first name. Its arguments end at `start`."""
        names_in_one = one[start:].count(NAME)
        between = NAME.join(two[start:].split(NAME)[: names_in_one + 1])
        return _Ends(pattern_of(between) + rf"\s*(?={_ANY_NAME})" if two else None, pattern_of(one[start:]))

    def _key_pattern(self, pairs: _Pairs) -> str:
        return rf"{_ANY_KEY}\s*(?={pattern_of(pairs.before_text)}|{pattern_of(pairs.before_other)})"

    def _value(self, pairs: _Pairs, text: str, at: int, kind: Any) -> tuple[Any, int]:
        """Read from the end of a key. `kind` is the type that the tool's schema gives the argument."""
        quote, is_marked = pairs.after_text.strip(), pairs.before_text != pairs.before_other
        before = None if pairs.escapes else _match(pattern_of(pairs.before_text), text, at)
        if not before:
            if not (before := _match(pattern_of(pairs.before_other), text, at)):
                raise ValueError("no value follows the key")
            return _literal(text, before.end(), quote)
        following = [pattern_of(pairs.between) + r"\s*" + self._key_pattern(pairs), *filter(None, self.ends)]
        end = re.compile(rf"{re.escape(quote)}(?=\s*(?:{'|'.join(following)}))" if quote else "|".join(following))
        if not (found := end.search(text, before.end())):
            raise ValueError("the value does not end")
        value = text[before.end() : found.start()].removeprefix(pairs.before_text[len(pairs.before_text.rstrip()) :])
        if quote:
            return value, found.end()
        value = value.removesuffix(pairs.between[: -len(pairs.between.lstrip())])
        if not is_marked and kind != "string":
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                literal, length = _literal(value, 0, "")
                if length == len(value.rstrip()) and not isinstance(literal, str):
                    return literal, found.start()
        return value, found.start()

    def _arguments(self, text: str, at: int, schema: dict[str, Any]) -> tuple[Any, int, _Ends]:
        """Read from the end of a name."""
        lead, pairs = _match(self.lead, text, at), self.pairs
        if not pairs:
            if not lead:
                raise ValueError("no arguments follow the name")
            arguments, end = _JSON.raw_decode(text, len(text) - len(text[lead.end() :].lstrip()))
            return json.loads(arguments) if isinstance(arguments, str) else arguments, end, self.ends
        arguments = {}
        while lead and (key := _match(self._key_pattern(pairs), text, lead.end())):
            described = schema.get(key[1])
            kind = described.get("type") if isinstance(described, dict) else None
            arguments[key[1]], at = self._value(pairs, text, key.end(), kind)
            lead = _match(pattern_of(pairs.between), text, at)
        return arguments, at, self.ends if arguments else self.ends_with_no_arguments

    def _calls_at(self, text: str, at: int, schemas: dict[str, Any]) -> tuple[list[Call], int]:
        calls, declared = [], sorted(filter(None, schemas), key=len, reverse=True)
        any_name = "|".join([*(rf"{re.escape(name)}(?![\w.-])" for name in declared), _ANY_NAME])
        while name := _match(f"({any_name})", text, at):
            arguments, at, ends = self._arguments(text, name.end(), schemas.get(name[1], {}))
            calls.append({"name": name[1], "arguments": arguments})
            if ends.next_call is not None and (between := _match(ends.next_call, text, at)):
                at = between.end()
            elif last := _match(ends.last, text, at):
                return calls, last.end()
            else:
                break
        raise ValueError("the call does not end")

    def split(self, text: str, schemas: dict[str, Any]) -> tuple[list[str], list[Call]]:
        """Returns the pieces of text around the calls, and the calls. A malformed call stays text."""
        pieces, calls, start, at = [], list[Call](), 0, 0
        while at < len(text) and (opening := self.opening.search(text, at)):
            try:
                found, at = self._calls_at(text, opening.end(), schemas)
            except (ValueError, SyntaxError, TypeError, RecursionError):
                at = opening.end() + 1
            else:
                pieces.append(text[start : opening.start()])
                calls, start = calls + found, at
        return [*pieces, text[start:]], calls
