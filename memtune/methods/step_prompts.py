"""The prompts of a step, for the methods in which the model writes the answers."""

from collections.abc import Iterator

from memtune.data.batching.batch import PackedBatch
from memtune.data.batching.prefixes import examples_of
from memtune.errors import UserError
from memtune.methods.annotator import Job

Place = tuple[int, int]  # the numbers of a prompt's source and of its row


def places_and_ids(batch: PackedBatch) -> Iterator[tuple[Place, list[int]]]:
    """Each of a batch's prompts. A batch that only pads has none."""
    if not batch.is_padding:
        sources, rows = (batch.sequence_columns[name].tolist() for name in ("source", "row"))
        for source, row, ids in zip(sources, rows, examples_of(batch), strict=True):
            yield (source, row), ids.tolist()


def check_positions(job: Job, longest: int, what_to_lower: str) -> None:
    """`longest` is the most tokens that a prompt can have with its answer."""
    positions = job.model.decoder.decoding().max_positions
    if positions and longest > positions:
        raise UserError(
            f"The model has {positions:,} positions, and the longest prompt could take {longest:,} with its answer. Lower "
            f"{what_to_lower}, or leave long prompts out with dataset.max_seq_len."
        )
