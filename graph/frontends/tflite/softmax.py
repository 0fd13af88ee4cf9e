"""Quantised softmax and log-softmax, with every rounding of LiteRT's fixed-point kernels.

A fraction is an int32 with 31 bits behind the point, unless a comment gives it whole bits.
"""

import math

import numpy as np

from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.fixed_math import (
    ONE,
    bit_length,
    half_inverse,
    logarithm,
    shifted_down,
)
from tilewright.graph.frontends.tflite.quantisation import (
    HIGHEST,
    Quantisation,
    QuantisedTensor,
    rescaled,
)
from tilewright.graph.model import Node
from tilewright.graph.ops.fixed_point import (
    FRACTION_BITS,
    as_fraction,
    high_product,
    rounding_shift,
)
from tilewright.graph.tensor import Array, require

GAP_BITS, SUM_BITS = 5, 12  # whole bits of the distance from a row's largest, and of a row's sum
GAP_POINT, SUM_POINT = FRACTION_BITS - GAP_BITS, FRACTION_BITS - SUM_BITS
LOG_POINT = 4  # bits behind the point in the result of LOG_SOFTMAX


def softmax(g: OnnxOpBuilder, x: Node, *, beta: float) -> Node:
    return g.onnx("Softmax", x if beta == 1 else g.math("mul", x, beta))


def integer_softmax(
    g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor, *, beta: float
) -> Node:
    """Quantised SOFTMAX.

    The result is always in 256ths. The unsigned kernel does not check that the file agrees.
    """
    usual = grid.zero == 0 and math.isclose(grid.scale, 1 / 256, rel_tol=1.1e-3)
    require(usual or not grid.signed, "its result must have the scale 1/256 and zero point -128")
    powers = g.gather(g.constant(_powers(beta * float(x.grid.scale)), "int32"), _gaps(g, x), 0)
    total, whole = _normalised_sum(g, powers)
    shift = g.math("add", whole, FRACTION_BITS - 8)
    y = g.math("rescale", powers, half_inverse(g, total), shift)
    y = g.math("where", g.math("less", FRACTION_BITS, shift), 0, y)
    return g.math("sub", y, grid.zero) if grid.zero else y


def integer_log_softmax(g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor) -> Node:
    fixed = (grid.scale, grid.zero) == (2**-LOG_POINT, HIGHEST)
    require(fixed, "its result must have the scale 1/16 and the highest code as its zero point")
    gaps, scale = _gaps(g, x), float(x.grid.scale)
    powers = g.gather(g.constant(_powers(scale), "int32"), gaps, 0)
    log_sum = logarithm(g, *_normalised_sum(g, powers))
    exponents, counted = _exponents(scale)
    exponent = g.gather(g.constant(exponents, "int32"), gaps, 0)
    y = shifted_down(g, g.math("sub", exponent, log_sum), GAP_POINT - LOG_POINT)
    # A gap that was not counted, or for which that difference overflows, gives the lowest value.
    multiplier, shift = _gap_factor(scale)
    lowest = rescaled(g, g.math("add", log_sum, -ONE), (ONE >> shift) / multiplier)
    limit = g.math("min", g.math("neg", lowest), int(counted.sum()))
    return g.math("where", g.math("less", gaps, limit), y, -HIGHEST)


def _gaps(g: OnnxOpBuilder, x: QuantisedTensor) -> Node:
    """How far each quantised value lies below the largest of its row."""
    codes = g.cast(x.codes, "int32")
    return g.math("sub", g.reduce("max", codes, [-1]), codes)


def _normalised_sum(g: OnnxOpBuilder, powers: Node) -> tuple[Node, Node]:
    """Each row's sum, as a fraction f from a half to one and a count n: it is f * 2**(n + 1)."""
    shares, classes = g.math("rescale", powers, ONE >> SUM_BITS, 0), powers.shape[-1]
    # The sum of a long row may not fit in int32, where LiteRT's kernel overflows.
    dtype = "int32" if classes < 1 << SUM_BITS else "int64"
    top = np.iinfo(dtype).bits - 1
    total = g.reduce("sum", g.cast(shares, dtype), [-1])
    length = bit_length(g, total, SUM_POINT + 1, SUM_POINT + classes.bit_length())
    fraction = g.math("shift_left", total, g.math("sub", top, length))
    if top > FRACTION_BITS:
        fraction = g.math("shift_right", fraction, top - FRACTION_BITS)
    return g.cast(fraction, "int32"), g.cast(g.math("sub", length, SUM_POINT + 1), "int32")


def _gap_factor(scale: float) -> tuple[int, int]:
    """The multiplier and the shift that turn a gap into an exponent with five whole bits."""
    multiplier, shift = as_fraction(min(scale * 2**GAP_POINT, ONE - 1))
    require(shift >= 0 and multiplier > 0, "its input's scale is too small")
    return multiplier, shift


def _exponents(scale: float) -> tuple[Array, Array]:
    """-scale * gap for each gap between quantised values, and whether it is counted.

    A gap is counted if its exponent fits in five whole bits.
    """
    multiplier, shift = _gap_factor(scale)
    gaps = np.arange(HIGHEST + 1)
    counted = gaps << shift <= ((1 << GAP_BITS) - 1) << GAP_POINT
    return _times(-gaps * counted << shift, multiplier), counted


def _powers(scale: float) -> Array:
    """exp(-scale * gap), for each gap between two quantised values."""
    exponent, counted = _exponents(scale)
    # A series gives the last quarter, and each higher bit is a factor.
    quarter = 1 << (GAP_POINT - 2)
    last = exponent % quarter - quarter
    y = _near_an_eighth((last << GAP_BITS) + ONE // 8)
    for bit in range(-2, GAP_BITS):
        factor = round(math.exp(-(2**bit)) * ONE)
        y = np.where((last - exponent) >> (GAP_POINT + bit) & 1, _times(y, factor), y)
    return np.asarray(np.where(exponent == 0, ONE - 1, y) * counted)


def _near_an_eighth(x: Array) -> Array:
    """exp(x - 1/8), to the fourth power of x."""
    square, middle = _times(x, x), round(math.exp(-1 / 8) * ONE)
    higher = _times(rounding_shift(_times(square, square), 2) + _times(square, x), round(ONE / 3))
    return np.asarray(middle + _times(x + rounding_shift(higher + square, 1), middle))


def _times(a: Array, b: Array | int) -> Array:
    return high_product(a, b, FRACTION_BITS)
