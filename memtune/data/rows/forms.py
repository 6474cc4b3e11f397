"""The forms that rows come in, each turned into a conversation, a completion or a document."""

import contextlib
import itertools
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memtune.data.images import marks
from memtune.data.rows.row import BadRow, check_nesting
from memtune.data.rows.tools import read_tools
from memtune.data.rows.turns import REASONING_KEYS, Message, TurnReader, exchange, take_reasoning
from memtune.data.rows.values import (
    accepted_answers,
    are_turns,
    as_structure,
    as_text,
    as_text_or_json,
    is_filled,
    is_parts,
    plain_keys,
    plain_name,
    take,
    turns_or_text,
)
from memtune.errors import listing, suggestion

_ANSWERS = ("answer", "output", "response", "completion")
# For each form, the sets of columns that show it. The first form that fits is taken.
_SIGNATURES: dict[str, list[tuple[str, ...]]] = {
    "messages": [("messages",), ("conversations",), ("conversation",), ("texts", "images")],
    "alpaca": [("instruction", "output"), ("instruction", "response"), ("input", "output")],
    "prompt_completion": [("prompt", "completion")],
    "question_answer": [
        ("question", "answer"),
        ("prompt", "response"),
        ("question", "response"),
        ("query", "response"),
        ("problem", "solution"),
        *itertools.product(("question", "prompt", "instruction", "problem", "query", "input"), _ANSWERS),
        ("question", "solution"),
        ("user", "assistant"),
        ("human", "assistant"),
    ],
    "text": [("text",)],
}
# Of a pair of answers, the chosen one is read. These are tried last, and stand for a conversation.
_PAIR_SIGNATURES = [(asked, "chosen") for asked in ("prompt", "question", "instruction", "problem")] + [
    ("chosen", "rejected")
]
QUESTION_COLUMNS = ("messages", "conversations", "conversation", "prompt", "question", "instruction", "problem")
ANSWER_COLUMNS = (*_ANSWERS, "solution", "assistant")
MARK_COLUMNS = ("label", "kto_tag")  # they say whether an answer is good
_PLURALS = ("questions", "prompts", "instructions", "inputs", "answers", "responses", "outputs", "completions")
# A table holds these as JSON text.
_MAY_BE_TURNS = (
    "prompt", "completion", "chosen", "rejected", "preferred_output", "non_preferred_output", "rejected_response",
)  # fmt: skip
IMAGES_NOT_READ = "it has images, which this method does not read"
_MEDIA_FILES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".wav", ".mp3", ".flac", ".ogg", ".m4a")
COLUMNS = {
    "chosen",
    "rejected",
    "label",
    "system",
    "history",
    "context",
    "tools",
    "chat_template_kwargs",
    "text_pair",
    "input_ids",
    "labels",
    "weights",
    *REASONING_KEYS,
    *marks.COLUMNS,
} | {column for signatures in _SIGNATURES.values() for signature in signatures for column in signature}


@dataclass
class Conversation:
    messages: list[Message]  # OpenAI's form. A message with "weight": 0 is not trained.
    tools: list[Any] | None = None
    images: list[Any] = field(default_factory=list)  # one for each mark in the turns
    variables: dict[str, Any] = field(default_factory=dict)  # the row's own, for the chat template


@dataclass
class Text:
    """Text that no chat template touches. Only what follows the prompt is trained."""

    prompt: str
    completion: str
    is_document: bool = False


class Reading(NamedTuple):
    form: str
    content: Conversation | Text
    mapped: list[str]  # the names in dataset.columns that the row has
    unused: dict[str, Any]  # its filled columns that the form does not read
    unread_keys: set[str]  # the same for the keys of its turns
    lists_answers: bool = False  # its `answer` is a plain list, which may be one answer or several


def rename_columns(row: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    row = plain_keys(row)
    theirs = {ours: plain_name(name) for ours, name in columns.items()}
    kept = {name: value for name, value in row.items() if name not in theirs.values() and name not in theirs}
    row = kept | {ours: row[name] for ours, name in theirs.items() if name in row}
    for plural in _PLURALS:
        value = row.get(plural)
        if plural[:-1] not in row and (
            isinstance(value, str | int | float) or (plural == "answers" and accepted_answers(value))
        ):
            row[plural[:-1]] = row.pop(plural)
    return row | {name: turns_or_text(row[name]) for name in _MAY_BE_TURNS if name in row}


def rename_where_present(row: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    """As `rename_columns`, for a row to ask about, which may have the training data's names or memtune's own."""
    names = plain_keys(row)
    return rename_columns(row, {ours: theirs for ours, theirs in columns.items() if plain_name(theirs) in names})


def missing_column(names: list[str], columns: dict[str, str]) -> str:
    """Returns a sentence about a name in dataset.columns that looks like a typo for one of `names`, or an empty string."""
    for theirs in columns.values():
        if plain_name(theirs) not in map(plain_name, names) and (hint := suggestion(theirs, names)):
            return f"dataset.columns names '{theirs}', and there is no such column.{hint}"
    return ""


def _is_an_answer(chosen: Any) -> bool:
    """Whether the value of a `chosen` column is an answer, and not a true/false flag."""
    return isinstance(chosen, str | list | dict) and plain_name(chosen) not in ("true", "false")


def detect_form(row: dict[str, Any], wanted: str = "auto") -> tuple[str, tuple[str, ...]] | None:
    signatures = [
        (form, columns) for form, listed in _SIGNATURES.items() for columns in listed if wanted in ("auto", form)
    ]
    if wanted == "auto" and _is_an_answer(row.get("chosen")) and not is_filled(row.get("text")):
        signatures += [("chosen", columns) for columns in _PAIR_SIGNATURES]
    fitting = [(form, columns) for form, columns in signatures if all(column in row for column in columns)]

    def fullness(entry: tuple[str, tuple[str, ...]]) -> tuple[bool, ...]:
        """Rank a form by its filled columns. In a table that mixes forms, the others' columns are there but null or empty."""
        values = [row[column] for column in entry[1]]
        return any(map(is_filled, values)), None not in values, is_filled(values[-1]) and entry[0] != "text"

    return max(fitting, key=fullness, default=None)


def _take_question(row: dict[str, Any], asked: str) -> list[Message]:
    """Remove the question and its history from the row, and return them as turns."""
    history = as_structure(row.pop("history", None), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history is not a list of [question, answer] pairs")
    messages = [m for pair in history for m in exchange(*(as_text(part, "history", needed=True) for part in pair))]
    is_null = row[asked] is None
    parts = [as_text_or_json(row.pop(column, None), f"'{column}'") for column in (asked, "input", "context")]
    if not any(parts) and (is_null or asked == "input"):
        raise BadRow(f"'{asked}' is null" if is_null else "it has no 'instruction', and its 'input' is empty")
    return [*messages, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def take_answer(row: dict[str, Any], column: str, reader: TurnReader) -> list[Message]:
    """Remove a column from the row, and return its turns. Plain text becomes one assistant turn."""
    value = row.pop(column)
    if are_turns(value):
        return reader.read(value if isinstance(value, list) else [value], f"'{column}'")
    if column == "answer" and (accepted := accepted_answers(value)):
        value = accepted[0]
    answer = {"role": "assistant", "content": value if is_parts(value) else as_text_or_json(value, f"'{column}'", True)}
    return reader.read([answer | {"reasoning_content": take_reasoning(row)}], f"'{column}'")


def untrained_turns(messages: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def _take_exchange(row: dict[str, Any], asked: str, answered: str, reader: TurnReader) -> list[Message]:
    """Remove a question and its answer from the row. Either may be a text, or turns."""
    answer = take_answer(row, answered, reader)
    asks_in_turns = isinstance(row.get(asked), list) and (asked == "prompt" or are_turns(row[asked]))
    has_question = any(turn["role"] == "user" for turn in answer) and answer[0]["role"] != "assistant"
    if has_question and (answered == "chosen" or not asks_in_turns):
        if any(row.get(asked) == turn["content"] for turn in answer):  # it holds its prompt too
            del row[asked]
        return answer
    if asked == answered:
        raise BadRow(
            "it is a pair of texts with no prompt. dataset.columns.text=chosen trains on the chosen one, whole"
        )
    if asks_in_turns:
        return untrained_turns(reader.read(row.pop(asked), f"'{asked}'")) + answer
    return reader.read(_take_question(row, asked), f"'{asked}'") + answer


def _take_turns(row: dict[str, Any], form: str, signature: tuple[str, ...], reader: TurnReader) -> list[Message]:
    first, last = signature[0], signature[-1]
    if form != "messages":
        return _take_exchange(row, first, "chosen" if form == "chosen" else last, reader)
    messages = reader.read(row.pop(first), f"'{first}'")
    if _is_an_answer(row.get("chosen")) and row["chosen"] and messages and messages[-1]["role"] != "assistant":
        messages += take_answer(row, "chosen", reader)
    return messages


def _take_conversation(row: dict[str, Any], form: str, signature: tuple[str, ...], reader: TurnReader) -> Conversation:
    messages = _take_turns(row, form, signature, reader)
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("it has no assistant turn to train on")
    system = as_text(row.get("system"), "'system'")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if system == messages[0]["content"]:
        row.pop("system", None)
    tools = read_tools(take(row, "tools")) or None
    if not tools and "functions" in row:  # OpenAI's older name, which other data uses for other things
        with contextlib.suppress(BadRow):
            tools = read_tools(row["functions"]) or None
            del row["functions"]
    if not isinstance(
        variables := as_structure(row.pop("chat_template_kwargs", None), "chat_template_kwargs") or {}, dict
    ):
        raise BadRow("chat_template_kwargs is not a mapping")
    if reader.images is None:
        return Conversation(messages, tools, variables=variables)
    for column in ("video", "videos", "audio", "audios"):
        value = row.get(column)
        if is_filled(value) and (isinstance(value, list | dict | bytes) or str(value).lower().endswith(_MEDIA_FILES)):
            raise BadRow(
                f"it has '{column}', and memtune reads neither video nor audio. model.vision=false trains on its text alone"
            )
    return Conversation(messages, tools, marks.place(messages, reader.images, take(row, *marks.COLUMNS)), variables)


def read_row(value: Any, columns: dict[str, str], wanted: str, sees_images: bool = False) -> Reading:
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, str | list):
        value, columns = {"text" if isinstance(value, str) else "messages": value}, {}
    if not isinstance(value, dict):
        raise BadRow(f"it is {json.dumps(value, default=repr)[:40]}, where an object belongs")
    check_nesting(value)
    row = rename_columns(value, columns)  # each column is taken out of this copy as it is read
    if not (detected := detect_form(row, wanted)):
        needed = "; ".join(" + ".join(s[0]) for form, s in _SIGNATURES.items() if wanted in ("auto", form))
        raise BadRow(
            missing_column(list(map(str, value)), columns)
            or f"its columns are {listing(map(repr, value))}, and memtune needs {needed}. dataset.columns maps others"
        )
    form, signature = detected
    mapped, reader = [name for name in columns if name in row], TurnReader(sees_images)
    listed = row["answer"] if "answer" in signature and "answers" not in map(plain_name, value) else None
    lists_answers = isinstance(listed, list) and len(accepted_answers(listed)) > 1
    content: Conversation | Text
    if form == "text":
        content = Text("", as_text(row.pop("text"), "'text'", needed=True), is_document=True)
    elif form == "prompt_completion" and not (isinstance(row["prompt"], list) or are_turns(row["completion"])):
        prompt, completion = row.pop("prompt"), row.pop("completion")
        content = Text(as_text(prompt, "'prompt'"), as_text_or_json(completion, "'completion'", True))
    else:
        content = _take_conversation(row, form, signature, reader)
    unused = {name: item for name, item in row.items() if is_filled(item)}
    return Reading(form, content, mapped, unused, reader.unread, lists_answers)
