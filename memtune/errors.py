"""How memtune talks to the user about their own settings and files."""

import contextlib
import difflib
import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator

log = logging.getLogger("memtune")
_said: set[str] = set()
_recordings: list[list[str]] = []
_subjects: list[str] = []


class UserError(Exception):
    """A mistake that the user can fix. The command line prints the message alone and exits with status 2."""


class RunFailed(Exception):
    """A run that cannot go on, for a reason that the message explains. The exit status is 1."""


class NonFiniteError(RunFailed):
    """A loss, a gradient or a tensor that was to be saved is NaN or infinite."""


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def is_in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def notice(message: str) -> None:
    """Say something once in a run, and only on the first rank."""
    for recording in _recordings:
        recording.append(message)
    message = ": ".join([*_subjects, message])
    if message not in _said and is_first_rank():
        _said.add(message)
        if is_in_notebook() and not (log.hasHandlers() or log.disabled):  # stderr would be shown as a warning
            print(message)
        else:
            log.warning(message)


@contextlib.contextmanager
def recorded_notices() -> Iterator[list[str]]:
    """Collects the notices given inside the block, on every rank, so that cached work can repeat them."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@contextlib.contextmanager
def notices_about(subject: str) -> Iterator[None]:
    """Puts `subject`, if there is one, before each notice that is given inside the block."""
    count = len(_subjects)
    _subjects.extend([subject] if subject else [])
    try:
        yield
    finally:
        del _subjects[count:]


def forget_notices() -> None:
    """Let each notice be given again. A notebook starts many runs in one process, and each should hear its own."""
    _said.clear()


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, or nothing when none is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return f" Did you mean '{by_lower[nearest[0]]}'?" if nearest else ""


def listing(names: Iterable[str], limit: int = 6) -> str:
    """Names joined for a message, cut short when there are many."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    """The part of a library's error that fits in a short message."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def with_its_line(error: BaseException) -> str:
    """An error in the user's code, with the file and the line that raised it."""
    place = "".join(f" ({one.filename}, line {one.lineno})" for one in traceback.extract_tb(error.__traceback__)[-1:])
    return f"{type(error).__name__}: {first_line(error)}{place}"
