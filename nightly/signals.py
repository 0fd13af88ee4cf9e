"""Turns SIGTERM and Ctrl-C into one interruption, which never happens during publishing."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

REPEAT_SECONDS = 10  # until an interruption that had no effect is repeated


class InterruptGuard:
    """Notes SIGTERM, SIGHUP and Ctrl-C, and lets them interrupt only the blocks that allow it."""

    def __init__(self) -> None:
        self.interrupted = self._allowed = False

    def __enter__(self) -> Self:
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGALRM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        self._before = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """A block that a signal ends. Outside such a block, a signal only sets `interrupted`."""
        try:
            self._allowed = True
            yield
            self._allowed = False
        except KeyboardInterrupt:
            self.interrupted = True
        finally:
            self._allowed = False
            signal.alarm(0)

    def _handle(self, *signalled: object) -> None:
        self.interrupted = True
        if self._allowed:
            signal.alarm(REPEAT_SECONDS)  # Python drops an exception that is raised in a destructor
            raise KeyboardInterrupt
