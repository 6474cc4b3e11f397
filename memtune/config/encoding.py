"""The encoding of a user's text file."""

import itertools
from collections.abc import Callable, Iterator
from typing import IO

import chardet

from memtune.errors import UserError, notice

# With every encoding to choose from, a detector takes a short Windows-1252 file for one in another alphabet.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_PIECE_BYTES, _SAMPLE_PIECES = 1024, 192


def _beyond_ascii(open_bytes: Callable[[], IO[bytes]]) -> Iterator[tuple[int, bytes]]:
    """The pieces of a file that say something of its encoding, with their line numbers. The first may come late."""
    with open_bytes() as file:
        line = 1
        while piece := file.readline(_PIECE_BYTES):
            if not piece.isascii() or b"\0" in piece:
                yield line, piece
            line += piece.count(b"\n")


def detect_encoding(open_bytes: Callable[[], IO[bytes]], name: str) -> str:
    sample = b"".join(piece for _, piece in itertools.islice(_beyond_ascii(open_bytes), _SAMPLE_PIECES))
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if encoding == "cp1252":
        _refuse_a_mixture(open_bytes, name)
    return "utf-8-sig" if encoding in (None, "utf-8") else str(encoding)


def _refuse_a_mixture(open_bytes: Callable[[], IO[bytes]], name: str) -> None:
    """A UTF-8 file with one stray byte is valid Windows-1252 too. Read as that, the rest of it would be garbled."""
    stray_lines = (line for line, piece in _beyond_ascii(open_bytes) if piece.decode(errors="ignore").encode() != piece)
    line = next(stray_lines, 1)
    if any(not piece.decode(errors="ignore").isascii() for _, piece in _beyond_ascii(open_bytes)):
        raise UserError(
            f"{name}, line {line}: not valid UTF-8, though other parts of the file are. "
            "Save it as UTF-8, or for data name its encoding with dataset.encoding."
        )
    notice(f"{name} is not UTF-8 (line {line}); reading it as Windows-1252.")
