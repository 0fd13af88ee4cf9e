"""Keeps the time spent on choosing candidates to a small share of a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SHARE = 0.06
COORDINATORS_SHARE = 0.2  # of a cluster, whose machines go on measuring meanwhile


class OverheadBudget:
    """Tracks the time spent on choosing candidates against a share of the elapsed time."""

    def __init__(self, share: float = SHARE) -> None:
        self._share, self._start, self._spent = share, time.monotonic(), 0.0

    @property
    def left(self) -> bool:
        return self._spent <= self._share * (time.monotonic() - self._start)

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._spent += time.monotonic() - start
