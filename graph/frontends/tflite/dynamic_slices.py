"""TFLite's operators that read or write a part of a tensor at a place that is known at run time."""

import numpy as np

from tilewright.graph.builder import is_known
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.model import Node, unreshaped
from tilewright.graph.ops.basic import Concat
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.tensor import Shape, require


def elements(g: OnnxOpBuilder, x: Node) -> list[Node]:
    """The numbers of a list, each of shape [1]. Those that were constants in it are known."""
    require(x.rank == 1 and x.dtype.startswith("int"), "its bounds are no list of integers")
    whole = unreshaped(x)
    if isinstance(whole.op, Concat) and whole.rank == 1:
        return [own for part in whole.inputs for own in elements(g, part)]
    return [g.sliced(x, {0: range(at, at + 1)}) for at in range(x.size)]


def window_at(g: OnnxOpBuilder, x: Node, begin: Node, sizes: Shape) -> Node:
    """SLICE of a known size. A run fails if it reaches outside the tensor."""
    for axis, start, size in zip(range(x.rank), elements(g, begin), sizes, strict=True):
        if size == -1:
            size = x.shape[axis] - g.integers(start, "a start, up to the end of its axis,")[0]
        if not (is_known(start) and size == x.shape[axis] and g.integers(start, "start") == (0,)):
            first = g.invalid_if_negative(start, x.shape[axis])
            x = g.gather(x, g.math("add", first, _range(g, size, start)), axis)
    return x


def update_slice(g: OnnxOpBuilder, x: Node, update: Node, begin: Node) -> Node:
    """DYNAMIC_UPDATE_SLICE, which moves a start as far as it must for the update to fit."""
    starts, room = elements(g, begin), np.subtract(x.shape, update.shape).tolist()
    fits = len(starts) == x.rank == update.rank and min(room, default=0) >= 0
    require(fits, f"its update {list(update.shape)} does not fit in {list(x.shape)}")
    axes = tuple(axis for axis in range(x.rank) if room[axis])
    if not axes:
        return update
    first = [g.clamped(starts[axis], 0, room[axis]) for axis in axes]
    offsets = np.indices([update.shape[axis] for axis in axes]).reshape(len(axes), -1).T
    indices = g.math("add", g.concat(first, 0), g.constant(offsets, begin.dtype))
    later = (axis for axis in range(axes[0], x.rank) if axis not in axes)
    listed, op = g.transpose(update, (*range(axes[0]), *axes, *later)), Scatter(axes)
    return g.apply(op, x, indices, g.reshape(listed, op.updates_shape(x.shape, len(offsets))))


def update_row(g: OnnxOpBuilder, x: Node, row: Node, index: Node) -> Node:
    """x with another row at an index on its first axis. A run fails if it has no such row."""
    place = g.reshape(g.invalid_if_negative(index, x.shape[0]), (1, 1))
    return g.apply(Scatter((0,)), x, place, row)


def _range(g: OnnxOpBuilder, size: int, like: Node) -> Node:
    require(size >= 0, "one of its sizes is negative")
    g.check_constant((size,), like.dtype)
    return g.constant(np.arange(size), like.dtype)
