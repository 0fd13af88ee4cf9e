"""Notices when other programs take the cores, since times from then say little."""

import time

from tilewright.measure.runner import Runner, TimingLock
from tilewright.notices import notices
from tilewright.tuner.budget import Budget

PAUSE_SECONDS = 0.1
PATIENCE_SECONDS = 3  # with one busy spell, when no time is given
LONGEST_WAIT_SECONDS = 300  # otherwise, and at most half of the time that is left
BRIEF_SECONDS = 0.5  # even an idle machine has spells this short, so they get no mention
IDLE_CHECKS = 3  # in a row, that end a busy spell


class LoadMonitor:
    """It is asked with the machine's lock held, so no other `tune` can be the cause."""

    def __init__(self, runner: Runner, lock: TimingLock, budget: Budget) -> None:
        self._runner, self._lock, self._budget = runner, lock, budget
        self._since: float | None = None
        self._earlier = 0.0
        self._said = False
        self.longest_busy_period = 0.0  # of those that are over

    @property
    def busy(self) -> bool:
        """As of the last check."""
        return self._since is not None

    @property
    def busy_seconds(self) -> float:
        return self._earlier + self._busy_period

    def is_idle(self) -> bool:
        """Checks now."""
        if not any(self._runner.is_busy() for _ in range(IDLE_CHECKS if self.busy else 1)):
            if (period := self._busy_period) > BRIEF_SECONDS:
                self._earlier += period
                self.longest_busy_period = max(self.longest_busy_period, period)
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        if self._busy_period > BRIEF_SECONDS:
            self._speak_up()
        return not self.busy

    def wait(self) -> bool:
        """Sits out a busy spell. False if that goes on, which must not hold up the run for good."""
        while not self.is_idle():
            left = self._budget.seconds_left()
            if self._busy_period > (
                PATIENCE_SECONDS if left is None else min(left, LONGEST_WAIT_SECONDS)
            ):
                self._speak_up()
                return False
            self._lock.pause(PAUSE_SECONDS, self._runner.deadline)
        return True

    def _speak_up(self) -> None:
        if not self._said:
            self._said = True
            notices.warning(
                "The machine is busy: other programs, or other guests of its host, are using the "
                "cores that timing needs. No winner is chosen while that lasts. "
                "Stop them, or give fewer --threads."
            )

    @property
    def _busy_period(self) -> float:
        return 0 if self._since is None else time.monotonic() - self._since
