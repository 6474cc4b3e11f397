"""What a method says of its agent. Nothing here imports torch."""

from collections.abc import Sequence
from typing import NamedTuple


class AgentSettings(NamedTuple):
    section: str  # of the config, for messages
    tools: Sequence[str]
    environment: str | None
    max_turns: int
    max_tokens: int  # in an episode, with its prompt

    @property
    def code(self) -> list[str]:
        return [*self.tools, *filter(None, [self.environment])]
