"""What can come of a candidate."""

import statistics
from dataclasses import dataclass
from typing import Literal

FailureKind = Literal["build_error", "build_timeout", "wrong_result", "crash", "run_timeout"]


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    text: str


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]
    ratio: float | None = None  # to the time of a rival that took turns with it
    disturbed: bool = False  # by other programs

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


class OutOfTime(Exception):
    """The run's own time is up. That is no fault of the candidate, so nothing is recorded."""
