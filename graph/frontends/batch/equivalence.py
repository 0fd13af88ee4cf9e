"""Tells whether two graphs compute the same, by comparing them node by node."""

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.common.diagnostics import varying_nodes
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Input, Reduce, Reshape
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.tensor import Shape


def equivalent(first: Graph, second: Graph) -> bool:
    """Whether they differ at most in axes of size one, and in how they compute their constants."""
    pairs = [(y, second.outputs[name]) for name, y in first.outputs.items()]
    if any(_squeezed(a.shape) != _squeezed(b.shape) for a, b in pairs):
        return False
    varying = varying_nodes(first) | varying_nodes(second)
    seen: set[tuple[Node, ...]] = set()
    while pairs:
        a, b = pair = tuple(map(_before_reshapes, pairs.pop()))
        if pair in seen:
            continue
        seen.add(pair)
        if a in varying and b in varying:
            if _signature(a) != _signature(b):
                return False
            pairs += zip(a.inputs, b.inputs, strict=True)
        elif a in varying or b in varying or not _equal_constants(a, b):
            return False
    return True


def _before_reshapes(x: Node) -> Node:
    """Reshapes keep the order of the elements, and a reader's signature has their shapes."""
    while isinstance(x.op, Reshape):
        x = x.inputs[0]
    return x


def _signature(node: Node) -> tuple[object, ...]:
    """All that decides how a node's elements follow from those of its operands."""
    shapes = [x.shape for x in node.inputs]
    match node.op:
        case Input():
            return node.op, node.name
        case Elementwise():
            return node.op, [_squeezed(shape, node.shape) for shape in shapes]
        case Reduce(function):
            return function, _squeezed(shapes[0]), _squeezed(node.shape, shapes[0])
    return node.op, shapes


def _squeezed(shape: Shape, like: Shape | None = None) -> Shape:
    """The shape without the axes that have size one in `like`, or else in itself."""
    return tuple(size for size, other in zip(shape, like or shape, strict=True) if other != 1)


def _equal_constants(a: Node, b: Node) -> bool:
    left, right = (Builder(x.name).known(x, "constant").ravel() for x in (a, b))
    # Bytes compare faster than floats do, and a NaN then equals itself.
    return a.dtype == b.dtype and np.array_equal(left.view(np.uint8), right.view(np.uint8))
