"""The arithmetic of quantised models, on vectors of any width."""

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Value, binary, cast, reinterpret, select
from tilewright.graph.ops.fixed_point import FRACTION_BITS

WHOLE = 1.5 * 2**23  # floats near this are whole numbers, and their low bits count up from it


def dot(x: Value, y: Value, total: Value, terms: int) -> Value:
    """Adds to each lane of `total` the dot product of the `terms` numbers in it in x and y.

    Those are two int16, or four bytes: unsigned in x and signed in y. Nothing saturates. Arm's
    instructions differ from that in two ways, which `_neon_dot` in `llvm/intrinsics.py` describes.
    If `total` is a float, the terms are two bfloat16.
    """
    return Value("dot", total.type, (x, y, total), terms)


def code_dot(codes: Value, data: Value, total: Value, signed: bool) -> Value:
    """Adds to each lane of `total`, in int16 or int32, the products of the bytes that it covers.

    Both factors are words of bytes. Those of `data` are signed, and none is -128. The `codes` are
    either `signed`, or else below 128. With VNNI they cannot be signed, and may reach 255.
    """
    return Value("code_dot", total.type, (codes, ir.splat(data, codes.lanes), total), signed)


def pair_sums(x: Value) -> Value:
    """The sum of each two neighbouring int16, in int32."""
    return Value("pair_sums", ir.Type("int32", x.lanes // 2), (x,))


def quantise(x: Value, zero: Value) -> Value:
    """Rounds x to an integer (ties to even), adds the zero point, and saturates to its type."""
    limits = np.iinfo(zero.dtype)
    low, high = WHOLE + limits.min, WHOLE + limits.max
    code = (x + WHOLE) + cast(zero, "float32")
    code = select(code > low, code, low)
    return cast(reinterpret(select(code < high, code, high), "int32"), zero.dtype)


def dequantise(codes: Value, zero: Value, scale: Value) -> Value:
    return (cast(codes, "float32") - cast(zero, "float32")) * scale


def weigh(a: Value, m: Value, b: Value, n: Value) -> Value:
    """Returns a * m + b * n in int32."""
    return cast(a, "int32") * m + cast(b, "int32") * n


def rescale(x: Value, multiplier: Value, shift: Value, once: bool = False) -> Value:
    y, shift = _high_product(x, multiplier, FRACTION_BITS, towards_zero=once), shift & 31
    mask = binary("shift_left", 1, shift) - 1
    half = binary("shift_right", mask, 1) - binary("shift_right", y, 31)
    floor = binary("shift_right", y, shift)
    return select((y & mask) > half, floor + 1, floor)


def rescale_up(x: Value, multiplier: Value, shift: Value) -> Value:
    shift = shift & 31
    half = binary("shift_left", 1, (shift - 1) & 31) & (2**31 - 1)  # none, for no shift
    return binary("shift_right", _high_product(x, multiplier, 32) + half, shift)


def _high_product(x: Value, y: Value, lowest_bit: int, towards_zero: bool = False) -> Value:
    """Returns 32 bits of x * y from `lowest_bit` up, after rounding at bit 31."""
    lanes = max(x.lanes, y.lanes)
    x, y = ir.splat(x, lanes), ir.splat(y, lanes)
    return Value("high_product", x.type, (x, y), (lowest_bit, towards_zero))
