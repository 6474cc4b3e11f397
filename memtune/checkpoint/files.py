"""Writing files so that a crash or a full disk never leaves half a result in the place of a whole one."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from memtune.engine.store import as_bytes
from memtune.errors import RunFailed
from memtune.runtime import ranks
from memtune.runtime.device import read_back

_TYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3", torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip


def write_safetensors(
    path: Path, shapes: Mapping[str, torch.Tensor], values: Iterable[torch.Tensor], **metadata: str
) -> None:
    """`values` yields a tensor for each of `shapes` in turn. The library's writer needs them all in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    spans, offset = {}, 0
    for name in sorted(shapes, key=lambda name: -shapes[name].dtype.itemsize):  # keeps each tensor aligned
        like = shapes[name]
        spans[name] = [offset, offset := offset + math.prod(like.shape) * like.dtype.itemsize]
        header[name] = {"dtype": _TYPE_NAMES[like.dtype], "shape": list(like.shape), "data_offsets": spans[name]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    values = iter(values)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, like in shapes.items():
            tensor = next(values)
            assert tensor.shape == like.shape and tensor.dtype == like.dtype, name
            file.seek(8 + len(text) + spans[name][0])
            file.write(as_bytes(tensor.detach().cpu().contiguous()).numpy())
            del tensor


def finite(name: str, weight: torch.Tensor) -> torch.Tensor:
    """The weight, unless a step has spoilt it. A NaN gradient under a finite loss shows only in the next step's loss."""
    if weight.is_floating_point() and not all(math.isfinite(read_back(end)) for end in weight.aminmax()):
        raise RunFailed(
            f"The last step left NaN or infinite values in {name}, so it is not saved. Earlier checkpoints are whole. "
            "Try a lower optimizer.lr, or clip_grad_norm=1."
        )
    return weight


def write_json(path: Path, values: Any) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", "utf-8")


def replace_text(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, "utf-8")
    _sync(partial)
    partial.replace(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
    partial, leader = folder.with_name(folder.name + ".partial"), ranks.rank() == 0
    try:
        if leader:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        ranks.barrier()
        yield partial
        for path in (*partial.rglob("*"), partial):
            _sync(path)
        ranks.barrier()
        if leader:
            discard(folder)
            partial.rename(folder)
            _sync(folder.parent)
        ranks.barrier()
    except OSError as error:
        raise RunFailed(f"Cannot write {folder}: {error.strerror}. What was saved before is whole.") from error
    finally:
        if leader:
            shutil.rmtree(partial, ignore_errors=True)
