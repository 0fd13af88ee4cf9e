"""Casts between the graph's types.

A float16 or a bfloat16 is handled as 16 raw bits, so no target needs to support the type. The IR's
types "half" and "bfloat" are the same bits, for a processor that can read them.
"""

import math

import numpy as np

from tilewright.codegen.elementwise.float8 import Float8
from tilewright.codegen.ir import Value, binary, cast, compare, reinterpret, select, unary
from tilewright.graph.tensor import FLOAT8S, FLOATS

EXTRA_BITS = 13  # that the fraction of a float32 has over that of a float16
REBIAS = (127 - 15) << 10  # the difference of their exponents' biases, in float16's field
HALF_INFINITY, HALF_NAN, HALF_SIGN = 0x7C00, 0x7E00, 0x8000
HALF_LEAST_NORMAL, HALF_STEP = 2.0**-14, 2.0**-24  # denormals are whole steps
BFLOAT_SHIFT = 16  # a bfloat16 is the upper half of a float32


def convert(x: Value, dtype: str) -> Value:
    if x.dtype == "float16":
        return _widened(x)
    if dtype == "float16":
        return _narrowed(x)
    if x.dtype == "bfloat16":
        return from_bfloat16(reinterpret(x, "uint16"))
    if dtype == "bfloat16":
        return _to_bfloat16(x)
    if x.dtype in FLOAT8S:
        return Float8(x.dtype).decoded(x)
    if dtype in FLOAT8S:
        return Float8(dtype).encoded(x)
    if dtype == "bool":
        return compare("unequal", x, 0)
    if x.dtype in FLOATS and dtype not in FLOATS:
        return _truncated(x, dtype)
    return cast(x, dtype)


def from_half(x: Value) -> Value:
    """Converts float16 to float32 in one instruction, which the target must have."""
    return cast(reinterpret(x, "half"), "float32")


def from_bfloat16(bits: Value) -> Value:
    """Converts a bfloat16, given as its bits in a uint16, to float32."""
    return reinterpret(binary("shift_left", cast(bits, "int32"), BFLOAT_SHIFT), "float32")


def round_to_bfloat16(x: Value) -> Value:
    """Rounds to the nearest bfloat16, ties to even. The result is still a float32."""
    return select(compare("unequal", x, x), x, without_last_bits(x, BFLOAT_SHIFT))


def _to_bfloat16(x: Value) -> Value:
    # A NaN whose only set bits of the fraction are cut off would become infinite.
    rounded = select(compare("unequal", x, x), math.nan, without_last_bits(x, BFLOAT_SHIFT))
    upper = binary("shift_right", reinterpret(rounded, "int32"), BFLOAT_SHIFT)
    return reinterpret(cast(upper, "uint16"), "bfloat16")


def without_last_bits(x: Value, count: int) -> Value:
    """Rounds a float32 that is not NaN so that its last `count` bits are zero, ties to even."""
    bits = reinterpret(x, "int32")
    odd = binary("shift_right", bits, count) & 1
    return reinterpret((bits + odd + (2 ** (count - 1) - 1)) & -(2**count), "float32")


def _truncated(x: Value, dtype: str) -> Value:
    # LLVM leaves a float that does not fit undefined. This is what x86, and NumPy, give.
    wide = "int64" if dtype in ("int64", "uint32", "uint64") else "int32"
    least = float(np.iinfo(wide).min)
    if dtype == "uint64":  # its upper half has the bits of the negative numbers
        x = select(x >= -least, x + 2 * least, x)
    return cast(cast(select(unary("abs", x) < -least, x, least), wide), dtype)


def _widened(x: Value) -> Value:
    bits = cast(reinterpret(x, "uint16"), "int32")
    size = binary("and", bits, HALF_SIGN - 1)
    rebiased = select(size >= HALF_INFINITY, size + 2 * REBIAS, size + REBIAS)
    normal = reinterpret(binary("shift_left", rebiased, EXTRA_BITS), "float32")
    result = select(normal < HALF_LEAST_NORMAL, cast(size, "float32") * HALF_STEP, normal)
    return select(bits >= HALF_SIGN, unary("neg", result), result)


def _narrowed(x: Value) -> Value:
    """Converts float32 to float16, rounding to the nearest and ties to even."""
    size = unary("abs", x)
    bits = reinterpret(size, "int32")
    odd = binary("and", binary("shift_right", bits, EXTRA_BITS), 1)
    normal = binary("shift_right", bits + odd + (2 ** (EXTRA_BITS - 1) - 1), EXTRA_BITS) - REBIAS
    small = size < HALF_LEAST_NORMAL
    steps = cast(unary("round", select(small, size, 0.0) * (1 / HALF_STEP)), "int32")
    result = select(small, steps, select(normal < HALF_INFINITY, normal, HALF_INFINITY))
    result = select(compare("unequal", x, x), HALF_NAN, result)
    signed = select(reinterpret(x, "int32") < 0, result + HALF_SIGN, result)
    return reinterpret(cast(signed, "uint16"), "float16")
