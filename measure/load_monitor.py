"""Notices when other programs take the cores, since times from then say little."""

import time

from tilewright.compiler.workload import notices
from tilewright.measure.runner import Measurer, Turns
from tilewright.tuner.budget import Budget

PAUSE_SECONDS = 0.1
PATIENCE_SECONDS = 3  # with one busy spell, when no time is given
LONGEST_WAIT_SECONDS = 300  # otherwise, and at most half of the time that is left
BRIEF_SECONDS = 0.5  # even an idle machine has spells this short, so they get no mention
CALM_CHECKS = 3  # in a row, that end a busy spell


class Watch:
    """It is asked with the machine's lock held, so no other `tune` can be the cause."""

    def __init__(self, pool: Measurer, lock: Turns, budget: Budget) -> None:
        self._pool, self._lock, self._budget = pool, lock, budget
        self._since: float | None = None
        self._earlier = 0.0
        self._said = False
        self.longest_spell = 0.0  # of those that are over

    @property
    def busy(self) -> bool:
        """As of the last check."""
        return self._since is not None

    @property
    def busy_seconds(self) -> float:
        return self._earlier + self._spell

    def is_calm(self) -> bool:
        """Checks now."""
        if not any(self._pool.is_busy() for _ in range(CALM_CHECKS if self.busy else 1)):
            if (spell := self._spell) > BRIEF_SECONDS:
                self._earlier += spell
                self.longest_spell = max(self.longest_spell, spell)
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        if self._spell > BRIEF_SECONDS:
            self._speak_up()
        return not self.busy

    def wait(self) -> bool:
        """Sits out a busy spell. False if that goes on, which must not hold up the run for good."""
        while not self.is_calm():
            left = self._budget.seconds_left()
            if self._spell > (
                PATIENCE_SECONDS if left is None else min(left, LONGEST_WAIT_SECONDS)
            ):
                self._speak_up()
                return False
            self._lock.pause(PAUSE_SECONDS, self._pool.deadline)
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
    def _spell(self) -> float:
        return 0 if self._since is None else time.monotonic() - self._since
