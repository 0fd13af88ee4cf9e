"""ONNX's operators that combine the values along some axes."""

import functools
from collections.abc import Callable

import numpy as np

from tilewright.graph.builder import Builder, axis_of
from tilewright.graph.frontends.onnx.arithmetic import is_nan
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.onnx.indexing import gather_elements
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import highest, lowest
from tilewright.graph.tensor import Shape, Unsupported, replaced, require

Reducer = Callable[[Builder, Node, Shape], Node]  # the axes stay, with size one
MOST_TAKEN = 512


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
    limit = float(np.finfo(np.float32).max)
    top = g.math("min", g.math("max", g.reduce("max", x, axes), -limit), limit)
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
    return g.math("or", found, is_nan(g, x)) if x.dtype == "float32" else found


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
    """ONNX's TopK, as k passes that each take the best remaining value."""
    require(not count or count.size == 1, "it needs one count")
    axis, k = axis_of(x, axis), g.integers(count, "count")[0] if count else k
    require(0 <= k <= x.shape[axis], f"it cannot take {k} from {list(x.shape)}")
    if not 0 < k <= MOST_TAKEN:
        raise Unsupported(f"k={k}")
    best = "max" if largest else "min"
    # What is taken leaves a value that beats nothing, and a place beyond the others.
    worst = lowest(x.dtype) if largest else highest(x.dtype)
    size, left, places, taken = x.shape[axis], x, g.coordinates(x, axis, "int32"), []
    if x.dtype == "float32" and not largest:  # NaN ranks above infinity, so it goes last
        number = g.math("equal", x, x)
        left = g.math("where", number, x, worst)
        places = g.math("where", number, places, g.math("add", places, size))
    for _ in range(k):
        found = g.math("where", _extremes(g, best, left, axis), places, 2 * size)
        taken.append(g.reduce("min", found, [axis]))
        gone = g.math("equal", places, taken[-1])
        left = g.math("where", gone, worst, left)
        places = g.math("where", gone, 2 * size, places)
    places = g.concat(taken, axis)
    places = g.math("where", g.math("less", places, size), places, g.math("sub", places, size))
    indices = g.cast(places, "int64")
    return [gather_elements(g, x, indices, axis=axis), indices]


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
    "TopK": Converter(top_k, limits=f"Up to {MOST_TAKEN} values, with a pass for each"),
}
