"""TFLite's operators that combine the values along some axes."""

import math
from collections.abc import Callable

import numpy as np

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.onnx.sorting import top_k
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.arithmetic import via_onnx
from tilewright.graph.frontends.tflite.fixed_math import by_inverse_root
from tilewright.graph.frontends.tflite.operator import SHORT_INTEGERS, Operator, copied
from tilewright.graph.frontends.tflite.quantisation import (
    HIGHEST,
    Quantisation,
    QuantisedTensor,
    by_fraction,
)
from tilewright.graph.frontends.tflite.softmax import integer_log_softmax, integer_softmax, softmax
from tilewright.graph.integer_layers import SIGN
from tilewright.graph.model import Node
from tilewright.graph.ops.fixed_point import FRACTION_BITS, as_fraction
from tilewright.graph.tensor import Shape, Unsupported, require

LEAST_NORM = 1e-6
NORM_BITS = 7  # of the fractions that a quantised L2_NORMALIZATION gives
MOST_FACTORS = 256  # of a quantised product, which is unrolled


def _axes(g: OnnxOpBuilder, x: Node, axes: Node) -> list[int]:
    """The axes to reduce, in order and each once."""
    return sorted({axis_of(x, axis) for axis in g.integers(axes, "axes")})


def _result_shape(x: Node, gone: list[int], keep_dims: bool) -> Shape:
    sizes = [(axis, 1 if axis in gone else size) for axis, size in enumerate(x.shape)]
    return tuple(size for axis, size in sizes if keep_dims or axis not in gone)


def _reduction(function: str) -> Callable[..., Node]:
    def real(g: OnnxOpBuilder, x: Node, axes: Node, *, keep_dims: bool) -> Node:
        gone = _axes(g, x, axes)
        return g.reshape(g.reduce(function, x, gone), _result_shape(x, gone, keep_dims))

    return real


def _sum_or_mean(function: str) -> Operator:
    def integer(
        g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor, axes: Node, *, keep_dims: bool
    ) -> Node:
        total = _reduction("sum")(g, x.steps(g), axes, keep_dims=keep_dims)
        multiplier, exponent = as_fraction(float(x.grid.scale) / float(grid.scale))
        if function == "mean":  # the division goes into the multiplier, with what bits there are
            count = x.codes.size // total.size
            bits = min(count.bit_length() - 1, FRACTION_BITS + exponent)
            multiplier, exponent = (multiplier << bits) // count, exponent - bits
        return by_fraction(g, total, multiplier, exponent)

    return Operator(_reduction(function), integer, needs_scale=SHORT_INTEGERS)


def _integer_product(
    g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor, axes: Node, *, keep_dims: bool
) -> Node:
    """Quantised REDUCE_PROD.

    LiteRT rescales after each factor to avoid overflow, with a multiplier of 16 bits.
    """
    gone = _axes(g, x.codes, axes)
    count = math.prod(x.codes.shape[axis] for axis in gone)
    if count > MOST_FACTORS:
        raise Unsupported(f"more than {MOST_FACTORS} quantised factors")
    multiplier, exponent = as_fraction(float(x.grid.scale) / float(grid.scale) ** (1 / count))
    short, shift = min((multiplier + (1 << 15)) >> 16, (1 << 15) - 1), 15 - exponent
    require(shift > 0, "its scales are too far apart")

    def rescaled(y: Node) -> Node:
        return g.math(
            "shift_right", g.math("add", g.math("mul", y, short), 1 << (shift - 1)), shift
        )

    order = (*gone, *(axis for axis in range(x.codes.rank) if axis not in gone))
    rows = g.reshape(g.transpose(x.codes, order), (count, x.codes.size // count))
    product, *factors = (
        g.cast(QuantisedTensor(g.sliced(rows, {0: range(at, at + 1)}), x.grid).steps(g), "int64")
        for at in range(count)
    )
    for factor in factors:
        product = rescaled(g.math("mul", product, factor))
    steps = g.onnx("Clip", rescaled(product), min=-HIGHEST, max=HIGHEST)
    return g.reshape(g.cast(steps, "int32"), _result_shape(x.codes, gone, keep_dims))


def _position(function: str) -> Operator:
    """ARG_MAX or ARG_MIN, for the function "max" or "min"."""

    def first(which: str, g: OnnxOpBuilder, x: Node, axis: Node) -> Node:
        (along,) = g.integers(axis, "axis")
        return g.onnx(f"Arg{which.title()}", x, axis=along, keepdims=0)

    def real(g: OnnxOpBuilder, x: Node, axis: Node) -> Node:
        """The position of the extreme value, ignoring NaNs.

        LiteRT passes over a NaN, where ONNX points at it. A row of only NaNs gives 0.
        """
        if x.dtype != "float32":
            return first(function, g, x, axis)
        worst = -math.inf if function == "max" else math.inf
        numbers = g.math("where", g.math("equal", x, x), x, worst)
        best = g.reduce(function, numbers, g.integers(axis, "axis"))
        return first("max", g, g.cast(g.math("equal", x, best), "int32"), axis)

    def from_quantised(g: OnnxOpBuilder, x: QuantisedTensor, axis: Node) -> Node:
        """The position of the extreme quantised value. As in LiteRT, scales are ignored."""
        unit = Quantisation(
            np.ones((), np.float32), np.asarray(x.grid.zero, np.uint8), x.grid.signed
        )
        return first(function, g, QuantisedTensor(x.codes, unit).decoded(g), axis)

    return Operator(real, from_quantised=from_quantised, cast=OnnxOpBuilder.cast)


def l2_normalisation(g: OnnxOpBuilder, x: Node) -> Node:
    norm = g.math("sqrt", g.reduce("sum", g.math("mul", x, x), [-1]))
    return g.math("div", x, g.math("max", norm, LEAST_NORM))


def _integer_l2_normalisation(g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor) -> Node:
    fixed = (grid.scale, grid.zero) == (2**-NORM_BITS, SIGN)
    require(fixed, "its result must have the scale 1/128 and the middle code as its zero point")
    steps = x.steps(g)
    squares = g.reduce("sum", g.math("mul", steps, steps), [-1])
    if grid.signed:
        return by_inverse_root(g, steps, squares, NORM_BITS)
    # The unsigned kernel shifts up first and down again later, which rounds differently.
    return by_inverse_root(g, g.math("mul", steps, 1 << NORM_BITS), squares, 0)


def local_response(
    g: OnnxOpBuilder, x: Node, *, radius: int, bias: float, alpha: float, beta: float
) -> Node:
    if beta == 0:
        return x  # any sum to the power of zero is one, also a sum of zero
    size = 2 * radius + 1
    return g.as_image("LRN", x, size=size, alpha=alpha * size, beta=beta, bias=bias)


def cumulative_sum(
    g: OnnxOpBuilder, x: Node, axis: Node, *, exclusive: bool, reverse: bool
) -> Node:
    return g.onnx("CumSum", x, axis, exclusive=exclusive, reverse=reverse)


def largest(g: OnnxOpBuilder, x: Node, count: Node) -> list[Node]:
    values, positions = top_k(g, x, count)
    return [values, g.cast(positions, "int32")]


OPERATORS = {
    "ARG_MAX": _position("max"),
    "ARG_MIN": _position("min"),
    "CUMSUM": Operator(cumulative_sum),
    "L2_NORMALIZATION": Operator(l2_normalisation, _integer_l2_normalisation),
    "LOCAL_RESPONSE_NORMALIZATION": Operator(local_response),
    "LOG_SOFTMAX": Operator(via_onnx("LogSoftmax"), integer_log_softmax),
    "MEAN": _sum_or_mean("mean"),
    "REDUCE_ALL": Operator(_reduction("min")),
    "REDUCE_ANY": Operator(_reduction("max")),
    "REDUCE_MAX": Operator(_reduction("max"), moves=copied),
    "REDUCE_MIN": Operator(_reduction("min"), moves=copied),
    "REDUCE_PROD": Operator(_reduction("prod"), _integer_product),
    "SOFTMAX": Operator(softmax, integer_softmax),
    "SUM": _sum_or_mean("sum"),
    "TOPK_V2": Operator(largest, ignores_scales=True, limits="A constant k, and int32 indices"),
}
