"""Opening a user's text file in the encoding that it has."""

import codecs
import contextlib
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO

import chardet

from memtune.errors import UserError, listing, notice

OpenBytes = Callable[[], IO[bytes]]
# With every encoding to choose from, a detector takes a short Windows-1252 file for one in another alphabet.
_ENCODINGS = ("ascii", "utf-8", "utf-16-le", "utf-16-be", "cp1252")
# Western text has its accents among plain letters. Another alphabet shows as whole words or long runs of them.
_OTHER_ALPHABET = re.compile(r"^[À-ÿ]{2,}$|([^A-Za-z])(?!\1)[^A-Za-z]{3}")
_PIECE_BYTES, _SAMPLE_PIECES, _FIRST_BYTES, _BLOCK_BYTES = 1024, 1024, 4096, 1 << 16


def _sample(open_bytes: OpenBytes) -> Iterator[tuple[int, bytes]]:
    """A file's start, and its later pieces that are not ASCII, which may come late. Each has its line number."""
    with open_bytes() as file:
        line, position = 1, 0
        while block := file.read(_BLOCK_BYTES):
            if position and block.isascii():
                line, position = line + block.count(b"\n"), position + len(block)
                continue
            for piece in iter(functools.partial(io.BytesIO(block).readline, _PIECE_BYTES), b""):
                if position < _FIRST_BYTES or not piece.isascii():
                    yield line, piece
                line, position = line + piece.count(b"\n"), position + len(piece)


def _detect(open_bytes: OpenBytes) -> str:
    sample = b"".join(piece for _, piece in itertools.islice(_sample(open_bytes), _SAMPLE_PIECES))
    # A byte order mark, or UTF-16's zero bytes at the start, settles it. chardet would judge the byte order by the
    # share of letters, and so get it wrong for JSON and for tables of numbers.
    if (marked := json.detect_encoding(sample)) != "utf-8":
        return marked
    text_only = re.sub(rb"[\x0e-\x1f]", b" ", sample)  # with many escape codes, it would be taken for a binary file
    detected = chardet.detect(text_only, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    return "utf-8" if detected in (None, "ascii") else str(detected)


def _first_line_that_is_not_utf8(open_bytes: OpenBytes) -> int:
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    with contextlib.suppress(UnicodeDecodeError):
        for line, piece in _sample(open_bytes):  # noqa: B007 (the line at which it fails is the answer)
            decoder.decode(piece)
    return line


def _mixture(open_bytes: OpenBytes, name: str) -> UserError:
    return UserError(
        f"{name}, line {_first_line_that_is_not_utf8(open_bytes)}: not valid UTF-8, though other parts of the file are. "
        "Save it as UTF-8, or for data name its encoding with dataset.encoding."
    )


def _is_mostly_utf8(piece: bytes) -> bool:
    """Two bytes of other text can be valid by chance, as those of `ß“` are."""
    text = piece.decode(errors="replace")
    return len(re.findall(r"[^\0-\x7f\ufffd]", text)) > text.count("\ufffd")


def _check_is_western(open_bytes: OpenBytes, name: str) -> None:
    """Nearly any bytes are valid Windows-1252, so text in another encoding would be garbled, with no error."""
    pieces = [piece for _, piece in itertools.islice(_sample(open_bytes), _SAMPLE_PIECES)]
    if any(_is_mostly_utf8(piece) for _, piece in _sample(open_bytes)):  # with a stray byte somewhere
        raise _mixture(open_bytes, name)
    text = b"".join(pieces).decode("cp1252", "replace")
    words = [word for word in re.findall(r"[A-Za-z\x80-\uffff]+", text) if not word.isascii()]
    line = _first_line_that_is_not_utf8(open_bytes)
    if 2 * len([word for word in words if _OTHER_ALPHABET.search(word)]) > len(words):
        raise UserError(
            f"{name}, line {line}: neither UTF-8 nor Western text in Windows-1252. Save it as UTF-8, or for data name its "
            "encoding, as in dataset.encoding=cp1251."
        )
    shown = listing(map(repr, dict.fromkeys(word[:30] for word in words[:3])))
    notice(
        f"{name} is not UTF-8 (line {line}); reading it as Windows-1252. If {shown} looks wrong, set dataset.encoding."
    )


@contextlib.contextmanager
def open_text(open_bytes: OpenBytes, name: str, stated: str | None = None) -> Iterator[IO[str]]:
    encoding = stated or _detect(open_bytes)
    if encoding == "cp1252" and not stated:
        _check_is_western(open_bytes, name)
    try:
        with io.TextIOWrapper(open_bytes(), encoding) as file:  # type: ignore[type-var]
            yield file
    except (UnicodeError, LookupError) as error:
        if encoding.startswith("utf-8") and not stated:
            raise _mixture(open_bytes, name) from error
        raise UserError(
            f"Cannot decode {name}: {error}. Save it as UTF-8, or for data set dataset.encoding."
        ) from error
