"""Writing answers with a model's own `generate`: for one that cannot decode in stages, or cannot with images."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch

from memtune.generation.answers import Answer, Turns
from memtune.generation.decoding import Record
from memtune.generation.memory import Allotment
from memtune.generation.model import RunningModel
from memtune.generation.sampling import Sampling
from memtune.runtime import ranks
from memtune.runtime.device import send

_TOKENS_IN_A_TURN = 2048  # an answer grows by at most this, or by as many tokens as it has if that is more


def _growth(answer: Answer) -> int:
    return min(answer.tokens_left, max(_TOKENS_IN_A_TURN, len(answer.tokens)))


def _batches(answers: Sequence[Answer], allotment: Allotment, turns: Turns) -> Iterator[list[Answer]]:
    """Batches of answers of one length, and with the same images. A rank that has none left gets empty batches."""

    def group(answer: Answer) -> tuple[int, int]:
        return image_numbers.setdefault(id(answer.images), len(image_numbers)), answer.length

    image_numbers: dict[int, int] = {}
    waiting = sorted(answers, key=group)
    while ranks.all_max(len(waiting)):
        batch = []
        if waiting:
            size = min(allotment.rows, max(1, allotment.slots // (waiting[0].length + _growth(waiting[0]))))
            _, alike = next(itertools.groupby(waiting[:size], group))
            batch = list(alike)
        yield batch
        waiting = waiting[len(batch) :] + [answer for answer in batch if not answer.is_finished]
        turns.meanwhile()
        waiting += sorted(turns.next_turns(len(waiting)), key=group)


def _write_batch(
    model: RunningModel, batch: Sequence[Answer], sampling: Sampling, stop_ids: Collection[int]
) -> Iterator[tuple[list[int], list[float]]]:
    first, count, logprobs = batch[0], min(map(_growth, batch)), []
    draws = np.stack([answer.draws.random(count, np.float32) for answer in batch], axis=1)
    draws_by_step = iter(send(torch.from_numpy(draws), model.device))

    def choose(logits: torch.Tensor) -> torch.Tensor:
        tokens, of_these = sampling.choose(logits, next(draws_by_step))
        logprobs.append(of_these)
        return tokens

    inputs = {"input_ids": torch.from_numpy(np.stack([answer.all_tokens() for answer in batch]))}
    if first.images:  # a processor joins those of several examples in the same way
        inputs |= {name: torch.cat([tensor] * len(batch)) for name, tensor in first.images().items()}
    with model.weights_fetched_on_use():
        inputs = {name: send(tensor, model.device) for name, tensor in inputs.items()}
        tokens = model.decoder.generate_alone(inputs, choose, stop_ids, count)
    return zip(tokens.cpu().tolist(), torch.stack(logprobs[: tokens.shape[1]], dim=1).cpu().tolist(), strict=True)


def write_by_own_loop(
    model: RunningModel,
    answers: Sequence[Answer],
    allotment: Allotment,
    sampling: Sampling,
    stop_ids: Collection[int],
    record: Record,
    turns: Turns,
) -> None:
    """All ranks must call this together."""
    for batch in _batches(answers, allotment, turns):
        if not batch:  # this rank still takes part in gathering the weights
            _write_batch(model, [Answer(0, np.zeros(1, np.int64), 1, np.random.default_rng(0))], sampling, stop_ids)
            continue
        for answer, (tokens, logprobs) in zip(batch, _write_batch(model, batch, sampling, stop_ids), strict=True):
            record(answer, tokens, logprobs)
