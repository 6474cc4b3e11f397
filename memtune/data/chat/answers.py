"""The rule for what is trained: an answer's prompt as inference gives it, then all that the model must write, and a stop.

Most templates write a finished answer right after its prompt, and that text is used. Where one does not, the example
is put together from those three parts.
"""

import itertools
import os
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memtune.data.chat.fitting import Fitter
from memtune.data.chat.template import MARK, OTHER_MARK, TAG, ChatTemplate
from memtune.data.rows.forms import Conversation
from memtune.data.rows.row import BadRow
from memtune.data.rows.turns import Message

Span = tuple[int, int]
_WORD = re.compile(rf"{TAG}|\w+|\S")


class Sequence(NamedTuple):
    text: str
    spans: list[Span]  # the trained characters, for each answer


@dataclass
class Rendered:
    template: ChatTemplate  # with the rewrites that the conversation needs
    sequences: list[Sequence] = field(default_factory=list)
    rewritten: set[str] = field(default_factory=set)  # the parts of answers that the template has no form for
    findings: set[str] = field(default_factory=set)  # keys of the lines in summary.py


class _Continuation(NamedTuple):
    text: str  # of a finished answer, from where its prompt ends
    is_prefilled: bool  # the prompt ends with words that the finished answer lacks
    finished: str  # the whole conversation up to here, as the template writes it


def _shows(text: str, content: str) -> bool:
    return content.strip() in text or all(line.strip() in text for line in content.splitlines())


def reasoning_and_text(answer: Message) -> tuple[str, str]:
    reasoning, is_inline, text = answer["content"].partition("</think>")
    if is_inline and "reasoning_content" not in answer:
        return reasoning.strip().removeprefix("<think>").lstrip(), text.lstrip()
    return answer.get("reasoning_content", ""), answer["content"]


class _Prompt:
    """The turns before an answer, and how the template goes on from them."""

    def __init__(self, template: ChatTemplate, turns: list[Message], tools: Any) -> None:
        self.template, self.turns, self.tools = template, turns, tools
        self.text = template.render(turns, tools, as_prompt=True)
        opening, _ = template.reasoning_tags
        self.opens_reasoning = self.text.rstrip().endswith(opening.strip())

    def continue_with(self, answer: Message) -> _Continuation:
        finished = self.template.render([*self.turns, answer], self.tools)
        if finished.startswith(self.text):
            return _Continuation(finished[len(self.text) :], False, finished)
        # Earlier turns may read differently once they are answered, so compare only what follows the last of them.
        *earlier, last = self.turns
        marked = [*earlier, last | {"content": last["content"] + MARK}]
        prompt = self.template.render(marked, self.tools, as_prompt=True).rpartition(MARK)[2]
        text = self.template.render([*marked, answer], self.tools).split(MARK, 1)[-1]
        end, is_prefilled = 0, False
        words = _WORD.finditer(text)
        for expected in _WORD.findall(prompt):
            word = next(words, None)
            if word is None or word[0] != expected:
                is_prefilled = True
                break
            end = word.end()
        if is_prefilled:
            return _Continuation(text[end:].lstrip(), True, finished)
        shared_space = os.path.commonprefix([prompt[len(prompt.rstrip()) :], text[end:]])
        return _Continuation(text[end + len(shared_space) :], False, finished)

    def text_after(self, index: int, answer: str) -> str:
        """Returns the part of this prompt that follows the turn at `index`, which the model wrote as `answer`."""
        turns = [*self.turns, {"content": ""}]
        turns[index + 1] = turns[index + 1] | {"content": MARK + turns[index + 1]["content"]}
        before = self.template.render(turns[:-1], self.tools, as_prompt=True).partition(MARK)[0]
        body = self.template.without_ending(answer)
        # In a prompt, the template may end the turn with another token, which then follows the answer's own.
        ends = [before.rfind(end) + len(end) for end in (answer[len(body) :], body[-8:]) if end and end in before]
        return self.text[max(ends, default=len(before)) :]

    def shows_each_part(self, answer: Message) -> bool:
        """Whether the template writes both reasoning and text. Marks stand in for them, since one may repeat a dropped one."""
        reasoning, said = reasoning_and_text(answer)
        if not reasoning and not (said.strip() and "tool_calls" in answer):
            return True
        marked = answer | {"content": MARK if said.strip() else ""}
        if "reasoning_content" in answer:
            marked["reasoning_content"] = OTHER_MARK
        elif reasoning:
            marked["content"] = f"<think>{OTHER_MARK}</think>{marked['content']}"
        text = self.template.render([*self.turns, marked], self.tools)
        return (MARK in text or not said.strip()) and (OTHER_MARK in text or not reasoning)


def _with_stop_token(template: ChatTemplate, text: str, answer: Message) -> str:
    """The answer up to the first of the stop tokens at its end. If the template wrote none, one is added."""
    ending = template.call_ending if "tool_calls" in answer else template.ending
    for possible in (ending, template.ending):  # a call may have been rewritten as text
        if text.endswith(possible.token + possible.separator):
            text = text.removesuffix(possible.separator)
    body = template.without_ending(text)
    if body != text:
        return body + max((token for token in template.stop_tokens if text.startswith(token, len(body))), key=len)
    if ending.lead:
        return text.rstrip() + ending.lead + ending.token
    return text + ending.token


def _as_written_in_turn(written: list[tuple[_Prompt, str]]) -> Sequence:
    """Returns the first prompt, and then each answer, with what the template writes from its end to the next one."""
    text, spans = written[0][0].text, []
    for (prompt, answer), following in itertools.zip_longest(written, (prompt for prompt, _ in written[1:])):
        spans.append((len(text), len(text) + len(answer)))
        text += answer
        if following:
            text += following.text_after(len(prompt.turns), answer)
    return Sequence(text, spans)


class AnswerWriter:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.fitter = template, Fitter(template)

    def render(self, conversation: Conversation, last_turn_only: bool, as_one: bool = False) -> Rendered:
        """Returns the sequences to train, usually one. Answers share a sequence if it holds each one's prompt word for word.

        With `as_one` they always do. Each later answer then follows the earlier ones as they were written.
        """
        messages = [self._without_stop_token(message) for message in conversation.messages]
        fitted = self.fitter.fit(Conversation(messages, conversation.tools))
        messages, result = fitted.conversation.messages, Rendered(fitted.template)
        answers = [
            i for i, message in enumerate(messages) if message["role"] == "assistant" and "weight" not in message
        ]
        if not fitted.is_whole:
            raise BadRow("the chat template leaves out some of its turns. dataset.chat_template sets another")
        if answers[:1] == [0]:
            result.findings.add("unprompted")
            del answers[0]
        written: list[tuple[_Prompt, str]] = []
        for index in reversed(answers[-1:] if last_turn_only else answers):
            prompt = _Prompt(fitted.template, messages[:index], fitted.conversation.tools)
            answer, finished = self._answer(prompt, messages[index], result)
            written.insert(0, (prompt, answer))
            needed = prompt.text + answer
            sequence = next((known for known in result.sequences if known.text.startswith(needed)), None)
            if sequence is None:
                sequence = Sequence(
                    next(text for text in (fitted.text, finished, needed) if text.startswith(needed)), []
                )
                result.sequences.insert(0, sequence)
            sequence.spans.insert(0, (len(prompt.text), len(needed)))
        if as_one and len(result.sequences) > 1:
            result.sequences = [_as_written_in_turn(written)]
        return result

    def text_after_last_answer(self, conversation: Conversation) -> str:
        """For a conversation that awaits an answer: what the template writes from the end of the one before."""
        fitted = self.fitter.fit(conversation, as_prompt=True)
        messages, tools = fitted.conversation.messages, fitted.conversation.tools
        index = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        answer, _ = self._answer(
            _Prompt(fitted.template, messages[:index], tools), messages[index], Rendered(fitted.template)
        )
        return _Prompt(fitted.template, messages, tools).text_after(index, answer)

    def _without_stop_token(self, message: Message) -> Message:
        """Strip the stop tokens from the end of an answer, so that it does not get a second one."""
        if message["role"] != "assistant":
            return message
        return message | {"content": self.template.without_ending(message["content"])}

    def _answer(self, prompt: _Prompt, answer: Message, result: Rendered) -> tuple[str, str]:
        """What the model must write, and the template's own text for the conversation up to there."""
        reasoning, said = reasoning_and_text(answer)
        opening, closing = prompt.template.reasoning_tags
        empty_reasoning = rf"\s*(?:{re.escape(opening.strip())}\s*)?{re.escape(closing.strip())}\s*"
        continuation = prompt.continue_with(answer)
        opens_twice = prompt.opens_reasoning and continuation.text.lstrip().startswith(opening.strip())
        opens_twice |= bool(reasoning and re.match(empty_reasoning, continuation.text))
        is_whole = (
            _shows(continuation.text, reasoning) and _shows(continuation.text, said) and prompt.shows_each_part(answer)
        )
        if is_whole and not continuation.is_prefilled and not opens_twice:
            return _with_stop_token(prompt.template, continuation.text, answer), continuation.finished

        # The template gives only what surrounds the answer's text.
        plain = {key: value for key, value in answer.items() if key != "reasoning_content"}
        text = prompt.continue_with(plain | {"content": MARK if said.strip() else ""}).text
        if (reasoning or prompt.opens_reasoning) and (match := re.match(empty_reasoning, text)):
            text = text[match.end() :]
        if MARK in text:
            text = text.replace(MARK, said, 1)
        elif said.strip():
            result.rewritten.add("text beside a tool call")
            text = f"{said}\n\n{text.lstrip()}"
        if prompt.opens_reasoning:
            text = reasoning + closing + text
            if not reasoning:
                result.findings.add("no reasoning")
        elif reasoning:
            text = opening + reasoning + closing + text
            if prompt.text.rstrip().endswith(closing.strip()):
                result.findings.add("reasoning off")
            else:
                result.rewritten.add("reasoning")
        return _with_stop_token(prompt.template, text, answer), continuation.finished
