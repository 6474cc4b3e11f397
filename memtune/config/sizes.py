"""Byte counts as people write and read them."""

import re

from memtune.errors import UserError

MiB, GiB = 1 << 20, 1 << 30


def parse_size(text: str, setting: str) -> int:
    """`24GiB` as bytes. `24GB` means the same, as it does on a graphics card's box."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(?:i?B)?\s*", text, re.IGNORECASE)
    if not match:
        raise UserError(f"{setting} is '{text}'. Write a size with its unit, such as 24GiB.")
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2].upper()) + 1))


def format_size(size: float) -> str:
    return f"{size / GiB:.2f} GiB" if size >= GiB / 10 else f"{size / MiB:.0f} MiB"
