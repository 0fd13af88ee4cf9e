"""Inverses, roots and logarithms in fixed point, which round as LiteRT's kernels do.

A fraction is an int32 with 31 bits behind the point, unless a comment gives it whole bits.
A product has the whole bits of both its factors.
"""

import math

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.fixed_point import FRACTION_BITS

ONE = 1 << FRACTION_BITS
INVERSE_STEPS, ROOT_STEPS = 3, 5  # of Newton's method
FOURTH_ROOT = 2**0.25  # of two


def _fraction(real: float, whole_bits: int = 0) -> int:
    return round(real * (ONE >> whole_bits))


def _times(g: Builder, a: Node, b: Node | int) -> Node:
    return g.math("rescale", a, b, 0)


def shifted_down(g: Builder, x: Node, count: int) -> Node:
    """x / 2**count, exactly for magnitudes up to 2**30. A tie goes away from zero."""
    return g.math("rescale", x, ONE - 1, count)


def bit_length(g: Builder, x: Node, least: int, most: int) -> Node:
    """The number of bits in each integer, which must lie between `least` and `most`."""
    length = g.number(least, x.dtype)
    for bit in range(least, most):
        length = g.math("add", length, g.cast(g.math("less_equal", 1 << bit, x), x.dtype))
    return length


def half_inverse(g: Builder, x: Node) -> Node:
    """1 / (2 * x), for fractions from a half to one."""
    # The estimate of 1 / x has two whole bits.
    y = g.math("add", _times(g, x, _fraction(-32 / 17, 2)), _fraction(48 / 17, 2))
    for _ in range(INVERSE_STEPS):
        error = g.math("sub", _fraction(1, 2), _times(g, x, y))
        y = g.math("add", y, g.math("mul", _times(g, y, error), 4))
    return g.math("where", g.math("less", y, ONE // 2), g.math("add", y, y), ONE - 1)


def by_inverse_root(g: Builder, x: Node, squares: Node, bits: int) -> Node:
    """x * 2**bits / sqrt(squares), for whole numbers. Squares of 0 count as 1."""
    # A shift by whole pairs of bits gives a number from a quarter to one, with two whole bits.
    length = bit_length(g, squares, 2, FRACTION_BITS)
    pairs = g.math("sub", g.math("shift_right", g.math("sub", FRACTION_BITS, length), 1), 1)
    scaled = _shifted(g, squares, g.math("mul", pairs, 2))
    # From here on there are three whole bits.
    half = shifted_down(g, g.math("shift_right", scaled, 1), 1)
    y = g.number(_fraction(1, 3), "int32")
    for _ in range(ROOT_STEPS):
        cube = g.math("shift_left", _times(g, _times(g, y, y), y), 6)
        step = g.math("sub", _times(g, y, _fraction(1.5, 3)), _times(g, half, cube))
        y = g.math("shift_left", step, 3)
    shift = g.math("sub", 11, pairs)
    multiplier = g.math("shift_left", _times(g, y, _fraction(0.5**0.5)), _negative_part(g, shift))
    multiplier = g.math("where", g.math("less", 1, squares), multiplier, ONE - 1)
    shift = g.math("sub", g.math("max", shift, 0), bits)
    widened = g.math("shift_left", x, _negative_part(g, shift))
    return g.math("rescale", widened, multiplier, g.math("max", shift, 0))


def _negative_part(g: Builder, x: Node) -> Node:
    return g.math("max", g.math("neg", x), 0)


def _shifted(g: Builder, x: Node, count: Node) -> Node:
    """x * 2**count, rounded down."""
    widened = g.math("shift_left", x, g.math("max", count, 0))
    return g.math("shift_right", widened, _negative_part(g, count))


def logarithm(g: Builder, fraction: Node, count: Node) -> Node:
    """log(fraction * 2**(count + 1)) with five whole bits, for fractions from a half to one."""
    # The number is written as r / m * 2**power, with r from sqrt(1/2) to 1 and m in their middle.
    middle, root_half = _fraction(1 / FOURTH_ROOT), _fraction(0.5**0.5)
    upper = g.math("less_equal", root_half, fraction)
    r = g.math("where", upper, fraction, g.math("mul", _times(g, fraction, root_half), 2))
    quarters = g.math(
        "add", g.math("mul", count, 4), g.math("where", upper, 3, g.number(1, "int32"))
    )
    power = g.math("mul", quarters, _fraction(1 / 4, 6))

    # A rational function of q = 2 * (r - m) gives log(r / m).
    q = g.math("mul", g.math("sub", r, middle), 2)
    square = _times(g, q, q)
    cubic = _times(g, _times(g, q, square), _fraction(11 / 240 * FOURTH_ROOT))
    numerator = g.math("add", _times(g, q, r), cubic)
    mean = g.math("add", g.math("shift_right", r, 1), (middle + 1) // 2)
    linear = g.math("add", q, _fraction(2 / FOURTH_ROOT - FOURTH_ROOT))
    quadratic = g.math("add", linear, _times(g, square, _fraction(FOURTH_ROOT / 20)))
    over_one = g.math("add", _times(g, mean, quadratic), _times(g, q, _fraction(FOURTH_ROOT / 4)))
    inverse = half_inverse(g, g.math("add", g.math("shift_right", over_one, 1), ONE // 2))
    rest = _times(g, shifted_down(g, numerator, 6), inverse)
    return g.math("mul", g.math("add", _times(g, power, _fraction(math.log(2))), rest), 2)
