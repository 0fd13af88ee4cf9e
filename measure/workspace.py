"""A kernel's arguments and scratch, poisoned and between guard pages."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.compiler.assemble import Built
from tilewright.graph.task import Operand
from tilewright.graph.tensor import Array
from tilewright.measure.guarded import POISON, Guarded
from tilewright.measure.probes import Probe

OTHER_POISON = 0x55  # an integer may rightly equal one poison, but hardly both


@dataclass(frozen=True)
class Layout:
    arguments: list[int]
    scratch: tuple[int, int, int]
    probe: Probe
    result: Operand
    result_bytes: Array
    poison: int

    def problem(self) -> str | None:
        """What is wrong with the result, once the kernel has run."""
        values = _elements(self.result_bytes, self.result)
        problem = self.probe.problem(values)
        if self.result.within and not problem:
            values[...] = np.full(values.itemsize, self.poison, np.uint8).view(values.dtype)
            if (self.result_bytes != self.poison).any():
                return "it wrote into the gaps of its output, which belong to other layers"
        return problem


def _elements(raw: Array, operand: Operand) -> Array:
    strides = [stride * operand.itemsize for stride in operand.strides]
    return as_strided(raw.view(operand.dtype), operand.stored_shape, strides)


def _with_gaps(array: Array, operand: Operand) -> Array:
    if not operand.within:
        return array
    raw = np.full(operand.span * operand.itemsize, POISON, np.uint8)
    _elements(raw, operand)[...] = array
    return raw


class Workspace:
    """Buffers are kept from one candidate to the next, since fresh pages are slow."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._buffers: dict[object, Guarded] = {}

    def lay_out(self, built: Built, probe: Probe, weights: Array, at_end: bool) -> Layout:
        task, code = built.schedule.template.task, built.code
        arrays = list(map(_with_gaps, probe.inputs, task.inputs))
        arrays[1] = weights
        arrays += built.schedule.extra_arguments()
        held = [self._buffer(i, x.nbytes).holding(x, at_end) for i, x in enumerate(arrays)]
        poison = POISON if at_end or task.result.dtype == "float32" else OTHER_POISON
        count = task.result.span * task.result.itemsize
        result = self._buffer("result", count).poisoned(count, at_end, poison)
        held.insert(len(task.inputs), result)
        shared = self._buffer("shared", code.shared_bytes)
        local = self._buffer("local", code.local_bytes, self._threads)
        scratch = (
            shared.poisoned(code.shared_bytes, at_end).ctypes.data,
            local.poisoned(code.local_bytes, at_end).ctypes.data,
            local.stride,
        )
        return Layout([x.ctypes.data for x in held], scratch, probe, task.result, result, poison)

    def _buffer(self, role: object, count: int, slots: int = 1) -> Guarded:
        if role not in self._buffers or self._buffers[role].capacity < count:
            self._buffers[role] = Guarded(count, slots)
        return self._buffers[role]
