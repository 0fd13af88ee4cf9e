"""The CPU templates that write updates into a tensor, and that save what those replace."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import FUNCTIONS
from tilewright.codegen.extents import Digit, PaddedAxis
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import TargetKind
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.faults import Fault
from tilewright.graph.ops.scatter import IndexedUpdates, Overwritten, Scatter
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.copying import needs_copy
from tilewright.search_space.cpu.faults import fail_unless, fault_flag
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.elements import as_lines, from_start
from tilewright.search_space.template import Config, GenericTemplate

LEAST_PART = 128  # bytes; the two cache lines that a core fetches together


class _Write(NamedTuple):
    """Some neighbouring elements of the updates, and their place in the tensor."""

    update: Sequence[Index]
    place: Sequence[Index]
    lanes: int
    is_inside: Condition


class _Grouping(NamedTuple):
    """An order of axes, and how many of them in turn make one axis."""

    order: Sequence[int]
    counts: Sequence[int]


class _IndexedTemplate(GenericTemplate):
    """The loops over a list of updates.

    Threads divide the axes that no index is for, so each takes its updates in order, and the
    result does not depend on their number.
    """

    op: IndexedUpdates

    def _groupings(self) -> tuple[_Grouping, _Grouping]:
        """How the tensor and the updates are seen: [row, *place, column], [row, update, column]."""
        axes, rank = self.op.axes, self.task.result.rank
        if self.op.per_element:  # the updates may be smaller, so no axes are merged
            return (_Grouping(range(rank), [1] * rank),) * 2
        outer = [axis for axis in range(max(axes)) if axis not in axes]
        inner = range(max(axes) + 1, rank)
        order = [*outer, *axes, *inner]
        by_place = _Grouping(order, [len(outer), *[1] * len(axes), len(inner)])
        return by_place, _Grouping(order, [len(outer), len(axes), len(inner)])

    def _each_write(
        self, inputs: Sequence[View], rows: PaddedAxis, length: int, fault: Value | None = None
    ) -> Iterator[_Write]:
        """Emits a stage over the true updates. It does nothing if the flag at `fault` is set.

        Where the indices are a list, each is for `rows` runs of `length` elements.
        """
        b, shape, axis = inputs[0].builder, inputs[2].shape, self.op.axes[0]
        if self.op.per_element:
            items, parts, cost = PaddedAxis.of(*shape[:axis]), 1, math.prod(shape[axis:])
        else:
            parts = self._parts(rows.size, length)
            items, cost = PaddedAxis.of(rows, parts), shape[axis] * length // parts
        for item, _, _ in sweep(b, items, 1, 1, cost):
            with b.when(True if fault is None else b.load(fault) < 1):
                if self.op.per_element:
                    yield from self._each_element(inputs, item)
                else:
                    row, part = ir.unravel(item, rows.size, parts)
                    yield from self._each_run(
                        inputs, row, part * (length // parts), length // parts
                    )

    def _parts(self, rows: int, length: int) -> int:
        """How many threads share each run, where there are too few rows to keep all busy."""
        pieces, rest = divmod(length * self.task.result.itemsize, LEAST_PART)
        wanted = 1 if rest else ceil_div(self.target.threads, rows)
        return max(count for count in range(1, wanted + 1) if pieces % count == 0)

    def _each_run(
        self, inputs: Sequence[View], row: Index, start: Index, length: int
    ) -> Iterator[_Write]:
        data, indices, _, *flags = inputs
        b = data.builder
        with b.loop(indices.shape[0]) as at, b.when(flags[0].load([at]) if flags else True):
            place: list[Value] = []
            is_inside: Condition = True
            for column, axis in enumerate(self.op.axes):
                index = from_start(indices.load((at, column)), data.shape[axis])
                is_inside &= ir.within(index, data.shape[axis])
                place.append(b.as_index(index))
            for offset, lanes in b.spans(length, self.lanes):
                first = start + offset
                yield _Write((row, at, first), (row, *place, first), lanes, is_inside)

    def _each_element(self, inputs: Sequence[View], row: Index) -> Iterator[_Write]:
        (data, indices, _, *flags), (axis,) = inputs, self.op.axes
        b, outer, inner = data.builder, indices.shape[:axis], indices.shape[axis + 1 :]
        with b.loop(indices.shape[axis]) as at, b.loop(math.prod(inner)) as column:
            before, after = ir.unravel(row, *outer), ir.unravel(column, *inner)
            update = (*before, at, *after)
            with b.when(flags[0].load(update) if flags else True):
                index = from_start(indices.load(update), data.shape[axis])
                is_inside = ir.within(index, data.shape[axis])
                yield _Write(update, (*before, b.as_index(index), *after), 1, is_inside)


class CpuScatter(_IndexedTemplate):
    """Checks the indices, copies the tensor unless the result lies there, and writes the updates.

    It writes none if the fault flag is set, by itself or by an earlier kernel.
    """

    name, operators = "generic.scatter", (Scatter,)
    target_kinds = (TargetKind.CPU, TargetKind.MICROCONTROLLER)
    op: Scatter

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        assert not (self.op.reduction and output.epilogue), "it reads back what it has stored"
        for write in self._each_write(inputs, PaddedAxis.of(1), 1):
            fail_unless(b, self.task, write.is_inside, Fault.BAD_INDEX)
        self._copy(b, inputs[0], output)
        by_place, listed = self._groupings()
        updates = inputs[2].transposed(listed.order).grouped(*listed.counts)
        output = output.transposed(by_place.order).grouped(*by_place.counts)
        fault = fault_flag(b, self.task)
        for write in self._each_write(inputs, output.axis(0), updates.shape[-1], fault):
            value = updates.load(write.update, write.lanes)
            if self.op.reduction:
                old = output.result.load(write.place, write.lanes)
                value = FUNCTIONS[self.op.reduction](old, value)
            output.store(write.place, value)

    def _copy(self, b: KernelBuilder, source: View, output: Output) -> None:
        is_needed = needs_copy(source, output)
        once = Digit(
            1, None if is_needed is True else lambda: b.as_index(ir.select(is_needed, 1, 0))
        )
        (source,), output = as_lines([source], output)
        rows = PaddedAxis.of(once, output.axis(0))
        for row, column, lanes in sweep(b, rows, output.axis(1), self.lanes):
            output.store((row, column), source.load((row, column), lanes))


class CpuOverwritten(_IndexedTemplate):
    """Copies the parts of a tensor that a scatter is about to replace."""

    name, operators = "generic.overwritten", (Overwritten,)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        by_place, listed = self._groupings()
        source = inputs[0].transposed(by_place.order).grouped(*by_place.counts)
        output = output.transposed(listed.order).grouped(*listed.counts)
        for write in self._each_write(inputs, output.axis(0), output.shape[-1]):
            with b.when(write.is_inside):
                output.store(write.update, source.load(write.place, write.lanes))
