"""The main program of a worker process: `python -m tilewright.measure.serve SOCKET PARENT`."""

import ctypes
import gc
import os
import resource
import signal
import sys
from functools import cached_property, lru_cache
from multiprocessing.connection import Connection

from tilewright.codegen.machine_code import MachineCode, object_file
from tilewright.codegen.target import Target
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.measure.bench import Bench
from tilewright.measure.race import Race
from tilewright.measure.rehearsal import Rehearsal, Rehearser
from tilewright.search_space.schedule import Schedule

PR_SET_PDEATHSIG = 1
REMEMBERED_MODULES = 400


class Service:
    """What the pool can ask for: these methods, and those of the bench."""

    def __init__(self, harness: bytes, target: Target) -> None:
        self._harness, self._target = harness, target
        self._emit = lru_cache(REMEMBERED_MODULES)(object_file)

    @cached_property
    def bench(self) -> Bench:
        return Bench(self._harness, self._target)  # starts threads, so only where it is used

    def build(self, schedule: Schedule) -> MachineCode:
        return schedule.build(self._emit)

    def prepare(self, task: Task) -> None:
        self.bench.prepare(task)

    @cached_property
    def _rehearser(self) -> Rehearser:
        return Rehearser(self.bench.harness, self.bench.ballast, self._target)

    def profile(self, variants: list[Rehearsal], seconds: float, rounds: float) -> list[Array]:
        return self._rehearser.profile(variants, seconds, rounds)

    def race_models(self, incumbent: Rehearsal, challenger: Rehearsal) -> Race:
        return self._rehearser.race(incumbent, challenger)


def serve(link: Connection, parent: int) -> None:
    # The kernel ends this process with its parent, even in the middle of a hanging candidate.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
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
            method = getattr(service, name, None) or getattr(service.bench, name)
            link.send((True, method(*arguments)))
        except Exception as error:
            link.send((False, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
