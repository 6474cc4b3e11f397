"""The forms that rows come in, each turned into a conversation, a completion or a document."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memtune.data import image_marks
from memtune.data.rows import BadRow, check_nesting
from memtune.data.turns import (
    REASONING_KEYS,
    Message,
    as_structure,
    as_text,
    exchange,
    plain_keys,
    plain_name,
    read_turns,
    reasoning_of,
)
from memtune.errors import listing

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
    ],
    "text": [("text",)],
}
COLUMNS = {"system", "history", "context", "tools", *REASONING_KEYS, *image_marks.COLUMNS} | {
    column for signatures in _SIGNATURES.values() for signature in signatures for column in signature
}


@dataclass
class Conversation:
    messages: list[Message]  # OpenAI's form. A message with "weight": 0 is not trained.
    tools: list[Any] | None = None
    images: list[Any] = field(default_factory=list)  # one for each mark in the turns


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
    unused: list[str]  # its filled columns that the form does not read


def rename_columns(row: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    row = plain_keys(row)
    theirs = {ours: plain_name(name) for ours, name in columns.items()}
    kept = {name: value for name, value in row.items() if name not in theirs.values() and name not in theirs}
    return kept | {ours: row[name] for ours, name in theirs.items() if name in row}


def detect_form(row: dict[str, Any], wanted: str = "auto") -> tuple[str, tuple[str, ...]] | None:
    fitting = [
        (form, signature)
        for form, signatures in _SIGNATURES.items()
        for signature in signatures
        if wanted in ("auto", form) and all(column in row for column in signature)
    ]
    # In a table that mixes forms, the other forms' columns are there, but null.
    filled = [(form, columns) for form, columns in fitting if all(row[column] is not None for column in columns)]
    return next(iter(filled or fitting), None)


def _pair(row: dict[str, Any], asked: str, answered: str) -> list[Message]:
    history = as_structure(row.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history is not a list of [question, answer] pairs")
    messages = [m for pair in history for m in exchange(*(as_text(part, "history", needed=True) for part in pair))]
    parts = [as_text(row.get(column), f"'{column}'") for column in dict.fromkeys((asked, "input", "context"))]
    if not any(parts) and (row[asked] is None or asked == "input"):
        raise BadRow(
            f"'{asked}' is null" if row[asked] is None else "it has no 'instruction', and its 'input' is empty"
        )
    messages += exchange("\n\n".join(filter(None, parts)), as_text(row[answered], f"'{answered}'", needed=True))
    messages[-1] |= reasoning_of(row)
    return messages


def _conversation(row: dict[str, Any], form: str, signature: tuple[str, ...], sees_images: bool) -> Conversation:
    images: list[Any] | None = [] if sees_images else None
    if form == "messages":
        messages = read_turns(row[signature[0]], f"'{signature[0]}'", images)
    elif form != "prompt_completion":
        messages = _pair(row, *signature)
    else:
        prompt, answer = read_turns(row["prompt"], "'prompt'", images), row["completion"]
        last = (
            read_turns(answer, "'completion'", images)
            if isinstance(answer, list)
            else exchange("", as_text(answer, "'completion'", True))[1:]
        )
        messages = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt] + last
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("it has no assistant turn to train on")
    system = as_text(row.get("system"), "'system'")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = as_structure(row.get("tools"), "'tools'") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("'tools' is not a list of objects")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    column = next((row[name] for name in image_marks.COLUMNS if row.get(name)), None)
    return Conversation(messages, tools or None, [] if images is None else image_marks.place(messages, images, column))


def read_row(value: Any, columns: dict[str, str], wanted: str, sees_images: bool = False) -> Reading:
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, str | list):
        value, columns = {"text" if isinstance(value, str) else "messages": value}, {}
    if not isinstance(value, dict):
        raise BadRow(f"it is {json.dumps(value, default=repr)[:40]}, where an object belongs")
    check_nesting(value)
    row = rename_columns(value, columns)
    if not (found := detect_form(row, wanted)):
        needed = "; ".join(" + ".join(s[0]) for form, s in _SIGNATURES.items() if wanted in ("auto", form))
        raise BadRow(
            f"its columns are {listing(map(repr, value))}, and memtune needs {needed}. dataset.columns maps others"
        )
    form, signature = found
    read = set(signature)
    content: Conversation | Text
    if form == "text":
        content = Text("", as_text(row["text"], "'text'", needed=True), is_document=True)
    elif form == "prompt_completion" and not isinstance(row["prompt"], list):
        content = Text(as_text(row["prompt"], "'prompt'"), as_text(row["completion"], "'completion'", needed=True))
    else:
        content = _conversation(row, form, signature, sees_images)
        read = (read - {"images"}) | {"system", "tools"}
        if sees_images:
            read.update(image_marks.COLUMNS)
        if form in ("alpaca", "question_answer"):
            read.update(("input", "context", "history", *REASONING_KEYS))
    unused = [name for name in row.keys() - read if row[name] not in (None, "", [])]
    return Reading(form, content, [name for name in columns if name in row], unused)
