"""Opening text files as editors and spreadsheets really save them."""

import codecs
from collections.abc import Callable
from typing import IO

from memtune.errors import UserError, notice

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(open_bytes: Callable[[], IO[bytes]], name: str) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252. The whole file is checked, since one late byte decides it."""
    with open_bytes() as file:
        chunk = file.read(1 << 20)
        for mark, encoding in _MARKS:
            if chunk.startswith(mark):
                return encoding
        head = chunk[:4096]
        if head.count(0) > len(head) // 4:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        line, bad_line, good, bad = 1, 0, 0, 0
        while chunk:
            following = file.read(1 << 20)
            text = decoder.decode(chunk, final=not following)
            if not text.isascii():
                undecoded = len(text) - len(text.encode("utf-8", "ignore").decode("utf-8"))
                good += len(text) - len(text.encode("ascii", "ignore")) - undecoded
                bad += undecoded
                if undecoded and not bad_line:
                    first = next(index for index, char in enumerate(text) if "\udc80" <= char <= "\udcff")
                    bad_line = line + text.count("\n", 0, first)
            line += text.count("\n")
            chunk = following
    if not bad:
        return "utf-8-sig"
    if good:  # Windows-1252 text almost never holds a valid UTF-8 sequence: reading it so would garble the rest
        raise UserError(
            f"{name}, line {bad_line}: not valid UTF-8, though other parts of the file are. "
            "Save it as UTF-8, or for data name its encoding with dataset.encoding."
        )
    notice(f"{name} is not UTF-8 (line {bad_line}); reading it as Windows-1252.")
    return "cp1252"
