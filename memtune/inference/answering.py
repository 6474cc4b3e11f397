"""Having an engine answer many prompts, as text."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from memtune.agents.player import single_turn
from memtune.data.batching.batch import PackedBatch
from memtune.data.tokens.prompts import Prompt
from memtune.engine.engine import Engine
from memtune.errors import NonFiniteError, UserError, counted, notice
from memtune.generation.answers import Answer, Stops
from memtune.generation.generate import Request
from memtune.generation.sampling import Sampling
from memtune.hub.description import stated_positions
from memtune.loading.model import ModelSpec
from memtune.methods.classification.loss import scores
from memtune.runtime import ranks
from memtune.runtime.progress import progress_bar

_CLASSIFIED_AT_ONCE = 1024  # prompts
_MOST_TIMES_THE_POSITIONS = 4


def classify(engine: Engine, prompts: Sequence[Prompt]) -> list[str]:
    """Returns each prompt's likeliest label, or its score as text if the head has one output."""
    labels, groups, room = engine.model.labels or [], list[list[list[int]]](), 0
    for prompt in prompts:
        if len(prompt.ids) > room:
            groups.append([])
            room = engine.loaded.max_tokens
        groups[-1].append(prompt.ids)
        room -= len(prompt.ids)
    batches = (PackedBatch.from_examples([(ids, ids) for ids in group]) for group in groups)
    outputs = [logits for of_batch in engine.forward(batches, scores) for logits in of_batch.tolist()]
    if not all(math.isfinite(logit) for logits in outputs for logit in logits):
        raise NonFiniteError("The classifier's scores are not finite: its weights have diverged.")
    return [labels[logits.index(max(logits))] if len(logits) > 1 else f"{logits[0]:.6g}" for logits in outputs]


def check_lengths(model: ModelSpec, prompts: Sequence[Prompt]) -> None:
    """Call this before the weights load. A model can be asked a little past its positions, though it then answers badly."""
    if cut := sum(prompt.is_cut for prompt in prompts):
        notice(
            f"{counted(cut, 'input')} passed the run's dataset.max_seq_len, so the rest is not read, as in training."
        )
    longest = max(prompts, key=lambda prompt: len(prompt.ids), default=None)
    positions = stated_positions(model.settings)
    if longest and positions and len(longest.ids) > positions:
        problem = f"{longest.where or 'The prompt'} has {len(longest.ids):,} tokens, and the model has {positions:,} positions"
        if len(longest.ids) > _MOST_TIMES_THE_POSITIONS * positions:
            raise UserError(f"{problem}. Shorten it.")
        notice(f"{problem}, so its answer may be poor.")


def _in_order(by_rank: list[list[Any]]) -> list[Any]:
    return [by_rank[index % len(by_rank)][index // len(by_rank)] for index in range(sum(map(len, by_rank)))]


def _classify_all(engine: Engine, prompts: dict[int, Prompt], keep: Callable[[int, str], None]) -> list[str]:
    """Classify in chunks, so that an interruption loses little. All ranks run the same number of chunks."""
    numbers, labels = list(prompts), []
    for start in range(0, ranks.all_max(len(numbers)), _CLASSIFIED_AT_ONCE):
        part = numbers[start : start + _CLASSIFIED_AT_ONCE]
        for number, label in zip(part, classify(engine, [prompts[number] for number in part]), strict=True):
            keep(number, label)
            labels.append(label)
    return labels


def answer_all(
    engine: Engine,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    limit_setting: str,
    done: Collection[int] = (),
    keep: Callable[[int, str], None] = lambda number, text: None,
) -> list[str]:
    """All ranks call this with the same prompts, answer a share of them, and get all the answers.

    On one device, the prompts whose numbers are in `done` are left out, and `keep` gets each answer as it is finished.
    """
    share, finished = prompts[ranks.rank() :: ranks.world_size()], set()
    if engine.model.decoder.has_score_head:
        waiting = {number: prompt for number, prompt in enumerate(share) if number not in done}
        return _in_order(ranks.all_gather(_classify_all(engine, waiting, keep)))
    with progress_bar(
        total=len(share), initial=len(done), desc="Answering", unit=" prompts", leave=False, delay=1
    ) as bar:

        def watch(answer: Answer) -> None:
            if answer.is_finished and answer.number not in finished:
                finished.add(answer.number)
                keep(answer.number, single_turn(share[answer.number], answer.tokens, engine.stop_ids, tokenizer).reply)
            bar.update(len(done) + len(finished) - bar.n)

        ids, images = [prompt.ids for prompt in share], [prompt.images for prompt in share]
        answers = _in_order(
            ranks.all_gather(engine.answer(Request(ids, sampling, Stops(engine.stop_ids), images, watch, done)))
        )
    if cut_off := sum(tokens[-1] not in engine.stop_ids for tokens in answers):
        notice(
            f"{cut_off:,} of {len(answers):,} answers had not ended after {sampling.max_new_tokens:,} tokens, and were "
            f"cut off. {limit_setting} sets that limit."
        )
    asked = [prompt for number, prompt in enumerate(prompts) if number not in done]
    return [single_turn(*pair, engine.stop_ids, tokenizer).reply for pair in zip(asked, answers, strict=True)]
