"""Checks and times kernels. This runs inside a worker, where a crash costs only that process."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from tilewright.codegen.target import Target
from tilewright.compiler.assemble import Built
from tilewright.graph.task import Task
from tilewright.measure.ballast import Ballast
from tilewright.measure.harness import Harness, LoadedKernel, Script
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.probes import Probe, make_probes
from tilewright.measure.race import LONG_SECONDS, Race, run_race, turn
from tilewright.measure.workspace import Workspace

FEWEST_SAMPLES, MOST_SAMPLES = 5, 25
ENOUGH_SECONDS = 0.004  # of samples, once there are the fewest
PROBE_BYTES = 512 << 20  # kept for the tasks that were measured last


@dataclass(frozen=True)
class CacheState:
    """Between two runs of a layer, the rest of its model's weights pass through the caches."""

    passing_bytes: int = 0

    def __str__(self) -> str:
        return f"weights:{self.passing_bytes}" if self.passing_bytes else "warm"


class Bench:
    def __init__(self, harness: bytes, target: Target) -> None:
        self.harness, self.ballast, self._target = (
            Harness(harness, target.threads),
            Ballast(),
            target,
        )
        self._probes: dict[Task, tuple[Probe, Probe]] = {}
        self._workspaces = Workspace(target.threads), Workspace(target.threads)

    def prepare(self, task: Task) -> tuple[Probe, Probe]:
        """Runs the reference, which should count against no candidate's time limit."""
        probes = self._probes.pop(task, None) or make_probes(task)
        while sum(2 * x.nbytes for t in self._probes for x in (*t.inputs, t.result)) > PROBE_BYTES:
            del self._probes[next(iter(self._probes))]
        self._probes[task] = probes
        return probes

    def measure(self, built: Built, cache: CacheState, cutoff: float) -> Timing | Failure:
        """Checks a kernel, then times it. One that is slower than `cutoff` is left early."""
        probes, workspace = self.prepare(built.schedule.template.task), self._workspaces[0]
        weights = built.schedule.packed(probes[0].inputs[1])
        with self._loaded(built) as kernel:
            for probe, at_end in zip(probes, (True, False), strict=True):
                layout = workspace.lay_out(built, probe, weights, at_end)
                script = Script([(kernel, layout.arguments)], layout.scratch)
                self.harness.run(script)
                if problem := layout.problem():
                    return Failure("wrong_result", problem)
            return _time(self._sampler(built, script, cache), cutoff)

    def retime(self, built: Built, cache: CacheState) -> Timing:
        with self._ready(built, cache, self._workspaces[0]) as sample:
            return _time(sample, math.inf)

    def race(self, incumbent: Built, challenger: Built, cache: CacheState) -> Race:
        with (
            self._ready(incumbent, cache, self._workspaces[0]) as first,
            self._ready(challenger, cache, self._workspaces[1]) as second,
        ):
            return run_race(turn(first), turn(second))

    @contextmanager
    def _ready(
        self, built: Built, cache: CacheState, workspace: Workspace
    ) -> Iterator[Callable[[], float]]:
        """A kernel that was checked before, set up for timing alone."""
        probe = self.prepare(built.schedule.template.task)[1]
        layout = workspace.lay_out(built, probe, probe.inputs[1], at_end=False)
        with self._loaded(built) as kernel:
            yield self._sampler(built, Script([(kernel, layout.arguments)], layout.scratch), cache)

    def _sampler(self, built: Built, script: Script, cache: CacheState) -> Callable[[], float]:
        """Constant weights come from the ballast: for cold ones, its next stretch at each run."""
        operand = built.schedule.template.task.operands[1]
        if not operand.constant:
            return functools.partial(self.harness.run, script)
        count = built.schedule.packed_size * operand.itemsize
        cycle = cache.passing_bytes and cache.passing_bytes + count - operand.nbytes

        def sample() -> float:
            script.arguments[1] = self.ballast.next_stretch(count, cycle)
            return self.harness.run(script)

        return sample

    @contextmanager
    def _loaded(self, built: Built) -> Iterator[LoadedKernel]:
        with closing(LoadedKernel(built.code, self._target)) as kernel:
            yield kernel
        self.harness.rest()


def _time(sample: Callable[[], float], cutoff: float) -> Timing:
    first = sample()
    samples = [first] if first > LONG_SECONDS else [sample(), sample()]
    while min(samples) < cutoff and len(samples) < MOST_SAMPLES:
        if sum(samples) > (ENOUGH_SECONDS if len(samples) >= FEWEST_SAMPLES else 1):
            break
        samples.append(sample())
    return Timing(tuple(samples))
