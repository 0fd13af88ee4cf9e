"""What a worker process keeps from one request to the next."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache

from tilewright.codegen.llvm.emit import object_file
from tilewright.codegen.targets.target import Target
from tilewright.measure.evaluate.cpu import CpuEvaluator
from tilewright.measure.evaluate.cuda.device import Device
from tilewright.measure.evaluate.cuda.evaluator import GpuEvaluator
from tilewright.measure.evaluate.cuda.model import on_gpu
from tilewright.measure.evaluate.model import LoadedProgram, TimingProgram, on_cpu

REMEMBERED_MODULES = 400


class WorkerState:
    """A worker's target, its cache of object files, and its evaluator."""

    def __init__(self, harness: bytes, target: Target, device: int | None) -> None:
        self._harness, self.target, self._device = harness, target, device
        self.emit = lru_cache(REMEMBERED_MODULES)(object_file)

    @cached_property
    def evaluator(self) -> CpuEvaluator | GpuEvaluator:
        """The evaluator, made on first use, since it starts threads or takes a GPU."""
        if self._device is None:
            return CpuEvaluator(self._harness, self.target)
        return GpuEvaluator(Device(self._device, self.target))

    def loaded(
        self, programs: Sequence[TimingProgram]
    ) -> AbstractContextManager[list[LoadedProgram]]:
        """The programs, ready to run until the block ends."""
        if isinstance(self.evaluator, CpuEvaluator):
            return on_cpu(self.evaluator, programs)
        return on_gpu(self.evaluator, programs)
