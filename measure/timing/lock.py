"""Keeps every `tune` on this machine quiet while any one of them times a kernel."""

import fcntl
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from tilewright.errors import TilewrightError
from tilewright.measure.outcome import OutOfTime
from tilewright.notices import notices

FOLDER = Path("/tmp")  # not TMPDIR, which differs between users and jobs
POLL_SECONDS = 0.004
PATIENCE_SECONDS = 5


class MachineLock:
    """A process holds the lock shared while it works, and alone while it times.

    Whoever waits for it holds a second lock, the gate, so that nobody can overtake for ever.
    The system releases both when a process dies.
    """

    def __init__(self, folder: Path = FOLDER) -> None:
        self._main = _open(folder / "tilewright-timing.lock")
        self._gate = _open(folder / "tilewright-gate.lock")

    def __enter__(self) -> Self:
        self._take(fcntl.LOCK_SH, math.inf)
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._main)
        os.close(self._gate)

    @contextmanager
    def alone(self, deadline: float = math.inf) -> Iterator[None]:
        self._take(fcntl.LOCK_EX, deadline)
        yield
        self._take(fcntl.LOCK_SH, deadline)

    def pause(self, seconds: float, deadline: float) -> None:
        """For one who is alone: lets the others have their turn meanwhile."""
        self._take(fcntl.LOCK_SH, deadline)
        time.sleep(seconds)
        self._take(fcntl.LOCK_EX, deadline)

    def _take(self, mode: int, deadline: float) -> None:
        fcntl.flock(self._main, fcntl.LOCK_UN)
        _wait_for(self._gate, fcntl.LOCK_EX, deadline)
        try:
            _wait_for(self._main, mode, deadline)
        finally:
            fcntl.flock(self._gate, fcntl.LOCK_UN)


def _wait_for(file: int, mode: int, deadline: float) -> None:
    complain_at = time.monotonic() + PATIENCE_SECONDS
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(file, mode | fcntl.LOCK_NB)
        if time.monotonic() > deadline:
            raise OutOfTime
        if time.monotonic() > complain_at:
            notices.warning("Waiting for another `tune` on this machine, which may be suspended.")
            complain_at = math.inf
        time.sleep(POLL_SECONDS)


def _open(path: Path) -> int:
    """Read-only, so that the file works for every user, whoever made it."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with suppress(FileExistsError):
            file = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(file, 0o444)
            return file
        return os.open(path, flags)
    except OSError as error:
        raise TilewrightError(
            f"Cannot open the lock file {path}: {error.strerror}. "
            f"Remove it, and make sure that {path.parent} can be written."
        ) from None
