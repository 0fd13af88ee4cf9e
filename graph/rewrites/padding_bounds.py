"""Follows padding forwards: which elements of each result are padding, given its operands'.

Padding starts in the inputs and at each `Truncate`, and an element that is computed from padding is
padding too. The importer lets none of it reach a true result except through an operator that takes
a count. What a mask has filled may be read all the same, until a window has gone over it or a
gather has used it as indices.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Gather, Pad, Reshape, Slice, Transpose
from tilewright.graph.ops.control import Collect, Final
from tilewright.graph.ops.detection import RoiAlign
from tilewright.graph.ops.layers import Convolution, ConvTranspose, Layer, Pool
from tilewright.graph.ops.padded import Append, Mask, Regroup, Truncate
from tilewright.graph.rewrites.aligned_axes import aligned_axes
from tilewright.graph.rewrites.bounds import (
    Bound,
    access_of,
    all_through,
    count_in,
    in_source,
    of_true_shape,
    on_axis,
    on_separate_digits,
    with_only_axes,
)
from tilewright.graph.signature import Signature
from tilewright.graph.sizes import Size, depends_on_data
from tilewright.graph.strided import Strided
from tilewright.graph.task import Task

Padding = Mapping[Node, Sequence[Bound]]  # the bounds of each value, as it is stored


def padding_bounds(graph: Graph, signature: Signature) -> dict[Node, list[Bound]]:
    """The bounds of each computed value but a reshape, in the shape that its operator gives."""
    padding: dict[Node, Sequence[Bound]] = defaultdict(list)
    for name, dims in signature.inputs.items():
        padding[graph.inputs[name]] = of_true_shape(graph.inputs[name].shape, dims)
    found = {}
    for node in graph.nodes:
        if isinstance(node.op, Reshape):
            padding[node] = padding[node.inputs[0]]
        elif node.inputs and node.size:
            found[node] = on_separate_digits(_result_bounds(node, padding))
            padding[node] = in_source(found[node], access_of(node.task.result))
    return found


def _result_bounds(node: Node, padding: Padding) -> Iterator[Bound]:
    """The bounds of a node's result, in the shape that its operator gives."""
    task, shape = node.task, node.task.result.shape
    for position, x in enumerate(node.inputs):
        if padding[x]:
            yield from _inherited(task, position, padding[x])
    match task.op:
        case Mask(axis) if (count := count_in(node.inputs[1])) is not None:
            yield replace(on_axis(shape, axis, count), is_filled=True)
        case Truncate(axis) if (count := count_in(node.inputs[1])) is not None:
            yield on_axis(shape, axis, count)
        case Collect(axis) if isinstance(count := count_in(node.inputs[2]), Size):
            yield on_axis(shape, axis, count)
        case Final() if isinstance(node.inputs[0].op, Collect):
            yield from (x for x in padding[node.inputs[0]] if not depends_on_data(x.count))
        case Append(axis):
            first, second = map(count_in, node.inputs[2:4])
            if first is not None and second is not None:
                yield on_axis(shape, axis, first + second)
        case Regroup(old, new):
            for at, count in enumerate(map(count_in, node.inputs[1 + len(old) :][: len(new)])):
                if count is not None:
                    yield on_axis(new, at, count)
        case Gather(axis):
            inner = math.prod(shape[axis + 1 :])
            for bound in _picked_bounds(node, axis, padding):
                yield replace(bound, stride=bound.stride * inner)
        case RoiAlign():  # its boxes are masked, and nothing reads what it makes of those
            for bound in all_through(padding[node.inputs[2]], access_of(task.operands[2])):
                yield replace(bound, stride=bound.stride * math.prod(shape[1:]), is_filled=False)
        case Pad(before, after):
            for axis, bound in _of_whole_axes(node, padding):
                count = bound.count + before[axis] + max(after[axis], 0)
                yield replace(on_axis(shape, axis, count), is_filled=bound.is_filled)
        case Layer() | Pool():
            yield from _window_bounds(node, padding)


def _inherited(task: Task, position: int, bounds: Sequence[Bound]) -> list[Bound]:
    """The bounds of one of a task's inputs that hold for its result too."""
    access, shape = access_of(task.inputs[position]), task.result.shape
    match task.op, position:
        case Transpose(order), 0:
            return all_through(bounds, access.transposed(order))
        case Slice(starts, steps), 0 if sliced := access.sliced(starts, steps, shape):
            return all_through(bounds, sliced)
    aligned = aligned_axes(task, position)
    kept = with_only_axes(Strided.whole(access.shape), aligned, shape)
    # The bound of n rows that were flattened covers the columns too, which are padding if n is 0.
    # It says nothing about a result that mixes the rows, such as their sum.
    bounds = [x for x in bounds if not (own := x.through(access)) or own.through(kept)]
    return all_through(bounds, with_only_axes(access, aligned, shape))


def _of_whole_axes(node: Node, padding: Padding) -> Iterator[tuple[int, Bound]]:
    """The bounds of a node's first operand whose digit is all of an axis, each with that axis."""
    operand = node.task.operands[0]
    for bound in all_through(padding[node.inputs[0]], access_of(operand)):
        for axis, size in enumerate(operand.shape):
            if (bound.stride, bound.size) == (math.prod(operand.shape[axis + 1 :]), size):
                yield axis, bound


def _window_bounds(node: Node, padding: Padding) -> Iterator[Bound]:
    """The number of positions that a window has on each true side of an image."""
    op = node.op.unwrapped if isinstance(node.op, Layer) else node.op
    if not isinstance(op, Convolution | Pool) or (isinstance(op, Pool) and op.ceil_mode):
        return
    slides, shape = dict(enumerate(op.window, 1)), node.task.result.shape
    for axis, bound in _of_whole_axes(node, padding):
        if slide := slides.get(axis):
            room = slide.before + slide.after - slide.reach
            if not isinstance(op, ConvTranspose):
                yield on_axis(shape, axis, (bound.count + room) // slide.stride + 1)
            elif slide.kernel > 1:  # a rewrite adds up shifted single taps, with their padding
                yield on_axis(shape, axis, (bound.count - 1) * slide.stride - room)


def _picked_bounds(gather: Node, axis: int, padding: Padding) -> list[Bound]:
    """The bounds on the list of what a gather picks."""
    (source, indices), (read, listed) = gather.inputs[:2], gather.task.operands[:2]
    if indices.value is None:
        bounds = all_through(padding[indices], access_of(listed))
        return [replace(bound, is_filled=False) for bound in bounds]
    access = access_of(read)
    along = all_through(padding[source], replace(access, axes=(access.axes[axis],)))
    positions = indices.value.ravel().astype(np.int64) % read.shape[axis]
    return [picked for bound in along if (picked := bound.gathered(positions))]
