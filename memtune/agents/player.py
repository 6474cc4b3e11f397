"""Playing episodes: the model writes a turn, its calls are made, and their results begin the next turn.

What is written together depends only on the tokens, and never on how long a call took. So a run repeats exactly, in bf16 too.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from memtune.agents.episode import Episode
from memtune.agents.toolbox import BadCall, Toolbox, result_text
from memtune.data.chat.replies import Reply
from memtune.data.images.processors import ImageProcessor
from memtune.data.rows.row import BadRow
from memtune.data.rows.turns import Message
from memtune.data.tokens.dialogue import Context, Dialogue
from memtune.data.tokens.prompts import Prompt
from memtune.engine.engine import Engine
from memtune.errors import UserError, notice
from memtune.generation.answers import Answer, Stops, Turns, answer_text
from memtune.generation.generate import Request
from memtune.generation.sampling import Sampling
from memtune.runtime.calls import Caller, Outcome

_MALFORMED = "The tool call could not be read. Write it in the format that was described."
# Tools' results are collected once this many episodes wait for each one that is being written.
_WAITING_FOR_EACH_WRITTEN = 3


class _Pending(NamedTuple):
    """A turn whose calls are being made."""

    answer: Answer
    message: Message
    calls: list[tuple[dict[str, Any], Future | BadCall]]  # each with the keys that tie its result to it


def single_turn(prompt: Prompt, tokens: Sequence[int], stop_ids: Sequence[int], tokenizer: Any) -> Episode:
    """The episode of an answer that was written with no tools."""
    episode = Episode(prompt, is_cut_off=tokens[-1] not in stop_ids)
    episode.add_turn(prompt.ids, tokens, getattr(tokens, "logprobs", ()))
    episode.reply = prompt.read(answer_text(tokens, stop_ids, tokenizer))
    episode.reply.ids = list(tokens)
    return episode


def dialogue_of(prompt: Prompt) -> Dialogue:
    if prompt.dialogue is None:
        raise UserError("Tools need conversations, and these prompts are not. Name other data with dataset.source.")
    return prompt.dialogue


def _as_message(reply: Reply, first_call: int) -> Message:
    if not reply.tool_calls:
        return {"role": "assistant", "content": str(reply)}
    calls = enumerate(copy.deepcopy(reply.tool_calls), first_call)
    message = {"role": "assistant", "content": reply.text} | (
        {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    )
    return message | {"tool_calls": [{"id": f"call{n:05d}", "type": "function", "function": call} for n, call in calls]}


class Player(NamedTuple):
    """Plays episodes with an engine's model. With no `toolbox`, each has one turn."""

    engine: Engine
    tokenizer: Any
    processor: ImageProcessor | None
    toolbox: Toolbox | None

    def play(
        self, prompts: Sequence[Prompt], sampling: Sampling, caller: Caller, on_end: Callable[[int, Episode], None]
    ) -> list[Episode]:
        """`on_end` is given each episode and its number as soon as it ends. All ranks must call this together."""
        return _Game(self, prompts, sampling, caller, on_end).run()


class _Game(Turns):
    """One call of `Player.play`."""

    def __init__(
        self,
        player: Player,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        caller: Caller,
        on_end: Callable[[int, Episode], None],
    ) -> None:
        self.player, self.toolbox, self.sampling = player, player.toolbox, sampling
        self.caller, self.on_end = caller, on_end
        self.stop_ids, self.pending = list(player.engine.stop_ids), list[_Pending]()
        self.episodes = [Episode(prompt) for prompt in prompts]
        self.contexts = [Context([], prompt.ids) for prompt in prompts]
        if self.toolbox and prompts:
            self.count, self.longest = self.toolbox.settings.max_turns, self.toolbox.settings.max_tokens
            self._begin(self.toolbox)
        self.prompt_turns = [len(episode.messages) for episode in self.episodes]

    def _begin(self, toolbox: Toolbox) -> None:
        resets: list[Future | None] = []
        environments = toolbox.environments(len(self.episodes), self.episodes[0].prompt.where)
        for episode, environment in zip(self.episodes, environments, strict=True):
            episode.environment, reset = environment, None
            if environment is not None:
                reset = self.caller.start_tool(toolbox.bound_reset(environment, episode.prompt))
            resets.append(reset)
        for number, (episode, reset_call) in enumerate(zip(self.episodes, resets, strict=True)):
            prompt = episode.prompt
            observation, error = self.caller.outcome(reset_call) if reset_call else Outcome()
            if error:
                raise toolbox.failure("reset", prompt.where, error) from error
            if not isinstance(observation, str | None):
                raise toolbox.failure("reset", prompt.where, TypeError("it must return a text or None"))
            self.contexts[number] = dialogue_of(prompt).opening(prompt.ids, observation or "", 1 << 30)
            episode.messages = dialogue_of(prompt).asked()
            episode.messages[-1]["content"] += observation or ""
            if len(self.contexts[number].ids) >= toolbox.settings.max_tokens:
                notice("Some prompts leave no room for an answer, with their tools. Raise dataset.max_seq_len.")
        ending = dialogue_of(self.episodes[0].prompt).writer.template.call_ending
        self.stop_ids.append(self.player.tokenizer.convert_tokens_to_ids(ending.token))

    def _images(self, number: int) -> Callable[[], Any] | None:
        """What gives the vision tower's inputs for an episode's present context."""
        prompt, ids = self.episodes[number].prompt, self.contexts[number].ids
        if ids is prompt.ids or not (prompt.image_paths and self.player.processor):
            return prompt.images
        return functools.partial(self.player.processor.inputs, ids, prompt.image_paths)

    def run(self) -> list[Episode]:
        prompts, images = [context.ids for context in self.contexts], list(map(self._images, range(len(self.contexts))))
        # The vision tower has a feature for each image token of the prompt, so the model must not add one.
        image_token = [self.player.processor.feature_id] if self.player.processor and any(images) else []
        self.stops = Stops([*self.stop_ids, *image_token])
        self.player.engine.answer(Request(prompts, self.sampling, self.stops, images, self._watch, turns=self))
        return self.episodes

    def meanwhile(self) -> None:
        self.caller.run_queued()

    def _end(self, number: int, is_cut_off: bool) -> None:
        episode = self.episodes[number]
        episode.is_cut_off, episode.reply.ids = is_cut_off, episode.completion_ids
        if self.toolbox:
            reply = episode.reply
            reply.messages, reply.prompt_turns = episode.messages, self.prompt_turns[number]
            reply.environment = episode.environment
        self.on_end(number, episode)

    def _watch(self, answer: Answer) -> None:
        if not answer.is_finished:
            return
        episode, context, tokens = self.episodes[answer.number], self.contexts[answer.number], answer.tokens
        is_cut_off, dialogue = tokens[-1] not in self.stop_ids, episode.prompt.dialogue
        kept = len(tokens) - (is_cut_off and tokens[-1] in self.stops.ids)
        episode.add_turn(context.ids, tokens[:kept], tokens.logprobs[:kept])
        text = answer_text(tokens[:kept], self.stop_ids, self.player.tokenizer)
        if not (self.toolbox and dialogue):
            episode.reply = episode.prompt.read(text)
            return self._end(answer.number, is_cut_off)
        episode.reply = dialogue.read(context, text)
        episode.messages.append(message := _as_message(episode.reply, episode.calls))
        is_malformed = dialogue.reader.has_malformed_call(episode.reply, dialogue.conversation.tools)
        has_calls = is_malformed or bool(episode.reply.tool_calls)
        if is_cut_off or not has_calls or episode.turns == self.count:
            return self._end(answer.number, is_cut_off or has_calls)
        calls = [self._start(self.toolbox, call, episode) for call in message.get("tool_calls", ())]
        self.pending.append(_Pending(answer, message, calls + [({}, BadCall(_MALFORMED))] * is_malformed))
        answer.goes_on = True

    def _start(
        self, toolbox: Toolbox, call: dict[str, Any], episode: Episode
    ) -> tuple[dict[str, Any], Future | BadCall]:
        keys = {"name": call["function"]["name"], "tool_call_id": call["id"]}
        try:
            return keys, self.caller.start_tool(toolbox.bound(copy.deepcopy(call["function"]), episode.environment))
        except BadCall as error:
            return keys, error

    def _results(self, pending: _Pending) -> list[Message]:
        episode, results = self.episodes[pending.answer.number], []
        for keys, call in pending.calls:
            outcome = Outcome(error=call) if isinstance(call, BadCall) else self.caller.outcome(call)
            episode.calls, episode.failed_calls = episode.calls + 1, episode.failed_calls + (outcome.error is not None)
            results.append({"role": "tool", **keys, "content": result_text(outcome)})
        return results

    def _next_turn(self, pending: _Pending) -> list[Answer]:
        """None follows if the results would pass the episode's limit. They are then left out of it."""
        before, number, results = pending.answer, pending.answer.number, self._results(pending)
        episode, dialogue = self.episodes[number], self.episodes[number].prompt.dialogue
        assert dialogue is not None and self.longest is not None
        try:
            context = dialogue.after(self.contexts[number], before.tokens, pending.message, results, self.longest)
        except BadRow as error:
            notice(f"An episode was cut off, since {error}.")
            context = None
        if context is None or len(context.ids) >= self.longest:
            self._end(number, is_cut_off=True)
            return []
        self.contexts[number] = context
        episode.messages += results
        # How many numbers a turn has used up depends on its batch, so each turn has a generator of its own.
        draws = before.draws.spawn(1)[0]
        limit = min(self.sampling.max_new_tokens, self.longest - len(context.ids))
        return [Answer(number, np.array(context.ids, np.int64), limit, draws, self._images(number), follows=before)]

    def next_turns(self, unfinished: int) -> list[Answer]:
        if len(self.pending) < _WAITING_FOR_EACH_WRITTEN * unfinished:
            return []
        ready, self.pending = sorted(self.pending, key=lambda pending: pending.answer.number), []
        return list(itertools.chain.from_iterable(map(self._next_turn, ready)))
