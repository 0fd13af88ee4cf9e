"""ONNX's operators that accumulate along an axis, and keep every partial result."""

import math
from collections.abc import Callable
from functools import partial

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Pad
from tilewright.graph.tensor import replaced, require


def _scan(
    g: Scope,
    x: Node,
    axis: int,
    combine: Callable[[Node, Node], Node],
    neutral: float,
    exclusive: int = 0,
    reverse: int = 0,
) -> Node:
    """A scan in a logarithmic number of passes. Each reaches twice as far back as the last."""
    axis = axis_of(x, axis)
    size, none = x.shape[axis], (0,) * x.rank

    def shifted(y: Node, by: int) -> Node:
        by = -by if reverse else by
        return g.apply(Pad(replaced(none, axis, by), replaced(none, axis, -by), neutral), y)

    if not x.size:
        return x
    if exclusive:
        x = shifted(x, 1) if size > 1 else g.expand(g.constant(neutral, x.dtype), x.shape)
    for doubling in range((size - 1).bit_length()):
        x = combine(x, shifted(x, 1 << doubling))
    return x


def _cumulative(function: str, neutral: int) -> Converter:
    def convert(g: Scope, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
        require(axis.size == 1, "it needs one axis")
        (at,) = g.integers(axis, "axis")
        return _scan(g, x, at, partial(g.math, function), neutral, exclusive, reverse)

    return Converter(convert)


def log_cumulative_sum_exp(g: Scope, x: Node, *, axis: int = 0) -> Node:
    def log_add_exp(a: Node, b: Node) -> Node:
        top, other = g.math("max", a, b), g.math("min", a, b)
        # Equal infinities have no difference.
        gap = g.math("where", g.math("equal", a, b), 0, g.math("sub", other, top))
        return g.math("add", top, g.math("log1p", g.math("exp", gap)))

    return _scan(g, x, axis, log_add_exp, -math.inf)


CONVERTERS = {
    "CumProd": _cumulative("mul", 1),
    "CumSum": _cumulative("add", 0),
    "LogCumSumExp": Converter(log_cumulative_sum_exp),
}
