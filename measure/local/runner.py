"""The measurement pool. All workers build. The first also checks and times, or one for each GPU."""

import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any, Self, cast

from tilewright.codegen.targets.cores import usable_cores
from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Built
from tilewright.errors import TilewrightError
from tilewright.graph.task import Task
from tilewright.measure.evaluate.base import CacheState
from tilewright.measure.evaluate.jit import link_harness
from tilewright.measure.local.worker import Died, Raised, Worker
from tilewright.measure.outcome import Failure, OutOfTime, Timing
from tilewright.measure.runner import MOST_WORKERS, REFERENCE_SECONDS, Runner
from tilewright.search_space.schedule import Schedule

MOST_BUILDS = 2500  # of one worker, since llvmlite leaks about 2 KB with each


class LocalRunner(Runner):
    """Each call returns with every worker idle, so nothing builds while something is timed."""

    def __init__(
        self,
        target: Target,
        timeout: float,
        workers: int | None = None,
        devices: Sequence[int] = (),
    ) -> None:
        """`devices` has the driver's numbers of the GPUs to use, which are all of one kind."""
        device_count = max(1, len(devices))
        size = max(device_count, workers or min(usable_cores(), MOST_WORKERS))
        super().__init__(timeout, size, device_count)
        self._target, self._devices = target, dict(enumerate(devices))
        self._harness = b"" if devices else link_harness()
        self._workers: dict[int, Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for index in list(self._workers):
            self._retire(index)

    def start(self, count: int) -> None:
        """Workers start side by side, and without holding up the caller."""
        for index in range(min(count, self.size)):
            self._worker(index)

    def build(self, schedules: Sequence[Schedule]) -> list[Built | Failure]:
        results: dict[int, Built | Failure] = {}
        waiting = list(range(len(schedules)))
        busy: dict[int, tuple[int, float]] = {}  # by worker: the job, and when its time is up
        for index in [i for i, worker in self._workers.items() if worker.builds >= MOST_BUILDS]:
            self._retire(index)
        self.start(len(schedules))
        while waiting or busy:
            for index in range(self.size):
                if waiting and index not in busy:
                    self._worker(index).request("build", schedules[waiting[0]])
                    self._workers[index].builds += 1
                    busy[index] = waiting.pop(0), time.monotonic() + self.timeout
            soonest = min(self.deadline, *(due for _, due in busy.values()))
            wait([self._workers[i].link for i in busy], max(0, soonest - time.monotonic()))
            for index, (job, due) in list(busy.items()):
                if self._workers[index].link.poll() or time.monotonic() >= min(due, self.deadline):
                    del busy[index]
                    answer = self._answer(index, due, building=True)
                    failed = isinstance(answer, Failure)
                    results[job] = answer if failed else Built(schedules[job], answer)
        return [results[job] for job in range(len(schedules))]

    def prepare(self, task: Task) -> Failure | None:
        return cast(Failure | None, self._ask(REFERENCE_SECONDS, "prepare", task))

    def ask(self, task: Task | None, limit: float, method: str, *arguments: object) -> Any:
        # A worker that replaces a crashed one has to run the reference again.
        return (task and self.prepare(task)) or self._ask(limit, method, *arguments)

    def measure_each(
        self, builds: Sequence[Built], cache: CacheState, rival: Built | None
    ) -> list[Timing | Failure]:
        """Up to `device_count` candidates of one task at once, each on a GPU of its own."""
        if self.device_count == 1:
            return super().measure_each(builds, cache, rival)
        task = builds[0].schedule.template.task
        if any(failures := self._ask_each(REFERENCE_SECONDS, "prepare", [(task,)] * len(builds))):
            return [next(filter(None, failures))] * len(builds)
        return self._ask_each(self.timeout, "measure", [(b, cache, rival) for b in builds])

    def open_devices(self) -> None:
        """So that a GPU which cannot be used gives one message, and no failed trials."""
        if not self._devices:
            return
        answers = self._ask_each(REFERENCE_SECONDS, "is_busy", [()] * len(self._devices))
        for device, answer in zip(self._devices.values(), answers, strict=True):
            if isinstance(answer, Failure):
                raise TilewrightError(
                    f"Cannot open GPU {device}: {answer.text}. Install pycuda again."
                )

    def _ask(self, limit: float, method: str, *arguments: object) -> Any:
        return self._ask_each(limit, method, [arguments])[0]

    def _ask_each(
        self, limit: float, method: str, requests: Sequence[Sequence[object]]
    ) -> list[Any]:
        self.start(len(requests))
        for worker in self._workers.values():  # one that is still starting would disturb a timing
            worker.wait_until_ready()
        for index, arguments in enumerate(requests):
            self._workers[index].request(method, *arguments)
        due, answers = time.monotonic() + limit, list[Any]()
        try:
            for index in range(len(requests)):
                answers.append(self._answer(index, due, building=False))
        except OutOfTime:
            for index in range(len(answers) + 1, len(requests)):  # their answers would come late
                self._retire(index)
            raise
        return answers

    def _answer(self, index: int, due: float, building: bool) -> Any:
        worker = self._workers[index]
        try:
            if worker.link.poll(max(0, min(due, self.deadline) - time.monotonic())):
                return worker.receive()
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

    def _worker(self, index: int) -> Worker:
        if index in self._workers and not self._workers[index].alive:
            self._retire(index)
        if index not in self._workers:
            self._workers[index] = Worker(self._harness, self._target, self._devices.get(index))
        return self._workers[index]

    def _retire(self, index: int) -> None:
        self._workers.pop(index).stop()
