"""From rows to examples: token ids, and which of them are trained."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from memtune.config.schema import DatasetConfig
from memtune.data.forms import Conversation, Text, read_row
from memtune.data.images import ImageProcessor, keep_image
from memtune.data.rows import BadRow, Row
from memtune.data.template import ChatTemplate, Span
from memtune.errors import UserError

Example = tuple[np.ndarray, np.ndarray]  # ids, and for each whether it is trained


@dataclass
class Tally:
    """What became of a source's rows."""

    counts: Counter[str] = field(default_factory=Counter)  # rows, chat, and the keys in summary.py
    forms: Counter[str] = field(default_factory=Counter)
    rewrites: Counter[str] = field(default_factory=Counter)
    mapped_columns: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    first_skipped: str = ""

    def add(self, other: "Tally") -> None:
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
        return ChatTemplate(self.tokenizer, self.processor.token if self.processor else None)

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

    def _examples(self, content: Conversation | Text, tally: Tally) -> Iterator[Example]:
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
            tally.counts["empty"] += not content.completion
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
        tally.counts["omitted"] += self.template.omitted
        tally.counts["split"] += len(sequences) > 1
        tally.counts["empty"] += any(
            m["role"] != "system" and not m["content"] and len(m) == 2 for m in content.messages
        )
        for text, spans in sequences[-1:] if self.settings.train_on_input else sequences:
            yield self._tokens(text, spans, add_special_tokens=False)  # the template has written them

    def _images(self, content: Conversation | Text, examples: list[Example], beside: Path | None) -> list[str]:
        if not (self.processor and isinstance(content, Conversation) and content.images):
            return []
        if any(self.processor.token in message["content"] for message in content.messages):
            raise BadRow(f"it has images, and {self.processor.token} in its text too. Write <image> where one belongs")
        if not any(self.processor.token_id in ids for ids, _ in examples):
            raise BadRow("the chat template leaves out its images, or they come after the last answer")
        return [keep_image(image, beside, self.folder) for image in content.images]

    def encode(self, rows: Sequence[Row]) -> tuple[list[tuple[list[Example], list[str]]], Tally]:
        """Each row's examples, in order, and the paths of its images. A row may have no example."""
        tally, limit = Tally(), self.settings.max_seq_len
        encoded: list[tuple[list[Example], list[str]]] = []
        for where, value, folder in rows:
            tally.counts["rows"] += 1
            try:
                form, content, mapped, unused = read_row(
                    value, self.settings.columns, self.settings.form, bool(self.processor)
                )
                examples = list(self._examples(content, tally))
                images = self._images(content, examples, folder)
            except BadRow as error:
                if not self.settings.skip_bad_rows:
                    raise UserError(f"{where}: {error}. Fix the row, or set dataset.skip_bad_rows=true.") from error
                tally.counts["skipped"] += 1
                tally.first_skipped = tally.first_skipped or f"{where}: {error}"
                encoded.append(([], []))
                continue
            tally.forms[form] += 1
            tally.mapped_columns.update(mapped)
            tally.unused_columns.update(unused)
            tally.counts["images"] += len(images)
            for _, trained in examples:
                trained[0] = False  # nothing comes before it to predict it from
            kept = [(ids[:limit], trained[:limit]) for ids, trained in examples if trained[:limit].any()]
            tally.counts["dropped"] += not kept
            tally.counts["truncated"] += bool(kept) and any(trained[limit:].any() for _, trained in examples)
            encoded.append((kept, images))
        return encoded, tally
