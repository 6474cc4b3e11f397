"""Comparing answers in mathematics in a process of its own, which can work beside generation, and can be stopped.

`math-verify` limits its time with a signal, which only a main thread can use, and which does not interrupt long arithmetic.
"""

import json
import os
import select
import subprocess
import sys
import threading

from memtune.errors import RunFailed
from memtune.scoring import mathematics

_SECONDS = 30


def compare(text: str, reference: str) -> bool | None:
    """Whether the two are equal, or None if the reference has no number or expression."""
    if not mathematics.parsed(reference):
        return None
    return bool(text) and mathematics.is_equal(text, reference)


class _Worker:
    """It starts at the first question, and ends with this process, when its input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen | None = None

    def _running(self) -> subprocess.Popen:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the run, which may still finish its step
            )
        return self._process

    def compare(self, text: str, reference: str) -> bool | None:
        with self._lock:
            process, line = self._running(), None
            assert process.stdin and process.stdout
            try:
                process.stdin.write(json.dumps([text, reference]).encode() + b"\n")
                process.stdin.flush()
                if select.select([process.stdout], [], [], _SECONDS)[0]:
                    line = process.stdout.readline()
            finally:
                if not line:  # or its late answer would be taken for that of the next question
                    process.kill()
                    process.communicate()
            if line == b"":
                raise RunFailed("the process that compares answers in mathematics has ended")
            return False if line is None else json.loads(line)


compare_in_own_process = _Worker().compare

if __name__ == "__main__":
    for question in sys.stdin:
        print(json.dumps(compare(*json.loads(question))), flush=True)
