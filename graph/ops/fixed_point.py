"""The references of the primitives that quantised models are made of."""

import math

import numpy as np

from tilewright.graph.tensor import Array

FRACTION_BITS = 31  # of a multiplier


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
