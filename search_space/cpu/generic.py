"""CPU templates for the operators that only move or reduce data. They have no knobs."""

import itertools
import math
from collections.abc import Sequence

from tilewright.codegen import ir
from tilewright.codegen.elementwise import primitives
from tilewright.codegen.extents import PaddedAxis
from tilewright.codegen.ir import Condition
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import TargetKind
from tilewright.codegen.view import Output, PrologueView, View
from tilewright.graph.ops.basic import Concat, Copy, Gather, Pad, Reduce, Reshape, Slice, Transpose
from tilewright.graph.ops.compressed import CompressedGather
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.faults import Fault
from tilewright.graph.ops.layers import Pool
from tilewright.graph.ops.prologue import Prologue
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.task import Task
from tilewright.search_space.cpu.copying import copy_tensor, map_tensors
from tilewright.search_space.cpu.faults import fail_unless
from tilewright.search_space.cpu.reducing import emit_pool, emit_reduce
from tilewright.search_space.cpu.rows import emit_rowwise
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.elements import picked
from tilewright.search_space.template import Config, GenericTemplate


class _CpuGeneric(GenericTemplate):
    """The base of the generic templates for a CPU or a microcontroller."""

    target_kinds = (TargetKind.CPU, TargetKind.MICROCONTROLLER)


class CpuElementwise(_CpuGeneric):
    """Applies a function to broadcast operands."""

    name, operators = "generic.elementwise", (Elementwise,)
    op: Elementwise

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        sources = [view.broadcast(output.shape) for view in inputs]
        map_tensors(b, sources, output, self.lanes, lambda *x: primitives.apply(self.op, x))


class CpuTranspose(_CpuGeneric):
    """Copies a tensor into another order of its axes."""

    name, operators = "generic.transpose", (Transpose,)
    op: Transpose

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        copy_tensor(b, inputs[0].transposed(self.op.order), output, self.lanes)


class CpuCopy(_CpuGeneric):
    """Copies what a strided access addresses."""

    name, operators = "generic.copy", (Copy,)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        copy_tensor(b, inputs[0], output, self.lanes)


class CpuReshape(_CpuGeneric):
    """Copies a tensor in its stored order, where a view of it will not do."""

    name, operators = "generic.reshape", (Reshape,)
    op: Reshape

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        copy_tensor(b, View.dense(b, inputs[0].pointer, self.op.shape), output, self.lanes)


class CpuSlice(_CpuGeneric):
    """Copies evenly spaced elements."""

    name, operators = "generic.slice", (Slice,)
    op: Slice

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        source = inputs[0].sliced(self.op.starts, self.op.steps, self.op.shape)
        map_tensors(b, [source], output, self.lanes, lambda x: x)


class CpuGather(_CpuGeneric):
    """Checks the indices if any can be out of range, and copies what they pick."""

    name, operators = "generic.gather", (Gather,)
    op: Gather

    def applies(self) -> bool:
        return not isinstance(self.op, CompressedGather)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        source, indices = inputs
        check_indices(b, self.task, indices, source.shape[self.op.axis], output.axis(self.op.axis))
        _gather(b, source, indices, output, self.lanes, self.op.axis)


class CpuConcat(_CpuGeneric):
    """Copies those parts of a concatenation that were not written in place."""

    name, operators = "generic.concat", (Concat,)
    op: Concat

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        _concat(b, inputs, output, self.lanes, self.op)


class CpuPad(_CpuGeneric):
    """Copies a tensor and fills its margins."""

    name, operators = "generic.pad", (Pad,)
    op: Pad

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        _pad(b, inputs[0], output, self.lanes, self.op)


class CpuReduction(_CpuGeneric):
    """Reduces over axes or over windows, after any prologue."""

    name, operators = (
        "generic.reduction",
        (
            Reduce,
            Pool,
            Prologue,
        ),
    )
    op: Reduce | Pool | Prologue

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        op, (source,) = self.op, inputs
        if isinstance(op, Prologue):
            source, op = PrologueView(b, source.pointer, source.axes, op.steps), op.then
        if isinstance(op, Pool):
            emit_pool(b, source, output, self.lanes, op)
        else:
            emit_reduce(b, source, output, self.lanes, op)


class CpuRowwise(_CpuGeneric):
    """Makes a pass over each row for each reduction, and one to store."""

    name, operators = "generic.rowwise", (Rowwise,)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        emit_rowwise(b, self.task, list(inputs), output, self.lanes, self.target.threads)


def _concat(
    b: KernelBuilder, inputs: Sequence[View], output: Output, lanes: int, op: Concat
) -> None:
    split, offset = (op.axis, len(output.shape) - op.axis), 0
    for view, in_place in itertools.zip_longest(inputs, op.in_place):
        part = view.grouped(*split)
        rows, length = output.grouped(*split).axis(0), part.shape[1]
        for row, column, count in () if in_place else sweep(b, rows, length, lanes):
            output.grouped(*split).store((row, offset + column), part.load((row, column), count))
        offset += length


def _with_long_rows(source: View, output: Output, op: Pad) -> tuple[View, Output, Pad]:
    """Joins the last padded axis with those after it, such as an image's few channels."""
    axis = max(
        (a for a, pair in enumerate(zip(op.before, op.after, strict=True)) if any(pair)), default=0
    )
    split, inner = (*[1] * axis, len(op.before) - axis), math.prod(source.shape[axis + 1 :])
    if any(view.grouped(*split).stride(-1) is None for view in (source, *output.views)):
        return source, output, op
    before, after = ((*own[:axis], own[axis] * inner) for own in (op.before, op.after))
    return source.grouped(*split), output.grouped(*split), Pad(before, after, op.value)


def _pad(b: KernelBuilder, source: View, output: Output, lanes: int, op: Pad) -> None:
    source, output, op = _with_long_rows(source, output, op)
    *outer, length = output.shape
    left = max(op.before[-1], 0)
    kept = length - left - max(op.after[-1], 0)
    for row, _, _ in sweep(b, output.grouped(len(outer), 1).axis(0), 1, 1, cost=length):
        index = ir.unravel(row, *outer)
        origin = [at - before for at, before in zip(index, op.before, strict=False)]
        present: Condition = True
        for at, size in zip(origin, source.shape, strict=False):
            present &= ir.within(at, size)
        for inside in b.branches(present):
            margins = [(0, left), (left + kept, length - left - kept)] if inside else [(0, length)]
            for start, size in margins:
                for column, count in b.spans(size, lanes):
                    fill = ir.constant(op.value, ir.Type(source.dtype, count))
                    output.store((*index, start + column), fill)
            for column, count in b.spans(kept if inside else 0, lanes):
                value = source.load((*origin, left - op.before[-1] + column), count)
                output.store((*index, left + column), value)


def _gather(
    b: KernelBuilder, source: View, indices: View, output: Output, lanes: int, axis: int
) -> None:
    split = (axis, 1, len(output.shape) - axis - 1)
    source, output = source.grouped(*split), output.grouped(*split)
    outer, count, _ = output.shape
    for row, column, width in sweep(b, output.grouped(2, 1).axis(0), output.axis(2), lanes):
        plane, i = ir.unravel(row, outer, count)
        index, inside = picked(indices, i, source.shape[1])
        value = source.load((plane, ir.select(inside, index, 0), column), width)
        output.store((plane, i, column), value)


def check_indices(b: KernelBuilder, task: Task, indices: View, size: int, used: PaddedAxis) -> None:
    """Emits a stage that sets a gather's fault flag if an index that is `used` is out of range."""
    if not task.can_fault:
        return
    with b.parallel(1):
        valid = used.valid()
        with b.loop(valid.count) as position:
            fail_unless(b, task, picked(indices, valid.at(position), size)[1], Fault.BAD_INDEX)
