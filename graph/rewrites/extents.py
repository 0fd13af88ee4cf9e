"""Gives each task the run-time bounds beyond which its result is padding, so that it can skip that.

Padding starts in the inputs, and an element that is computed from padding is padding too. The
importer lets none of it reach a true result except through a `Mask` or an `Append`, which read
none. So a bound can always be dropped, which only costs time. What a mask has filled is computed
in full, until a window has gone over it or a gather has used it as indices.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node, unreshaped
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.basic import Concat, Copy, Gather, Pad, Reduce, Reshape, Slice, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Convolution, ConvTranspose, Dense, Layer, Pool, WindowAxis
from tilewright.graph.ops.padded import COUNT, Append, Mask, SizeInput
from tilewright.graph.ops.prologue import Prologue
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.rewrites.bounds import (
    Bound,
    access_of,
    all_through,
    inverted,
    on_separate_digits,
)
from tilewright.graph.signature import Signature
from tilewright.graph.sizes import Dim, Size
from tilewright.graph.strided import Strided, joined
from tilewright.graph.task import Extent, Task
from tilewright.graph.tensor import Shape

Padding = Mapping[Node, Sequence[Bound]]  # the bounds of each value, as it is stored


def with_extents(graph: Graph, signature: Signature | None) -> Graph:
    """The graph with extents on its tasks, and with an input for each size that those read."""
    if signature is None:
        return graph
    inputs = dict(graph.inputs)

    @functools.cache
    def holding(count: Dim) -> Node:
        if not isinstance(count, Size):
            return Builder("size").constant([count], COUNT.dtype)
        op = SizeInput(COUNT, count)
        return inputs.setdefault(op.input_name, Builder(op.input_name).apply(op))

    padding: dict[Node, Sequence[Bound]] = {
        node: on_separate_digits(
            _on_axis(node.shape, *pair) for pair in enumerate(signature.inputs.get(name, ()))
        )
        for name, node in graph.inputs.items()
        if node.size
    }
    nodes = []
    for node in graph.nodes:
        skipped = []
        if isinstance(node.op, Reshape) and not node.task.epilogue:
            padding[node] = padding[node.inputs[0]]
        elif node.inputs and node.size:
            bounds = on_separate_digits(_result_bounds(node, padding))
            padding[node] = all_through(bounds, inverted(access_of(node.task.result)))
            skipped = [bound for bound in bounds if not bound.is_filled]
        padding.setdefault(node, ())
        task = replace(node.task, extents=tuple(Extent(x.stride, x.size) for x in skipped))
        counts = tuple(holding(bound.count) for bound in skipped)
        nodes.append(replace(node, task=task, inputs=node.inputs + counts) if skipped else node)
    return Graph(inputs, graph.with_nodes(nodes).outputs)


def aligned_axes(task: Task, position: int) -> list[int]:
    """The axes along which each result reads one of a task's inputs only at its own coordinate."""
    shape, own = task.result.shape, task.inputs[position].shape
    mixed = _mixed_axes(task, position) if position < len(task.operands) else ()
    if mixed is None or len(own) != len(shape):
        return []
    return [axis for axis, size in enumerate(shape) if size == own[axis] and axis not in mixed]


def _mixed_axes(task: Task, position: int) -> Sequence[int] | None:
    """The axes along which an operator moves or combines an operand's elements, or None for all."""
    op, last = task.op, task.result.rank - 1
    op = op.unwrapped if isinstance(op, Layer) else op.then if isinstance(op, Prologue) else op
    match op, position:
        case Elementwise() | Copy(), _:
            return ()
        case Reduce() | Rowwise(), _:
            return op.axes
        case (Concat(axis), _) | (Append(axis), 0 | 1) | (Mask(axis) | Gather(axis), 0):
            return (axis,)
        case Scatter(axes), 0 | 2:
            return axes
        case Pad(before, after), _:
            return [axis for axis in range(last + 1) if before[axis] or after[axis]]
        case Slice(starts, steps), _:
            return [axis for axis in range(last + 1) if starts[axis] or steps[axis] != 1]
        case Dense() | Attention(), 0:
            return (last,)
        case Dense(), 1:
            return (last - 1,)
        case Attention(), 1 | 2:
            return (1, 2)
        case Convolution() | Pool(), 0:
            sliding = [at for at, slide in enumerate(op.window, 1) if slide != WindowAxis()]
            return sliding if isinstance(op, Pool) else [*sliding, last]
    return None


def _result_bounds(node: Node, padding: Padding) -> Iterator[Bound]:
    """The bounds of a node's result, in the shape that its operator gives."""
    task, shape = node.task, node.task.result.shape
    for position, x in enumerate(node.inputs):
        if padding[x]:
            yield from all_through(padding[x], _as_result(task, position))
    match task.op:
        case Mask(axis) if (count := _count(node.inputs[1])) is not None:
            yield replace(_on_axis(shape, axis, count), is_filled=True)
        case Append(axis):
            first, second = map(_count, node.inputs[2:4])
            if first is not None and second is not None:
                yield _on_axis(shape, axis, first + second)
        case Gather(axis):
            inner = math.prod(shape[axis + 1 :])
            for bound in _picked_bounds(node, axis, padding):
                yield replace(bound, stride=bound.stride * inner)
        case Pad(before, after):
            for axis, bound in _of_whole_axes(node, padding):
                count = bound.count + before[axis] + max(after[axis], 0)
                yield replace(_on_axis(shape, axis, count), is_filled=bound.is_filled)
        case Layer() | Pool():
            yield from _window_bounds(node, padding)


def _as_result(task: Task, position: int) -> Strided:
    """For each element of a task's result, one element of an input that it is computed from."""
    access, shape = access_of(task.inputs[position]), task.result.shape
    match task.op, position:
        case Transpose(order), 0:
            return access.transposed(order)
        case Slice(starts, steps), 0 if sliced := access.sliced(starts, steps, shape):
            return sliced
    aligned = aligned_axes(task, position)
    axes = (access.axes[at] if at in aligned else joined([(n, 0)]) for at, n in enumerate(shape))
    return replace(access, axes=tuple(axes))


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
                yield _on_axis(shape, axis, (bound.count + room) // slide.stride + 1)
            elif slide.kernel > 1:  # a rewrite adds up shifted single taps, with their padding
                yield _on_axis(shape, axis, (bound.count - 1) * slide.stride - room)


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


def _on_axis(shape: Shape, axis: int, count: Dim) -> Bound:
    return Bound(math.prod(shape[axis + 1 :]), shape[axis], count)


def _count(node: Node) -> Dim | None:
    """The size that an operand holds, if that is known."""
    source = unreshaped(node)
    if isinstance(source.op, SizeInput):
        return source.op.size
    return None if source.value is None else int(source.value.item())
