"""CPU kernels for the operators that only move or reduce data. They have no knobs."""

import itertools
import math
from dataclasses import replace

from tilewright.codegen import ir
from tilewright.codegen.elementwise import primitives
from tilewright.codegen.ir import Condition, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Decoded, Output, View
from tilewright.graph.ops.basic import Concat, Gather, Pad, Reduce, Reshape, Slice, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Pool
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.prologue import Prologue
from tilewright.graph.task import Task
from tilewright.search_space.cpu.copying import copy_tensor, map_tensors
from tilewright.search_space.cpu.reducing import emit_pool, emit_reduce
from tilewright.search_space.cpu.rows import emit_rowwise
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.elements import picked


def emit_generic(
    b: KernelBuilder, task: Task, inputs: list[View], output: Output, lanes: int
) -> None:
    match op := task.op:
        case Elementwise():
            sources = [view.broadcast(output.shape) for view in inputs]
            map_tensors(b, sources, output, lanes, lambda *values: primitives.apply(op, values))
        case Transpose(order):
            copy_tensor(b, inputs[0].transposed(order), output, lanes)
        case Reshape(shape):
            copy_tensor(b, View.dense(b, inputs[0].pointer, shape), output, lanes)
        case Slice(starts, steps, shape):
            map_tensors(b, [inputs[0].sliced(starts, steps, shape)], output, lanes, lambda x: x)
        case Gather(axis):
            if task.can_fault:
                fault = b.argument(len(task.inputs) + 1, "int32")
                _check_indices(b, inputs[1], inputs[0].shape[axis], fault)
            _gather(b, inputs[0], inputs[1], output, lanes, axis)
        case Concat():
            _concat(b, inputs, output, lanes, op)
        case Pad():
            _pad(b, inputs[0], output, lanes, op)
        case Reduce():
            emit_reduce(b, inputs[0], output, lanes, op)
        case Rowwise():
            emit_rowwise(b, task, inputs, output, lanes)
        case Pool():
            emit_pool(b, inputs[0], output, lanes, op)
        case Prologue(steps, then):
            decoded = Decoded(b, inputs[0].pointer, inputs[0].axes, steps)
            emit_generic(b, replace(task, op=then), [decoded], output, lanes)
        case _:
            raise NotImplementedError(f"{op} has no kernel")


def _concat(b: KernelBuilder, inputs: list[View], output: Output, lanes: int, op: Concat) -> None:
    split, offset = (op.axis, len(output.shape) - op.axis), 0
    for view, in_place in itertools.zip_longest(inputs, op.in_place):
        part = view.grouped(*split)
        rows, length = part.shape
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
    for row, _, _ in sweep(b, math.prod(outer), 1, 1, cost=length):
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
    outer, count, inner = output.shape
    for row, column, width in sweep(b, outer * count, inner, lanes):
        plane, i = ir.unravel(row, outer, count)
        index, inside = picked(indices, i, source.shape[1])
        value = source.load((plane, ir.select(inside, index, 0), column), width)
        output.store((plane, i, column), value)


def _check_indices(b: KernelBuilder, indices: View, size: int, fault: Value) -> None:
    with b.parallel(1), b.loop(indices.shape[0]) as i:
        for inside in b.branches(picked(indices, i, size)[1]):
            if not inside:
                b.store(fault, ir.constant(1, ir.Type(fault.dtype)))
