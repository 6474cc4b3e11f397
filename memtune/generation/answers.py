"""The state of an answer that is being generated, the check of its prompt, and its text."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from memtune.errors import UserError
from memtune.runtime.tensors import Tensors


class Tokens(list[int]):
    """An answer's token ids. `logprobs` has the log-probability of each under the model that wrote it, at the temperature of
    sampling (1 for greedy answers), and before `top_p` and `top_k` cut any token off."""

    def __init__(self, ids: Iterable[int] = ()) -> None:
        super().__init__(ids)
        self.logprobs: list[float] = []


class Stops:
    """What ends an answer: one of the token `ids`, or the token that completes one of the `strings`."""

    def __init__(self, ids: Collection[int], strings: Collection[str] = (), tokenizer: Any = None) -> None:
        strings = () if strings is None else strings
        self.ids = set(ids)
        self.strings: list[Any] = list(strings) if isinstance(strings, list | tuple | set) else [strings]
        if not all(isinstance(string, str) and string for string in self.strings):
            raise UserError(f"stop_strings is {strings!r}. Give a list of texts, none of them empty.")
        if self.strings and tokenizer is None:
            raise UserError("stop_strings needs a tokenizer to read the answers with. Pass tokenizer=data.tokenizer.")
        self._tokenizer = tokenizer
        # A token has at least one byte. The first one that is decoded may lose its leading space.
        self._reach = 1 + max((len(string.encode()) for string in self.strings), default=0)

    def end(self, tokens: Sequence[int]) -> bool:
        """Whether the last of these tokens ends the answer."""
        if tokens[-1] in self.ids or not self.strings:
            return tokens[-1] in self.ids
        # A window that starts inside a character can garble all its bytes, and one of these four starts between two.
        windows = [tokens[-self._reach - extra :] for extra in range(4)]
        texts = self._tokenizer.batch_decode(windows, clean_up_tokenization_spaces=False)
        return any(string in text for text in texts for string in self.strings)


@dataclass(eq=False)
class Answer:
    number: int  # the index of its prompt
    prompt: np.ndarray
    limit: int  # the most tokens that it may have
    draws: np.random.Generator  # gives a number for each of its tokens in turn
    images: Callable[[], Tensors] | None = None  # gives the vision tower's inputs
    tokens: Tokens = field(default_factory=Tokens)
    is_finished: bool = False
    goes_on: bool = False  # another turn will follow it, so its keys are kept as long as there is room
    follows: "Answer | None" = None  # the turn before
    position_shift: int = 0  # what its images add to the positions of the tokens after them

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def tokens_left(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.prompt[-1])

    def all_tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.tokens, np.int64)])

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float], stops: Stops) -> None:
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not self.is_finished:
                self.tokens.append(token)
                self.tokens.logprobs.append(logprob)
                self.is_finished = not self.tokens_left or stops.end(self.tokens)


class Turns:
    """What happens beside the writing. By default an answer has one turn, and nothing else is to be done."""

    longest: int | None = None  # the most tokens in an episode, if it has several turns
    count = 1  # the most turns in one

    def meanwhile(self) -> None:
        """Do some work on the host, while the device writes."""

    def next_turns(self, unfinished: int) -> list[Answer]:
        """The turns to begin now that this many are still being written. With none of those, it waits for any that will come."""
        return []


def checked_prompt(prompt: Any, number: int, vocab_size: int, max_positions: int | None) -> np.ndarray:
    ids = np.asarray(prompt.cpu() if isinstance(prompt, torch.Tensor) else prompt)
    if ids.ndim == 1 and not len(ids):
        raise UserError(f"Prompt {number + 1} is empty. A prompt needs at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise UserError(
            f"Prompt {number + 1} is not a list of token ids. Give a list of such lists, as "
            "tokenizer.apply_chat_template(conversations, add_generation_prompt=True)['input_ids'] is."
        )
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise UserError(
            f"Prompt {number + 1} has ids from {ids.min()} to {ids.max()}, and the model has {vocab_size:,} tokens. "
            "Use the model's own tokenizer."
        )
    if max_positions and len(ids) > max_positions:
        raise UserError(
            f"Prompt {number + 1} has {len(ids):,} tokens, and the model has {max_positions:,} positions. Shorten it."
        )
    return ids.astype(np.int64)


def answer_text(tokens: Sequence[int], stop_ids: Collection[int], tokenizer: Any) -> str:
    if tokens and tokens[-1] in stop_ids:
        tokens = tokens[:-1]
    if tokenizer is None:  # the data is random tokens
        return " ".join(map(str, tokens))
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
