"""ONNX's operators that combine the values along some axes."""

import functools
from collections.abc import Callable

import numpy as np

from tilewright.graph.builder import Builder, axis_of
from tilewright.graph.frontends.onnx.arithmetic import is_nan
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import lowest
from tilewright.graph.tensor import FLOATS, Shape, replaced, require

Reducer = Callable[[Builder, Node, Shape], Node]  # the axes stay, with size one


def _plain(function: str, first: str | None = None, last: str | None = None) -> Reducer:
    """A reducer, with the optional elementwise functions `first` before and `last` after it."""

    def reducer(g: Builder, x: Node, axes: Shape) -> Node:
        require(x.dtype != "bool" or function in ("min", "max"), "it needs numbers, not booleans")
        if last:
            only_floats(x)
        if first:
            x = g.math("mul", x, x) if first == "square" else g.math(first, x)
        y = g.reduce(function, x, axes)
        return g.math(last, y) if last else y

    return reducer


def log_sum_exp(g: Builder, x: Node, axes: Shape) -> Node:
    only_floats(x)
    # Taking the largest out avoids overflow, unless that is infinite itself.
    limit = float(np.finfo(x.dtype).max)
    top = g.clamped(g.reduce("max", x, axes), -limit, limit)
    total = g.reduce("sum", g.math("exp", g.math("sub", x, top)), axes)
    return g.math("add", g.math("log", total), top)


def _reduction(reducer: Reducer, limits: str = "") -> Converter:
    def convert(
        g: Scope,
        x: Node,
        axes_input: Node | None = None,
        *,
        axes: Shape = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Node:
        axes = g.integers(axes_input, "axes") if axes_input else axes
        axes = tuple(axis_of(x, a) for a in axes or range(0 if noop_with_empty_axes else x.rank))
        kept = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
        y = reducer(g, x, axes)
        return y if keepdims else g.reshape(y, kept)

    return Converter(convert, limits=limits)


def _global_pool(function: str) -> Converter:
    def convert(g: Scope, x: Node) -> Node:
        only_floats(x)
        require(x.rank > 2, f"it needs an image, not {list(x.shape)}")
        return g.reduce(function, x, range(2, x.rank))

    return Converter(convert)


def _extremes(g: Scope, function: str, x: Node, axis: int) -> Node:
    """Marks the max or the min. As in NumPy, a NaN beats any number."""
    found = g.math("equal", x, g.reduce(function, x, [axis]))
    return g.math("or", found, is_nan(g, x)) if x.dtype in FLOATS else found


def position_of(
    function: str,
    g: Scope,
    x: Node,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Node:
    axis = axis_of(x, axis)
    found = _extremes(g, function, x, axis)
    choice, absent = ("max", lowest("int32")) if select_last_index else ("min", x.shape[axis])
    places = g.math("where", found, g.coordinates(x, axis, "int32"), absent)
    y = g.cast(g.reduce(choice, places, [axis]), "int64")
    return y if keepdims else g.reshape(y, replaced(x.shape, axis))


CONVERTERS = {
    "ArgMax": Converter(functools.partial(position_of, "max")),
    "ArgMin": Converter(functools.partial(position_of, "min")),
    "GlobalAveragePool": _global_pool("mean"),
    "GlobalMaxPool": _global_pool("max"),
    "ReduceL1": _reduction(_plain("sum", "abs")),
    "ReduceL2": _reduction(_plain("sum", "square", "sqrt"), "Floats"),
    "ReduceLogSum": _reduction(_plain("sum", last="log"), "Floats"),
    "ReduceLogSumExp": _reduction(log_sum_exp, "Floats"),
    "ReduceMax": _reduction(_plain("max")),
    "ReduceMean": _reduction(_plain("mean")),
    "ReduceMin": _reduction(_plain("min")),
    "ReduceProd": _reduction(_plain("prod")),
    "ReduceSum": _reduction(_plain("sum")),
    "ReduceSumSquare": _reduction(_plain("sum", "square")),
}
