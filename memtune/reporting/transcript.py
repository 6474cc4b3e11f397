"""An episode's turns as text for people to read."""

import json
from collections.abc import Iterable
from typing import Any


def transcript(messages: Iterable[dict[str, Any]]) -> str:
    """A line for each call and each result, among the model's own words."""
    lines = []
    for message in messages:
        if message["role"] == "tool":
            lines.append(f"[result] {message['content']}")
            continue
        if reasoning := message.get("reasoning_content"):
            lines.append(f"[reasoning] {reasoning}")
        if text := message["content"]:
            lines.append(text if message["role"] == "assistant" else f"[{message['role']}] {text}")
        for call in (call["function"] for call in message.get("tool_calls", ())):
            lines.append(f"[call] {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}")
    return "\n".join(lines)
