"""The budget of a run, and the parsing of durations."""

import math
import re
from dataclasses import dataclass
from numbers import Real

from tilewright.errors import InputError

_UNITS = {"": 1.0, "ms": 1e-3}
_UNITS |= dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0)
_UNITS |= dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0)
_UNITS |= dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0)
_PART = r"(\d+(?:\.\d*)?|\.\d+)(?![\d.])\s*([a-z]*)\s*"
LONGEST_SECONDS = 14 * 24 * 3600


def parse_duration(given: str | float, flag: str) -> float:
    """Reads `90`, `90s`, `2m`, `90 min` or `1h30m` as seconds."""
    seconds = float(given) if isinstance(given, Real) else math.nan
    if isinstance(given, str) and re.fullmatch(f"(?:{_PART})+", text := given.strip().lower()):
        parts = re.findall(_PART, text)
        if len(parts) == 1 or all(unit for _, unit in parts):
            seconds = sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in parts)
    if not 0 < seconds <= LONGEST_SECONDS:
        raise InputError(
            f"Cannot use {given!r} for {flag}. "
            "Give a time above zero and up to two weeks, such as 30s, 10m or 1h30m."
        )
    return seconds


@dataclass(frozen=True)
class Budget:
    """The limits on a run's time and trials. A limit that was not given is None."""

    started: float  # on the monotonic clock
    seconds: float | None = None
    trials: int | None = None
    early_stopping: int | None = None

    @property
    def deadline(self) -> float:
        return self.started + self.seconds if self.seconds else math.inf

    @property
    def is_open(self) -> bool:
        """Whether no limit was given, so that the run has to stop by itself."""
        return self.seconds is None and self.trials is None and self.early_stopping is None

    def spent_share(self, done: int, now: float, end: float) -> float:
        """The share that is spent of the trials, or of the time until `end`: whichever is more."""
        return max(done / (self.trials or math.inf), (now - self.started) / (end - self.started))

    def seconds_left(self, now: float) -> float | None:
        return max(0, self.deadline - now) if self.seconds else None

    def trials_left(self, done: int) -> float:
        return math.inf if self.trials is None else self.trials - done
