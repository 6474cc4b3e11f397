"""From rows to prompts: the tokens that training put before a row's answer."""

import dataclasses
import functools
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from memtune.config.schema import DatasetConfig
from memtune.data.chat import answers
from memtune.data.chat.answers import AnswerWriter
from memtune.data.chat.replies import Reply, ReplyReader, read_plain
from memtune.data.chat.template import ESCAPE, THINK_TAGS
from memtune.data.images import marks
from memtune.data.images.processors import ImageProcessor
from memtune.data.rows.counts import RowCounts
from memtune.data.rows.forms import QUESTION_COLUMNS, Conversation, Text, read_row, rename_where_present
from memtune.data.rows.row import BadRow, Row, check_nesting
from memtune.data.rows.samples import Sample
from memtune.data.rows.tokenised import Tokens, read_tokens
from memtune.data.rows.turns import Message
from memtune.data.rows.values import accepted_answers, as_structure, as_text_or_json, is_filled
from memtune.data.tokens.dialogue import Dialogue
from memtune.data.tokens.encoder import Encoder
from memtune.errors import listing
from memtune.runtime.tensors import Tensors

NO_ANSWER = "\ufdd1"  # stands for the answer of a row that has none. Unicode keeps it for a program's own use.
_ALSO_ASKED = ("query", "input", "text", "user", "human")
_EXPECTED = ("reference", "answer", "solution", "ground_truth", "target")  # the answer, if no form has one
PROMPT_COLUMNS = (*QUESTION_COLUMNS, *_ALSO_ASKED, "questions", "prompts", "instructions")
_LEAST_ROOM = 256  # tokens for an answer


class Prompt(NamedTuple):
    ids: list[int]
    images: Callable[[], Tensors] | None  # gives the vision tower's inputs
    question: str  # its last turn, to show to people
    row: dict[str, Any]  # as it was read, with `reference` if it has an answer
    where: str
    read: Callable[[str], Reply] = read_plain  # parts the model's answer to it
    answer_room: int = _LEAST_ROOM  # tokens that should be enough for a right answer
    is_last: bool = True  # false if it asks for one of a conversation's earlier tool calls
    is_cut: bool = False  # it is a classifier's input that passed max_seq_len
    dialogue: Dialogue | None = None  # if it is a conversation
    image_paths: Sequence[Path] = ()
    columns: Mapping[str, Any] | None = None  # the row's own, in which `reference` is never memtune's


def random_prompt(ids: list[int]) -> Prompt:
    """Returns a prompt for synthetic data. It has a dummy reference, so that any built-in reward can run."""
    return Prompt(ids, None, "", {"reference": read_plain("0")}, "random tokens")


def answer_limit(prompts: Sequence[Prompt]) -> int:
    return max((prompt.answer_room for prompt in prompts), default=_LEAST_ROOM)


def _trained_answers(content: Conversation) -> list[int]:
    indices = [
        i for i, turn in enumerate(content.messages) if i and turn["role"] == "assistant" and "weight" not in turn
    ]
    if not indices:
        raise BadRow("it has no question before an answer that is trained")
    return indices


def _up_to(content: Conversation, index: int) -> Conversation:
    messages = content.messages[: index + 1]
    images = content.images[: sum(turn["content"].count(marks.MARK) for turn in messages)]
    return dataclasses.replace(content, messages=messages, images=images)


def _expected_answer(row: dict[str, Any]) -> Any:
    """Returns the value of the column that says what is right, or None. verl's rows have it inside `reward_model`."""
    scoring = as_structure(row.get("reward_model"), "'reward_model'") if "{" in str(row.get("reward_model")) else {}
    from_verl = scoring.get("ground_truth") if isinstance(scoring, dict) and scoring.get("style") != "model" else None
    return next(filter(is_filled, (*map(row.get, _EXPECTED), from_verl)), None)


class Prompter(Encoder):
    """Makes prompts from rows, and never truncates them. With `raw`, the last question is continued with no chat template."""

    def __init__(
        self,
        tokenizer: Any,
        settings: DatasetConfig,
        processor: ImageProcessor | None,
        stop_tokens: Collection[str],
        raw: bool = False,
    ) -> None:
        self.raw, self._scratch = raw, tempfile.TemporaryDirectory()  # for the images that rows hold themselves
        self.trained_length = settings.max_seq_len
        settings = dataclasses.replace(
            settings, max_seq_len=sys.maxsize // 2, last_turn_only=True, train_on_input=False
        )
        super().__init__(tokenizer, settings, processor, Path(self._scratch.name), stop_tokens)
        self._reader_for: Callable[[AnswerWriter | None], ReplyReader] = functools.lru_cache(64)(ReplyReader)

    def question_row(self, messages: list[Message], images: Sequence[str]) -> dict[str, Any]:
        """The row that asks the last question of a conversation with a user."""
        return {"messages": messages, "images": list(images)}

    def has_reference(self, row: Row) -> bool:
        """Whether the row's own answer is one to score against."""
        return True

    def _content(self, value: Any) -> Conversation | Text:
        return read_row(value, self.settings.columns, self.settings.form, bool(self.processor)).content

    def _renamed(self, value: Any) -> dict[str, Any]:
        return rename_where_present(value, self.settings.columns) if isinstance(value, dict) else {}

    def unanswered_content(self, value: Any) -> Conversation | Text:
        """Read a row that may have no answer. Bare text is a question, and a conversation may end with one.

        If the turns of a `prompt` end with the start of an answer, that is followed by `NO_ANSWER`.
        """
        if isinstance(value, str | list):
            value = {"prompt" if isinstance(value, str) else "messages": value}
        if not isinstance(value, dict):
            return self._content(value)
        check_nesting(value)
        row = self._renamed(value)
        if not row.keys() & set(QUESTION_COLUMNS):
            if not (column := next((name for name in _ALSO_ASKED if name in row), None)):
                raise BadRow(
                    f"its columns are {listing(map(repr, value))}, and a prompt needs one of {listing(QUESTION_COLUMNS)}"
                )
            row["question"] = row.pop(column)
        row.pop("text", None)
        if is_filled(row.get("answer")):  # it is the final answer, where a solution is the working
            row.pop("solution", None)
        if self.settings.form == "prompt_completion" and isinstance(row.get("prompt"), str):
            return Text(row["prompt"], str(row.get("completion") or NO_ANSWER))
        content = read_row(row | {"chosen": NO_ANSWER}, {}, "auto", bool(self.processor)).content
        if isinstance(content, Conversation) and isinstance(row.get("prompt"), list) and len(content.messages) > 2:
            *earlier, started, _ = content.messages
            if started["role"] == "assistant" and "tool_calls" not in started:
                content.messages = [*earlier, {"role": "assistant", "content": started["content"] + NO_ANSWER}]
        return content

    def _text_ids(self, prompt: str) -> list[int]:
        """Tokenise a prompt by itself, as a server would. Its last token may differ from the one that it had in training."""
        ids, _ = self.texts.plain(prompt, "", self.settings.max_seq_len)
        return [*self._leading_tokens(prompt, ids), *ids.tolist()]

    def _room_for(self, *answer: str) -> int:
        return max(_LEAST_ROOM, 2 * sum(self.texts.count(text, self.settings.max_seq_len) for text in answer if text))

    def _text_prompt(self, content: Text, where: str) -> tuple[Prompt, Reply]:
        if not content.prompt:
            raise BadRow("it is plain text, with no prompt to answer")
        is_templated = self._usable_template and self._usable_template.is_templated(content.prompt)
        reader = self._reader_for(self.writer if is_templated else None)
        read = functools.partial(reader.read, start=reader.open_reasoning(content.prompt))
        room = self._room_for(content.completion)
        return Prompt(self._text_ids(content.prompt), None, content.prompt, {}, where, read, room), read(
            content.completion
        )

    def _started_answer(self, writer: AnswerWriter, content: Conversation, prompt: str) -> str:
        """Returns the text from a prompt to where the model takes over, if the row gives the start of the answer."""
        started, opening = content.messages[-1]["content"].removesuffix(NO_ANSWER), THINK_TAGS[0].strip()
        if opening in started and THINK_TAGS[1].strip() not in started:
            is_open = self._reader_for(writer).open_reasoning(prompt)
            return writer.template.escaped(started.partition(opening)[2].lstrip("\n") if is_open else started)
        text, ((start, _),) = writer.render(content, last_turn_only=True).sequences[-1]
        return text[start:].partition(NO_ANSWER)[0]

    def _chat_prompt(self, content: Conversation, row: Row) -> tuple[Prompt, Reply]:
        """Returns the prompt for a conversation's last turn, and that turn as a reference."""
        *_, asked, answer = content.messages
        paths = [self.folder / name for name in self._images(content, row.folder)]
        image_texts = self.processor.texts(paths) if self.processor and paths else []
        question = asked["content"].replace(marks.MARK, "")
        if self.raw:
            prompt, reference = self._text_prompt(Text("".join(image_texts) + question, answer["content"]), row.where)
        else:
            *_, (tokens, trained) = self._examples(content, image_texts, RowCounts())
            ids, writer = tokens[: trained.argmax()].tolist(), self.writer_for(content.variables)
            reader, (opening, closing) = self._reader_for(writer), writer.template.reasoning_tags
            ending = self.tokenizer.decode(ids[-2 * len(opening + closing) :], clean_up_tokenization_spaces=False)
            start = reader.open_reasoning(ending)
            if answer["content"].endswith(NO_ANSWER) and answer["content"] != NO_ANSWER:
                started = self._started_answer(writer, content, ending)
                ids, start = ids + self.texts.continuation(started).tolist(), start + started.replace(ESCAPE, "")
            said = reader.written(content) if "tool_calls" in answer else answer["content"]
            reference = (reader.read if "tool_calls" in answer else read_plain)(said, tools=content.tools)
            calls = [call["function"] for call in answer.get("tool_calls", ())]
            if [call["name"] for call in calls] != [call["name"] for call in reference.tool_calls]:
                reference.tool_calls = calls  # so that a call which cannot be read back counts as missed
            room = self._room_for(said, answer.get("reasoning_content", ""))
            if start or (writer.template.reasoning_key and not ending.rstrip().endswith(closing.strip())):
                room = max(room, self.trained_length)  # the model may reason at length, whatever the reference does
            read = functools.partial(reader.read, start=start, tools=content.tools)
            asked_so_far = Conversation(self.with_system_prompt(content.messages[:-1]), content.tools)
            with_images = functools.partial(self._with_image_texts, image_texts)
            dialogue = Dialogue(asked_so_far, writer, reader, self.texts, with_images)
            prompt = Prompt(ids, None, question, {}, row.where, read, room, dialogue=dialogue)
        if not prompt.ids:
            raise BadRow("its prompt is empty")
        images = functools.partial(self._image_inputs, prompt.ids, paths) if paths else None
        return prompt._replace(images=images, question=question, image_paths=paths), reference

    def _tokens_prompt(self, tokens: Tokens, row: Row, columns: dict[str, Any], needs_answer: bool) -> Prompt:
        """The answer is the row's last run of trained tokens. A row in which all are trained is a prompt alone."""
        starts = np.flatnonzero(tokens.trained[1:] & ~tokens.trained[:-1]) + 1
        if needs_answer and not len(starts):
            raise BadRow("its labels mark no answer after a prompt")
        start = starts[-1] if len(starts) else len(tokens.ids)
        ids, answer = tokens.ids[:start].tolist(), tokens.ids[start:][tokens.trained[start:]].tolist()
        if answer:
            columns = columns | {"reference": read_plain(self.tokenizer.decode(answer, skip_special_tokens=True))}
        question = self.tokenizer.decode(ids, skip_special_tokens=True)
        return Prompt(ids, None, question, columns, row.where, answer_room=max(_LEAST_ROOM, 2 * len(answer)))

    def _with_image_texts(self, image_texts: list[str], text: str) -> str:
        return self.processor.expand(answers.Sequence(text, []), image_texts).text if self.processor else text

    def _with_offered_tools(self, content: Conversation | Text) -> Conversation | Text:
        if self.offered_tools is None:
            return content
        if isinstance(content, Text):
            raise BadRow("its prompt is plain text, and tools need a conversation")
        if (last := content.messages[-1]["content"]) != NO_ANSWER and last.endswith(NO_ANSWER):
            raise BadRow("it ends with the start of an answer, which cannot be given beside tools")
        return dataclasses.replace(content, tools=self.offered_tools or None)

    def _image_inputs(self, ids: list[int], paths: list[Path]) -> Tensors:
        assert self.processor is not None
        return self.processor.inputs(ids, paths)

    def prompt(self, row: Row, columns: dict[str, Any], needs_answer: bool) -> Prompt:
        """Returns the prompt for the row's last answer, or raises `BadRow`. `columns` are what a metric is to be given."""
        value = row.value.sequences[0] if isinstance(row.value, Sample) else row.value
        if tokens := read_tokens(value, self.settings, self._vocabulary):
            return self._tokens_prompt(tokens, row, columns, needs_answer)
        content = self._content(value) if needs_answer else self.unanswered_content(value)
        if not self.raw:
            content = self._with_offered_tools(self.templated_once(content))
        if isinstance(content, Text):
            prompt, reference = self._text_prompt(content, row.where)
        else:
            prompt, reference = self._chat_prompt(_up_to(content, _trained_answers(content)[-1]), row)
        renamed = self._renamed(value)
        expected = _expected_answer(renamed) if NO_ANSWER in reference else renamed.get("answer")
        accepted = accepted_answers(expected)
        if accepted and (NO_ANSWER in reference or reference == accepted[0]):
            reference = read_plain(as_text_or_json(expected, "the answers"))
            reference.accepted = accepted
        elif NO_ANSWER in reference and expected is None:
            return prompt._replace(row=columns, columns=columns)
        elif NO_ANSWER in reference:
            reference = read_plain(as_text_or_json(expected, "the answer"))
        return prompt._replace(row=columns | {"reference": reference}, columns=columns)

    def call_prompts(self, row: Row, columns: dict[str, Any], needs_answer: bool) -> Iterator[Prompt]:
        """Yields a prompt for each turn that calls a tool, before the row's last answer."""
        value = row.value.sequences[0] if isinstance(row.value, Sample) else row.value
        if read_tokens(value, self.settings, self._vocabulary):
            return
        content = self._content(value) if needs_answer else self.unanswered_content(value)
        if isinstance(content, Conversation):
            for index in _trained_answers(content)[:-1]:
                if "tool_calls" in content.messages[index]:
                    prompt, reference = self._chat_prompt(_up_to(content, index), row)
                    where = f"{row.where}, turn {index + 1}"
                    yield prompt._replace(row=columns | {"reference": reference}, where=where, is_last=False)
