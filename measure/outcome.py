"""The outcomes of measuring a candidate: a timing or a failure."""

import statistics
from dataclasses import dataclass
from typing import ClassVar, Literal

FailureKind = Literal["build_error", "build_timeout", "wrong_result", "crash", "run_timeout"]


@dataclass(frozen=True)
class Failure:
    """Why a candidate could not be built, or could not be timed."""

    kind: FailureKind
    text: str

    disturbed: ClassVar[bool] = False  # other programs are no reason to try it again


@dataclass(frozen=True)
class Timing:
    """The times of a kernel that has passed its check."""

    samples: tuple[float, ...]
    ratio: float | None = None  # its time over that of a baseline which took turns with it
    disturbed: bool = False  # by other programs

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


class OutOfTime(Exception):
    """The run's own time is up. That is no fault of the candidate, so nothing is recorded."""
