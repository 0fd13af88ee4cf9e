"""The CPU templates that write updates into a tensor, and that save what those replace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.codegen import ir
from tilewright.codegen.extents import Digit, PaddedAxis
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.faults import Fault
from tilewright.graph.ops.scatter import Overwritten, Scatter
from tilewright.graph.tensor import Shape
from tilewright.search_space.cpu.copying import needs_copy
from tilewright.search_space.cpu.faults import fail_unless, fault_flag
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.elements import as_lines, from_start
from tilewright.search_space.template import Config, GenericTemplate


class CpuScatter(GenericTemplate):
    """Checks the indices, copies the tensor unless the result lies there, and writes the updates.

    It writes none if the fault flag is set, by itself or by an earlier kernel.
    """

    name, operators = "generic.scatter", (Scatter,)
    op: Scatter

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        with b.parallel(1), _each_update(b, self.op.axes, inputs) as (_, _, is_inside):
            fail_unless(b, self.task, is_inside, Fault.BAD_INDEX)
        self._copy(b, inputs[0], output)
        self._write(b, inputs, output, fault_flag(b, self.task))

    def _copy(self, b: KernelBuilder, source: View, output: Output) -> None:
        is_needed = needs_copy(source, output)
        once = Digit(1, None if is_needed is True else lambda: ir.select(is_needed, 1, 0))
        (source,), output = as_lines([source], output)
        rows = PaddedAxis.of(once, output.axis(0))
        for row, column, lanes in sweep(b, rows, output.axis(1), self.lanes):
            output.store((row, column), source.load((row, column), lanes))

    def _write(
        self, b: KernelBuilder, inputs: Sequence[View], output: Output, fault: Value
    ) -> None:
        """Threads divide the axes that no index is for, so each writes its updates in order."""
        by_place, listed = _groupings(self.op.axes, len(output.shape))
        updates = inputs[2].transposed(listed.order).grouped(*listed.counts)
        output = output.transposed(by_place.order).grouped(*by_place.counts)
        _, count, length = updates.shape
        for row, _, _ in sweep(b, output.axis(0), 1, 1, cost=count * length):
            with b.when(b.load(fault) < 1), _each_update(b, self.op.axes, inputs) as (at, place, _):
                for column, lanes in b.spans(length, self.lanes):
                    output.store((row, *place, column), updates.load((row, at, column), lanes))


class CpuOverwritten(GenericTemplate):
    """Copies the parts of a tensor that a scatter is about to replace."""

    name, operators = "generic.overwritten", (Overwritten,)
    op: Overwritten

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        by_place, listed = _groupings(self.op.axes, len(output.shape))
        source = inputs[0].transposed(by_place.order).grouped(*by_place.counts)
        output = output.transposed(listed.order).grouped(*listed.counts)
        _, count, length = output.shape
        for row, _, _ in sweep(b, output.axis(0), 1, 1, cost=count * length):
            with _each_update(b, self.op.axes, inputs) as (at, place, inside), b.when(inside):
                for column, lanes in b.spans(length, self.lanes):
                    output.store((row, at, column), source.load((row, *place, column), lanes))


class _Grouping(NamedTuple):
    """An order of axes, and how many of them in turn make one axis."""

    order: Sequence[int]
    counts: Sequence[int]


def _groupings(axes: Shape, rank: int) -> tuple[_Grouping, _Grouping]:
    """How to see the tensor as [row, *place, column], and the updates as [row, update, column]."""
    outer = [axis for axis in range(max(axes)) if axis not in axes]
    inner = range(max(axes) + 1, rank)
    order = [*outer, *axes, *inner]
    by_place = _Grouping(order, [len(outer), *[1] * len(axes), len(inner)])
    return by_place, _Grouping(order, [len(outer), len(axes), len(inner)])


@contextmanager
def _each_update(
    b: KernelBuilder, axes: Shape, inputs: Sequence[View]
) -> Iterator[tuple[Index, list[Value], Condition]]:
    """Loops over the true updates. Yields a number, a place, and whether that is in range."""
    data, indices, _, *flags = inputs
    with b.loop(indices.shape[0]) as at, b.when(flags[0].load([at]) if flags else True):
        place: list[Value] = []
        is_inside: Condition = True
        for column, axis in enumerate(axes):
            place.append(from_start(indices.load((at, column)), data.shape[axis]))
            is_inside &= ir.within(place[-1], data.shape[axis])
        yield at, place, is_inside
