"""The bench of a worker that runs kernels on the CPU."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Built
from tilewright.graph.tensor import Array
from tilewright.measure.check.test_vectors import Probe
from tilewright.measure.check.workspace import Workspace, poison_for, result_problem
from tilewright.measure.evaluate.base import CacheState, Procedure
from tilewright.measure.evaluate.jit import Harness, LoadedKernel, Script
from tilewright.measure.evaluate.lru import Recent
from tilewright.measure.timing.cold_cache import Ballast
from tilewright.measure.timing.contention import Waiting
from tilewright.measure.timing.race import Contender, turn

LISTENING_SECONDS = 0.02  # several of the system's time slices
LOADED_KERNELS = 48


class Bench(Procedure[LoadedKernel]):
    def __init__(self, harness: bytes, target: Target) -> None:
        super().__init__(Ballast())
        self.harness, self.target = Harness(harness, target.threads), target
        self._workspace = Workspace(target.threads)
        # An incumbent runs beside each of its task's trials.
        self._kernels = Recent[LoadedKernel](LOADED_KERNELS, lambda _: 1, LoadedKernel.close)

    def is_busy(self) -> bool:
        """Asks for every core for a moment, and sees whether it has to wait for them."""
        script, waiting = Script.idle(self.target.threads), Waiting(self.target.threads)
        end = time.monotonic() + LISTENING_SECONDS
        while time.monotonic() < end:
            self.harness.run(script)
        self.harness.rest()
        return waiting.disturbed()

    def watching(self) -> Callable[[], bool]:
        return Waiting(self.target.threads).disturbed

    def turn(self, sampler: Contender) -> Contender:
        return turn(sampler)

    def _problem(
        self, built: Built, kernel: LoadedKernel, probe: Probe, weights: Array, first: bool
    ) -> str | None:
        layout = self._workspace.lay_out([built], probe, weights, at_end=first)
        self.harness.run(Script([(kernel, layout.arguments[0])], layout.scratch))
        result = built.schedule.template.task.result
        return result_problem(probe, result, layout.result, poison_for(result, first))

    def _samplers(
        self, builds: Sequence[Built], kernels: Sequence[LoadedKernel], cache: CacheState
    ) -> list[Contender]:
        layout = self._workspace.lay_out(builds, *self._timing_data(builds[0]), at_end=False)
        return [
            self._sampler(built, Script([(kernel, arguments)], layout.scratch), cache)
            for built, kernel, arguments in zip(builds, kernels, layout.arguments, strict=True)
        ]

    def _sampler(self, built: Built, script: Script, cache: CacheState) -> Contender:
        weights = self._weights(built, cache)

        def sample() -> float:
            if weights:
                script.arguments[1] = weights()
            return self.harness.run(script)

        return sample

    @contextmanager
    def _loaded(self, builds: Sequence[Built]) -> Iterator[list[LoadedKernel]]:
        yield [
            self._kernels.get(b.code.hash, functools.partial(LoadedKernel, b.code, self.target))
            for b in builds
        ]
        self.harness.rest()
