"""The tool for `demo_stock`, whose questions cannot be answered without it."""

import zlib
from typing import Any

COLOURS = ("red", "blue", "green", "black", "white", "yellow", "grey", "pink", "brown", "purple", "orange", "silver")
THINGS = (
    "mugs", "lamps", "chairs", "pens", "socks", "kettles", "towels", "plates", "ropes", "bikes", "clocks", "hats",
    "boots", "tents", "vases", "rugs", "forks", "desks", "kites", "drums", "bowls", "belts", "bags", "coats", "jars",
)  # fmt: skip


def stock(item: str) -> dict[str, int]:
    """Look up an item in the warehouse.

    Args:
        item: Its colour and name.
    """
    colour, _, thing = item.partition(" ")
    if colour not in COLOURS or thing not in THINGS:
        raise LookupError(f"There is no item '{item}'.")
    return {figure: 100 + zlib.crc32(f"{figure} {item}".encode()) % 900 for figure in ("left", "sold", "price")}


def after_an_example(row: dict[str, Any]) -> dict[str, Any]:
    """Put one worked example before a row's question. Without it, a small model never tries the tool."""
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": "gold rings"}}}
    turns = [
        {"role": "user", "content": "How many gold rings are left?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": '{"left": 57, "sold": 340, "price": 812}'},
        {"role": "assistant", "content": "57"},
        {"role": "user", "content": row["question"]},
    ]
    return {"prompt": turns} | {name: value for name, value in row.items() if name != "question"}
