"""Builds and times on the machines of a Dask cluster."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Built
from tilewright.measure.batch import Batch, with_schedule
from tilewright.measure.cluster.calls import BatchCall, BuildCall, RequestCall
from tilewright.measure.cluster.dispatch import Dispatcher
from tilewright.measure.cluster.membership import WorkerRegistry
from tilewright.measure.outcome import Failure
from tilewright.measure.requests import Answer, Request
from tilewright.measure.runner import MOST_WORKERS, Runner
from tilewright.search_space.schedule import Schedule

MOST_IN_FLIGHT = 1024  # batches
SPARE_SHARE = 0.25  # more batches than machines, so that one is ready for the next that is free
POLL_SECONDS = 0.5  # between looks for machines that have joined


class CoordinatorLock:
    """Lets one of the coordinator's threads run at a time, so that the search needs no locks.

    A thread releases it only while it waits for a machine. The thread that makes it holds it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def held(self) -> AbstractContextManager[object]:
        return self._lock

    @contextmanager
    def released(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._take_back()

    def _take_back(self) -> None:
        try:
            self._lock.acquire()
        except KeyboardInterrupt:  # whoever handles that must hold the lock too
            self._take_back()
            raise


class ClusterRunner(Runner):
    """Sends each request, and each batch, to whichever machine is free."""

    is_remote = True

    def __init__(self, registry: WorkerRegistry, target: Target, timeout: float) -> None:
        self._dispatcher, self._lock = Dispatcher(registry, target, timeout), CoordinatorLock()
        cores = [identity.cores for identity in registry.workers.values() if identity.fits(target)]
        super().__init__(target, timeout, min(max(cores, default=1), MOST_WORKERS), device_count=1)

    @property
    def deadline(self) -> float:
        return self._dispatcher.deadline

    @deadline.setter
    def deadline(self, moment: float) -> None:
        self._dispatcher.deadline = moment

    def build(self, schedules: Sequence[Schedule]) -> list[Built | Failure]:
        with self._lock.released():
            return list(map(with_schedule, schedules, self._dispatcher.run(BuildCall(schedules))))

    def call(self, request: Request[Answer]) -> Answer | Failure:
        with self._lock.released():
            return self._dispatcher.run(RequestCall(request))

    def sleep(self, seconds: float) -> None:
        with self._lock.released():
            time.sleep(seconds)

    def machine_count(self) -> int:
        return len(self._dispatcher.machines())

    def is_busy(self) -> bool:
        """Whether every machine is busy."""
        return self._dispatcher.all_busy() and super().is_busy()

    def measure_batches(self, next_batch: Callable[[], Batch | None]) -> None:
        """Keeps a batch in flight for each machine. Each has a thread that waits for it."""
        in_flight: set[Future[None]] = set()
        threads, deadline = ThreadPoolExecutor(MOST_IN_FLIGHT), self.deadline
        try:
            while True:
                room = len(in_flight) < int(max(1, self.machine_count()) * (1 + SPARE_SHARE))
                if room and (batch := next_batch()):
                    in_flight.add(threads.submit(self._measure, batch))
                    continue
                if not in_flight:
                    return
                with self._lock.released():
                    done, in_flight = wait(in_flight, POLL_SECONDS, FIRST_COMPLETED)
                for future in done:
                    future.result()
        finally:
            self.deadline = -math.inf  # the threads stop waiting, and log what has arrived
            with self._lock.released():
                _join(threads)
            self.deadline = deadline

    def _measure(self, batch: Batch) -> None:
        """Measures one batch remotely, and hands over its results under the coordinator's lock."""
        requests = [replace(request, is_known=None) for request in batch.requests]
        results = self._dispatcher.run(BatchCall(requests))
        with self._lock.held():
            batch.receive([results])


def _join(threads: ThreadPoolExecutor) -> None:
    """Waits for the threads even through Ctrl-C, or one might write to a log that is closed."""
    try:
        threads.shutdown()
    except KeyboardInterrupt:
        _join(threads)
        raise
