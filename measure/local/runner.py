"""Builds and times in worker processes on this machine."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Self

from tilewright.codegen.link.jit import link_harness
from tilewright.codegen.targets.cores import usable_cores
from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Built
from tilewright.errors import TilewrightError
from tilewright.graph.task import Task
from tilewright.measure.batch import with_schedule
from tilewright.measure.local.worker import Died, Raised, Worker
from tilewright.measure.outcome import Failure, OutOfTime
from tilewright.measure.requests import Answer, BuildKernel, IsBusy, MakeTestVectors, Request
from tilewright.measure.runner import MOST_WORKERS, Runner
from tilewright.measure.timing.lock import MachineLock
from tilewright.search_space.schedule import Schedule

MOST_BUILDS = 2500  # of one worker, since llvmlite leaks about 2 KB with each


class LocalRunner(Runner):
    """The runner that builds, checks and times in worker processes on this machine.

    All workers build. The first also checks and times, or with GPUs, one worker for each GPU. Each
    call returns with every worker idle, so nothing builds while something is timed.
    """

    def __init__(
        self,
        target: Target,
        timeout: float,
        workers: int | None = None,
        devices: Sequence[int] = (),
    ) -> None:
        """Sets up the runner, without starting its workers yet.

        `devices` has the driver's numbers of the GPUs to use, which are all of one kind.
        """
        device_count = max(1, len(devices))
        builders = max(device_count, workers or min(usable_cores(), MOST_WORKERS))
        super().__init__(target, timeout, builders, device_count)
        self._devices = dict(enumerate(devices))
        self._harness = b"" if devices else link_harness()
        self._workers: dict[int, Worker] = {}
        self._lock = MachineLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for index in list(self._workers):
            self._retire(index)
        self._lock.close()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Starts the workers, and keeps any other `tune` from timing during the block."""
        with self._lock.shared():
            self._start(self.builders)
            self._open_devices()
            yield

    def sleep(self, seconds: float) -> None:
        self._lock.pause(seconds, self.deadline)

    def build(self, schedules: Sequence[Schedule]) -> list[Built | Failure]:
        requests = list(map(BuildKernel, schedules))
        results: dict[int, Built | Failure] = {}
        waiting = list(range(len(schedules)))
        busy: dict[int, tuple[int, float]] = {}  # by worker: the job, and when its time is up
        for index in [i for i, worker in self._workers.items() if worker.builds >= MOST_BUILDS]:
            self._retire(index)
        self._start(len(schedules))
        while waiting or busy:
            for index in range(self.builders):
                if waiting and index not in busy:
                    job = waiting.pop(0)
                    self._worker(index).send(requests[job])
                    self._workers[index].builds += 1
                    busy[index] = job, time.monotonic() + requests[job].time_limit(self.timeout)
            soonest = min(self.deadline, *(due for _, due in busy.values()))
            wait([self._workers[i].link for i in busy], max(0, soonest - time.monotonic()))
            for index, (job, due) in list(busy.items()):
                if self._workers[index].link.poll() or time.monotonic() >= min(due, self.deadline):
                    del busy[index]
                    code = self._answer(index, requests[job], due)
                    results[job] = with_schedule(schedules[job], code)
        return [results[job] for job in range(len(schedules))]

    def call(self, request: Request[Answer]) -> Answer | Failure:
        return self._call_each([request])[0]

    def _call_each(self, requests: Sequence[Request[Answer]]) -> list[Answer | Failure]:
        # This is asked each time, since a worker that replaces a crashed one has no test vectors.
        if (task := requests[0].needs_vectors_of) and (
            failure := self._prepare(task, len(requests))
        ):
            return [failure] * len(requests)
        with self._lock.alone(self.deadline):
            return self._exchange(requests)

    @contextmanager
    def _timing(self, task: Task) -> Iterator[None]:
        """Takes the lock once for all the candidates, after the slow reference has run."""
        self._prepare(task, self.device_count)
        with self._lock.alone(self.deadline):
            yield

    def _prepare(self, task: Task, workers: int) -> Failure | None:
        return next(filter(None, self._exchange([MakeTestVectors(task)] * workers)), None)

    def _open_devices(self) -> None:
        """Tries each GPU, so that one which cannot be used gives a message and no failed trials."""
        if not self._devices:
            return
        answers = self._exchange([IsBusy()] * len(self._devices))
        for device, answer in zip(self._devices.values(), answers, strict=True):
            if isinstance(answer, Failure):
                raise TilewrightError(
                    f"Cannot open GPU {device}: {answer.text}. Install pycuda again."
                )

    def _exchange(self, requests: Sequence[Request[Answer]]) -> list[Answer | Failure]:
        """Sends a request to each of the first workers, and returns their answers."""
        self._start(len(requests))
        for worker in self._workers.values():  # one that is still starting would disturb a timing
            worker.wait_until_ready()
        for index, request in enumerate(requests):
            self._workers[index].send(request)
        due = time.monotonic() + requests[0].time_limit(self.timeout)
        answers: list[Answer | Failure] = []
        try:
            for index, request in enumerate(requests):
                answers.append(self._answer(index, request, due))
        except OutOfTime:
            for index in range(len(answers) + 1, len(requests)):  # their answers would come late
                self._retire(index)
            raise
        return answers

    def _answer(self, index: int, request: Request[Answer], due: float) -> Answer | Failure:
        """Waits for a worker's answer. A worker that has died or is late is replaced."""
        worker, building = self._workers[index], isinstance(request, BuildKernel)
        try:
            if worker.link.poll(max(0, min(due, self.deadline) - time.monotonic())):
                answer: Answer = worker.receive()
                return answer
        except Raised as error:
            if self._devices and not building:  # after a fault, a CUDA context fails every call
                self._retire(index)
            return Failure("build_error" if building else "crash", str(error))
        except Died as error:
            self._retire(index)
            return Failure("build_error" if building else "crash", str(error))
        self._retire(index)
        if self.deadline < due:
            raise OutOfTime
        text = f"it took longer than the limit of {self.timeout:g} s, which --timeout sets"
        return Failure("build_timeout" if building else "run_timeout", text)

    def _start(self, count: int) -> None:
        """Starts workers side by side, without waiting for them."""
        for index in range(min(count, self.builders)):
            self._worker(index)

    def _worker(self, index: int) -> Worker:
        if index in self._workers and not self._workers[index].alive:
            self._retire(index)
        if index not in self._workers:
            self._workers[index] = Worker(self._harness, self.target, self._devices.get(index))
        return self._workers[index]

    def _retire(self, index: int) -> None:
        self._workers.pop(index).stop()
