"""A softmax on codes, with every rounding that LiteRT's fixed-point kernel has.

A fraction is an int32 with 31 bits behind the point, unless a comment gives it whole bits.
"""

import math

import numpy as np

from tilewright.graph.fixed_point import FRACTION_BITS, as_fraction, high_product, rounding_shift
from tilewright.graph.model import Node
from tilewright.graph.spelling import Speller
from tilewright.graph.tensor import Array, require
from tilewright.graph.tflite_import.codes import HIGHEST, Coded, Grid

ONE = 1 << FRACTION_BITS
GAP_BITS, SUM_BITS = 5, 12  # whole bits of the distance from a row's largest, and of a row's sum
NEWTON_STEPS = 3


def softmax(g: Speller, x: Node, *, beta: float) -> Node:
    return g.onnx("Softmax", x if beta == 1 else g.math("mul", x, beta))


def integer_softmax(g: Speller, grid: Grid, x: Coded, *, beta: float) -> Node:
    """It goes by way of floats where that kernel could overflow, or does not apply."""
    if x.codes.shape[-1] >= 1 << SUM_BITS or not math.isclose(grid.scale, 1 / 256, rel_tol=1e-3):
        return Coded(grid.encoded(g, softmax(g, x.decoded(g), beta=beta)), grid).steps(g)
    codes = g.cast(x.codes, "int32")
    gaps = g.math("sub", g.reduce("max", codes, [-1]), codes)
    powers = g.gather(g.constant(_powers(beta * float(x.grid.scale)), "int32"), gaps, 0)
    shares = g.math("rescale", powers, ONE >> SUM_BITS, 0)
    total = g.reduce("sum", shares, [-1])
    # The sum is at least one. Without its whole bits, it lies between a half and one.
    whole = g.number(0, "int32")
    for bit in range(FRACTION_BITS - SUM_BITS + 1, FRACTION_BITS):
        whole = g.math("add", whole, g.cast(g.math("less_equal", 1 << bit, total), "int32"))
    inverse = _half_inverse(g, g.math("shift_left", total, g.math("sub", SUM_BITS - 1, whole)))
    shift = g.math("add", whole, FRACTION_BITS - 8)
    y = g.math("rescale", powers, inverse, shift)
    return g.math("where", g.math("less", FRACTION_BITS, shift), 0, y)


def _half_inverse(g: Speller, x: Node) -> Node:
    """By Newton's method, with two whole bits."""

    def times(a: Node, b: Node | int) -> Node:
        return g.math("rescale", a, b, 0)

    y = g.math("add", times(x, round(-32 / 17 * ONE / 4)), round(48 / 17 * ONE / 4))
    for _ in range(NEWTON_STEPS):
        y = g.math("add", y, g.math("mul", times(y, g.math("sub", ONE // 4, times(x, y))), 4))
    return g.math("where", g.math("less", y, ONE // 2), g.math("add", y, y), ONE - 1)


def _powers(scale: float) -> Array:
    """exp(-scale * gap), for each gap between two codes."""
    point = FRACTION_BITS - GAP_BITS
    multiplier, shift = as_fraction(min(scale * 2**point, ONE - 1))
    require(shift >= 0 and multiplier > 0, "its input's scale is too small")
    gaps = np.arange(HIGHEST + 1)
    counted = gaps << shift <= ((1 << GAP_BITS) - 1) << point
    exponent = _times(-gaps * counted << shift, multiplier)
    # A series gives the last quarter, and each higher bit is a factor.
    quarter = 1 << (point - 2)
    last = exponent % quarter - quarter
    y = _near_an_eighth((last << GAP_BITS) + ONE // 8)
    for bit in range(-2, GAP_BITS):
        factor = round(math.exp(-(2**bit)) * ONE)
        y = np.where((last - exponent) >> (point + bit) & 1, _times(y, factor), y)
    return np.asarray(np.where(exponent == 0, ONE - 1, y) * counted)


def _near_an_eighth(x: Array) -> Array:
    """exp(x - 1/8), to the fourth power of x."""
    square, middle = _times(x, x), round(math.exp(-1 / 8) * ONE)
    higher = _times(rounding_shift(_times(square, square), 2) + _times(square, x), round(ONE / 3))
    return np.asarray(middle + _times(x + rounding_shift(higher + square, 1), middle))


def _times(a: Array, b: Array | int) -> Array:
    return high_product(a, b, FRACTION_BITS)
