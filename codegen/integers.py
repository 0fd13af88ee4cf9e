"""The arithmetic of quantised models, on vectors of any width."""

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Value, binary, cast, reinterpret, select
from tilewright.graph.fixed_point import FRACTION_BITS

WHOLE = 1.5 * 2**23  # floats near this are whole numbers, and their low bits count up from it

_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}  # by lanes


def dot(x: Value, y: Value, total: Value, terms: int) -> Value:
    """Adds to each lane the products of the `terms` numbers that lie in it in x and in y.

    Those are two int16, or four bytes: unsigned in x and signed in y, which takes VNNI. Unlike the
    older instruction for bytes, neither saturates.
    """
    lanes = total.lanes
    a, b = (reinterpret(ir.splat(v, lanes), f"int{32 // terms}") for v in (x, y))
    if terms == 4:
        return ir.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, a, b)
    return total + ir.call(f"llvm.x86.{_PAIRS[lanes]}", a, b, result=total.type)


def quantise(x: Value, zero: Value) -> Value:
    limits = np.iinfo(zero.dtype)
    low, high = WHOLE + limits.min, WHOLE + limits.max
    code = (x + WHOLE) + cast(zero, "float32")
    code = select(code > low, code, low)
    return cast(reinterpret(select(code < high, code, high), "int32"), zero.dtype)


def dequantise(codes: Value, zero: Value, scale: Value) -> Value:
    return (cast(codes, "float32") - cast(zero, "float32")) * scale


def weigh(a: Value, m: Value, b: Value, n: Value) -> Value:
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
    """32 bits of x * y, after that is rounded to a multiple of 2**31."""

    def rounded(a: Value, b: Value) -> Value:
        product = a * b
        if towards_zero:
            return select(product < 0, product + ((1 << FRACTION_BITS) - 1), product)
        return binary("add", product, 1 << (FRACTION_BITS - 1))

    lanes = max(x.lanes, y.lanes)
    x, y = ir.splat(x, lanes), ir.splat(y, lanes)
    if lanes % 2:
        product = rounded(cast(x, "int64"), cast(y, "int64"))
        return cast(binary("shift_right", product, lowest_bit), "int32")
    # The processor multiplies every other lane to 64 bits, so the odd ones need not move back.
    pairs = [reinterpret(v, "int64") for v in (x, y)]
    even = rounded(*(binary("shift_right", binary("shift_left", v, 32), 32) for v in pairs))
    odd = rounded(*(binary("shift_right", v, 32) for v in pairs))
    low = reinterpret(binary("shift_right", even, lowest_bit), "int32")
    high = reinterpret(binary("shift_left", odd, 32 - lowest_bit), "int32")
    return ir.shuffle(low, high, (lane + lane % 2 * lanes for lane in range(lanes)))
