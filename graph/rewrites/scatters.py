"""Lets a scatter of single elements write whole rows, where those share their index."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Slice
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.tensor import replaced


def scatter_rows(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Drops the broadcast of a scatter's indices, which `scatter_add` and `index_add` export."""
    op, g = node.op, Builder(node.name)
    if not (isinstance(op, Scatter) and op.per_element):
        return node
    (x, indices, updates, *flags), (axis,) = node.inputs, op.axes
    count = updates.shape[axis]
    covers_rows = updates.shape == op.updates_shape(x.shape, count)
    if not covers_rows or any(not own.size == own.shape[axis] == count for own in flags):
        return node
    if not (shared := _before_broadcast(g, indices, axis)):
        return node
    listed = g.reshape(shared, (count, 1)), updates, *(g.reshape(own, (count,)) for own in flags)
    return g.apply(replace(op, per_element=False), x, *listed)


def _before_broadcast(g: Builder, x: Node, axis: int) -> Node | None:
    """One line of a tensor along an axis, if all others are known to equal it."""
    shape = replaced((1,) * x.rank, axis, x.shape[axis])
    if x.value is not None:
        line = x.value[tuple(map(slice, shape))]
        return g.constant(line) if (x.value == line).all() else None
    if not isinstance(x.op, Slice) or any(replaced(x.op.steps, axis)):
        return None
    line_op, (source,) = replace(x.op, shape=shape), x.inputs
    is_whole = source.shape == shape and line_op.starts[axis] == 0 and line_op.steps[axis] == 1
    return source if is_whole else g.apply(line_op, source)
