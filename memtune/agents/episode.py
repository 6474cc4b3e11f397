"""An episode: all that followed one prompt, as messages for people and rewards, and as tokens and a mask for training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from memtune.data.batching.batch import IGNORED
from memtune.data.chat.replies import Reply
from memtune.data.rows.turns import Message
from memtune.data.tokens.prompts import Prompt


@dataclass
class TokenSequence:
    """Turns that were all sampled in this one context. `labels` has the model's own tokens, and `IGNORED` for the others."""

    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of the model's own tokens, as the sampler found them

    @property
    def trained_tokens(self) -> int:
        return len(self.labels) - self.labels.count(IGNORED)


@dataclass(eq=False)
class Episode:
    """With no tools it has one turn. It has one sequence, unless the chat template writes earlier turns anew."""

    prompt: Prompt
    environment: Any = None
    messages: list[Message] = field(default_factory=list)  # the whole conversation, if there are tools
    sequences: list[TokenSequence] = field(default_factory=list)
    prompt_tokens: int = 0
    turns: int = 0
    calls: int = 0
    failed_calls: int = 0
    is_cut_off: bool = False  # by a limit on a turn, on the turns or on the tokens
    reply: Reply = field(init=False)  # the last turn, once there is one

    def add_turn(self, context: Sequence[int], sampled: Sequence[int], logprobs: Sequence[float]) -> None:
        if not self.sequences or list(context[: len(self.sequences[-1].ids)]) != self.sequences[-1].ids:
            self.sequences.append(TokenSequence())
        sequence = self.sequences[-1]
        sequence.labels += [IGNORED] * (len(context) - len(sequence.ids)) + list(sampled)
        sequence.ids = [*context, *sampled]
        sequence.logprobs += logprobs
        self.prompt_tokens, self.turns = self.prompt_tokens or len(context), self.turns + 1

    @property
    def trained_tokens(self) -> int:
        return sum(sequence.trained_tokens for sequence in self.sequences)

    @property
    def completion_ids(self) -> list[int]:
        return self.sequences[-1].ids[self.prompt_tokens :]
