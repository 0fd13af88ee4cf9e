"""Turns SIGTERM and Ctrl-C into one interruption, which cannot hit publishing."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

AGAIN_SECONDS = 10


class InterruptGuard:
    def __init__(self) -> None:
        self.asked = self._allowed = False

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
        """A signal ends this block. Outside it, a signal is only noted."""
        try:
            self._allowed = True
            yield
            self._allowed = False
        except KeyboardInterrupt:
            self.asked = True
        finally:
            self._allowed = False
            signal.alarm(0)

    def _handle(self, *signalled: object) -> None:
        self.asked = True
        if self._allowed:
            signal.alarm(AGAIN_SECONDS)  # Python drops an exception that hits a destructor
            raise KeyboardInterrupt
