"""Removes the transposes that importers put around each channels-last operator."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.basic import Concat, Gather, Pad, Reduce, Reshape, Slice, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Convolution, Dense
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.rewrites.access import before_moves, stored_through
from tilewright.graph.strided import Strided
from tilewright.graph.tensor import Op, Shape, inverse, permuted


def sink_transpose(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Moves a transpose behind its reader, until it meets its opposite and both vanish."""
    g = Builder(node.name)
    if isinstance(node.op, Transpose):
        return _cancelled(g, node) or g.merged_transpose(node.inputs[0], node.op.order)
    if isinstance(node.op, Scatter):
        return _scatter_before_transpose(g, node, node.op)
    count = 1 if isinstance(node.op, Gather) else len(node.inputs)  # indices are only a list
    largest = max(node.inputs[:count], key=lambda x: (x.size, isinstance(x.op, Transpose)))
    if not isinstance(largest.op, Transpose):
        return node
    # What joins a dense layer's result keeps that layout. Otherwise one transpose would be carried
    # through a whole residual stream, and every block would have to undo it.
    if any(x.size == largest.size and _comes_from_dense(x) for x in node.inputs[:count]):
        return node
    order = largest.op.order
    op = _before_transpose(node.op, order)
    if op is None:
        return node
    inputs = [g.merged_transpose(x, inverse(order)) for x in node.inputs[:count]]
    return g.transpose(g.apply(op, *inputs, *node.inputs[count:]), order)


def _scatter_before_transpose(g: Builder, node: Node, op: Scatter) -> Node:
    """Scatters into the source of a transposed tensor. If that is state, it can stay in place."""
    x, indices, updates, *flags = node.inputs
    if op.per_element or not isinstance(x.op, Transpose):
        return node
    order = x.op.order
    operands = (x.inputs[0], indices, g.merged_transpose(updates, inverse(order)), *flags)
    return g.transpose(g.apply(replace(op, axes=permuted(order, op.axes)), *operands), order)


def _cancelled(g: Builder, transpose: Node) -> Node | None:
    """A reshape in place of a transpose that undoes another, with a reshape between the two."""
    (between,) = transpose.inputs
    if not (isinstance(between.op, Reshape) and isinstance(between.inputs[0].op, Transpose)):
        return None
    (source,) = (first := between.inputs[0]).inputs
    access = before_moves(Strided.whole(transpose.shape), [first, between, transpose])
    return g.reshape(source, transpose.shape) if access and access.is_reshape else None


def _comes_from_dense(node: Node, steps: int = 4) -> bool:
    """Whether a value is a dense layer's result, but for a few steps such as a bias."""
    if steps and isinstance(node.op, Elementwise | Reshape):
        return any(x.size == node.size and _comes_from_dense(x, steps - 1) for x in node.inputs)
    return isinstance(node.op, Dense) and node.shape[-2] > 1


def _before_transpose(op: Op, order: Shape) -> Op | None:
    """The operator that does the same to operands that are not yet transposed."""
    match op:
        case Elementwise():
            return op
        case Concat(axis):
            return Concat(order[axis])
        case Gather(axis):
            return Gather(order[axis])
        case Slice(starts, steps, shape):
            return Slice(*(permuted(each, inverse(order)) for each in (starts, steps, shape)))
        case Reduce(function, axes):
            return Reduce(function, tuple(sorted(permuted(order, axes))))
        case Pad(before, after, value):
            return Pad(permuted(before, inverse(order)), permuted(after, inverse(order)), value)
    return None


def drop_idle_transpose(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Replaces a transpose by a reshape if it moves only axes of size one, and so no data."""
    if isinstance(node.op, Transpose):
        (x,) = node.inputs
        moved = [axis for axis in node.op.order if x.shape[axis] > 1]
        if moved == sorted(moved):
            return Builder(node.name).reshape(x, node.shape)
    return node


def absorb_transposes(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Lets a layer read, or write, another layout in place of a copy."""
    if _is_bare_transpose(node):
        return _absorb_output(node, sole) if sole(node.inputs[0]) else node
    if isinstance(node.op, Dense):
        count = 2
    elif isinstance(node.op, Convolution):
        count = 1
    else:
        return node
    operands, inputs = list(node.task.operands), list(node.inputs)
    for position, x in enumerate(node.inputs[:count]):
        if isinstance(x.op, Transpose) and _is_bare_transpose(x) and sole(x):
            operands[position] = replace(operands[position], layout=inverse(x.op.order))
            inputs[position] = x.inputs[0]
    return Node(node.name, replace(node.task, operands=tuple(operands)), tuple(inputs))


def _is_bare_transpose(node: Node) -> bool:
    return isinstance(node.op, Transpose) and not node.task.epilogue


def _absorb_output(node: Node, sole: Callable[[Node], bool]) -> Node:
    (layer,) = node.inputs
    assert isinstance(node.op, Transpose)
    source = layer
    while isinstance(source.op, Reshape) and sole(source):
        (source,) = source.inputs
    if isinstance(source.op, Attention) and sole(source) and not source.task.result.access:
        return stored_through(source, node) or node
    if not isinstance(layer.op, Convolution):
        return node
    result = replace(layer.task.result, layout=node.op.order)
    return replace(layer, task=replace(layer.task, result=result))
