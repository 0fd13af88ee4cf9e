"""The measurement pool of a cluster."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Built
from tilewright.graph.task import Task
from tilewright.measure.batch import MeasureRequest, MeasureResult, rejoined
from tilewright.measure.cluster.calls import Build, EvaluatorCall, MeasureBatch
from tilewright.measure.cluster.dispatch import Dispatcher
from tilewright.measure.cluster.membership import WorkerRegistry
from tilewright.measure.outcome import Failure
from tilewright.measure.runner import MOST_WORKERS, Runner
from tilewright.search_space.schedule import Schedule


class CoordinatorLock:
    """The coordinator's threads run one at a time, and change only where one waits for a machine.
    So the search needs no locks. The thread that makes the baton has it.

    It also stands in for the machine's lock, which on a cluster each worker takes by itself.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def held(self) -> AbstractContextManager[object]:
        return self._lock

    @contextmanager
    def passed(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._take_back()

    def alone(self, deadline: float = math.inf) -> AbstractContextManager[None]:
        return nullcontext()

    def pause(self, seconds: float, deadline: float) -> None:
        with self.passed():
            time.sleep(seconds)

    def _take_back(self) -> None:
        try:
            self._lock.acquire()
        except KeyboardInterrupt:  # whoever handles that must have the baton too
            self._take_back()
            raise


class ClusterRunner(Runner):
    """Each request goes to whichever machine is free."""

    def __init__(self, registry: WorkerRegistry, target: Target, timeout: float) -> None:
        self.dispatcher, self.coordinator_lock = (
            Dispatcher(registry, target, timeout),
            CoordinatorLock(),
        )
        cores = [identity.cores for identity in registry.workers.values() if identity.fits(target)]
        super().__init__(timeout, size=min(max(cores, default=1), MOST_WORKERS))

    @property
    def deadline(self) -> float:
        return self.dispatcher.deadline

    @deadline.setter
    def deadline(self, moment: float) -> None:
        self.dispatcher.deadline = moment

    def build(self, schedules: Sequence[Schedule]) -> list[Built | Failure]:
        with self.coordinator_lock.passed():
            return rejoined(schedules, self.dispatcher.run(Build(schedules)))

    def ask(self, task: Task | None, limit: float, method: str, *arguments: object) -> Any:
        with self.coordinator_lock.passed():
            return self.dispatcher.run(EvaluatorCall(task, limit, method, arguments))

    def try_out(self, orders: Sequence[MeasureRequest]) -> list[MeasureResult]:
        """For a thread that does not have the baton."""
        return cast(list[MeasureResult], self.dispatcher.run(MeasureBatch(orders)))

    def prepare(self, task: Task) -> None:
        """Each request does, on the machine that gets it."""

    def is_busy(self) -> bool:
        """Only when no machine is calm."""
        return self.dispatcher.all_busy() and super().is_busy()
