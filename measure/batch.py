"""A batch of candidates as it goes to a runner, and the results that come back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tilewright.codegen.llvm.emit import MachineCode
from tilewright.compiler.assemble import Built
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.schedule import Schedule


@dataclass(frozen=True)
class MeasureRequest:
    """Candidates of one task, to be built, checked, and timed in turns with a baseline."""

    schedules: Sequence[Schedule]
    cache: CacheState
    baseline: Built | None
    # Whether some code needs no timing, because the log has it. Another machine cannot ask that.
    is_known: Callable[[MachineCode], bool] | None = None


@dataclass(frozen=True)
class MeasureResult:
    """The result for one candidate. It leaves out the schedule, which the sender has."""

    request: int  # the request's position in the batch
    candidate: int  # the candidate's position in that request
    code: MachineCode | Failure
    outcome: Timing | Failure | None  # None if the same code has been timed before
    seconds: float  # the time that the machine spent on it


@dataclass(frozen=True)
class Batch:
    """Requests that are measured on one machine, and the function that takes in their results.

    `receive` gets the results in groups, each as soon as it is there. If the run's time is up, the
    last ones are missing.
    """

    requests: Sequence[MeasureRequest]
    receive: Callable[[Iterable[Sequence[MeasureResult]]], None]


def with_schedule(schedule: Schedule, code: MachineCode | Failure) -> Built | Failure:
    return code if isinstance(code, Failure) else Built(schedule, code)
