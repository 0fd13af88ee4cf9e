"""What a search can ask of the machines that measure for it, be they this one or a cluster."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from tilewright.compiler.assemble import Built
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.measure.evaluate.base import CacheState
from tilewright.measure.evaluate.model import TimingProgram
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.timing.race import FEWEST_ROUNDS, Race
from tilewright.runtime.samples import Tensors
from tilewright.search_space.schedule import Schedule

MOST_WORKERS = 16  # timing is serial, so more builders would only wait
REFERENCE_SECONDS = MODEL_SECONDS = 600  # limits on work that has no unchecked code in it


class TimingLock(Protocol):
    """Keeps others quiet while something is timed."""

    def alone(self, deadline: float = math.inf) -> AbstractContextManager[None]: ...

    def pause(self, seconds: float, deadline: float) -> None: ...


class Runner(ABC):
    deadline: float  # on the monotonic clock; past it, calls raise OutOfTime

    def __init__(self, timeout: float, size: int, device_count: int = 1) -> None:
        """A machine builds `size` candidates at once, and times `device_count`."""
        self.timeout, self.size, self.device_count, self.deadline = (
            timeout,
            size,
            device_count,
            math.inf,
        )

    @abstractmethod
    def build(self, schedules: Sequence[Schedule]) -> list[Built | Failure]: ...

    @abstractmethod
    def prepare(self, task: Task) -> Failure | None:
        """Runs the reference, which can be done before the machine has to be quiet."""

    @abstractmethod
    def ask(self, task: Task | None, limit: float, method: str, *arguments: object) -> Any:
        """Calls a method of `serve.Service`, in a worker process that is prepared for the task."""

    def measure(
        self, built: Built, cache: CacheState, rival: Built | None = None
    ) -> Timing | Failure:
        answer = self.ask(_task(built), self.timeout, "measure", built, cache, rival)
        return cast(Timing | Failure, answer)

    def measure_each(
        self, builds: Sequence[Built], cache: CacheState, rival: Built | None
    ) -> list[Timing | Failure]:
        """Up to `device_count` candidates of one task."""
        return [self.measure(built, cache, rival) for built in builds]

    def retime(
        self, built: Built, cache: CacheState, rival: Built | None = None
    ) -> Timing | Failure:
        answer = self.ask(_task(built), self.timeout, "retime", built, cache, rival)
        return cast(Timing | Failure, answer)

    def is_busy(self) -> bool:
        """Whether other programs are using the cores that timing needs."""
        return self.ask(None, REFERENCE_SECONDS, "is_busy") is True

    def peak(self) -> float | None:
        """The float operations a second that the target's threads can do. None for a GPU."""
        answer = self.ask(None, REFERENCE_SECONDS, "peak")
        return answer if isinstance(answer, float) else None

    def race(self, incumbent: Built, challenger: Built, cache: CacheState) -> Race | Failure:
        limit = FEWEST_ROUNDS * self.timeout
        answer = self.ask(_task(incumbent), limit, "race", incumbent, challenger, cache)
        return cast(Race | Failure, answer)

    def profile(
        self, variants: Sequence[TimingProgram], seconds: float, rounds: float
    ) -> list[Array] | Failure:
        limit = max(seconds, 0) + MODEL_SECONDS
        answer = self.ask(None, limit, "profile", variants, seconds, rounds)
        return cast(list[Array] | Failure, answer)

    def race_models(self, incumbent: TimingProgram, challenger: TimingProgram) -> Race | Failure:
        answer = self.ask(None, MODEL_SECONDS, "race_models", incumbent, challenger)
        return cast(Race | Failure, answer)

    def run_library(self, library: bytes, inputs: Sequence[Tensors]) -> list[Tensors] | Failure:
        answer = self.ask(None, MODEL_SECONDS, "run_library", library, inputs)
        return cast(list[Tensors] | Failure, answer)

    def race_libraries(self, incumbent: bytes, challenger: bytes) -> Race | Failure:
        answer = self.ask(None, 6 * MODEL_SECONDS, "race_libraries", incumbent, challenger)
        return cast(Race | Failure, answer)


def _task(built: Built) -> Task:
    return built.schedule.template.task
