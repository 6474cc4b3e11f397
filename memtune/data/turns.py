"""The turns of a conversation, from the ways that people spell them to OpenAI's form."""

import json
import math
from typing import Any

from memtune.data import image_marks
from memtune.data.rows import BadRow, check_nesting
from memtune.errors import listing

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}


def plain_name(name: Any) -> str:
    return str(name).strip().strip("\ufeff\u200b").lower()


def plain_keys(values: dict[str, Any]) -> dict[str, Any]:
    plain = {plain_name(key): value for key, value in values.items()}
    if len(plain) < len(values):
        names = [plain_name(key) for key in values if plain_name(key)]
        if len(set(names)) < len(names):
            raise BadRow(f"two of its keys are '{max(names, key=names.count)}', apart from case or spaces")
    return plain


def as_text(value: Any, what: str, needed: bool = False) -> str:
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


def as_structure(value: Any, what: str) -> Any:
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
    if not isinstance(calls, list):
        calls = [calls]
    found = []
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call has no name")
        arguments = as_structure(function.get("arguments", function.get("parameters")), "a tool call's arguments")
        identity = {"id": call["id"]} if call.get("id") else {}
        found.append(
            {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
        )
    return found


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"turn {number} is not an object with a role and content")
    turn = plain_keys(turn)
    spelling = plain_name(turn.get("role", turn.get("from")))
    if spelling not in _ROLE_OF:
        raise BadRow(f"turn {number} has the role '{spelling}'. Use one of: {', '.join(_ROLES)}")
    content, calls = turn.get("content", turn.get("value")), turn.get("tool_calls") or turn.get("function_call")
    if spelling == "function_call":
        content, calls = "", as_structure(content, f"the call in turn {number}")
    if _ROLE_OF[spelling] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {
        "role": _ROLE_OF[spelling],
        "content": as_text(content, f"the content of turn {number}", needed=not calls),
    }
    if calls:
        message["tool_calls"] = _tool_calls(as_structure(calls, "tool_calls"))
    extras = {key: turn[key] for key in ("name", "tool_call_id", "weight") if turn.get(key) is not None}
    if message["role"] != "assistant":
        extras.pop("weight", None)
    return message | extras | reasoning_of(turn)


def reasoning_of(values: dict[str, Any]) -> Message:
    found = [as_text(values[key], key) for key in REASONING_KEYS if values.get(key)]
    return {"reasoning_content": found[0]} if found else {}


def read_turns(value: Any, what: str, images: list[Any] | None) -> list[Message]:
    """`images` collects those in the turns, if the model sees any."""
    turns = as_structure(value, what)
    if not isinstance(turns, list):
        raise BadRow(f"{what} is not a list of turns")
    if turns and all(isinstance(turn, dict) and {"user", "assistant"} <= turn.keys() for turn in turns):
        turns = [message for pair in turns for message in exchange(pair["user"], pair["assistant"])]
    turns = turns if images is None else image_marks.lift_parts(turns, images)
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
