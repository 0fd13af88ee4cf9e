"""The references of the primitives that quantised models are made of."""

import math

import numpy as np

from tilewright.graph.tensor import Array

FRACTION_BITS = 31  # of a multiplier
CURVE_POINT = 15  # the bits behind the point in the operand and the result of a fixed-point curve
CURVE_ONE = 1 << CURVE_POINT
CURVE_REACH = 17 * CURVE_ONE  # from here on, exp(-x) rounds to zero
# exp(-x) is a series on the last quarter of x, times a factor for each higher bit.
QUARTER, EXP_OF_EIGHTH = CURVE_ONE // 4, round(math.exp(-1 / 8) * CURVE_ONE)
EXP_FACTORS = {1 << CURVE_POINT + n: round(math.exp(-(2**n)) * CURVE_ONE) for n in range(-2, 5)}
# Newton's method finds 1 / d from the line 48/17 - 32/17 * d. Its numbers have two whole bits.
NEWTON_ONE, NEWTON_STEPS = CURVE_ONE // 4, 3
NEWTON_START, NEWTON_SLOPE = round(48 / 17 * NEWTON_ONE), round(-32 / 17 * NEWTON_ONE)


def quantise(x: Array, zero: Array) -> Array:
    """Rounds ties to even, adds the zero point and saturates. NaN gives the type's lowest value."""
    limits = np.iinfo(zero.dtype)
    return np.asarray(np.fmin(np.fmax(np.rint(x) + zero, limits.min), limits.max))


def dequantise(quantised: Array, zero: Array, scale: Array) -> Array:
    return np.asarray((quantised.astype(np.float32) - zero.astype(np.float32)) * scale)


def rescale(x: Array, multiplier: Array, shift: Array) -> Array:
    """x * multiplier / 2**31 / 2**shift, rounded after each division as in LiteRT's kernels."""
    return rounding_shift(high_product(x, multiplier, FRACTION_BITS).astype(np.int32), shift & 31)


def rescale_once(x: Array, multiplier: Array, shift: Array) -> Array:
    """`rescale` with the first division towards zero, so that a shift from 1 up rounds once."""
    product = x.astype(np.int64) * multiplier
    cut = np.sign(product) * (np.abs(product) >> FRACTION_BITS)
    return rounding_shift(cut.astype(np.int32), shift & 31)


def rescale_up(x: Array, multiplier: Array, shift: Array) -> Array:
    """`rescale` by a shift of one more, in half the instructions. Negative ties go up."""
    high, shift = (high_product(x, multiplier, FRACTION_BITS) >> 1).astype(np.int32), shift & 31
    return np.asarray((high + ((np.int64(1) << shift) >> 1).astype(np.int32)) >> shift)


def weigh(a: Array, m: Array, b: Array, n: Array) -> Array:
    """a * m + b * n in int32, for quantised values a and b. It wraps around."""
    return np.asarray(a.astype(np.int32) * m + b.astype(np.int32) * n)


def fixed_sigmoid(x: Array) -> Array:
    """The sigmoid in 16-bit fixed point, with each rounding of the gemmlowp library."""
    y = np.minimum(2 * _two_over_one_plus_exp(np.abs(x.astype(np.int64))), CURVE_ONE - 1)
    return np.asarray(np.select([x > 0, x < 0], [y, CURVE_ONE - 1 - y], CURVE_ONE // 2))


def fixed_tanh(x: Array) -> Array:
    """The hyperbolic tangent, likewise."""
    y = 4 * (_two_over_one_plus_exp(2 * np.abs(x.astype(np.int64))) - NEWTON_ONE)
    return np.asarray(np.sign(x) * np.minimum(y, CURVE_ONE - 1))


def _two_over_one_plus_exp(x: Array) -> Array:
    """2 / (1 + exp(-x)) with two whole bits, for x above zero."""

    def times(a: Array, b: Array | int) -> Array:
        return high_product(a, b, CURVE_POINT)

    x = np.minimum(x, CURVE_REACH)
    last = -x % QUARTER - QUARTER
    t = last + QUARTER // 2
    square = times(t, t)
    higher = times(
        rounding_shift(times(square, square), 2) + times(square, t), round(CURVE_ONE / 3)
    )
    series = t + rounding_shift(higher + square, 1)
    power = np.minimum(EXP_OF_EIGHTH + times(series, EXP_OF_EIGHTH), CURVE_ONE - 1)
    for bit, factor in EXP_FACTORS.items():
        power = np.where((last + x) & bit, times(power, factor), power)
    half = (power + CURVE_ONE) // 2
    inverse = NEWTON_START + times(half, NEWTON_SLOPE)
    for _ in range(NEWTON_STEPS):
        inverse = inverse + 4 * times(inverse, NEWTON_ONE - times(half, inverse))
    return inverse


def high_product(x: Array, y: Array | int, bits: int) -> Array:
    """x * y / 2**bits. A tie goes up."""
    return np.asarray((x.astype(np.int64) * y + (1 << (bits - 1))) >> bits)


def rounding_shift(x: Array, count: Array | int) -> Array:
    """x / 2**count. A tie goes away from zero."""
    half = (np.int64(1) << count) >> 1
    return np.asarray(np.sign(x) * ((np.abs(x.astype(np.int64)) + half) >> count))


def as_fraction(factor: float) -> tuple[int, int]:
    """Splits a factor into (multiplier, exponent): multiplier / 2**31 * 2**exponent."""
    fraction, exponent = math.frexp(factor)
    multiplier = int(math.copysign(abs(fraction) * 2**FRACTION_BITS + 0.5, fraction))
    if multiplier == 2**FRACTION_BITS:
        multiplier, exponent = multiplier // 2, exponent + 1
    return (multiplier, exponent) if exponent >= -FRACTION_BITS else (0, 0)
