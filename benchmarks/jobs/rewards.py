"""The reward that both trainers are given."""

from typing import Any


def brevity(answer: str, row: dict[str, Any]) -> float:
    return -len(answer) / 100
