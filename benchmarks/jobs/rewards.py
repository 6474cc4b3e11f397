"""The reward that both trainers are given."""

import itertools
from typing import Any

_calls = itertools.count()


def brevity(answer: str, row: dict[str, Any]) -> float:
    """Answers that are the same still differ a little, since memtune would skip a group with equal rewards."""
    return -(len(answer) + next(_calls) % 3) / 100
