"""The main program of a worker process. Its arguments are a socket and its parent's id."""

import ctypes
import gc
import os
import resource
import signal
import sys
import time
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from multiprocessing.connection import Connection

from tilewright.codegen.llvm.emit import MachineCode, object_file
from tilewright.codegen.targets.target import Target
from tilewright.errors import TilewrightError
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.measure.evaluate import libraries
from tilewright.measure.evaluate.cpu import CpuEvaluator
from tilewright.measure.evaluate.cuda.device import Device
from tilewright.measure.evaluate.cuda.evaluator import GpuEvaluator
from tilewright.measure.evaluate.cuda.model import on_gpu
from tilewright.measure.evaluate.model import LoadedProgram, TimingProgram, on_cpu, profile
from tilewright.measure.evaluate.roofline import measure_peak
from tilewright.measure.timing.race import Race
from tilewright.search_space.schedule import Schedule

PR_SET_PDEATHSIG = 1
REMEMBERED_MODULES = 400


class Service:
    """What the pool can ask for: these methods, and those of the bench."""

    def __init__(self, harness: bytes, target: Target, device: int | None) -> None:
        self._harness, self._target, self._device = harness, target, device
        self._emit = lru_cache(REMEMBERED_MODULES)(object_file)

    @cached_property
    def evaluator(self) -> CpuEvaluator | GpuEvaluator:
        """It starts threads or takes a GPU, so it is made only where it is used."""
        if self._device is None:
            return CpuEvaluator(self._harness, self._target)
        return GpuEvaluator(Device(self._device, self._target))

    def build(self, schedule: Schedule) -> MachineCode:
        return schedule.build(self._emit)

    def prepare(self, task: Task) -> None:
        self.evaluator.prepare(task)

    def profile(self, variants: list[TimingProgram], seconds: float, rounds: float) -> list[Array]:
        end = time.monotonic() + seconds
        with self._staged(variants) as loaded_programs:
            return profile(loaded_programs, end - time.monotonic(), rounds)

    def race_models(self, incumbent: TimingProgram, challenger: TimingProgram) -> Race:
        with self._staged([incumbent, challenger]) as (first, second):
            return self.evaluator.race_between(first.run, second.run)

    def peak(self) -> float | None:
        return None if self._target.gpu else measure_peak(self._target)

    run_library = staticmethod(libraries.run_library)
    race_libraries = staticmethod(libraries.race_libraries)

    def _staged(self, variants: list[TimingProgram]) -> AbstractContextManager[list[LoadedProgram]]:
        evaluator = self.evaluator
        return (
            on_cpu(evaluator, variants)
            if isinstance(evaluator, CpuEvaluator)
            else on_gpu(evaluator, variants)
        )


def serve(link: Connection, parent: int) -> None:
    # The kernel ends this process with its parent, even in the middle of a hanging candidate.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    # A service manager signals the whole group. Dying of that would count against a kernel.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here
    service = Service(*link.recv())
    gc.freeze()  # or every collection during a build would go through all that was imported
    link.send((True, None))
    while True:
        try:
            name, arguments = link.recv()
        except (EOFError, ConnectionError):
            return
        try:
            method = getattr(service, name, None) or getattr(service.evaluator, name)
            link.send((True, method(*arguments)))
        except TilewrightError as error:
            link.send((False, error))
        except Exception as error:
            link.send((False, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
