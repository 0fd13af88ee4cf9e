"""Checks and times kernels. This runs inside a worker, where a crash costs only that process."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilewright.codegen.target import Target
from tilewright.compiler.assemble import Built
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.measure.ballast import Ballast
from tilewright.measure.harness import Harness, LoadedKernel, Script
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.probes import Probe, make_probes
from tilewright.measure.race import Contender, Race, compare, run_race, turn
from tilewright.measure.recent import Recent
from tilewright.measure.waiting import Waiting
from tilewright.measure.workspace import Workspace

FEWEST_SAMPLES, MOST_SAMPLES = 5, 25  # of a kernel that has no rival
ENOUGH_SECONDS = 0.004  # of those, once there are the fewest
LONG_SECONDS = 0.05  # a run this long needs no warming up
LISTENING_SECONDS = 0.02  # several of the system's time slices
PROBE_BYTES = 512 << 20  # kept for the tasks that were measured last
PACKED_BYTES = 192 << 20
LOADED_KERNELS = 48


@dataclass(frozen=True)
class CacheState:
    """Between two runs of a layer, the rest of its model's weights pass through the caches."""

    passing_bytes: int = 0

    @staticmethod
    def parse(text: str) -> "CacheState":
        count = str(text).removeprefix("weights:")
        return CacheState(int(count) if count.isdecimal() else 0)

    def __str__(self) -> str:
        return f"weights:{self.passing_bytes}" if self.passing_bytes else "warm"


class Bench:
    def __init__(self, harness: bytes, target: Target) -> None:
        self.harness, self.ballast = Harness(harness, target.threads), Ballast()
        self._target, self._workspace = target, Workspace(target.threads)
        self._probes = Recent[tuple[Probe, Probe]](PROBE_BYTES, _probe_bytes)
        self._packed = Recent[Array](PACKED_BYTES, lambda array: max(array.nbytes, 1 << 20))
        # An incumbent runs beside each of its task's trials.
        self._kernels = Recent[LoadedKernel](LOADED_KERNELS, lambda _: 1, LoadedKernel.close)

    def prepare(self, task: Task) -> tuple[Probe, Probe]:
        """Runs the reference, which should count against no candidate's time limit."""
        return self._probes.get(task, lambda: make_probes(task))

    def measure(self, built: Built, cache: CacheState, rival: Built | None) -> Timing | Failure:
        """Checks a kernel, then times it: in turns with its rival, if it has one."""
        schedule, template = built.schedule, built.schedule.template
        probes = self.prepare(template.task)
        packing = (template.task, template.name, template.packing(schedule.config))
        weights = self._packed.get(packing, lambda: schedule.packed(probes[0].inputs[1]))
        builds = [built, rival] if rival else [built]
        with self._loaded(builds) as kernels:
            for probe, at_end in zip(probes, (True, False), strict=True):
                layout = self._workspace.lay_out([built], probe, weights, at_end)
                self.harness.run(Script([(kernels[0], layout.arguments[0])], layout.scratch))
                if problem := layout.problem():
                    return Failure("wrong_result", problem)
            return self._time(self._samplers(builds, kernels, cache))

    def retime(self, built: Built, cache: CacheState, rival: Built | None) -> Timing:
        """For a kernel that was checked before."""
        builds = [built, rival] if rival else [built]
        with self._loaded(builds) as kernels:
            return self._time(self._samplers(builds, kernels, cache))

    def race(self, incumbent: Built, challenger: Built, cache: CacheState) -> Race:
        with self._loaded([incumbent, challenger]) as kernels:
            samplers = self._samplers([incumbent, challenger], kernels, cache)
            waiting = Waiting(self._target.threads)
            return replace(run_race(*map(turn, samplers)), disturbed=waiting.disturbed())

    def is_busy(self) -> bool:
        """Asks for every core for a moment, and sees whether it has to wait for them."""
        script, waiting = Script.idle(self._target.threads), Waiting(self._target.threads)
        end = time.monotonic() + LISTENING_SECONDS
        while time.monotonic() < end:
            self.harness.run(script)
        self.harness.rest()
        return waiting.disturbed()

    def _time(self, samplers: Sequence[Contender]) -> Timing:
        waiting = Waiting(self._target.threads)
        if len(samplers) == 1:
            return Timing(_alone(samplers[0]), None, waiting.disturbed())
        race = compare(turn(samplers[1]), turn(samplers[0]))
        return Timing(race.challenger, race.ratio, waiting.disturbed())

    def _samplers(
        self, builds: Sequence[Built], kernels: Sequence[LoadedKernel], cache: CacheState
    ) -> list[Contender]:
        probe = self.prepare(builds[0].schedule.template.task)[1]
        constant = builds[0].schedule.template.task.operands[1].constant
        weights = probe.inputs[1].flat[:1] if constant else probe.inputs[1]
        layout = self._workspace.lay_out(builds, probe, weights, at_end=False)
        return [
            self._sampler(built, Script([(kernel, arguments)], layout.scratch), cache)
            for built, kernel, arguments in zip(builds, kernels, layout.arguments, strict=True)
        ]

    def _sampler(self, built: Built, script: Script, cache: CacheState) -> Contender:
        """Constant weights come from the ballast: for cold ones, its next stretch at each run."""
        operand = built.schedule.template.task.operands[1]
        if not operand.constant:
            return functools.partial(self.harness.run, script)
        count = built.schedule.packed_size * operand.itemsize
        cycle = cache.passing_bytes and cache.passing_bytes + count - operand.nbytes
        self.ballast.start(max(count, cycle))

        def sample() -> float:
            script.arguments[1] = self.ballast.next_stretch(count, cycle)
            return self.harness.run(script)

        return sample

    @contextmanager
    def _loaded(self, builds: Sequence[Built]) -> Iterator[list[LoadedKernel]]:
        yield [
            self._kernels.get(b.code.hash, functools.partial(LoadedKernel, b.code, self._target))
            for b in builds
        ]
        self.harness.rest()


def _probe_bytes(probes: tuple[Probe, Probe]) -> int:
    return sum(array.nbytes for probe in probes for array in (*probe.inputs, probe.expected))


def _alone(sample: Contender) -> tuple[float, ...]:
    first = sample()
    samples = [first] if first > LONG_SECONDS else [sample()]
    while len(samples) < MOST_SAMPLES:
        if sum(samples) > (ENOUGH_SECONDS if len(samples) >= FEWEST_SAMPLES else 1):
            break
        samples.append(sample())
    return tuple(samples)
