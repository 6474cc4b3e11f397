"""Rows for preference training: a chosen and a rejected answer, or for KTO one answer that is marked good or bad."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from memtune.config.schema import DatasetConfig
from memtune.data.rows.counts import RowCounts
from memtune.data.rows.forms import (
    ANSWER_COLUMNS,
    MARK_COLUMNS,
    QUESTION_COLUMNS,
    Conversation,
    Reading,
    Text,
    missing_column,
    read_row,
    rename_columns,
    take_answer,
    untrained_turns,
)
from memtune.data.rows.keys import row_key
from memtune.data.rows.row import BadRow, Row, check_nesting
from memtune.data.rows.turns import TurnReader
from memtune.data.rows.values import as_structure, as_text, is_false, is_filled, is_true, take, turns_or_text
from memtune.data.tokens.encoder import EncodedRow, Encoder, count_reading
from memtune.data.tokens.prompts import Prompter
from memtune.data.tokens.text import Example
from memtune.errors import listing
from memtune.runtime.checksums import file_checksum

# The sides part at a space, where the script has spaces. Thai, Lao, Burmese, Khmer, Chinese and Japanese have none.
_LAST_WORD = re.compile(r" [^ \u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ua4cf\uff00-\uffef]*\Z")
_NO_PROMPT = "it has no prompt, apart from its answers or in both. dataset.columns.prompt names a column for that"


def renamed_row(value: Any, settings: DatasetConfig) -> dict[str, Any]:
    """Returns the row with memtune's names for its columns."""
    if isinstance(value, BadRow):
        raise value
    if not isinstance(value, dict):
        raise BadRow("it has no columns")
    check_nesting(value)
    return rename_columns(value, settings.columns)


def _after_last_question(turns: list[Any]) -> int:
    """Returns where the turns start that ms-swift's `rejected_response` replaces."""
    roles = [turn.get("role") if isinstance(turn, dict) else None for turn in turns]
    return max((index + 1 for index, role in enumerate(roles) if role in ("user", "tool")), default=len(turns) - 1)


def _with_usual_names(row: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the other ways in which data sets write a pair as `chosen` and `rejected`."""
    if "preferred_output" in row and isinstance(asked := turns_or_text(row.get("input")), dict):  # OpenAI's
        del row["input"]
        row |= {key: asked[key] for key in ("messages", "tools") if key in asked}
        row["chosen"], row["rejected"] = row.pop("preferred_output"), row.pop("non_preferred_output", None)
    elif isinstance(row.get("output"), list) and len(row["output"]) == 2 and "chosen" not in row:
        row["chosen"], row["rejected"] = row.pop("output")
    elif is_filled(row.get("rejected_messages")) and "chosen" not in row:  # ms-swift's, as is the next
        row["chosen"], row["rejected"] = (
            as_structure(row.pop(name, None), name) for name in ("messages", "rejected_messages")
        )
    elif "rejected_response" in row and "chosen" not in row:
        turns = as_structure(row.get("messages"), "'messages'")
        if "chosen_response" not in row and isinstance(turns, list) and turns:
            start = _after_last_question(turns)
            row["messages"], row["chosen"] = turns[:start], turns[start:]
        else:
            row["chosen"] = take(row, "chosen_response", *ANSWER_COLUMNS)
        row["rejected"] = row.pop("rejected_response")
    return row


def _read_answer(row: dict[str, Any], answer: Any, settings: DatasetConfig, sees_images: bool) -> Reading:
    if settings.form == "prompt_completion" and not isinstance(answer, list):
        return read_row(row | {"completion": answer}, {}, "auto", sees_images)
    turns = take_answer({"answer": answer}, "answer", TurnReader(sees_images))
    if turns and turns[0]["role"] != "assistant":  # it holds its prompt
        others = {name: value for name, value in row.items() if name not in QUESTION_COLUMNS}
        return read_row(others | {"messages": answer}, {}, "auto", sees_images)
    if not any(is_filled(row.get(name)) for name in QUESTION_COLUMNS):
        raise BadRow(_NO_PROMPT)
    # The prompt is read as that of a row with one answer. Some data sets hold other texts beside the pair.
    asked = {name: value for name, value in row.items() if name not in ("text", *ANSWER_COLUMNS)}
    reading = read_row(asked | {"chosen": "an answer"}, {}, "auto", sees_images)
    assert isinstance(reading.content, Conversation)
    reading.content.messages[-1:] = turns
    return reading


def _read_whole_texts(row: dict[str, Any], texts: list[str]) -> list[Reading]:
    """Read a pair whose two texts each include the prompt, which is taken to be their common prefix."""
    prompt = _LAST_WORD.sub("", os.path.commonprefix(texts))
    if not prompt.strip():
        raise BadRow(_NO_PROMPT)
    unused = {name: value for name, value in row.items() if is_filled(value)}
    return [Reading("pairs", Text(prompt, text[len(prompt) :]), [], unused, set()) for text in texts]


def _untrain_common_turns(chosen: Conversation, rejected: Conversation) -> None:
    shared = 0
    while (
        shared < min(len(chosen.messages), len(rejected.messages)) - 1
        and chosen.messages[shared] == rejected.messages[shared]
    ):
        shared += 1
    for conversation in (chosen, rejected):
        for turn in conversation.messages[:shared]:
            if turn["role"] == "assistant":
                turn["weight"] = 0


def read_pair(value: Any, settings: DatasetConfig, sees_images: bool) -> tuple[Reading, Reading]:
    row = _with_usual_names(renamed_row(value, settings))
    mapped = [name for name in settings.columns if name in row]
    if not {"chosen", "rejected"} <= row.keys():
        hint = " A row with one answer and a label needs preference.loss=kto." if row.keys() & set(MARK_COLUMNS) else ""
        raise BadRow(
            missing_column(list(map(str, value)), settings.columns)
            or f"its columns are {listing(map(repr, value))}, and a pair needs 'chosen' and 'rejected'. "
            f"dataset.columns maps others.{hint}"
        )
    answers = [row.pop("chosen"), row.pop("rejected")]
    if None in answers:
        raise BadRow("one of its answers is null")
    if not any(is_filled(row.get(name)) for name in QUESTION_COLUMNS):
        row = {name: value for name, value in row.items() if name not in QUESTION_COLUMNS}
        if question := take(row, "query", "input"):
            row["question"] = question
    if all(isinstance(answer, str) for answer in answers) and not row.keys() & set(QUESTION_COLUMNS):
        chosen, rejected = _read_whole_texts(row, [as_text(answer, "an answer") for answer in answers])
    else:
        chosen, rejected = (_read_answer(row, answer, settings, sees_images) for answer in answers)
    if isinstance(chosen.content, Conversation) and isinstance(rejected.content, Conversation):
        _untrain_common_turns(chosen.content, rejected.content)
    return chosen._replace(mapped=mapped), rejected


def _parted_at_last_common_token(chosen: Example, rejected: Example) -> list[Example]:
    """Start training both answers at the same position, where one of them has merged with the prompt's last token."""
    (first, _), (second, _) = pair = [chosen, rejected]
    count = min(len(first), len(second))
    common = int(np.append(first[:count] != second[:count], True).argmax())
    starts = [int(trained.argmax()) for _, trained in pair]
    if abs(starts[0] - starts[1]) > 2 or min(starts) - common > 2:  # their prompts differ in more than that
        return pair
    for (_, trained), start in zip(pair, starts, strict=True):
        trained[min(common, *starts) : start] = trained.any()
    return pair


class PairEncoder(Encoder):
    sample_columns = ["desirable"]  # noqa: RUF012
    header_names = ("chosen", "rejected", "rejected_response", "rejected_messages", "preferred_output")
    one_example = True

    def _one_example(self, content: Conversation | Text, folder: Path | None, tally: RowCounts) -> EncodedRow:
        encoded = self._encode_content(content, folder, tally)
        return encoded._replace(examples=encoded.examples[:1] or [(np.zeros(0, np.int32), np.zeros(0, bool))])

    def _unless_identical(self, encoded: EncodedRow, tally: RowCounts) -> EncodedRow:
        if not encoded.examples:
            return encoded
        (chosen_ids, _), (rejected_ids, _) = encoded.examples
        if np.array_equal(chosen_ids, rejected_ids):
            tally.counts["identical"] += 1
            return EncodedRow(key=encoded.key)
        return encoded

    def _encode_row(self, row: Row, tally: RowCounts) -> EncodedRow:
        pair, row_tally = read_pair(row.value, self.settings, bool(self.processor)), RowCounts()
        sides = [self._one_example(reading.content, row.folder, row_tally) for reading in pair]
        (chosen,), (rejected,), images = sides[0].examples, sides[1].examples, sides[0].images
        if sides[1].images != images:
            raise BadRow("its two answers have different images. Both must follow the same ones")
        count_reading(pair[0], tally)
        tally.add_as_one_row(row_tally)
        tally.forms["pairs"] += 1
        key = row_key(*(reading.content for reading in pair), *(file_checksum(self.folder / name) for name in images))
        if not all(trained.any() for _, trained in (chosen, rejected)):
            tally.counts["dropped"] += 1
            return EncodedRow(key=key)
        encoded = EncodedRow(_parted_at_last_common_token(chosen, rejected), images, [[1], [0]], key=key)
        return self._unless_identical(self._within_limit(encoded, is_sample=True, tally=tally), tally)


def _read_marked(value: Any, settings: DatasetConfig, sees_images: bool) -> tuple[Reading, bool] | None:
    """Returns a KTO row's answer and whether it is a good one, or None if the row has no label or is a pair."""
    row = renamed_row(value, settings)
    if not row.keys() & set(MARK_COLUMNS) or "chosen" in row:
        return None
    mapped, mark = [name for name in settings.columns if name in row], take(row, *MARK_COLUMNS)
    if not (is_false(mark) or is_true(mark)):
        raise BadRow(f"its label is {mark!r:.40}, and KTO needs true or false")
    reading = read_row(row, {}, settings.form, sees_images)
    if isinstance(reading.content, Conversation):
        *earlier, last = reading.content.messages
        messages = [*untrained_turns(earlier), last]
        reading = reading._replace(content=dataclasses.replace(reading.content, messages=messages))
    return reading._replace(mapped=mapped), not is_false(mark)


class KtoEncoder(PairEncoder):
    """Encodes answers that are labelled good or bad. A pair counts as one good answer and one bad one."""

    def _encode_row(self, row: Row, tally: RowCounts) -> EncodedRow:
        if (marked := _read_marked(row.value, self.settings, bool(self.processor))) is None:
            return super()._encode_row(row, tally)
        reading, is_desirable = marked
        count_reading(reading, tally)
        tally.forms["good answers" if is_desirable else "bad answers"] += 1
        encoded = self._one_example(reading.content, row.folder, tally)._replace(columns=[[is_desirable]])
        return self._within_limit(encoded, is_sample=True, tally=tally)


class PairPrompter(Prompter):
    """Makes prompts from preference rows. A pair's reference answer is the chosen one."""

    def has_reference(self, row: Row) -> bool:
        marked = _read_marked(row.value, self.settings, bool(self.processor))
        return marked is None or marked[1]

    def _content(self, value: Any) -> Conversation | Text:
        marked = _read_marked(value, self.settings, bool(self.processor))
        reading, _ = marked or read_pair(value, self.settings, bool(self.processor))
        return reading.content
