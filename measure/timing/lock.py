"""Keeps every `tune` on this machine quiet while any one of them times a kernel."""

import fcntl
import math
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from tilewright.errors import TilewrightError
from tilewright.measure.outcome import OutOfTime
from tilewright.notices import notices

DEFAULT_FOLDER = "/tmp"  # not TMPDIR, which differs between users and jobs
POLL_SECONDS = 0.004
PATIENCE_SECONDS = 5


def lock_folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_LOCK_DIR") or DEFAULT_FOLDER)


class MachineLock:
    """A machine-wide lock, held shared while a process works and exclusively while it times.

    A process that waits for it holds a second lock, the gate, so that others cannot starve it. The
    system releases both when a process dies.
    """

    def __init__(self) -> None:
        self._main = _open(lock_folder() / "tilewright-timing.lock")
        self._gate = _open(lock_folder() / "tilewright-gate.lock")
        self._mode = fcntl.LOCK_UN

    def close(self) -> None:
        os.close(self._main)
        os.close(self._gate)

    def shared(self) -> AbstractContextManager[None]:
        return self._holding(fcntl.LOCK_SH, math.inf)

    def alone(self, deadline: float = math.inf) -> AbstractContextManager[None]:
        return self._holding(fcntl.LOCK_EX, deadline)

    def pause(self, seconds: float, deadline: float) -> None:
        """Sleeps without the lock, so that others can have their turn."""
        with self._holding(fcntl.LOCK_UN, deadline):
            time.sleep(seconds)

    @contextmanager
    def _holding(self, mode: int, deadline: float) -> Iterator[None]:
        """Changes to a mode, and back. After an error it lets go, rather than wait for others."""
        before = self._mode
        if mode == before:
            yield
            return
        self._take(mode, deadline)
        try:
            yield
        except BaseException:
            self._take(fcntl.LOCK_UN, deadline)
            raise
        self._take(before, deadline)

    def _take(self, mode: int, deadline: float) -> None:
        fcntl.flock(self._main, fcntl.LOCK_UN)
        self._mode = fcntl.LOCK_UN
        if mode == fcntl.LOCK_UN:
            return
        _wait_for(self._gate, fcntl.LOCK_EX, deadline)
        try:
            _wait_for(self._main, mode, deadline)
            self._mode = mode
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
    """Opens a lock file read-only, so that it works for every user, whoever made it."""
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
            f"Remove it and see that {path.parent} can be written, or set TILEWRIGHT_LOCK_DIR."
        ) from None
