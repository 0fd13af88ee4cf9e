"""ONNX's operators that keep the elements which a mask picks, however many those are."""

import numpy as np

from tilewright.graph.builder import axis_of, is_known
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.model import Node
from tilewright.graph.ops.nonzero import NonZero
from tilewright.graph.ops.padded import COUNT, Mask, Truncate
from tilewright.graph.tensor import require

CPU_ONLY = "Only for x86-64 and 64-bit Arm CPUs, unless its size is known when compiling"


def true_places(g: Scope, mask: Node) -> tuple[Node, Node]:
    """The coordinates of a mask's true elements as columns, with padding, and their count."""
    if is_known(mask):
        places = np.array(np.nonzero(g.known(mask, "mask")), np.int64)
        return g.constant(places), g.constant([places.shape[1]], COUNT.dtype)
    flags = g.cast(g.reshape(mask, (mask.size,)), "int32")
    return g.apply(NonZero(), mask), g.cast(g.reduce("sum", flags, [0]), COUNT.dtype)


def true_indices(g: Scope, mask: Node) -> tuple[Node, Node]:
    """The indices of the true elements of a list, with zeros as padding, and their count."""
    places, count = true_places(g, mask)
    indices = g.reshape(places, (places.size,))
    return indices if is_known(indices) else g.apply(Mask(0, 0), indices, count), count


def non_zero(g: Scope, x: Node) -> Node:
    mask = g.cast(g.reshape(x, x.shape or (1,)), "bool")  # ONNX Runtime gives a scalar one axis
    return g.apply(Truncate(1), *true_places(g, mask))


def compress(g: Scope, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    require(
        (condition.rank, condition.dtype) == (1, "bool"), "its condition is no list of booleans"
    )
    x, axis = (g.reshape(x, (x.size,)), 0) if axis is None else (x, axis_of(x, axis))
    kept = g.sliced(condition, {0: range(min(condition.size, x.shape[axis]))})
    indices, count = true_indices(g, kept)
    return g.apply(Truncate(axis), g.gather(x, indices, axis), count)


CONVERTERS = {
    "Compress": Converter(compress, limits=CPU_ONLY),
    "NonZero": Converter(non_zero, limits=CPU_ONLY),
}
