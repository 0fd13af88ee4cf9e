"""Tells what an axis of an input holds, by following it to the layers that fix their axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Gather, Reduce, Reshape, Transpose
from tilewright.graph.ops.control import Begin, Control
from tilewright.graph.ops.layers import Convolution, Dense, Pool

# An extent is any axis within one sample: steps, pixels or channels.
Role = Literal["batch", "extent"]


@dataclass(frozen=True)
class _Position:
    """Where an input's axis lies in a value: within `axis`, at a stride of `run`."""

    axis: int
    run: int
    size: int


def axis_role(graph: Graph, name: str, axis: int) -> Role | None:
    """The role of an input's axis, or None if it reaches no layer that shows it.

    One layer that works along it makes it an extent: the frames of a video are a batch to its
    convolutions, and steps to the recurrent layer after them.
    """
    start = graph.inputs[name]
    positions = {start: {_Position(axis, 1, start.shape[axis])}}
    role: Role | None = None
    for node in graph.nodes:
        for operand, x in enumerate(node.inputs):
            for before in positions.get(x, ()):
                for after in _in_result(node, operand, before):
                    found = _role_at(node, after.axis) if operand == 0 or node.layout else None
                    if found == "extent":
                        return found
                    role = role or found
                    positions.setdefault(node, set()).add(after)
    return role


def _role_at(node: Node, axis: int) -> Role | None:
    """The role that a layer gives to an axis of its result."""
    if isinstance(node.op, Pool) and axis == node.rank - 1:
        return None  # it treats channels as it does samples
    if isinstance(node.op, Convolution | Pool):
        return "extent" if axis else "batch"
    if axis < len(node.layout):
        return "batch" if node.layout[axis] == "N" else "extent"
    return None


def _in_result(node: Node, operand: int, before: _Position) -> Iterator[_Position]:
    """The position in a node's result, unless the axis ends at the node."""
    x, axis = node.inputs[operand], before.axis
    match node.op:
        case Reshape():
            yield from _after_reshape(node, before)
        case Transpose(order):
            yield replace(before, axis=order.index(axis))
        case Gather(along) if operand == 1:
            yield replace(before, axis=along)
        case Gather(along) if along == axis and node.shape[axis] == 1:
            return
        case Control() if operand or isinstance(node.op, Begin):
            return
        case Reduce(axes=axes) if axis in axes:
            return
        case Dense() if axis == node.rank - 1 - operand:
            return
        case Convolution() | Pool():
            if operand == 0:
                yield before
        case _ if x.shape[axis] == node.shape[axis]:
            yield before
        case _ if x.shape[axis] == before.size > 1:  # it is padded, cut or joined to more
            yield _Position(axis, 1, node.shape[axis])


def _after_reshape(node: Node, before: _Position) -> list[_Position]:
    """The position that has the same stride. An axis of size one may fit several."""
    stride = before.run * math.prod(node.inputs[0].shape[before.axis + 1 :])
    fitting = []
    for axis, size in enumerate(node.shape):
        run, rest = divmod(stride, math.prod(node.shape[axis + 1 :]))
        if run and not rest and size % (run * before.size) == 0:
            fitting.append(_Position(axis, run, before.size))
    return sorted(fitting, key=lambda position: node.shape[position.axis] != before.size)[:1]
