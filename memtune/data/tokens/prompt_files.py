"""What `generate` is asked: a file in any format that training reads, or a question. A text file has one on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memtune.config.schema import DatasetConfig
from memtune.data.readers.sources import Source
from memtune.data.readers.tables import Columns
from memtune.data.rows.row import BadRow, Row
from memtune.data.rows.values import plain_name
from memtune.data.tokens.prompts import PROMPT_COLUMNS, Prompt, Prompter
from memtune.data.tokens.questions import QuestionEditor
from memtune.errors import UserError, sentence


def _lines(pieces: list[Row], file: Path) -> Iterator[Row]:
    lines = "".join(piece.value["text"] for piece in pieces).split("\n")
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Row(f"{file}, line {number}", line.rstrip("\r"))


def _with_room_for_answer(columns: dict[str, Any], prompt_columns: dict[str, Any]) -> dict[str, Any]:
    """Keep a row's `answer` under another name too, since the model's will replace it. `prompt_columns` may hold a `reference`."""
    if "answer" not in columns:
        return prompt_columns | columns
    name = "old_answer" if "reference" in columns else "reference"
    while name in columns:
        name = f"old_{name}"
    return {name: columns["answer"]} | columns


def read_prompts(file: Path, prompter: Prompter, editor: QuestionEditor) -> list[Prompt]:
    """The run's columns, template and transform apply. A row's answer, if it has one, is not asked."""
    trained, prompts = prompter.settings, []
    if not file.is_file():
        raise UserError(f"There is no file of prompts at '{file}' (looked from {Path.cwd()}). Check the path.")
    known = {*PROMPT_COLUMNS, *editor.template_inputs, *map(plain_name, trained.columns.values())}
    columns = Columns(
        lambda cells: any(plain_name(cell) in known for cell in cells), editor.has_transform, trained.columns
    )
    source = Source(DatasetConfig(str(file), encoding=trained.encoding), columns)
    rows = list(source.rows())
    for row in _lines(rows, file) if source.has_documents else rows:
        original = row.value if isinstance(row.value, dict) else {"prompt": row.value}
        try:
            prompt = prompter.prompt(row._replace(value=editor.edited(row.value)), {}, needs_answer=False)
            prompts.append(prompt._replace(row=_with_room_for_answer(original, prompt.row), columns=original))
        except BadRow as error:
            raise UserError(f"{sentence(f'{row.where}: {error}')} Fix the row.") from error
    if not prompts:
        raise UserError(f'{file} has no prompts. Give it a row for each, as in {{"prompt": "What is a volcano?"}}.')
    return prompts
