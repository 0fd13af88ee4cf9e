"""Tells whether other programs kept this process's threads from running."""

import time
from contextlib import suppress
from pathlib import Path

from tilewright.codegen.machine import usable_cores

DISTURBED = 0.2  # threads that were waiting for a core, on average


class Waiting:
    """Starts counting when it is made. Where Linux keeps no such count, nothing ever waits."""

    def __init__(self, threads: int) -> None:
        self._own_fault = max(0, threads - usable_cores())
        self._before, self._start = _waited_seconds(), time.monotonic()

    def disturbed(self) -> bool:
        waiting = (_waited_seconds() - self._before) / (time.monotonic() - self._start)
        return waiting - self._own_fault > DISTURBED


def _waited_seconds() -> float:
    """The second figure in `schedstat` is the nanoseconds that a thread spent on a run queue."""
    total = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError, IndexError, ValueError):
            total += int((thread / "schedstat").read_text().split()[1])
    return total * 1e-9
