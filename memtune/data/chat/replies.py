"""Parting an answer into its reasoning, its text and its tool calls, by the conventions of the chat template.

Those are learnt from sample answers, which are written as training writes them.
"""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from memtune.data.chat.answers import AnswerWriter
from memtune.data.chat.call_syntax import NAME, Call, CallSyntax, common_end, pattern_of
from memtune.data.chat.template import ESCAPE, MARK, OTHER_MARK, TAG, THINK_TAGS
from memtune.data.rows.forms import Conversation
from memtune.data.rows.row import BadRow
from memtune.data.rows.turns import Message

_QUESTION = {"role": "user", "content": "a"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "d"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": NAME, "description": "d", "parameters": _PARAMETERS}}]
_TEXT, _REASONING = {"content": MARK}, {"reasoning_content": OTHER_MARK}


class Reply(str):
    """An answer as a reader sees it, with its parts. In a row's reference, `accepted` has every right answer."""

    reasoning: str
    text: str
    tool_calls: list[Call]
    accepted: Sequence[str] = ()
    # Where the model wrote it:
    ids: Sequence[int] = ()  # the tokens that followed the prompt
    messages: list[Message] | None = None  # with tools: the whole conversation, of which this is the last turn
    prompt_turns: int = 0  # how many of those the prompt had
    environment: Any = None


def conversation_of(answer: str) -> dict[str, Any]:
    """The column to write beside an agent's last answer. Any other answer has none."""
    messages = getattr(answer, "messages", None)
    return {"messages": messages} if messages else {}


class _Reasoning(NamedTuple):
    opening: str  # as patterns
    closing: str

    def split(self, text: str) -> tuple[list[str], str]:
        """Returns the blocks of reasoning, and the rest. Reasoning that is never closed runs to the end."""
        closed, unclosed = rf"{self.opening}(.*?){self.closing}", rf"^[ \t]*{self.opening}(?!.*{self.closing})(.*)"
        block = re.compile(f"{closed}|{unclosed}", re.DOTALL | re.MULTILINE)
        return list(map("".join, block.findall(text))), block.sub("", text)


_THINK = _Reasoning(*map(pattern_of, THINK_TAGS))


def _calls(*arguments: dict[str, Any]) -> Message:
    functions = enumerate({"name": NAME, "arguments": values} for values in arguments)
    return {"tool_calls": [{"id": f"call{n:05d}", "type": "function", "function": one} for n, one in functions]}


def _write_as_text(arguments: list[dict[str, Any]]) -> str:
    return "\n".join(f"<tool_call>\n{json.dumps({'name': NAME, 'arguments': one})}\n</tool_call>" for one in arguments)


_AS_TEXT = CallSyntax(_write_as_text, _write_as_text([{}]).partition(NAME)[0])


def _schemas(tools: Sequence[Any] | None) -> dict[str, Any]:
    functions = [tool["function"] for tool in tools or ()]
    return {one.get("name"): dict(one.get("parameters") or {}).get("properties") or {} for one in functions}


class ReplyReader:
    """With no `writer`, it knows only `<think>` and `<tool_call>` blocks. Any reader knows those too."""

    def __init__(self, writer: AnswerWriter | None = None) -> None:
        self._writer = writer

    def open_reasoning(self, prompt: str) -> str:
        """Returns the end of a prompt if that opens the reasoning, which a reader sees as the start of the answer."""
        opening = (self._writer.template.reasoning_tags if self._writer else THINK_TAGS)[0].strip()
        return prompt[prompt.rindex(opening) :] if prompt.rstrip().endswith(opening) else ""

    def written(self, conversation: Conversation) -> str:
        """Returns a conversation's last answer as the model must write it, and as a reader would then see it."""
        assert self._writer is not None
        rendered = self._writer.render(conversation, last_turn_only=True)
        text, ((start, stop),) = rendered.sequences[-1]
        answer = rendered.template.without_ending(text[start:stop])
        return (self.open_reasoning(text[:start]) + answer).replace(ESCAPE, "")

    def _sample(self, *parts: Message) -> str:
        """Returns an answer with these parts, or an empty text if there is no template that takes it."""
        answer = {"role": "assistant", "content": ""} | {key: value for part in parts for key, value in part.items()}
        with contextlib.suppress(BadRow):
            if self._writer:
                return self.written(Conversation([_QUESTION, answer], _TOOLS if "tool_calls" in answer else None))
        return ""

    @functools.cached_property
    def _reasonings(self) -> list[_Reasoning]:
        found = [_THINK]
        for parts in ([_TEXT], [_calls({})], [_TEXT, _calls({})]):
            before, _, after = self._sample(_REASONING, *parts).partition(OTHER_MARK)
            if (closing := re.search(TAG, after)) and before.strip() and NAME not in before:
                found.append(_Reasoning(pattern_of(before), pattern_of(after[: closing.end()])))
        return list(dict.fromkeys(found))

    def _split_reasoning(self, text: str) -> tuple[list[str], str]:
        reasoning = []
        for syntax in self._reasonings:
            blocks, text = syntax.split(text)
            reasoning += blocks
        unopened, _, text = text.rpartition(THINK_TAGS[1].strip())
        return [unopened, *reasoning], text

    @functools.cached_property
    def _syntaxes(self) -> list[CallSyntax]:
        def write(arguments: list[dict[str, Any]], *other_parts: Message) -> str | None:
            _, text = self._split_reasoning(self._sample(_calls(*arguments), *other_parts))
            return None if _AS_TEXT.opening.search(text) else text

        samples = [text for parts in ([], [_TEXT], [_REASONING]) if (text := write([{}], *parts))]
        with contextlib.suppress(ValueError):  # the template writes calls in no way that can be read back
            if samples:
                return [_AS_TEXT, CallSyntax(write, common_end([text.partition(NAME)[0] for text in samples]))]
        return [_AS_TEXT]

    def _split(self, text: str, tools: Sequence[Any] | None) -> tuple[list[str], list[str], list[Call]]:
        """Returns the blocks of reasoning, the pieces of text with their framing, and the calls."""
        reasoning, rest = self._split_reasoning(text)
        pieces, calls = [rest], []
        for syntax in self._syntaxes:
            parts = [syntax.split(piece, _schemas(tools)) for piece in pieces]
            pieces = [piece for around, _ in parts for piece in around]
            calls += [call for _, found in parts for call in found]
        return reasoning, pieces, calls

    @functools.cached_property
    def _framing(self) -> re.Pattern:
        """What the template writes before and after a piece of text, such as the name of a channel."""
        starts, ends = set(), set()
        for reasoning in ([], [_REASONING]):
            for parts in ([_TEXT], [_calls({})], [_TEXT, _calls({})], [_calls({}, {})]):
                for piece in self._split(self._sample(*reasoning, *parts), _TOOLS)[1]:
                    before, _, after = piece.partition(MARK)
                    starts.add(pattern_of(before))
                    ends.add(pattern_of(after))
        start, end = ("|".join(sorted(patterns, key=len, reverse=True)) for patterns in (starts, ends))
        return re.compile(rf"^(?:{start})|(?:{end})$")

    @functools.cached_property
    def _call_markers(self) -> list[re.Pattern]:
        """What shows that a call was begun: a tag that only calls have, or else all that comes before a call's name."""
        without_calls = self._sample(_TEXT) + self._sample(_REASONING, _TEXT)
        markers = []
        for syntax in self._syntaxes:
            tags = [tag for tag in re.findall(TAG, syntax.opening_text) if tag not in without_calls]
            markers.append(re.compile(re.escape(tags[0])) if tags else syntax.opening)
        return markers

    def has_malformed_call(self, answer: str, tools: Sequence[Any] | None) -> bool:
        _, pieces, _ = self._split(answer, tools)
        return any(marker.search(piece) for marker in self._call_markers for piece in pieces)

    def read(self, answer: str, start: str = "", tools: Sequence[Any] | None = None) -> Reply:
        """`start` is what the prompt holds of the answer. The schemas of `tools` tell a number from a text that looks like one."""
        reply = Reply(start + answer)
        reasoning, pieces, reply.tool_calls = self._split(reply, tools)
        reply.reasoning = "\n\n".join(filter(None, map(str.strip, reasoning)))
        reply.text = "\n\n".join(filter(None, (self._framing.sub("", piece.strip()).strip() for piece in pieces)))
        return reply


read_plain = ReplyReader().read
