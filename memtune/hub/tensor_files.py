"""Reading and writing safetensors files a tensor at a time, so that a whole model is never in memory."""

import errno
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from memtune.errors import UserError, first_line
from memtune.runtime.checksums import checksum, span_checksum
from memtune.runtime.tensors import as_bytes

_READ_ELEMENTS = 1 << 22
_TYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3", torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint8: "U8", torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64", torch.bool: "BOOL",
}  # fmt: skip


class SafetensorsFiles:
    """Named tensors in safetensors files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.type_names: dict[str, str] = {}  # as safetensors spells them
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        self.paths[name], self.shapes[name] = path, tuple(file.get_slice(name).get_shape())
                        self.type_names[name] = file.get_slice(name).get_dtype()
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path} ({first_line(error)}). Restore or download it again.") from error

    def whole(self, name: str) -> torch.Tensor:
        with safe_open(self.paths[name], "pt") as file:
            return file.get_tensor(name).clone()

    def mapped(self, name: str) -> torch.Tensor:
        """The tensor in its file. Only the pages that are read come into memory, and the system may take those back."""
        with safe_open(self.paths[name], "pt") as file:
            return file.get_tensor(name)

    def read(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        out = torch.empty(len(rows), *self.shapes[name][1:], dtype=dtype)
        step = max(1, _READ_ELEMENTS // max(1, out[:1].numel()))
        for start in range(0, len(rows), step):
            # Pages of a mapped file count as this process's memory until it is closed, so close it often.
            with safe_open(self.paths[name], "pt") as file:
                part = rows[start : start + step]
                out[start : start + step] = file.get_slice(name)[part.start : part.stop]
        return out


def write_safetensors(
    path: Path,
    shapes: Mapping[str, torch.Tensor],
    values: Iterable[torch.Tensor],
    metadata: Mapping[str, str] | None = None,
    read_back: bool = False,
) -> None:
    """`values` yields a tensor for each of `shapes` in turn. The library's writer needs them all in memory at once.

    With `read_back`, the file is then read from the disk and compared with what was written.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    spans, offset = {}, 0
    for name in sorted(shapes, key=lambda name: -shapes[name].dtype.itemsize):  # keeps each tensor aligned
        like = shapes[name]
        spans[name] = [offset, offset := offset + math.prod(like.shape) * like.dtype.itemsize]
        header[name] = {"dtype": _TYPE_NAMES[like.dtype], "shape": list(like.shape), "data_offsets": spans[name]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    values, head = iter(values), len(text).to_bytes(8, "little") + text
    written = [(0, len(head), checksum(head))]
    with path.open("wb") as file:
        file.write(head)
        for name, like in shapes.items():
            tensor, start = next(values), len(head) + spans[name][0]
            assert tensor.shape == like.shape and tensor.dtype == like.dtype, name
            content = as_bytes(tensor.detach().cpu().contiguous()).numpy()
            file.seek(start)
            file.write(content)
            if read_back:
                written.append((start, len(content), checksum(content)))
            del tensor, content
    if read_back:
        _check_on_disk(path, written)


def _check_on_disk(path: Path, written: list[tuple[int, int, str]]) -> None:
    """`written` has the start, the size and the checksum of each part of the file."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # or the copy in memory would be read
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if any(span_checksum(path, start, size) != expected for start, size, expected in written):
        raise OSError(errno.EIO, f"{path.name} does not read back as it was written")
