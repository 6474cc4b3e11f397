"""Which of a folder's files hold the rows of a split."""

import re
from collections.abc import Callable
from pathlib import Path

from memtune.errors import UserError, listing, notice

# What lies beside data in a repository, or in a folder that another tool wrote.
_STRAY = re.compile(
    r"readme.*|~\$.*|(licen[cs]e|copying|notice|authors|changelog|contributing|citation|code_of_conduct|requirements)"
    r"([-_.].*)?\.(txt|md)|(dataset_infos?|dataset-metadata|datapackage|croissant|config|package(-lock)?)\.json"
)
_HELD_OUT = {
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation", "heldout", "holdout"},
}


def _split_of(path: Path) -> str:
    """By the words in a file's path within the folder. `test_of_strength.txt` is a title, and names no split."""
    for name in reversed([*path.parent.parts, path.name.partition(".")[0]]):
        words = re.findall("[a-z]+", re.sub(r"held.out|hold.out", "heldout", name.lower()))
        words = [word for word in words if word not in ("data", "set", "split", "part")]
        if "train" in words:
            return "train"
        is_shard = re.search(r"-\d+-of-\d+", name)
        for split, spellings in _HELD_OUT.items():
            if words and (words[-1] in spellings or ((is_shard or len(words) == 2) and words[0] in spellings)):
                return split
    return "train"


def files_of_split(folder: Path, split: str, can_read: Callable[[Path], bool]) -> list[Path]:
    """Says which files are read, and which are left out."""
    inside = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    inside = [path for path in inside if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    stray = [path for path in inside if not can_read(path) or _STRAY.fullmatch(path.name.lower())]
    splits = {path: _split_of(path) for path in sorted(set(inside) - set(stray))}
    wanted = next((name for name, spellings in _HELD_OUT.items() if split in spellings), split)
    chosen = [path for path in splits if splits[path] == wanted]
    if split == "train" and not chosen:  # the folder is itself a held-out one
        chosen = list(splits)
    if splits and not chosen:
        raise UserError(f"split={split}: no file in {folder} is named for that split. Name the file itself.")
    if chosen:
        lines = [f"{folder}: reading {listing(map(str, chosen), 20)}."]
        if others := sorted(splits.keys() - set(chosen)):
            lines.append(f"Left out, as named for another split: {listing(map(str, others))}.")
        if stray:
            lines.append(f"Left out, as not data: {listing(map(str, stray))}.")
        if others or any(map(can_read, stray)):
            lines.append("A glob reads every file that it matches.")
        notice(" ".join(lines))
    return [folder / path for path in chosen]
