"""A prompt's conversation as it goes on: the tokens that the model is given for each later turn."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from memtune.data.chat.answers import AnswerWriter
from memtune.data.chat.replies import Reply, ReplyReader
from memtune.data.chat.template import ESCAPE
from memtune.data.rows.forms import Conversation
from memtune.data.rows.row import BadRow
from memtune.data.rows.turns import Message
from memtune.data.tokens.text import TextEncoder

_STAND_IN_CALL = {"id": "call99999", "type": "function", "function": {"name": "unreadable", "arguments": {}}}


class Context(NamedTuple):
    """What the model is given for one turn."""

    messages: list[Message]  # as the chat template is given them
    ids: list[int]
    text: str | None = None  # as the template writes those messages, once that has been needed


@dataclasses.dataclass(frozen=True)
class Dialogue:
    """`with_images` puts the text of the prompt's images into what the template has written."""

    conversation: Conversation  # up to the first answer
    writer: AnswerWriter
    reader: ReplyReader
    texts: TextEncoder
    with_images: Callable[[str], str]

    def asked(self) -> list[Message]:
        """A copy of the prompt's turns, without the mark that says that one is not trained."""
        turns = copy.deepcopy(self.conversation.messages)
        return [{key: value for key, value in turn.items() if key != "weight"} for turn in turns]

    def _rendered(self, messages: list[Message]) -> str:
        return self.writer.fitter.fit(Conversation(messages, self.conversation.tools), as_prompt=True).text

    def _afresh(self, messages: list[Message], text: str, limit: int) -> Context:
        ids, _ = self.texts.plain("", self.with_images(text), limit)
        return Context(messages, ids.tolist(), text)

    def _as_text(self, value: str) -> str:
        """Text from outside the model, in which no token of the template's own will be tokenised as that token."""
        value = value.encode(errors="replace").decode()  # half of a character has no token
        for token in set(self.writer.template.special_tokens_in(value)):
            value = value.replace(token, token[0] + ESCAPE + token[1:])
        return value

    def opening(self, ids: list[int], observation: str, limit: int) -> Context:
        """The first turn's context. `ids` are the prompt's own, and `observation` is added to its last message."""
        *earlier, last = messages = self.conversation.messages
        if not observation:
            return Context(messages, ids)
        messages = [*earlier, last | {"content": last["content"] + self._as_text(observation)}]
        return self._afresh(messages, self._rendered(messages), limit)

    def read(self, context: Context, answer: str) -> Reply:
        text = context.text or self._rendered(context.messages)
        return self.reader.read(answer, self.reader.open_reasoning(text), self.conversation.tools)

    def _after(self, context: Context, sampled: Sequence[int], turns: list[Message], limit: int) -> Context:
        messages, before = context.messages + turns, context.text or self._rendered(context.messages)
        text, reasoning = self._rendered(messages), turns[0].get("reasoning_content", "")
        added = text[len(before) :].replace(ESCAPE, "")
        if not (text.startswith(before) and all(line.strip() in added for line in reasoning.splitlines())):
            return self._afresh(messages, text, limit)
        between = self.writer.text_after_last_answer(Conversation(messages, self.conversation.tools))
        return Context(messages, [*context.ids, *sampled, *self.texts.continuation(between, limit).tolist()], text)

    def after(
        self, context: Context, sampled: Sequence[int], answer: Message, results: list[Message], limit: int
    ) -> Context:
        """The context that follows an answer and its tools' results. Past `limit` tokens, it may be incomplete.

        It is the last one, the sampled tokens as they are, and the results. But if the template writes earlier turns anew once
        others follow, as by dropping their reasoning, then it is what the template writes, as it will be when the model is served.
        """
        results = [result | {"content": self._as_text(result["content"])} for result in results]
        try:
            return self._after(context, sampled, [answer, *results], limit)
        except BadRow:  # some templates take no result without a call, or no arguments but those that they expect
            stand_in = answer | {"tool_calls": [_STAND_IN_CALL]}
            joined = "\n".join(result["content"] for result in results)
            result = {"role": "tool", "name": "unreadable", "tool_call_id": _STAND_IN_CALL["id"], "content": joined}
            return self._after(context, sampled, [stand_in, result], limit)
