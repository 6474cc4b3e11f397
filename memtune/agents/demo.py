"""The tool for `demo_stock`, whose questions cannot be answered without it."""

import zlib

COLOURS = ("red", "blue", "green", "black", "white", "yellow", "grey", "pink", "brown", "purple", "orange", "silver")
THINGS = (
    "mugs", "lamps", "chairs", "pens", "socks", "kettles", "towels", "plates", "ropes", "bikes", "clocks", "hats",
    "boots", "tents", "vases", "rugs", "forks", "desks", "kites", "drums", "bowls", "belts", "bags", "coats", "jars",
)  # fmt: skip


def stock(item: str) -> int:
    """Count an item in the warehouse.

    Args:
        item: Its colour and name.
    """
    colour, _, thing = item.partition(" ")
    if colour not in COLOURS or thing not in THINGS:
        raise LookupError(f"There is no item '{item}'.")
    return 100 + zlib.crc32(item.encode()) % 900
