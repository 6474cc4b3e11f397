"""From rows to examples: token ids, and which of them are trained."""

import dataclasses
import functools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from memtune.config.schema import DatasetConfig
from memtune.data.chat.answers import AnswerWriter
from memtune.data.chat.template import ChatTemplate
from memtune.data.images import marks
from memtune.data.images.files import keep_image
from memtune.data.images.processors import ImageProcessor
from memtune.data.rows.counts import RowCounts
from memtune.data.rows.forms import Conversation, Reading, Text, read_row
from memtune.data.rows.keys import NOT_LEARNT, UNREAD, row_key
from memtune.data.rows.row import BadRow, Dropped, Row
from memtune.data.rows.samples import Sample, column_values
from memtune.data.rows.supervised import refuse_ambiguous, to_be_learnt
from memtune.data.rows.tokenised import read_tokens
from memtune.data.rows.turns import Message
from memtune.data.tokens.text import Example, TextEncoder
from memtune.errors import UserError, sentence
from memtune.runtime.checksums import file_checksum

_MANY_TURNS, _MAX_WRITERS = 32, 64


class EncodedRow(NamedTuple):
    examples: Sequence[Example] = ()
    images: Sequence[str] = ()  # their paths
    columns: Sequence[Sequence[float]] = ()  # of a sample: for each example, a value of each column
    label: str | None = None  # a classifier's
    key: int = UNREAD
    weights: np.ndarray | None = None  # of its one example's tokens


def count_reading(reading: Reading, tally: RowCounts) -> None:
    tally.mapped_columns.update(reading.mapped)
    tally.unused_columns.update(reading.unused.keys())
    tally.unread_keys.update(reading.unread_keys)


class Encoder:
    """Encodes rows for supervised training. A method that reads its rows in another way has a subclass.

    Images that are embedded in rows are written to `folder`. `stop_tokens` are the model's own.
    """

    sample_columns: list[str] | None = None  # if each row is a sample: the names of its columns
    header_names: Collection[str] = ("input_ids",)  # any of them shows a table's header, besides those of the forms
    one_example = False  # a conversation must not become several
    offered_tools: list[Any] | None = (
        None  # for an agent: the schemas that every prompt shows, in place of its row's own
    )

    @classmethod
    def offering(cls, tools: list[Any] | None) -> type[Self]:
        """This kind of encoder, for prompts that show these tools."""
        return cls if tools is None else type(cls.__name__, (cls,), {"offered_tools": tools})

    def __init__(
        self,
        tokenizer: Any,
        settings: DatasetConfig,
        processor: ImageProcessor | None = None,
        folder: Path = Path(),
        stop_tokens: Collection[str] = (),
    ) -> None:
        self.tokenizer, self.settings, self.processor, self.folder = tokenizer, settings, processor, folder
        self.stop_tokens, self.texts = {*stop_tokens, tokenizer.eos_token}, TextEncoder(tokenizer)
        self._writers: dict[str, AnswerWriter] = {}

    def writer_for(self, row_variables: dict[str, Any]) -> AnswerWriter:
        """Returns the writer for rows that give the chat template these variables, which replace the config's."""
        if (key := json.dumps(row_variables, sort_keys=True, default=str)) not in self._writers:
            image_token = self.processor.token if self.processor else None
            variables = self.settings.chat_template_kwargs | row_variables
            template = ChatTemplate(self.tokenizer, image_token, variables, self.stop_tokens, self.settings.date)
            if len(self._writers) == _MAX_WRITERS:
                self._writers.clear()
            self._writers[key] = AnswerWriter(template)
        return self._writers[key]

    @functools.cached_property
    def writer(self) -> AnswerWriter:
        return self.writer_for({})

    @functools.cached_property
    def _usable_template(self) -> ChatTemplate | None:
        """The chat template, to detect text that is templated already. None if it is absent or broken: plain text still trains."""
        try:
            return self.writer.template if self.tokenizer.chat_template else None
        except UserError:
            return None

    def _leading_tokens(self, text: str, ids: np.ndarray) -> list[int]:
        """Returns the special tokens, such as BOS, to put before a plain text whose tokens are `ids`."""
        leading, template = self.texts.leading, self._usable_template
        if template and template.is_templated(text):
            leading = [token for token in leading if self.tokenizer.decode(token) in template.prompt_start]
        return [] if ids[: len(leading)].tolist() == leading else leading

    def _text_examples(self, content: Text, tally: RowCounts) -> Iterator[Example]:
        if content.is_document and not content.completion.strip():
            return
        template, limit, completion = self._usable_template, self.settings.max_seq_len, content.completion
        end_token = self.tokenizer.eos_token
        if template and template.is_templated(content.prompt or completion):
            tally.counts["templated"] += 1
            if template.is_prompt(content.prompt):
                end_token = template.ending.token
        stop_tokens = tuple(template.stop_tokens if template else self.stop_tokens)
        ids, trained = self.texts.plain(content.prompt, completion, None if content.is_document else limit)
        leading = self._leading_tokens(content.prompt or completion, ids)
        has_ended = (content.prompt[-256:] + completion[-256:]).rstrip().endswith(stop_tokens)
        trailing = [] if has_ended else [self.tokenizer.convert_tokens_to_ids(end_token)]
        ids = np.concatenate([np.array(leading, np.int32), ids, np.array(trailing, np.int32)])
        trained = np.pad(trained, (len(leading), len(trailing)), constant_values=(content.is_document, True))
        trained[-1] = True
        size = limit if content.is_document else len(ids)
        yield from ((ids[at : at + size], trained[at : at + size]) for at in range(0, len(ids), size))

    def _without_unreachable_turns(self, messages: list[Message]) -> list[Message]:
        """A long conversation up to its first answer that is sure to be cut off. Rendering all of it would take time
        that grows with the square of its turns."""
        if len(messages) < _MANY_TURNS:
            return messages
        limit, tokens = self.settings.max_seq_len, 0
        for index, message in enumerate(messages):
            if tokens >= limit and message["role"] == "assistant" and "weight" not in message:
                return messages[: index + 1]
            tokens += 1
            if tokens < limit:  # a template may drop earlier reasoning
                tokens += self.texts.count(message["content"].rpartition("</think>")[2], limit)
        return messages

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        if self.settings.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.settings.system_prompt}, *messages]
        return messages

    def _chat_examples(self, content: Conversation, image_texts: list[str], tally: RowCounts) -> Iterator[Example]:
        settings, messages = self.settings, self.with_system_prompt(self._without_unreachable_turns(content.messages))
        if any(turn["role"] == "user" and self.writer.template.holds_turns(turn["content"]) for turn in messages):
            raise BadRow("one of its questions has been through the chat template already. Give its text alone")
        conversation = dataclasses.replace(content, messages=messages)
        rendered = self.writer_for(content.variables).render(conversation, settings.last_turn_only, self.one_example)
        tally.rewritten.update(rendered.rewritten)
        tally.rewrites.update(rendered.template.rewrites)
        tally.counts.update({"chat", *rendered.findings})
        tally.count_if("empty", any(m["role"] == "user" and not m["content"] for m in messages))
        if any("name" in m and m["role"] != "tool" for m in messages) and not self.writer.template.shows_names:
            tally.unread_keys["name"] += 1
        if self.processor and image_texts:
            if not any(self.processor.token in sequence.text for sequence in rendered.sequences):
                raise BadRow("the chat template leaves out its images")
            rendered.sequences = [self.processor.expand(sequence, image_texts) for sequence in rendered.sequences]
        if settings.train_on_input:
            tally.count_if("whole history", len(rendered.sequences) > 1)
            tally.count_if("overruled", any("weight" in message for message in messages))
            examples = [self.texts.plain("", text, settings.max_seq_len) for text, _ in rendered.sequences[-1:]]
        else:
            limit, answers = settings.max_seq_len, sum(len(sequence.spans) for sequence in rendered.sequences)
            may_split = answers == 1 or not self.one_example
            examples = [
                one for sequence in rendered.sequences for one in self.texts.answers(sequence, limit, may_split)
            ]
        tally.count_if("split", len(examples) > 1)
        yield from examples

    def templated_once(self, content: Conversation | Text) -> Conversation | Text:
        """A lone question that has been through the chat template is its own prompt."""
        if isinstance(content, Conversation) and len(content.messages) == 2 and not (content.tools or content.images):
            question, answer = content.messages
            if (
                len(answer) == 2
                and answer["role"] == "assistant"
                and self.writer.template.is_prompt(question["content"])
            ):
                return Text(question["content"], answer["content"])
        return content

    def _examples(self, content: Conversation | Text, image_texts: list[str], tally: RowCounts) -> Iterator[Example]:
        content = self.templated_once(content)
        examples = (
            self._text_examples(content, tally)
            if isinstance(content, Text)
            else self._chat_examples(content, image_texts, tally)
        )
        for ids, trained in examples:
            if self.settings.train_on_input:
                trained[:] = True
            if self.processor:
                trained &= ids != self.processor.feature_id  # nothing predicts it, and some heads have no such row
            if self.processor and image_texts:
                limit = self.settings.max_seq_len
                if (length := self.processor.whole_length(ids[:limit], image_texts)) < min(limit, len(ids)):
                    tally.count_if("truncated", trained[length:].any())
                    ids, trained = ids[:length], trained[:length]
            yield ids, trained

    def _images(self, content: Conversation | Text, beside: Path | None) -> list[str]:
        if not (self.processor and isinstance(content, Conversation) and content.images):
            return []
        if any(self.processor.token in message["content"] for message in content.messages):
            raise BadRow(f"it has images, and {self.processor.token} in its text too. Write <image> where one belongs")
        last_answer = max(index for index, message in enumerate(content.messages) if message["role"] == "assistant")
        if not any(marks.MARK in message["content"] for message in content.messages[:last_answer]):
            raise BadRow("its images come after the last answer")
        return [keep_image(image, beside, self.folder) for image in content.images]

    def _encode_content(self, content: Conversation | Text, folder: Path | None, tally: RowCounts) -> EncodedRow:
        """Returns the examples at their full length."""
        images = self._images(content, folder)
        paths = [self.folder / name for name in images]
        image_texts = self.processor.texts(paths) if self.processor and images else []
        key = row_key(content, *map(file_checksum, paths))
        return EncodedRow(list(self._examples(content, image_texts, tally)), images, key=key)

    def _reading(self, value: Any, tally: RowCounts) -> Reading:
        reading = read_row(value, self.settings.columns, self.settings.form, bool(self.processor))
        count_reading(reading, tally)
        return reading

    @functools.cached_property
    def _vocabulary(self) -> int:
        return len(self.tokenizer)

    def _tokens(self, value: Any, tally: RowCounts) -> EncodedRow | None:
        """Returns None unless the row is tokenised already."""
        if not (tokens := read_tokens(value, self.settings, self._vocabulary)):
            return None
        tally.mapped_columns.update(tokens.mapped)
        tally.unused_columns.update(tokens.unused)
        tally.count_if("weighted", tokens.weights is not None)
        if template := self._usable_template:  # so that the result is asked, and stops, as a chat model does
            tally.count_if("templated", template.is_templated(self.tokenizer.decode(tokens.ids[:256].tolist())))
        trained = tokens.trained
        if self.settings.train_on_input:
            trained = np.ones_like(trained) if tokens.weights is None else tokens.weights != 0
        return EncodedRow([(tokens.ids, trained)], key=row_key(tokens.ids.tolist()), weights=tokens.weights)

    def _read(self, value: Any, folder: Path | None, tally: RowCounts) -> tuple[str, EncodedRow]:
        """The name of the row's form, and its examples."""
        if tokens := self._tokens(value, tally):
            return "tokens", tokens
        reading = self._reading(value, tally)
        if self.settings.form == "auto":
            refuse_ambiguous(reading)
        if (content := to_be_learnt(reading, tally)) is None:
            return reading.form, EncodedRow(key=NOT_LEARNT)
        return reading.form, self._encode_content(content, folder, tally)

    def _read_sample(self, sample: Sample, folder: Path | None, tally: RowCounts) -> tuple[str, EncodedRow]:
        columns = list(zip(*column_values(sample).values(), strict=True))
        examples: list[Example] = []
        sample_tally, keys = RowCounts(), []
        for number, sequence in enumerate(sample.sequences, 1):
            encoded = self._tokens(sequence, sample_tally) or self._encode_content(
                self._reading(sequence, sample_tally).content, folder, sample_tally
            )
            if encoded.weights is not None:
                raise BadRow("it has weights for its tokens, which a sample cannot hold")
            if encoded.images:
                raise BadRow("it has images, which a sample cannot hold")
            if len(encoded.examples) != 1:
                raise BadRow(
                    f"its sample's sequence {number} gives {len(encoded.examples)} examples, and must give one "
                    "(a long document is split, and so are some conversations without dataset.last_turn_only=true)"
                )
            examples += encoded.examples
            keys.append(encoded.key)
        tally.add_as_one_row(sample_tally)
        return "samples", EncodedRow(examples, columns=columns, key=row_key(*keys))

    def _encode_row(self, row: Row, tally: RowCounts) -> EncodedRow:
        is_sample = isinstance(row.value, Sample)
        read = self._read_sample if is_sample else self._read
        form, encoded = read(row.value, row.folder, tally)
        tally.forms[form] += 1
        return encoded if encoded.key == NOT_LEARNT else self._within_limit(encoded, is_sample, tally)

    def _within_limit(self, encoded: EncodedRow, is_sample: bool, tally: RowCounts) -> EncodedRow:
        limit = self.settings.max_seq_len
        tally.counts["images"] += len(encoded.images)
        for _, trained in encoded.examples:
            trained[:1] = False  # nothing comes before it to predict it from
        kept = [(ids[:limit], trained[:limit]) for ids, trained in encoded.examples if trained[:limit].any()]
        if not kept or (is_sample and len(kept) < len(encoded.examples)):  # a sample is whole, or is left out
            tally.counts["dropped"] += 1
            tally.count_if("too long", any(len(ids) > limit for ids, _ in encoded.examples))
            return EncodedRow(key=encoded.key)
        tally.count_if("truncated", any(trained[limit:].any() for _, trained in encoded.examples))
        return encoded._replace(examples=kept, weights=None if encoded.weights is None else encoded.weights[:limit])

    def encode(self, rows: Sequence[Row]) -> tuple[list[EncodedRow], RowCounts]:
        """Returns one result for each row, in order, and the rows' counts. A row that is left out has no examples."""
        tally, encoded = RowCounts(), []
        for row in rows:
            tally.counts["rows"] += 1
            if isinstance(row.value, Dropped):
                tally.counts["filtered"] += 1
                encoded.append(EncodedRow())
                continue
            try:
                encoded.append(self._encode_row(row, tally))
            except BadRow as error:
                if not self.settings.skip_bad_rows:
                    problem = sentence(f"{row.where}: {error}")
                    raise UserError(f"{problem} Fix the row, or set dataset.skip_bad_rows=true.") from error
                tally.counts["skipped"] += 1
                tally.first_skipped = tally.first_skipped or f"{row.where}: {error}"
                encoded.append(EncodedRow())
        return encoded, tally
