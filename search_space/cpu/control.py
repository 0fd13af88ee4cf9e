"""The CPU templates that start and advance a block, and that collect its rows."""

from collections.abc import Sequence

from tilewright.codegen import ir
from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import TargetKind
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.control import STOPPED, Advance, Begin, Collect
from tilewright.graph.ops.faults import Fault
from tilewright.search_space.cpu.faults import fail_unless, fault_flag
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.template import Config, GenericTemplate


class _CpuControl(GenericTemplate):
    """The base of the templates for a block, on a CPU or a microcontroller."""

    target_kinds = (TargetKind.CPU, TargetKind.MICROCONTROLLER)


class CpuBegin(_CpuControl):
    """Sets a block's index to zero, or marks the block as skipped."""

    name, operators = "generic.begin", (Begin,)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        with b.parallel(1):
            count, condition = map(_only_element, inputs)
            first = ir.constant(0, count.type)
            output.store([0], ir.select(condition & (first < count), first, STOPPED))


class CpuAdvance(_CpuControl):
    """Steps a block's index, or marks the block as ended. Any fault ends it."""

    name, operators = "generic.advance", (Advance,)
    op: Advance

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        with b.parallel(1):
            count, condition, index = map(_only_element, inputs)
            following = index + 1
            goes_on = condition & (following < count)
            with b.when(goes_on):
                fail_unless(b, self.task, following < self.op.limit, Fault.LOOP_LIMIT)
            is_sound = b.load(fault_flag(b, self.task)) < 1
            output.store([0], ir.select(goes_on & is_sound, following, STOPPED))


class CpuCollect(_CpuControl):
    """Writes one row of its result, and leaves the others as they are."""

    name, operators = "generic.collect", (Collect,)
    op: Collect

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        split = (self.op.axis, 1, len(output.shape) - self.op.axis - 1)
        source, output = inputs[0].grouped(*split), output.grouped(*split)
        for plane, column, lanes in sweep(b, output.axis(0), output.axis(2), self.lanes):
            position = _only_element(inputs[1])
            with b.when(ir.within(position, self.op.rows)):
                output.store((plane, position, column), source.load((plane, 0, column), lanes))


def _only_element(view: View) -> Value:
    return view.load([0] * len(view.shape))
