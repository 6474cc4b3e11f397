"""Progress bars, shown by the first rank only."""

from typing import Any

from tqdm import tqdm

from memtune.runtime import ranks


def progress_bar(*arguments: Any, **options: Any) -> tqdm:
    return tqdm(*arguments, disable=ranks.rank() != 0, dynamic_ncols=True, **options)
