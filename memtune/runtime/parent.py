"""Ending a worker or a rank when the process that started it is gone, so that it holds no lock and no GPU."""

import os
import threading
import time


def end_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:  # an orphan is given another parent
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="memtune-parent", daemon=True).start()
