"""The ways in which a disk, a copy or a crash damages a file."""

import contextlib

KINDS = ("a bit flipped", "cut short", "zeroed", "longer", "missing")


@contextlib.contextmanager
def damaged(path, kind, draw):
    """`draw` is a `random.Random`. The file is whole again afterwards."""
    whole = path.read_bytes()
    content = bytearray(whole)
    if kind == "longer" or not content:
        content.append(0)
    elif kind == "a bit flipped":
        content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    elif kind == "cut short":
        del content[draw.randrange(len(content)) :]
    else:
        content = bytes(len(content))
    path.write_bytes(content)
    if kind == "missing":
        path.unlink()
    try:
        yield
    finally:
        path.write_bytes(whole)
