"""Which answers are being written, and which slots of the cache each one has. The scheduler knows nothing of the model.

A finished answer's row goes to a waiting one. Slots are given out as tokens come. If they run out, the answer that started
last gives its slots up and waits, and its keys are computed again when it goes on.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from memtune.data.batching.prefixes import common_length
from memtune.generation.answers import Answer

_HEADROOM = 128  # tokens that each answer could still add, before another is let in
_REFILL_SHARE = 8  # a prefill reads every weight, so it waits until an eighth of the rows are free


class _Slots:
    """The cache's slots, each with a count of its users. The first is the spare one, which is never given out."""

    def __init__(self, count: int) -> None:
        self.count, self.free = count, count - 1
        self._users = np.zeros(count, np.int32)
        self._stack = np.arange(count - 1, 0, -1, dtype=np.int32)  # reusing a slot touches no new memory on a CPU

    def take(self, count: int) -> np.ndarray:
        self.free -= count
        return self.share(self._stack[self.free : self.free + count][::-1].copy())

    def share(self, slots: np.ndarray) -> np.ndarray:
        self._users[slots] += 1
        return slots

    def release(self, slots: np.ndarray) -> None:
        self._users[slots] -= 1
        unused = slots[self._users[slots] == 0]
        self._stack[self.free : self.free + len(unused)] = unused[::-1]
        self.free += len(unused)


class _Cached(NamedTuple):
    """Tokens whose keys are in these slots."""

    tokens: np.ndarray
    slots: np.ndarray
    is_past_expiry: bool
    images: object  # all images have the same tokens, so only an answer with these very images can share them


class Admitted(NamedTuple):
    """An answer that has got a row. Its tokens from `cached` on, but for the last, must be put in the cache."""

    answer: Answer
    row: int
    cached: int


class Scheduler:
    """`move_row(source, target)` is called when an answer moves to another row, so that the rows in use have no gaps.

    With `expires_after`, the keys of an answer are computed again once it passes that length, as LongRoPE needs.
    """

    def __init__(
        self,
        rows: int,
        slots: int,
        shares_prefixes: bool,
        expires_after: int | None,
        move_row: Callable[[int, int], None],
        image_token: int | None = None,
    ) -> None:
        self.image_token = image_token
        self.rows, self.shares_prefixes, self.expires_after = rows, shares_prefixes, expires_after
        self._pool, self._move_row = _Slots(slots), move_row
        self.waiting = collections.deque[Answer]()
        self.running: list[Answer] = []  # by row
        self.slots: dict[Answer, np.ndarray] = {}  # of the running answers, in the order in which they started
        # The prompt that was let in last. Prompts are sorted, so the next one shares the most with it.
        self._last_prompt: _Cached | None = None
        self._kept: dict[Answer, _Cached] = {}  # of turns that another will follow

    @property
    def slot_count(self) -> int:
        """It grows only if one answer alone needs more. The cache is then empty, and must be built again."""
        return self._pool.count

    def add(self, answers: Sequence[Answer]) -> None:
        """Later turns go before the others, so that their episodes end and free their slots."""
        in_order = sorted(answers, key=lambda answer: answer.prompt.tobytes())
        self.waiting.extendleft(answer for answer in reversed(in_order) if answer.follows)
        self.waiting.extend(answer for answer in in_order if not answer.follows)

    def _is_past_expiry(self, answer: Answer) -> bool:
        return self.expires_after is not None and answer.length > self.expires_after

    def _shared_slots(self, answer: Answer, tokens: np.ndarray) -> np.ndarray:
        """The slots of the longest start of these tokens that the cache has."""
        sources = [self._last_prompt] if self._last_prompt else []
        if answer.follows in self._kept:
            sources = [self._kept[answer.follows]._replace(images=answer.images)]
        elif (
            answer.tokens or answer.follows
        ) and self.shares_prefixes:  # it has waited, so its neighbours in the order started long ago
            sources += [
                _Cached(other.prompt[:-1], slots, self._is_past_expiry(other), other.images)
                for other, slots in self.slots.items()
            ]
        alike = [source for source in sources if source.is_past_expiry == self._is_past_expiry(answer)]
        starts = [one.slots[: common_length(one.tokens, tokens)] for one in alike if one.images is answer.images]
        if answer.images:  # the vision tower gives all of a prompt's features or none
            starts = [start for start in starts if self.image_token not in answer.prompt[len(start) :]]
        return max(starts, key=len, default=np.empty(0, np.int32))

    def _keep_prompt(self, prompt: _Cached | None) -> None:
        if prompt:
            self._pool.share(prompt.slots)
        if self._last_prompt:
            self._pool.release(self._last_prompt.slots)
        self._last_prompt = prompt

    def _free_up(self, needed: int) -> None:
        """Let go of the keys that no running answer needs, until that many slots are free."""
        if self._pool.free < needed:
            self._keep_prompt(None)
        while self._kept and self._pool.free < needed:
            self._pool.release(self._kept.popitem()[1].slots)

    def _make_room_for_one(self, needed: int) -> None:
        self._free_up(self._pool.count)
        if self._pool.free < needed:
            self._pool = _Slots(1 + needed + needed // 4)

    def admit(self) -> list[Admitted]:
        """Give rows to as many of the waiting answers as there is room for."""
        if self.rows - len(self.running) < min(len(self.waiting), self.rows // _REFILL_SHARE):
            return []
        admitted, headroom = (
            [],
            sum(min(answer.tokens_left, _HEADROOM) for answer in self.running) if self.waiting else 0,
        )
        while self.waiting and len(self.running) < self.rows:
            answer = self.waiting[0]
            tokens = answer.all_tokens()[:-1]  # the last one is the input of its first step
            shared = self._shared_slots(answer, tokens)
            headroom += min(answer.tokens_left, _HEADROOM)
            if len(tokens) - len(shared) + headroom > self._pool.free:
                if self.running:
                    break
                self._make_room_for_one(len(tokens) + headroom)
                shared = shared[:0]
            slots = np.concatenate([self._pool.share(shared), self._pool.take(len(tokens) - len(shared))])
            admitted.append(Admitted(answer, len(self.running), len(shared)))
            self.slots[answer] = slots
            self.running.append(self.waiting.popleft())
            if answer.follows in self._kept:
                self._pool.release(self._kept.pop(answer.follows).slots)
            if self.shares_prefixes and not (answer.tokens or answer.follows):
                self._keep_prompt(
                    _Cached(tokens, slots, self._is_past_expiry(answer), answer.images) if self.waiting else None
                )
        return admitted

    def _remove(self, answer: Answer) -> None:
        slots = self.slots.pop(answer)
        if answer.is_finished and answer.goes_on and self.shares_prefixes:
            tokens = answer.all_tokens()[:-1]
            is_past_expiry = self.expires_after is not None and len(tokens) > self.expires_after
            self._kept[answer] = _Cached(tokens, self._pool.share(slots[: len(tokens)]), is_past_expiry, answer.images)
        self._pool.release(slots)
        row, last = self.running.index(answer), self.running.pop()
        if last is not answer:
            self.running[row] = last
            self._move_row(len(self.running), row)
        if not answer.is_finished:
            self.waiting.appendleft(answer)

    def _steps_left(self) -> Iterator[int]:
        for answer in self.running:
            yield answer.tokens_left
            if self.expires_after is not None and answer.length <= self.expires_after:
                yield self.expires_after + 1 - answer.length

    def reserve(self, most_steps: int) -> int:
        """Give each running answer a slot for each of the next steps, and return how many steps that is."""
        steps = min(itertools.chain([most_steps], self._steps_left()))
        self._free_up(steps * len(self.running))
        while self._pool.free < steps * len(self.running):
            self._remove(next(reversed(self.slots)))
        new_slots = self._pool.take(steps * len(self.running)).reshape(-1, steps)
        for answer, new in zip(self.running, new_slots, strict=True):
            self.slots[answer] = np.concatenate([self.slots[answer], new])
        return steps

    def retire(self) -> None:
        """Call this after the steps. It takes out the answers that have finished, and those whose keys have expired."""
        for answer in self.running[::-1]:
            if answer.is_finished or answer.length - 1 == self.expires_after:
                self._remove(answer)
