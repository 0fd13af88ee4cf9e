"""The CPU template that writes updates into a tensor, in place if it can."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.codegen import ir
from tilewright.codegen.extents import Digit, PaddedAxis
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.scatter import Scatter
from tilewright.search_space.cpu.copying import needs_copy
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.elements import as_lines, from_start
from tilewright.search_space.template import Config, GenericTemplate


class CpuScatter(GenericTemplate):
    """Checks the indices, copies the tensor unless the result lies there, and writes the updates.

    It writes none if the fault flag is set, so a call that fails leaves a state as it was.
    """

    name, operators = "generic.scatter", (Scatter,)
    op: Scatter

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        fault = b.argument(len(self.task.inputs) + 1, "int32")
        with b.parallel(1), self._each_update(b, inputs) as (_, _, is_inside):
            for inside in b.branches(is_inside):
                if not inside:
                    b.store(fault, ir.constant(1, ir.Type(fault.dtype)))
        self._copy(b, inputs[0], output)
        self._write(b, inputs, output, fault)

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
        axes = self.op.axes
        outer = [axis for axis in range(max(axes)) if axis not in axes]
        inner = range(max(axes) + 1, len(output.shape))
        order = [*outer, *axes, *inner]
        updates = inputs[2].transposed(order).grouped(len(outer), len(axes), len(inner))
        output = output.transposed(order).grouped(len(outer), *[1] * len(axes), len(inner))
        _, count, length = updates.shape
        for row, _, _ in sweep(b, output.axis(0), 1, 1, cost=count * length):
            with b.when(b.load(fault) < 1), self._each_update(b, inputs) as (at, place, _):
                for column, lanes in b.spans(length, self.lanes):
                    output.store((row, *place, column), updates.load((row, at, column), lanes))

    @contextmanager
    def _each_update(
        self, b: KernelBuilder, inputs: Sequence[View]
    ) -> Iterator[tuple[Index, list[Value], Condition]]:
        """Loops over the true updates. Yields a number, a place, and whether that is in range."""
        data, indices, _, *flags = inputs
        with b.loop(indices.shape[0]) as at, b.when(flags[0].load([at]) if flags else True):
            place: list[Value] = []
            is_inside: Condition = True
            for column, axis in enumerate(self.op.axes):
                place.append(from_start(indices.load((at, column)), data.shape[axis]))
                is_inside &= ir.within(place[-1], data.shape[axis])
            yield at, place, is_inside
