"""Rows for a score head: a text or a conversation with a label or a number, or a pair for a reward model.

Plain text is tokenised as `tokenizer(text)` does, and a conversation as the chat template writes it. So an export is
used with no further rule. The score is read at the last token.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memtune.data.rows.counts import RowCounts
from memtune.data.rows.forms import ANSWER_COLUMNS, IMAGES_NOT_READ, Conversation, Text, missing_column, take_answer
from memtune.data.rows.keys import row_key
from memtune.data.rows.row import BadRow, NumberCell, Row
from memtune.data.rows.turns import Message, TurnReader
from memtune.data.rows.values import are_turns, as_structure, as_text, is_filled
from memtune.data.tokens.encoder import EncodedRow, Encoder, count_reading
from memtune.data.tokens.prompts import Prompt, Prompter
from memtune.data.tokens.text import Example
from memtune.errors import listing, notice
from memtune.methods.preference.rows import PairEncoder, read_pair, renamed_row

_TEXTS = (
    "text",
    "sentence",
    "prompt",
    "question",
    "instruction",
    "premise",
    "sentence1",
    "text1",
    "text_a",
    "question1",
    "query",
)
# Any of these follows the first text, after a blank line.
_SECOND_TEXTS = ("text_pair", "hypothesis", "sentence2", "text2", "text_b", "question2", "input", "context", "passage")
# So does an answer that the label judges. Beside a `category` it is a reply that a served classifier would not have.
_ANSWERS, _CLASSES = ("response", "completion", "answer", "output"), ("category", "target")
_TURNS = ("messages", "conversations", "conversation")
_LABELS = ("label", "labels", "category", "target", "score")
_GROUPED_DIGITS = re.compile(r"[-+]?\d{1,3}(,\d{3})+\.\d+|[-+]?\d{1,3}(,\d{3}){2,}")  # 1,250 may be a decimal comma


def _take_input(row: dict[str, Any]) -> Conversation | Text:
    for name in (*_TURNS, "prompt"):
        if is_filled(row.get(name)) and (name in _TURNS or are_turns(row[name])):
            reader = TurnReader(sees_images=False)
            messages = reader.read(row.pop(name), f"'{name}'")
            answered = next((column for column in ANSWER_COLUMNS if is_filled(row.get(column))), None)
            if answered and messages[-1]["role"] != "assistant":
                messages += take_answer(row, answered, reader)
            return Conversation(messages)
    names = [name for name in _TEXTS if is_filled(row.get(name))]
    if names[:2] == ["sentence", "question"]:  # as QNLI has them
        names = ["question", "sentence"]
    elif names:
        names = [names[0], *(name for name in (*_SECOND_TEXTS, *_ANSWERS) if is_filled(row.get(name)))]
    if names:
        return Text("\n\n".join(as_text(row.pop(name), f"'{name}'") for name in names), "")
    if row.keys() & {*_TURNS, *_TEXTS}:
        raise BadRow("its text is empty")
    raise BadRow(
        f"its other columns are {listing(map(repr, row)) or 'none'}, and a classifier needs 'text'. dataset.columns maps one"
    )


def _take_label(row: dict[str, Any], is_a_number: bool = False) -> str | None:
    name = next((name for name in _LABELS if name in row), None)
    if name is None or not is_filled(value := row.pop(name)):
        return None
    if isinstance(value, NumberCell) and is_a_number:
        value = float(value.number)
    if isinstance(value, str) and value.strip().startswith("["):
        with contextlib.suppress(BadRow):  # a label may be a word in brackets
            value = as_structure(re.sub(r"(?<=\d) +(?=\d)", ",", value), name)  # NumPy prints no commas
    if isinstance(value, list | dict):
        raise BadRow(f"its '{name}' is a list of values, and memtune trains on one label for each row")
    label = str(value) if isinstance(value, float) else as_text(value, f"'{name}'").strip()
    if label.lower() in ("", "nan"):
        return None
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)  # a table may write 1 as 1.0


def label_of(row: dict[str, Any]) -> str | None:
    return _take_label(dict(row))


def _take_unjudged_answers(row: dict[str, Any]) -> dict[str, Any]:
    if next((name for name in _LABELS if name in row), None) not in _CLASSES:
        return {}
    return {name: row.pop(name) for name in _ANSWERS if name in row}


def as_number(label: str) -> float:
    digits = label.removesuffix("%").strip()
    try:
        number = float(digits.replace(",", "") if _GROUPED_DIGITS.fullmatch(digits) else digits)
    except ValueError:
        return math.nan
    return number / 100 if label.endswith("%") else number


def input_ids(encoder: Encoder, content: Conversation | Text, tally: RowCounts) -> np.ndarray:
    """Returns an input's token ids. A long input may be cut short, but only after `max_seq_len` + 1 of them."""
    texts, limit = encoder.texts, encoder.settings.max_seq_len
    if isinstance(content, Text):
        ids, _ = texts.plain("", content.prompt + content.completion, limit)
        ending = [encoder.tokenizer.eos_token_id] if content.completion else texts.trailing
        return np.array([*texts.leading, *ids, *ending], np.int32)
    tally.counts["chat"] += 1
    conversation = Conversation(encoder.with_system_prompt(content.messages), content.tools)
    fitted = encoder.writer_for(content.variables).fitter.fit(conversation)
    tally.rewrites.update(fitted.template.rewrites)
    ids, _ = texts.plain("", fitted.text, limit)
    return ids


def _examples(encoder: Encoder, contents: Sequence[Conversation | Text], tally: RowCounts) -> list[Example]:
    """Tokenise and truncate one row's inputs. No token is marked as trained, since a score head predicts none."""
    row_tally, limit = RowCounts(), encoder.settings.max_seq_len
    sequences = [input_ids(encoder, content, row_tally) for content in contents]
    row_tally.count_if("cut", max(map(len, sequences)) > limit)
    tally.add_as_one_row(row_tally)
    return [(ids[:limit], np.zeros(len(ids[:limit]), bool)) for ids in sequences]


class LabelEncoder(Encoder):
    sample_columns: list[str] = []  # noqa: RUF012
    header_names = (*_LABELS, *_TEXTS)

    def _labelled(self, examples: list[Example], label: str, tally: RowCounts) -> EncodedRow:
        tally.labels[label] += 1
        return EncodedRow(examples, label=label)

    def _encode_row(self, row: Row, tally: RowCounts) -> EncodedRow:
        columns = renamed_row(row.value, self.settings)
        mapped, has_column = [name for name in self.settings.columns if name in columns], columns.keys() & set(_LABELS)
        unjudged = _take_unjudged_answers(columns)
        if (label := _take_label(columns, self.sample_columns == ["label"])) is None:
            if has_column:
                raise BadRow("its label is empty")
            raise BadRow(
                missing_column(list(map(str, row.value)), self.settings.columns)
                or f"its columns are {listing(map(repr, row.value))}, and a classifier needs 'label'. dataset.columns maps another"
            )
        answer = next((columns[name] for name in _ANSWERS if is_filled(columns.get(name))), None)
        tally.count_if("second text", any(is_filled(columns.get(name)) for name in (*_SECOND_TEXTS, *_ANSWERS)))
        content = _take_input(columns)
        if answer is not None:
            tally.count_labelled_answer(label, str(answer))
        encoded = self._labelled(_examples(self, [content], tally), label, tally)._replace(key=row_key(content))
        tally.forms["labelled"] += 1
        tally.mapped_columns.update(mapped)
        tally.unused_columns.update(name for name, value in (columns | unjudged).items() if is_filled(value))
        return encoded


class NumberEncoder(LabelEncoder):
    sample_columns = ["label"]  # noqa: RUF012

    def _labelled(self, examples: list[Example], label: str, tally: RowCounts) -> EncodedRow:
        if not abs(number := as_number(label)) < 1e30:
            raise BadRow(f"its label is {label!r:.40}, and classification.task=regression needs a number")
        return EncodedRow(examples, columns=[[number]])


class RewardEncoder(PairEncoder):
    def _encode_row(self, row: Row, tally: RowCounts) -> EncodedRow:
        chosen, rejected = read_pair(row.value, self.settings, bool(self.processor))
        if any(isinstance(one.content, Conversation) and one.content.images for one in (chosen, rejected)):
            raise BadRow(IMAGES_NOT_READ)
        examples = _examples(self, [chosen.content, rejected.content], tally)
        count_reading(chosen, tally)
        tally.forms["pairs"] += 1
        return self._unless_identical(
            EncodedRow(examples, columns=[[1], [0]], key=row_key(chosen.content, rejected.content)), tally
        )


class LabelPrompter(Prompter):
    """A prompt is all of the input, and the reference is its label. Of a pair, it is the chosen conversation."""

    def question_row(self, messages: list[Message], images: Sequence[str]) -> dict[str, Any]:
        """Each question is scored by itself."""
        return {"text": messages[-1]["content"]}

    def _scored_input(self, row: dict[str, Any]) -> Conversation | Text:
        return _take_input(row)

    def prompt(self, row: Row, columns: dict[str, Any], needs_answer: bool) -> Prompt:
        value = {"text": row.value} if isinstance(row.value, str) else row.value
        renamed = self._renamed(value) or renamed_row(value, self.settings)
        label: str | None = ""
        if renamed.keys() & {"chosen", "preferred_output", "rejected_response"}:
            chosen, _ = read_pair(value, self.settings, sees_images=False)
            content = chosen.content
        else:
            _take_unjudged_answers(renamed)
            label, content = _take_label(renamed), self._scored_input(renamed)
        shown = content.prompt + content.completion if isinstance(content, Text) else content.messages[-1]["content"]
        ids, columns = (
            input_ids(self, content, RowCounts()),
            columns if label is None else columns | {"reference": label},
        )
        is_cut = len(ids) > self.trained_length
        return Prompt(ids[: self.trained_length].tolist(), None, shown, columns, row.where, is_cut=is_cut)

    def call_prompts(self, row: Row, columns: dict[str, Any], needs_answer: bool) -> Iterator[Prompt]:
        return iter(())


class ChatLabelPrompter(LabelPrompter):
    """Makes prompts for a score head that trained on conversations. A plain text is sent as a user's turn."""

    def _scored_input(self, row: dict[str, Any]) -> Conversation | Text:
        content = _take_input(row)
        if isinstance(content, Text):
            return Conversation([{"role": "user", "content": content.prompt}])
        return content


class ChatRewardPrompter(ChatLabelPrompter):
    def question_row(self, messages: list[Message], images: Sequence[str]) -> dict[str, Any]:
        notice("This scores a question with no answer. To score an answer, give rows of `messages` to --input.")
        return super().question_row(messages, images)
