"""The interface through which a search has candidates built and timed, here or on a cluster."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import ClassVar

from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Built
from tilewright.graph.task import Task
from tilewright.measure.batch import Batch, MeasureRequest, MeasureResult
from tilewright.measure.outcome import Failure, OutOfTime
from tilewright.measure.requests import Answer, IsBusy, Request, TimeKernel
from tilewright.search_space.schedule import Schedule

MOST_WORKERS = 16  # timing is serial, so more builders would only wait


class Runner(ABC):
    """Builds and times for one target. It also has the clock that a run's budget goes by."""

    is_remote: ClassVar[bool] = False  # whether measuring goes on while the caller computes
    deadline: float  # on that clock; past it, calls raise OutOfTime

    def __init__(self, target: Target, timeout: float, builders: int, device_count: int) -> None:
        """Sets up a runner whose machines each build `builders` and time `device_count` at once."""
        self.target, self.timeout = target, timeout
        self.builders, self.device_count = builders, device_count
        self.deadline = math.inf

    @abstractmethod
    def build(self, schedules: Sequence[Schedule]) -> list[Built | Failure]: ...

    @abstractmethod
    def call(self, request: Request[Answer]) -> Answer | Failure:
        """Returns a worker's answer to a request, run while no other `tune` used that machine."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Waits, and lets others use the machine meanwhile."""
        time.sleep(seconds)

    def machine_count(self) -> int:
        return 1

    def is_busy(self) -> bool:
        """Whether other programs are using the cores that timing needs."""
        return self.call(IsBusy()) is True

    def measure_batches(self, next_batch: Callable[[], Batch | None]) -> None:
        """Measures batches until there is no next one, and none is in flight."""
        while batch := next_batch():
            with closing(self.measure_batch(batch.requests)) as results:
                batch.receive(results)

    def measure_batch(
        self, requests: Sequence[MeasureRequest]
    ) -> Generator[list[MeasureResult], None, None]:
        """Builds all candidates side by side, then yields each device's result as it is timed."""
        with suppress(OutOfTime):  # what is finished by then still counts
            start = self.now()
            builds = self.build([s for request in requests for s in request.schedules])
            # A build's time is taken to be in proportion to the size of its code.
            sizes = [len(b.code.objects[0][1]) if isinstance(b, Built) else 1 for b in builds]
            seconds_per_byte = (self.now() - start) / sum(sizes)
            remaining = zip(builds, [size * seconds_per_byte for size in sizes], strict=True)
            for position, request in enumerate(requests):
                own = [next(remaining) for _ in request.schedules]
                with self._timing(request.schedules[0].template.task):
                    yield from self._time_all(position, request, own)

    def _time_all(
        self,
        position: int,
        request: MeasureRequest,
        builds: Sequence[tuple[Built | Failure, float]],
    ) -> Iterator[list[MeasureResult]]:
        """Times each distinct piece of code once. Each build comes with its seconds."""
        seen: set[str] = set()
        waiting: list[tuple[int, Built, float]] = []
        for index, (built, seconds) in enumerate(builds):
            if isinstance(built, Failure):
                yield [MeasureResult(position, index, built, built, seconds)]
            elif built.code.hash in seen or (request.is_known and request.is_known(built.code)):
                yield [MeasureResult(position, index, built.code, None, seconds)]
            else:
                seen.add(built.code.hash)
                waiting.append((index, built, seconds))
            if len(waiting) == self.device_count or (waiting and index == len(builds) - 1):
                start = self.now()
                calls = [TimeKernel(b, request.cache, request.baseline) for _, b, _ in waiting]
                outcomes = self._call_each(calls)
                each = (self.now() - start) / len(calls)
                yield [
                    MeasureResult(position, at, b.code, outcome, building + each)
                    for (at, b, building), outcome in zip(waiting, outcomes, strict=True)
                ]
                waiting = []

    def _timing(self, task: Task) -> AbstractContextManager[None]:
        """A block in which several candidates of a task are timed."""
        return nullcontext()

    def _call_each(self, requests: Sequence[Request[Answer]]) -> list[Answer | Failure]:
        """The answers to as many as `device_count` requests, which may run side by side."""
        return [self.call(request) for request in requests]
