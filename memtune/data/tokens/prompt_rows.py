"""Rows for the methods in which the model writes the answers: each is a prompt."""

import functools

import numpy as np

from memtune.data.rows.counts import RowCounts
from memtune.data.rows.forms import Conversation, Text, rename_columns
from memtune.data.rows.keys import row_key
from memtune.data.rows.row import BadRow, Row
from memtune.data.rows.tokenised import read_tokens
from memtune.data.tokens.encoder import EncodedRow, Encoder
from memtune.data.tokens.prompts import PROMPT_COLUMNS, Prompter
from memtune.runtime.checksums import file_checksum

_FUNCTION = {"name": "f", "arguments": {"x": "a"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": "call00000", "content": "b"}


class PromptEncoder(Encoder):
    """An example is a prompt alone, and one that is longer than `max_seq_len` is left out."""

    sample_columns: list[str] = []  # noqa: RUF012
    header_names = PROMPT_COLUMNS

    @functools.cached_property
    def _prompter(self) -> Prompter:
        return Prompter.offering(self.offered_tools)(self.tokenizer, self.settings, self.processor, self.stop_tokens)

    def _encode_row(self, row: Row, tally: RowCounts) -> EncodedRow:
        if read_tokens(row.value, self.settings, self._vocabulary):
            raise BadRow("it is tokenised already, and this method needs its text")
        prompt = self._prompter.prompt(row, {}, needs_answer=False)
        if isinstance(row.value, dict):
            tally.mapped_columns.update(rename_columns(row.value, self.settings.columns).keys() & self.settings.columns)
        content = self._prompter.unanswered_content(row.value)
        images = self._images(content, row.folder)
        if isinstance(content, Conversation):
            tally.counts["chat"] += 1
            asked = Conversation(self.with_system_prompt(content.messages), content.tools)
            if self.offered_tools is not None:  # the export's template must be able to show a whole episode
                asked = Conversation(
                    [*asked.messages[:-1], _CALL, _RESULT, asked.messages[-1]], self.offered_tools or None
                )
            tally.rewrites.update(self._prompter.writer_for(content.variables).fitter.fit(asked).template.rewrites)
        asked_content = Text(content.prompt, "") if isinstance(content, Text) else Conversation(content.messages[:-1])
        key = row_key(asked_content, *(file_checksum(self.folder / name) for name in images))
        tally.counts["images"] += len(images)
        tally.forms["prompts"] += 1
        if len(prompt.ids) > self.settings.max_seq_len - (self.offered_tools is not None):
            tally.counts["long prompt"] += 1
            return EncodedRow(key=key)
        return EncodedRow([(np.array(prompt.ids, np.int32), np.zeros(len(prompt.ids), bool))], images, key=key)
