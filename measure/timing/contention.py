"""Tells whether other programs kept this process's threads from running."""

import os
import time
from contextlib import suppress
from pathlib import Path

from tilewright.codegen.targets.cores import usable_cores

DISTURBED = 0.2  # threads that were waiting for a core, on average
STOLEN = 0.2  # the share of a virtual machine's cores that its host gave to others
STATISTICS, THREADS = Path("/proc/stat"), Path("/proc/self/task")
TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")


class ContentionMeter:
    """Measures run-queue waits and steal time from the moment it is created.

    Where Linux keeps no such counts, it never reports a disturbance.
    """

    def __init__(self, threads: int) -> None:
        self._oversubscription = max(0, threads - usable_cores())
        self._cores = os.sched_getaffinity(0)
        self._waited, self._stolen = _waited_seconds(), _stolen_ticks(self._cores)
        self._start = time.monotonic()

    def disturbed(self) -> bool:
        """Whether the waits or the steal time so far are over their thresholds."""
        seconds = time.monotonic() - self._start
        waiting = (_waited_seconds() - self._waited) / seconds
        # A tick is as long as a trial, and the first may have been nearly full before.
        stolen = (_stolen_ticks(self._cores) - self._stolen - 1) * TICK_SECONDS / seconds
        return waiting - self._oversubscription > DISTURBED or stolen > STOLEN * len(self._cores)


def _waited_seconds() -> float:
    """The total time that this process's threads have spent on a run queue.

    It is the second figure in each thread's `schedstat`, in nanoseconds.
    """
    total = 0
    for thread in THREADS.iterdir():
        with suppress(OSError, IndexError, ValueError):
            total += int((thread / "schedstat").read_text().split()[1])
    return total * 1e-9


def _stolen_ticks(cores: set[int]) -> int:
    """The total steal time of these cores, in clock ticks.

    It is the eighth figure in a core's line: the time for which the core had work but the host did
    not run it.
    """
    names = {f"cpu{core}" for core in cores}
    with suppress(OSError, IndexError, ValueError):
        lines = (line.split(maxsplit=9) for line in STATISTICS.read_text().splitlines())
        return sum(int(words[8]) for words in lines if words[0] in names)
    return 0
