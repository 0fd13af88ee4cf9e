"""TFLite's operators that combine the values along some axes."""

from tilewright.graph.builder import axis_of
from tilewright.graph.fixed_point import FRACTION_BITS, as_fraction
from tilewright.graph.model import Node
from tilewright.graph.spelling import Speller
from tilewright.graph.tflite_import.arithmetic import spelt
from tilewright.graph.tflite_import.codes import Coded, Grid, by_fraction
from tilewright.graph.tflite_import.operator import Operator
from tilewright.graph.tflite_import.softmax import integer_softmax, softmax

LEAST_NORM = 1e-6


def _reduced(function: str, g: Speller, x: Node, axes: Node, keep_dims: bool) -> Node:
    gone = {axis_of(x, axis) for axis in g.integers(axes, "axes")}
    y = g.reduce(function, x, gone)
    return (
        y if keep_dims else g.reshape(y, tuple(n for a, n in enumerate(y.shape) if a not in gone))
    )


def _reduction(function: str) -> Operator:
    def real(g: Speller, x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
        return _reduced(function, g, x, axes, keep_dims)

    def integer(g: Speller, grid: Grid, x: Coded, axes: Node, *, keep_dims: bool = False) -> Node:
        total = _reduced("sum", g, x.steps(g), axes, keep_dims)
        multiplier, exponent = as_fraction(float(x.grid.scale) / float(grid.scale))
        if function == "mean":  # the division goes into the multiplier, with what bits there are
            count = x.codes.size // total.size
            bits = min(count.bit_length() - 1, FRACTION_BITS + exponent)
            multiplier, exponent = (multiplier << bits) // count, exponent - bits
        return by_fraction(g, total, multiplier, exponent)

    return Operator(
        real, integer if function in ("sum", "mean") else None, function in ("min", "max")
    )


def _position(name: str) -> Operator:
    def real(g: Speller, x: Node, axis: Node) -> Node:
        (along,) = g.integers(axis, "axis")
        return g.onnx(name, x, axis=along, keepdims=0)

    return Operator(real, casts=True)


def l2_normalisation(g: Speller, x: Node) -> Node:
    norm = g.math("sqrt", g.reduce("sum", g.math("mul", x, x), [-1]))
    return g.math("div", x, g.math("max", norm, LEAST_NORM))


def local_response(
    g: Speller, x: Node, *, radius: int, bias: float, alpha: float, beta: float
) -> Node:
    size = 2 * radius + 1
    return g.as_image("LRN", x, size=size, alpha=alpha * size, beta=beta, bias=bias)


def cumulative_sum(g: Speller, x: Node, axis: Node, *, exclusive: bool, reverse: bool) -> Node:
    return g.onnx("CumSum", x, axis, exclusive=exclusive, reverse=reverse)


OPERATORS = {
    "ARG_MAX": _position("ArgMax"),
    "ARG_MIN": _position("ArgMin"),
    "CUMSUM": Operator(cumulative_sum),
    "L2_NORMALIZATION": Operator(l2_normalisation),
    "LOCAL_RESPONSE_NORMALIZATION": Operator(local_response),
    "LOG_SOFTMAX": Operator(spelt("LogSoftmax")),
    "MEAN": _reduction("mean"),
    "REDUCE_ALL": _reduction("min"),
    "REDUCE_ANY": _reduction("max"),
    "REDUCE_MAX": _reduction("max"),
    "REDUCE_MIN": _reduction("min"),
    "REDUCE_PROD": _reduction("prod"),
    "SOFTMAX": Operator(softmax, integer_softmax),
    "SUM": _reduction("sum"),
}
