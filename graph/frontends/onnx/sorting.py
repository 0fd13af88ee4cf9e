"""ONNX's operators that sort."""

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.indexing import gather_elements
from tilewright.graph.model import Node
from tilewright.graph.ops.sort import ArgSort
from tilewright.graph.tensor import require


def top_k(
    g: Scope,
    x: Node,
    count: Node | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,  # they always are
) -> list[Node]:
    require(not count or count.size == 1, "it needs one count")
    require(x.dtype != "bool", "a boolean tensor is not valid as its input")
    axis, k = axis_of(x, axis), g.integers(count, "count")[0] if count else k
    positions = g.apply(ArgSort(axis, bool(largest), k), x)
    return [values_at(g, x, positions, axis), positions]


def values_at(g: Scope, x: Node, positions: Node, axis: int) -> Node:
    """The elements of each row along an axis, at that row's own positions."""
    if x.size == x.shape[axis]:
        return g.gather(x, g.reshape(positions, (positions.size,)), axis)
    return gather_elements(g, x, positions, axis=axis)


CONVERTERS = {"TopK": Converter(top_k, size_operands=(1,))}
