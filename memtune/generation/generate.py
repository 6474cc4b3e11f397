"""Answering prompts with the weights that are being trained, in the memory that training is not using."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from memtune.data.batching.prefixes import common_length
from memtune.errors import UserError
from memtune.generation.answers import Answer, Stops, Tokens, Turns, checked_prompt
from memtune.generation.decoding import Writer
from memtune.generation.layers import PreparedLayers
from memtune.generation.memory import Allotment, Demand, GenerationSizes, most_rows
from memtune.generation.model import RunningModel
from memtune.generation.own_loop import write_by_own_loop
from memtune.generation.sampling import Sampling
from memtune.quant.linear import without_rounding_weights
from memtune.runtime import ranks
from memtune.runtime.tensors import Tensors

_FORESEEN_TOKENS = 1 << 14  # of an answer. A higher limit is seldom reached, and the cache can still grow for it.


class Request(NamedTuple):
    prompts: Sequence[Any]  # each is a sequence of token ids
    sampling: Sampling
    stops: Stops
    images: Sequence[Callable[[], Tensors] | None] = ()  # for each prompt
    watch: Callable[[Answer], None] = lambda answer: None  # is called with an answer whenever it has grown
    skip: Collection[int] = ()  # indices of prompts to leave out; the others keep their indices and random draws
    turns: Turns = Turns()


def _empty_answers(request: Request, vocab_size: int, positions: int | None) -> list[Answer]:
    prompts, sampling, answers = request.prompts, request.sampling, []
    if isinstance(sampling.seed, Sequence) and len(sampling.seed) != len(prompts):
        raise UserError(
            f"There are {len(prompts)} prompts and {len(sampling.seed)} seeds. Give one seed, or one for each."
        )
    for number, (prompt, images) in enumerate(itertools.zip_longest(prompts, request.images)):
        ids = checked_prompt(prompt, number, vocab_size, positions)
        limit = min(sampling.max_new_tokens, positions + 1 - len(ids)) if positions else sampling.max_new_tokens
        if request.turns.longest:
            limit = max(1, min(limit, request.turns.longest - len(ids)))
        if number not in request.skip:
            answers.append(Answer(number, ids, limit, sampling.draws(ranks.rank(), number), images))
    return answers


def _demand(answers: Sequence[Answer], rows: int, shares_prefixes: bool, turns: Turns) -> Demand:
    in_order = sorted(answers, key=lambda answer: answer.prompt.tobytes())
    shared = [
        common_length(one.prompt[:-1], other.prompt[:-1]) if one.images is other.images else 0
        for one, other in itertools.pairwise(in_order if shares_prefixes else ())
    ]
    lengths = [max(answer.length + min(answer.limit, _FORESEEN_TOKENS), turns.longest or 0) for answer in answers]
    longest_prompt = max((answer.length for answer in answers), default=0)
    # The scheduler also keeps the last prompt that it let in.
    in_a_batch = sum(heapq.nlargest(rows, lengths)) - rows * min(shared, default=0) + longest_prompt
    prompt_tokens = sum(len(answer.prompt) - 1 for answer in answers) - sum(shared)
    slots = min(sum(lengths) - sum(shared), in_a_batch)
    longest, new_tokens = max(lengths, default=0), turns.count * max((answer.limit for answer in answers), default=0)
    if turns.longest:  # any part of an episode may have to be prefilled
        longest_prompt, prompt_tokens = longest, len(answers) * longest
    return Demand(len(answers), slots, longest_prompt, longest, prompt_tokens, min(new_tokens, longest))


def _allot(model: RunningModel, answers: Sequence[Answer], request: Request, shares_prefixes: bool) -> Allotment:
    sampling = request.sampling
    demand = _demand(answers, most_rows(len(answers), sampling), shares_prefixes, request.turns)
    weights = sum(parameter.nbytes for parameter in model.decoder.parameters())
    sizes = GenerationSizes(model.decoder, model.device)
    allotment = sizes.allot(demand, sampling, model.room(), model.bytes_away(), weights)
    if model.is_sharded:  # the ranks gather the same units
        return allotment._replace(held_units=ranks.all_min(allotment.held_units))
    return allotment


def write_answers(model: RunningModel, request: Request, may_share_prefixes: bool, compile: bool) -> list[Tokens]:
    """The token ids of each prompt's answer. All ranks must call this together."""
    decoder, sampling = model.decoder, request.sampling
    if decoder.has_score_head:
        raise UserError("This model is a classifier, so it cannot generate. Read its scores with engine.forward.")
    decoding = decoder.decoding()
    needs_own_code = ranks.all_max(any(request.images)) and decoding.image_token is None
    in_stages = decoding.in_stages and not needs_own_code
    shares_prefixes = may_share_prefixes and decoding.shares_prefixes and in_stages
    answers = _empty_answers(request, decoder.vocab_size, decoding.max_positions)
    if any(answer.images and answer.last_token == decoding.image_token for answer in answers):
        raise UserError("A prompt ends in the middle of an image. Put some text after the image.")

    def record(answer: Answer, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        answer.extend(tokens, logprobs, request.stops)
        request.watch(answer)

    allotment = _allot(model, answers, request, shares_prefixes)
    with without_rounding_weights(decoder), model.holding(allotment.held_units) as on_device:
        layers = PreparedLayers(on_device, decoder.dtype, model.device, allotment.copies)
        # The traceback of a tool's error keeps these frames alive, so the memory is freed by closing, and not by leaving them.
        with contextlib.closing(layers):
            if in_stages:
                writer = Writer(model, layers, allotment, sampling, shares_prefixes, compile)
                writer.write(answers, record, request.turns)
            else:
                with layers.in_use():
                    write_by_own_loop(model, answers, allotment, sampling, request.stops.ids, record, request.turns)
    return [answer.tokens for answer in answers]
