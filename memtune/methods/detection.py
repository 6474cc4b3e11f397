"""Which method some rows are meant for."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from memtune.config.schema import DatasetConfig
from memtune.data.rows.counts import RowCounts
from memtune.data.rows.forms import MARK_COLUMNS, Reading, read_row
from memtune.data.rows.row import BadRow, Row
from memtune.data.rows.supervised import to_be_learnt
from memtune.data.rows.values import is_false
from memtune.errors import UserError
from memtune.methods.classification.rows import LabelEncoder, as_number, label_of
from memtune.methods.preference.rows import read_pair, renamed_row

SAMPLED_ROWS = 1000
HEADER_NAMES = (*LabelEncoder.header_names, "chosen", "input_ids")


class Detected(NamedTuple):
    settings: dict[str, Any]  # the method's section
    reason: str


def _is_a_pair(value: Any, settings: DatasetConfig) -> bool:
    with contextlib.suppress(BadRow):
        return bool(read_pair(value, settings, sees_images=True))
    return False


def _with_an_answer(value: Any, settings: DatasetConfig) -> Reading | None:
    with contextlib.suppress(BadRow):
        reading = read_row(value, settings.columns, settings.form, sees_images=True)
        return None if reading.form == "text" else reading
    return None


def _label(value: Any, settings: DatasetConfig) -> str | None:
    """Documents often come with a `score` or a `category` among much else, so beside many columns only `label` counts."""
    with contextlib.suppress(BadRow):
        row = renamed_row(value, settings)
        if len(row) <= 4 or row.keys() & {"label", "labels"}:
            return label_of(row)
    return None


def _marks(reading: Reading) -> list[Any]:
    return [reading.unused[name] for name in MARK_COLUMNS if name in reading.unused]


def _are_marked(readings: list[Reading], later: Iterator[Any], settings: DatasetConfig) -> bool:
    """Whether every answer has a verdict, and some are bad. A file may have all the good ones first."""
    tally, marks = RowCounts(), [mark for reading in readings for mark in _marks(reading)]
    for reading in readings:
        to_be_learnt(reading, tally)
    if len(marks) < len(readings) or tally.counts["other label"] or tally.answers_restate_labels:
        return False
    later_marks = (mark for value in later if (one := _with_an_answer(value, settings)) for mark in _marks(one))
    return any(map(is_false, itertools.chain(marks, later_marks)))


def _for_labels(labels: list[str]) -> Detected:
    numbers, other_way = list(map(as_number, labels)), "(classification=null trains on the texts instead)"
    if all(abs(number) < 1e30 for number in numbers) and not all(number.is_integer() for number in numbers):
        return Detected(
            {"classification": {"task": "regression"}}, f"regression, since each text has a number {other_way}"
        )
    if len(set(labels)) > max(20, 0.8 * len(labels)):
        raise UserError(
            "The rows look like texts with a label, but nearly every label is different. If those are answers, name the "
            "columns, as in 'dataset.columns={question: text, answer: target}'. If they are labels, add classification={}."
        )
    return Detected(
        {"classification": {"task": "single_label"}}, f"a classifier, since each text has a label {other_way}"
    )


def detect_method(rows: Iterable[Row], settings: DatasetConfig) -> Detected:
    later = (row.value for row in rows if isinstance(row.value, dict | list | str))
    values, supervised = list(itertools.islice(later, SAMPLED_ROWS)), Detected({}, "supervised training")
    if settings.form not in ("auto", "prompt_completion"):
        return supervised
    if 2 * sum(_is_a_pair(value, settings) for value in values) > len(values):
        return Detected({"preference": {"loss": "dpo"}}, "DPO, since the rows are pairs of answers")
    readings = list(filter(None, (_with_an_answer(value, settings) for value in values)))
    if 2 * len(readings) > len(values):
        if _are_marked(readings, later, settings):
            return Detected({"preference": {"loss": "kto"}}, "KTO, since the answers are marked as good or bad")
        return supervised
    labels = list(filter(None, (_label(value, settings) for value in values)))
    return _for_labels(labels) if 2 * len(labels) > len(values) else supervised
