"""Notices when other programs take the cores, and repeats the measurements that they disturb."""

import math
from collections.abc import Callable
from typing import Protocol, TypeVar

from tilewright.measure.runner import Runner
from tilewright.notices import notices

PAUSE_SECONDS = 0.1
PATIENCE_SECONDS = 3  # the longest wait for one busy period, if the run has no deadline
LONGEST_WAIT_SECONDS = 300  # the wait otherwise, and at most half of the time that is left
BRIEF_SECONDS = 0.5  # even an idle machine has busy periods this short, so they go unreported
IDLE_CHECKS = 3  # in a row, that end a busy period
REPEATS = 2  # of a disturbed measurement


class Measurement(Protocol):
    """A result that says whether other programs disturbed it."""

    @property
    def disturbed(self) -> bool: ...


M = TypeVar("M", bound=Measurement)


class LoadMonitor:
    """Keeps track of a machine's busy periods, and waits for them to end."""

    def __init__(self, runner: Runner, deadline: float = math.inf) -> None:
        self._runner, self._deadline = runner, deadline
        self._busy_since: float | None = None
        self._earlier_seconds = 0.0
        self._warned = False
        self.longest_busy_period = 0.0  # of those that are over

    @property
    def busy(self) -> bool:
        """Whether the machine was busy at the last check."""
        return self._busy_since is not None

    @property
    def busy_seconds(self) -> float:
        """The length of all busy periods so far."""
        return self._earlier_seconds + self._busy_period

    def undisturbed(self, measure: Callable[[], M], first: M | None = None) -> M | None:
        """A result of `measure` that no other program disturbed, or None if none can be had.

        A disturbed one is measured again once the machine is idle. `first` is a result in hand.
        """
        result = first or (None if self.busy else measure())
        for _ in range(REPEATS):
            if result and not (result.disturbed or self.busy):
                return result
            if not self.wait():
                return None
            result = measure()
        return None if result is None or result.disturbed else result

    def wait(self) -> bool:
        """Waits until the machine is idle. Returns False if that takes too long."""
        while not self._is_idle():
            left = self._deadline - self._runner.now()
            patience = PATIENCE_SECONDS if left == math.inf else min(left, LONGEST_WAIT_SECONDS)
            if self._busy_period > patience:
                self._warn()
                return False
            self._runner.sleep(PAUSE_SECONDS)
        return True

    def _is_idle(self) -> bool:
        """Checks the machine now, and begins or ends a busy period."""
        if not any(self._runner.is_busy() for _ in range(IDLE_CHECKS if self.busy else 1)):
            if (period := self._busy_period) > BRIEF_SECONDS:
                self._earlier_seconds += period
                self.longest_busy_period = max(self.longest_busy_period, period)
            self._busy_since = None
        elif self._busy_since is None:
            self._busy_since = self._runner.now()
        if self._busy_period > BRIEF_SECONDS:
            self._warn()
        return not self.busy

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            notices.warning(
                "The machine is busy: other programs, or other guests of its host, are using the "
                "cores that timing needs. No winner is chosen while that lasts. "
                "Stop them, or give fewer --threads."
            )

    @property
    def _busy_period(self) -> float:
        """The seconds for which the machine has been busy now."""
        return 0 if self._busy_since is None else self._runner.now() - self._busy_since
