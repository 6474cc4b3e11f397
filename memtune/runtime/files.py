"""Writing files so that a crash or a full disk never leaves half a result in the place of a whole one."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtune.errors import RunFailed
from memtune.runtime import ranks


def write_json(path: Path, values: Any) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", "utf-8")


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def replace_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content)
    _sync(partial)
    partial.replace(path)


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Wait until all that is in it is on the disk."""
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def cache_home() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "memtune"
    return Path(os.environ.get("MEMTUNE_CACHE") or home).expanduser()


def discard(folder: Path) -> None:
    """Renamed first, so that a half-removed folder is never taken for a whole one."""
    if folder.exists():
        stale = folder.with_name(folder.name + ".stale")
        shutil.rmtree(stale, ignore_errors=True)
        folder.rename(stale)
        shutil.rmtree(stale)


@contextlib.contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A folder for all ranks to write in, which takes its name only once everything is on the disk."""
    partial, is_first_rank = folder.with_name(folder.name + ".partial"), ranks.rank() == 0
    try:
        if is_first_rank:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        ranks.barrier()
        yield partial
        sync_folder(partial)
        ranks.barrier()
        if is_first_rank:
            discard(folder)
            partial.rename(folder)
            _sync(folder.parent)
        ranks.barrier()
    except OSError as error:
        raise RunFailed(f"Cannot write {folder}: {error.strerror}. What was saved before is whole.") from error
    finally:
        if is_first_rank:
            shutil.rmtree(partial, ignore_errors=True)
