"""Ctrl-C and SIGTERM ask for a stop after the current step. A second Ctrl-C does not wait."""

import contextlib
import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

from memtune.runtime import ranks


class StopRequests:
    def __init__(self) -> None:
        self.received = False
        self.previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self.previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            if hasattr(sys, "ps1"):  # a notebook or a prompt, which must outlive the run
                raise KeyboardInterrupt
            os._exit(130)
        first, self.received = not self.received, True
        if first and ranks.rank() == 0:
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping: finishing this step, then saving. Press Ctrl-C again to exit at once.\n")

    def on_any_rank(self) -> bool:
        return bool(ranks.all_max(self.received))

    def close(self) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
