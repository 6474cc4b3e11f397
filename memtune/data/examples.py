"""From rows to examples: token ids, and which of them are trained."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from memtune.config.schema import DatasetConfig
from memtune.data.chat import ChatTemplate, Span
from memtune.data.forms import Conversation, Text, read_row
from memtune.data.rows import BadRow, Dropped, Row
from memtune.data.samples import Sample, column_values
from memtune.data.vision import ImageProcessor, keep_image
from memtune.errors import UserError

Example = tuple[np.ndarray, np.ndarray]  # ids, and for each whether it is trained


class EncodedRow(NamedTuple):
    examples: Sequence[Example] = ()
    images: Sequence[str] = ()  # their paths
    columns: Sequence[Sequence[float]] = ()  # of a sample: for each example, a value of each column


@dataclass
class RowCounts:
    """What became of a source's rows."""

    counts: Counter[str] = field(default_factory=Counter)  # rows, chat, and the keys in summary.py
    forms: Counter[str] = field(default_factory=Counter)
    rewrites: Counter[str] = field(default_factory=Counter)
    mapped_columns: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    first_skipped: str = ""

    def count_if(self, key: str, applies: object) -> None:
        if applies:
            self.counts[key] += 1

    def add(self, other: "RowCounts") -> None:
        self.counts.update(other.counts)
        self.forms.update(other.forms)
        self.rewrites.update(other.rewrites)
        self.mapped_columns.update(other.mapped_columns)
        self.unused_columns.update(other.unused_columns)
        self.first_skipped = self.first_skipped or other.first_skipped


class Encoder:
    """Images that rows hold themselves are written to `folder`."""

    def __init__(
        self, tokenizer: Any, settings: DatasetConfig, processor: ImageProcessor | None = None, folder: Path = Path()
    ) -> None:
        self.tokenizer, self.settings, self.processor, self.folder = tokenizer, settings, processor, folder

    @functools.cached_property
    def template(self) -> ChatTemplate:
        image_token = self.processor.token if self.processor else None
        return ChatTemplate(self.tokenizer, image_token, self.settings.chat_template_kwargs)

    def _tokens(self, text: str, spans: list[Span], add_special_tokens: bool) -> Example:
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise BadRow("its text holds half of a character (a lone surrogate, often a cut emoji)") from error
        encoded = self.tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        ids = np.array(encoded["input_ids"], np.int32)
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        trained = np.full(len(ids), self.settings.train_on_input)
        for first, last in spans:  # a token that straddles the prompt and the answer is trained
            trained |= (starts < last) & ((ends > first) | (starts >= first))
        if self.processor:
            trained &= ids != self.processor.token_id  # the head has no such row
        return ids, trained

    def _examples(self, content: Conversation | Text, tally: RowCounts) -> Iterator[Example]:
        if isinstance(content, Text):
            text = content.prompt + content.completion
            if content.is_document and not text.strip():
                return
            ids, trained = self._tokens(text, [(len(content.prompt), len(text))], add_special_tokens=True)
            if len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.bos_token_id:  # the text had its own
                ids, trained = ids[1:], trained[1:]
            if not len(ids) or ids[-1] != self.tokenizer.eos_token_id:
                ids, trained = np.append(ids, np.int32(self.tokenizer.eos_token_id)), np.append(trained, True)
            trained[-1] = True
            tally.count_if("empty", not content.completion)
            size = self.settings.max_seq_len if content.is_document else len(ids)
            yield from ((ids[at : at + size], trained[at : at + size]) for at in range(0, len(ids), size))
            return
        if self.settings.system_prompt and content.messages[0]["role"] != "system":
            system = {"role": "system", "content": self.settings.system_prompt}
            content = dataclasses.replace(content, messages=[system, *content.messages])
        sequences = self.template.sequences(content, self.settings.last_turn_only)
        tally.rewrites.update(self.template.rewrites)
        self.template.rewrites.clear()
        tally.counts["chat"] += 1
        tally.count_if("omitted", self.template.omitted)
        tally.count_if("split", len(sequences) > 1)
        tally.count_if(
            "empty", any(m["role"] != "system" and not m["content"] and len(m) == 2 for m in content.messages)
        )
        if self.settings.train_on_input:
            sequences = sequences[-1:]
        for text, spans in sequences:
            yield self._tokens(text, spans, add_special_tokens=False)  # the template has written them

    def _images(self, content: Conversation | Text, examples: list[Example], beside: Path | None) -> list[str]:
        if not (self.processor and isinstance(content, Conversation) and content.images):
            return []
        if any(self.processor.token in message["content"] for message in content.messages):
            raise BadRow(f"it has images, and {self.processor.token} in its text too. Write <image> where one belongs")
        if not any(self.processor.token_id in ids for ids, _ in examples):
            raise BadRow("the chat template leaves out its images, or they come after the last answer")
        return [keep_image(image, beside, self.folder) for image in content.images]

    def _read(self, value: Any, folder: Path | None, tally: RowCounts) -> tuple[str, EncodedRow]:
        """The name of the row's form, and its examples at their full length."""
        reading = read_row(value, self.settings.columns, self.settings.form, bool(self.processor))
        examples = list(self._examples(reading.content, tally))
        images = self._images(reading.content, examples, folder)
        tally.mapped_columns.update(reading.mapped)
        tally.unused_columns.update(reading.unused)
        return reading.form, EncodedRow(examples, images)

    def _read_sample(self, sample: Sample, folder: Path | None, tally: RowCounts) -> tuple[str, EncodedRow]:
        columns = list(zip(*column_values(sample).values(), strict=True))
        examples: list[Example] = []
        sample_tally = RowCounts()
        for number, sequence in enumerate(sample.sequences, 1):
            _, encoded = self._read(sequence, folder, sample_tally)
            if encoded.images:
                raise BadRow("it has images, which a sample cannot hold")
            if len(encoded.examples) != 1:
                raise BadRow(
                    f"its sample's sequence {number} gives {len(encoded.examples)} examples, and must give one "
                    "(a long document is split, and so are some conversations without dataset.last_turn_only=true)"
                )
            examples += encoded.examples
        sample_tally.counts = Counter(key for key, count in sample_tally.counts.items() if count)  # it is one row
        tally.add(sample_tally)
        return "samples", EncodedRow(examples, columns=columns)

    def _encode_row(self, row: Row, tally: RowCounts) -> EncodedRow:
        is_sample, limit = isinstance(row.value, Sample), self.settings.max_seq_len
        read = self._read_sample if is_sample else self._read
        form, encoded = read(row.value, row.folder, tally)
        tally.forms[form] += 1
        tally.counts["images"] += len(encoded.images)
        for _, trained in encoded.examples:
            trained[0] = False  # nothing comes before it to predict it from
        kept = [(ids[:limit], trained[:limit]) for ids, trained in encoded.examples if trained[:limit].any()]
        if not kept or (is_sample and len(kept) < len(encoded.examples)):  # a sample is whole, or is left out
            tally.counts["dropped"] += 1
            return EncodedRow()
        tally.count_if("truncated", any(trained[limit:].any() for _, trained in encoded.examples))
        return encoded._replace(examples=kept)

    def encode(self, rows: Sequence[Row]) -> tuple[list[EncodedRow], RowCounts]:
        """One result for each row, in order. It may have no example."""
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
                    raise UserError(f"{row.where}: {error}. Fix the row, or set dataset.skip_bad_rows=true.") from error
                tally.counts["skipped"] += 1
                tally.first_skipped = tally.first_skipped or f"{row.where}: {error}"
                encoded.append(EncodedRow())
        return encoded, tally
