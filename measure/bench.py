"""Checks and times kernels. This runs inside a worker, where a crash costs only that process."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilewright.codegen.builder import aligned
from tilewright.codegen.target import Target
from tilewright.compiler.assemble import Built
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.measure.guarded import POISON, Guarded
from tilewright.measure.harness import Harness, LoadedKernel
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.probes import Probe, make_probes
from tilewright.measure.race import Race, run_race

FEWEST_SAMPLES, MOST_SAMPLES = 5, 25
ENOUGH_SECONDS = 0.004  # of samples, once there are the fewest
LONG_SECONDS = 0.05  # a run this long needs no warming up, and no second sample once it has lost
TURN_SECONDS = 0.0005  # one contender's turn in a race
PROBE_BYTES = 512 << 20  # kept for the tasks that were measured last


@dataclass(frozen=True)
class CacheState:
    """Between two runs of a layer, the rest of its model's weights pass through the caches."""

    passing_bytes: int = 0

    def __str__(self) -> str:
        return f"weights:{self.passing_bytes}" if self.passing_bytes else "warm"


class Bench:
    def __init__(self, harness: bytes, target: Target) -> None:
        self._harness, self._target = Harness(harness, target.threads), target
        self._probes: dict[Task, tuple[Probe, Probe]] = {}
        self._buffers: dict[tuple[int, object], Guarded] = {}
        self._ballast: Array = np.empty(0, np.float32)
        self._cursor = 0

    def prepare(self, task: Task) -> tuple[Probe, Probe]:
        """Runs the reference, which should count against no candidate's time limit."""
        probes = self._probes.pop(task, None) or make_probes(task)
        while (
            sum(2 * x.nbytes for old in self._probes for x in (*old.inputs, old.result))
            > PROBE_BYTES
        ):
            del self._probes[next(iter(self._probes))]
        self._probes[task] = probes
        return probes

    def measure(self, built: Built, cache: CacheState, cutoff: float) -> Timing | Failure:
        """Checks a kernel, then times it. One that is slower than `cutoff` is left early."""
        with self._loaded(built, 0) as kernel:
            for probe, at_end in zip(kernel.probes, (True, False), strict=True):
                result = kernel.place(probe, at_end)
                kernel.run()
                if problem := probe.problem(result):
                    return Failure("wrong_result", problem)
            return self._time(self._sampler(kernel, cache), cutoff)

    def retime(self, built: Built, cache: CacheState) -> Timing:
        with self._loaded(built, 0) as kernel:
            kernel.place(kernel.probes[1], at_end=False)
            return self._time(self._sampler(kernel, cache), np.inf)

    def race(self, incumbent: Built, challenger: Built, cache: CacheState) -> Race:
        def turn(kernel: _Kernel) -> Callable[[], float]:
            kernel.place(kernel.probes[1], at_end=False)
            sample = self._sampler(kernel, cache)

            def take() -> float:
                first = sample()  # brings this contender's data back into the caches
                count = min(MOST_SAMPLES, int(TURN_SECONDS / first) + 1)
                slow = first > LONG_SECONDS
                return first if slow else statistics.median(sample() for _ in range(count))

            return take

        with self._loaded(incumbent, 0) as first, self._loaded(challenger, 1) as second:
            return run_race(turn(first), turn(second))

    @staticmethod
    def _time(sample: Callable[[], float], cutoff: float) -> Timing:
        first = sample()
        samples = [first] if first > LONG_SECONDS else [sample(), sample()]
        while min(samples) < cutoff and len(samples) < MOST_SAMPLES:
            if sum(samples) > (ENOUGH_SECONDS if len(samples) >= FEWEST_SAMPLES else 1):
                break
            samples.append(sample())
        return Timing(tuple(samples))

    def _sampler(self, kernel: "_Kernel", cache: CacheState) -> Callable[[], float]:
        """For cold weights, each run reads the next stretch of a buffer as large as the model.

        What the stretch holds makes no difference to the time, so nothing needs copying.
        """
        size = aligned(kernel.weights.nbytes)
        if not cache.passing_bytes or not kernel.task.operands[1].constant:
            return kernel.run
        total = max(cache.passing_bytes, size)
        if self._ballast.nbytes < total:
            self._ballast = Guarded(total).poisoned(aligned(total), False).view(np.float32)
            self._ballast.fill(2.0**-10)

        def sample() -> float:
            start = self._cursor if self._cursor + size <= total else 0
            self._cursor = start + size
            kernel.arguments[1] = self._ballast.ctypes.data + start
            return kernel.run()

        return sample

    @contextmanager
    def _loaded(self, built: Built, contender: int) -> Iterator["_Kernel"]:
        def buffer(role: object, count: int, slots: int = 1) -> Guarded:
            held = self._buffers.get((contender, role))
            if held is None or held.capacity < count:
                held = self._buffers[contender, role] = Guarded(count, slots)
            return held

        probes = self.prepare(built.schedule.template.task)
        code = LoadedKernel(built.code, self._target)
        try:
            yield _Kernel(built, code, probes, self._harness, buffer)
        finally:
            self._harness.rest()
            code.close()


class _Kernel:
    """A loaded kernel and its guarded buffers."""

    def __init__(
        self,
        built: Built,
        code: LoadedKernel,
        probes: tuple[Probe, Probe],
        harness: Harness,
        buffer: Callable[..., Guarded],
    ) -> None:
        self.task, self.probes = built.schedule.template.task, probes
        self.weights = np.ascontiguousarray(built.schedule.packed(probes[0].inputs[1]))
        self.arguments: list[int] = []
        self._built, self._code, self._harness, self._buffer = built, code, harness, buffer
        self._extras = built.schedule.extra_arguments()
        self._scratch = (0, 0, 0)

    def place(self, probe: Probe, at_end: bool) -> Array:
        """Lays out the arguments, and returns the array that the result will be in."""
        code, threads = self._built.code, self._built.schedule.template.target.threads
        arrays = [probe.inputs[0], self.weights, *probe.inputs[2:], *self._extras]
        held = [self._buffer(i, x.nbytes).holding(x, at_end) for i, x in enumerate(arrays)]
        # An integer may rightly equal one poison, but hardly both.
        poison = POISON if at_end or probe.expected.dtype.kind == "f" else 0x55
        count = probe.expected.nbytes
        result = self._buffer("result", count).poisoned(count, at_end, poison)
        held.insert(len(probe.inputs), result)
        self.arguments = [array.ctypes.data for array in held]
        shared = self._buffer("shared", code.shared_bytes)
        local = self._buffer("local", code.local_bytes, threads)
        self._scratch = (
            shared.poisoned(code.shared_bytes, at_end).ctypes.data,
            local.poisoned(code.local_bytes, at_end).ctypes.data,
            local.stride,
        )
        return result.view(probe.expected.dtype).reshape(probe.expected.shape)

    def run(self) -> float:
        return self._harness.run(self._code, self.arguments, *self._scratch)
