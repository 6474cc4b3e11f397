"""The forms that rows come in, each turned into a conversation, a completion or a document."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memtune.data import image_marks
from memtune.data.rows import BadRow, check_nesting
from memtune.errors import listing

Message = dict[str, Any]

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
_REASONING = ("reasoning_content", "reasoning", "thinking")
COLUMNS = {"system", "history", "context", "tools", *_REASONING, *image_marks.COLUMNS} | {
    column for signatures in _SIGNATURES.values() for signature in signatures for column in signature
}
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}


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


def plain_name(name: Any) -> str:
    return str(name).strip().strip("\ufeff\u200b").lower()


def _plain_keys(values: dict[str, Any]) -> dict[str, Any]:
    plain = {plain_name(key): value for key, value in values.items()}
    if len(plain) < len(values):
        names = [plain_name(key) for key in values if plain_name(key)]
        if len(set(names)) < len(names):
            raise BadRow(f"two of its keys are '{max(names, key=names.count)}', apart from case or spaces")
    return plain


def rename_columns(row: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    row = _plain_keys(row)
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


def _text(value: Any, what: str, needed: bool = False) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        if needed:
            raise BadRow(f"{what} is null")
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        if others := [str(part["type"]) for part in value if not isinstance(part.get("text"), str)]:
            raise BadRow(f"{what} holds parts that are not text ({listing(others)})")
        return "".join(part["text"] for part in value)
    raise BadRow(f"{what} is a {type(value).__name__}, where text belongs")


def _structure(value: Any, what: str) -> Any:
    """A list or mapping, which tables and some exports hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{what} is not valid JSON ({error})") from error
    check_nesting([value])
    return value


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call has no name")
        arguments = _structure(function.get("arguments", function.get("parameters")), "a tool call's arguments")
        identity = {"id": call["id"]} if call.get("id") else {}
        found.append(
            {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
        )
    return found


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"turn {number} is not an object with a role and content")
    turn = _plain_keys(turn)
    spelling = plain_name(turn.get("role", turn.get("from")))
    if spelling not in _ROLE_OF:
        raise BadRow(f"turn {number} has the role '{spelling}'. Use one of: {', '.join(_ROLES)}")
    content, calls = turn.get("content", turn.get("value")), turn.get("tool_calls") or turn.get("function_call")
    if spelling == "function_call":
        content, calls = "", _structure(content, f"the call in turn {number}")
    if _ROLE_OF[spelling] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {
        "role": _ROLE_OF[spelling],
        "content": _text(content, f"the content of turn {number}", needed=not calls),
    }
    if calls:
        message["tool_calls"] = _tool_calls(_structure(calls, "tool_calls"))
    extras = {key: turn[key] for key in ("name", "tool_call_id", "weight") if turn.get(key) is not None}
    if message["role"] != "assistant":
        extras.pop("weight", None)
    return message | extras | _reasoning(turn)


def _reasoning(values: dict[str, Any]) -> Message:
    found = [_text(values[key], key) for key in _REASONING if values.get(key)]
    return {"reasoning_content": found[0]} if found else {}


def _turns(value: Any, what: str, images: list[Any] | None) -> list[Message]:
    """`images` collects those in the turns, if the model sees any."""
    turns = _structure(value, what)
    if not isinstance(turns, list):
        raise BadRow(f"{what} is not a list of turns")
    if turns and all(isinstance(turn, dict) and {"user", "assistant"} <= turn.keys() for turn in turns):
        turns = [message for pair in turns for message in _exchange(pair["user"], pair["assistant"])]
    turns = turns if images is None else image_marks.lift_parts(turns, images)
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _pair(row: dict[str, Any], asked: str, answered: str) -> list[Message]:
    history = _structure(row.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history is not a list of [question, answer] pairs")
    messages = [m for pair in history for m in _exchange(*(_text(part, "history", needed=True) for part in pair))]
    parts = [_text(row.get(column), f"'{column}'") for column in dict.fromkeys((asked, "input", "context"))]
    if not any(parts) and (row[asked] is None or asked == "input"):
        raise BadRow(
            f"'{asked}' is null" if row[asked] is None else "it has no 'instruction', and its 'input' is empty"
        )
    messages += _exchange("\n\n".join(filter(None, parts)), _text(row[answered], f"'{answered}'", needed=True))
    messages[-1] |= _reasoning(row)
    return messages


def _conversation(row: dict[str, Any], form: str, signature: tuple[str, ...], sees_images: bool) -> Conversation:
    images: list[Any] | None = [] if sees_images else None
    if form == "messages":
        messages = _turns(row[signature[0]], f"'{signature[0]}'", images)
    elif form != "prompt_completion":
        messages = _pair(row, *signature)
    else:
        prompt, answer = _turns(row["prompt"], "'prompt'", images), row["completion"]
        last = (
            _turns(answer, "'completion'", images)
            if isinstance(answer, list)
            else _exchange("", _text(answer, "'completion'", True))[1:]
        )
        messages = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt] + last
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("it has no assistant turn to train on")
    system = _text(row.get("system"), "'system'")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _structure(row.get("tools"), "'tools'") or []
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
        content = Text("", _text(row["text"], "'text'", needed=True), is_document=True)
    elif form == "prompt_completion" and not isinstance(row["prompt"], list):
        content = Text(_text(row["prompt"], "'prompt'"), _text(row["completion"], "'completion'", needed=True))
    else:
        content = _conversation(row, form, signature, sees_images)
        read = (read - {"images"}) | {"system", "tools"}
        if sees_images:
            read.update(image_marks.COLUMNS)
        if form in ("alpaca", "question_answer"):
            read.update(("input", "context", "history", *_REASONING))
    unused = [name for name in row.keys() - read if row[name] not in (None, "", [])]
    return Reading(form, content, [name for name in columns if name in row], unused)
