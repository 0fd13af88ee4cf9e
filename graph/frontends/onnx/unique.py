"""ONNX's Unique, as a sort and a mask of where each run of equal values starts."""

import numpy as np

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.onnx import scans
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.masks import CPU_ONLY, true_indices
from tilewright.graph.model import Node
from tilewright.graph.ops.padded import COUNT, Mask, Truncate
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.ops.sort import ArgSort
from tilewright.graph.tensor import Unsupported

MOST_COLUMNS = 256  # elements in each slice along the axis, since each takes a sort


def unique(
    g: Scope, x: Node, *, axis: int | None = None, sorted: int = 1
) -> tuple[Node, Node, Node, Node]:
    x, axis = (g.reshape(x, (x.size,)), 0) if axis is None else (x, axis_of(x, axis))
    if not x.shape[axis]:
        none = g.constant(np.empty(0), "int64")
        return x, none, none, none
    length = g.constant([x.shape[axis]], COUNT.dtype)
    firsts, inverse, counts, found = distinct_slices(g, x, axis, length, bool(sorted))
    return (
        g.apply(Truncate(axis), g.gather(x, firsts, axis), found),
        g.apply(Truncate(0), firsts, found),
        inverse,
        g.apply(Truncate(0), counts, found),
    )


def distinct_slices(
    g: Scope, x: Node, axis: int, length: Node, by_value: bool
) -> tuple[Node, Node, Node, Node]:
    """Groups the first `length` slices along an axis, in the order of their values or positions.

    Returns the first slice of each group, the group of each slice, the size of each group, and the
    number of groups. The lists are padded, the first with valid positions.
    """
    size, others = x.shape[axis], (at for at in range(x.rank) if at != axis)
    rows = g.reshape(g.transpose(x, (axis, *others)), (size, x.size // size))
    rows = g.cast(rows, "uint8") if rows.dtype == "bool" else rows
    order = _sorted_order(g, rows, length)
    is_start = g.apply(Mask(0, False), _differs_from_previous(g, g.gather(rows, order, 0)), length)
    starts, found = true_indices(g, is_start)

    following = np.arange(1, starts.size + 1)
    ends = g.gather(starts, g.constant(following % starts.size, "int64"), 0)
    ends = g.math("where", g.math("less", g.constant(following, "int64"), found), ends, length)
    firsts, counts = g.gather(order, starts, 0), g.math("sub", ends, starts)
    started = scans.CONVERTERS["CumSum"](g, g.cast(is_start, "int64"), g.constant(0, "int64"))
    groups = g.math("max", g.math("sub", started, 1), 0)
    if not by_value:
        by_position = g.apply(ArgSort(0), firsts, found)
        firsts, counts = (g.gather(own, by_position, 0) for own in (firsts, counts))
        groups = g.gather(g.apply(ArgSort(0), by_position, found), groups, 0)
    is_true = g.math("less", g.coordinates(order, 0), length)
    inverse = g.apply(Scatter((0,)), groups, g.reshape(order, (size, 1)), groups, is_true)
    return firsts, inverse, counts, found


def _sorted_order(g: Scope, rows: Node, length: Node) -> Node:
    """The positions of some rows in lexical order: a stable sort by each column, from the last."""
    size, width = rows.shape
    if width > MOST_COLUMNS:
        raise Unsupported(f"over {MOST_COLUMNS} elements in each slice")
    *columns, last = (
        g.reshape(g.sliced(rows, {1: range(i, i + 1)}), (size,)) for i in range(width)
    )
    order = g.apply(ArgSort(0), last, length)
    for column in reversed(columns):
        order = g.gather(order, g.apply(ArgSort(0), g.gather(column, order, 0), length), 0)
    return order


def _differs_from_previous(g: Scope, rows: Node) -> Node:
    """Whether each row is the first, or differs from the one before it. All NaNs count as one."""
    size = rows.shape[0]
    previous = g.gather(rows, g.constant(np.maximum(np.arange(size) - 1, 0), "int64"), 0)
    is_same = g.math("equal", rows, previous)
    if rows.dtype.startswith("float"):
        has_number = g.math("or", *(g.math("equal", own, own) for own in (rows, previous)))
        is_same = g.math("or", is_same, g.math("xor", has_number, True))
    is_same = g.reshape(g.reduce("min", is_same, [1]), (size,))
    return g.math("xor", g.math("and", is_same, g.constant(np.arange(size) > 0)), True)


CONVERTERS = {
    "Unique": Converter(
        unique, limits=f"{CPU_ONLY}. With an axis, up to {MOST_COLUMNS} elements in each slice"
    )
}
