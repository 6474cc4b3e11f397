"""Rendering conversations with any chat template, and finding the characters that the assistant wrote."""

import contextlib
import inspect
import itertools
import json
import os
from collections.abc import Mapping
from typing import Any

import jinja2

from memtune.data import image_marks
from memtune.data.forms import Conversation
from memtune.data.rows import BadRow
from memtune.data.tokenizer import DEFAULT_TEMPLATE
from memtune.data.turns import Message
from memtune.errors import UserError, first_line

Span = tuple[int, int]
_MARK = "zqxjmark"
_USER, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def _call(name: str) -> Message:
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": {"x": 1}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class ChatTemplate:
    """A tokenizer's template. What it can express is found by rendering samples; the rest is written as plain text."""

    def __init__(
        self, tokenizer: Any, image_token: str | None = None, variables: Mapping[str, Any] | None = None
    ) -> None:
        self.variables = dict(variables or {})
        reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        for name in self.variables.keys() & reserved:
            raise UserError(f"dataset.chat_template_kwargs.{name} is not a template's own variable. Remove it.")
        self.tokenizer, self.image_token, self.has_images = tokenizer, image_token, True
        self.source = tokenizer.chat_template or DEFAULT_TEMPLATE
        self.rewrites: set[str] = set()  # what had to be written as text, for a notice
        self.omitted = False  # whether the last conversation had answer text that the template left out
        try:
            sample = self.render([_USER, {"role": "assistant", "content": _MARK}])
        except BadRow as error:
            raise UserError(
                f"A plain question and answer cannot be rendered: {error}. Set dataset.chat_template."
            ) from error
        if _MARK not in sample:
            raise UserError("The chat template leaves out the assistant's text. Set dataset.chat_template.")
        # After an answer come its end-of-turn token, which is trained, and a separator, which is not.
        ending = sample.rpartition(_MARK)[2]
        special = [text for text in tokenizer.get_added_vocab() if text.strip() and text in ending]
        self.end_token: str | None = min(special, key=lambda text: (ending.index(text), -len(text)), default=None)
        self.separator = ending.partition(self.end_token)[2] if self.end_token else ""
        tool = {
            "type": "function",
            "function": {"name": _MARK, "description": "d", "parameters": {"type": "object", "properties": {}}},
        }
        self.has_prompt = self.render([_USER], as_prompt=True) != self.render([_USER])
        self.has_system = self._shows([{"role": "system", "content": _MARK}, _USER, _ANSWER])
        self.has_tools = self._shows([_USER, _ANSWER], [tool])
        self.has_calls = self._shows([_USER, _call(_MARK)])
        self.has_results = self._shows(
            [_USER, _call("f"), {"role": "tool", "content": _MARK, "tool_call_id": "abcdefghi"}]
        )
        self.has_images = bool(image_token) and self._shows(
            [{"role": "user", "content": image_marks.MARK}], sign=image_token
        )
        keys = ("reasoning_content", "thinking")
        self.reasoning_key = next((key for key in keys if self._shows([_USER, _ANSWER | {key: _MARK}])), None)

    def render(self, messages: list[Message], tools: Any = None, as_prompt: bool = False) -> str:
        if self.image_token:
            messages = [m | {"content": self._with_images(m["content"], self.image_token)} for m in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.source if isinstance(self.source, str) else None,
                add_generation_prompt=as_prompt,
                tokenize=False,
                **self.variables,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"the chat template says: {first_line(error)}") from error

    def _with_images(self, text: str, token: str) -> Any:
        if self.has_images and image_marks.MARK in text:
            return image_marks.as_parts(text)
        return text.replace(image_marks.MARK, token)

    def _shows(self, messages: list[Message], tools: Any = None, sign: str | None = None) -> bool:
        try:
            return (sign or _MARK) in self.render(messages, tools)
        except BadRow:
            return False

    def _expressible(self, message: Message, calls_as_text: bool) -> Message:
        message = dict(message)
        if reasoning := message.pop("reasoning_content", None):
            if self.reasoning_key:
                message[self.reasoning_key] = reasoning
            else:
                self.rewrites.add("reasoning")
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        if "tool_calls" in message and (calls_as_text or not self.has_calls):
            self.rewrites.add("some tool calls" if self.has_calls else "tool calls")
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls")]
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, parts))
        if message["role"] == "tool" and (calls_as_text or not self.has_results):
            self.rewrites.add("tool results")
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        return message

    def _adapt(self, conversation: Conversation, calls_as_text: bool = False) -> tuple[list[Message], Any]:
        messages = [self._expressible(message, calls_as_text) for message in conversation.messages]
        tools = conversation.tools
        if tools and not self.has_tools:
            self.rewrites.add("lists of tools")
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            messages, tools = (
                [{"role": "system", "content": f"{system}You can call these tools:\n{listed}"}, *messages],
                None,
            )
        if messages[0]["role"] == "system" and not self.has_system:
            self.rewrites.add("system turns")
            messages = _joined([messages[0] | {"role": "user"}, *messages[1:]])
        return messages, tools

    def fit(self, conversation: Conversation, as_prompt: bool = False) -> tuple[list[Message], Any, str]:
        """The turns and tools in the nearest form that the template accepts, and their text."""
        messages, tools = self._adapt(conversation)
        with contextlib.suppress(BadRow):
            return messages, tools, self.render(messages, tools, as_prompt)
        # Many templates insist that roles alternate. Mistral's want ids on calls, and Llama's one call at a time.
        if len(joined := _joined(messages)) < len(messages):
            self.rewrites.add("two turns in a row from one speaker")
        messages = _with_call_ids(joined)
        with contextlib.suppress(BadRow):
            return messages, tools, self.render(messages, tools, as_prompt)
        messages, tools = self._adapt(conversation, calls_as_text=True)
        return _joined(messages), tools, self.render(_joined(messages), tools, as_prompt)

    def sequences(self, conversation: Conversation, last_turn_only: bool) -> list[tuple[str, list[Span]]]:
        """Texts with their trained spans. Usually there is one.

        Each answer is trained after the prompt it would have at inference. A template that rewrites earlier turns,
        as reasoning models' do, gives those turns another prompt than the whole text has, so they get their own.
        """
        messages, tools, whole = self.fit(conversation)
        self.omitted = False
        answers = [i for i, m in enumerate(messages) if i and m["role"] == "assistant" and m.get("weight", 1) != 0]
        sequences: list[tuple[str, list[Span]]] = [(whole, [])]
        for index in reversed(answers[-1:] if last_turn_only else answers):
            prompt = self.render(messages[:index], tools, as_prompt=True)
            text = whole if index + 1 == len(messages) else self.render(messages[: index + 1], tools)
            end = len(text.removesuffix(self.separator).rstrip()) if self.end_token else len(text)
            if any(line.strip() not in text for line in messages[index]["content"].splitlines()):
                self.omitted = True
            if not any(longer.startswith(text[:end]) for longer, _ in sequences):
                sequences.append((text, []))
            spans = next(spans for longer, spans in sequences if longer.startswith(text[:end]))
            spans.append((self._answer_start(prompt, text, messages[: index + 1], tools), end))
        return [sequence for sequence in reversed(sequences) if sequence[1]]

    def _answer_start(self, prompt: str, text: str, messages: list[Message], tools: Any) -> int:
        if self.has_prompt and text.startswith(prompt):
            return len(prompt)
        # The template has no prompt, or does not start a finished answer with it. See where another answer would differ.
        other = self.render([*messages[:-1], {"role": "assistant", "content": "\uf8ff"}], tools)
        start = len(os.path.commonprefix([other, text]))
        return start - 1 if text[start - 1 : start] == " " and not prompt.endswith(" ") else start


def _joined(messages: list[Message]) -> list[Message]:
    """Runs of plain turns from one speaker, as one turn each."""
    joined = []
    for (role, plain), run in itertools.groupby(
        messages, lambda m: (m["role"], m.keys() <= {"role", "content", "name"})
    ):
        turns = list(run)
        text = "\n\n".join(turn["content"] for turn in turns)
        joined += [{"role": role, "content": text}] if plain and role != "tool" and len(turns) > 1 else turns
    return joined


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Calls numbered with ids of nine characters. A result gets its call's, or else that of the next unanswered call."""
    numbered, count = [], itertools.count()
    waiting: list[tuple[Any, str]] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = [(call.get("id"), f"call{next(count):05d}") for call in message["tool_calls"]]
            message = message | {
                "tool_calls": [c | {"id": new} for c, (_, new) in zip(message["tool_calls"], waiting, strict=True)]
            }
        elif message["role"] == "tool" and waiting:
            at = next((i for i, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0)
            message = message | {"tool_call_id": waiting.pop(at)[1]}
        numbered.append(message)
    return numbered
