"""Expands the IR operations that differ between processors into simpler ones and intrinsics."""

from collections.abc import Callable, Mapping

from tilewright.codegen import ir
from tilewright.codegen.ir import Value, binary, cast, reinterpret, select, unary
from tilewright.codegen.llvm.code_products import INT16_PAIRS, VNNI, CodeProducts
from tilewright.codegen.targets.cpu_features import BF16
from tilewright.codegen.targets.isa import ARM, CortexM, InstructionSet
from tilewright.codegen.targets.processors import DOT_PRODUCT
from tilewright.graph.ops.fixed_point import FRACTION_BITS

Expansions = Mapping[str, Callable[[Value], Value]]

INT16_DOT = "vpdpwssd"
_SIGN, _SIGNS = -(2**31), 0x80808080 - 2**32  # of a word, and of its four bytes
_LEADING = 2**9  # the leading part of a factor is a multiple of one over this
_ALL_WHOLE = 2.0**23  # no float from here on has a fraction


def _rounded(product: Value, towards_zero: bool) -> Value:
    if towards_zero:
        return select(product < 0, product + ((1 << FRACTION_BITS) - 1), product)
    return binary("add", product, 1 << (FRACTION_BITS - 1))


def _high_product(value: Value) -> Value:
    (x, y), (lowest_bit, towards_zero) = value.args, value.detail
    product = _rounded(cast(x, "int64") * cast(y, "int64"), towards_zero)
    return cast(binary("shift_right", product, lowest_bit), "int32")


def _high_product_by_pairs(value: Value) -> Value:
    """Expands `high_product` for x86, with the even and the odd lanes taken apart.

    x86 multiplies every other lane to 64 bits, so the odd results need not move back.
    """
    lanes, (lowest_bit, towards_zero) = value.lanes, value.detail
    if lanes % 2:
        return _high_product(value)
    pairs = [reinterpret(v, "int64") for v in value.args]
    a, b = (binary("shift_right", binary("shift_left", v, 32), 32) for v in pairs)
    c, d = (binary("shift_right", v, 32) for v in pairs)
    even, odd = _rounded(a * b, towards_zero), _rounded(c * d, towards_zero)
    low = reinterpret(binary("shift_right", even, lowest_bit), "int32")
    high = reinterpret(binary("shift_left", odd, 32 - lowest_bit), "int32")
    return ir.shuffle(low, high, (lane + lane % 2 * lanes for lane in range(lanes)))


def _x86_dot(value: Value) -> Value:
    """Expands `dot` of int16 for an x86 without VNNI, which multiplies and then adds."""
    (x, y, total), lanes = value.args, value.lanes
    a, b = (reinterpret(ir.splat(v, lanes), "int16") for v in (x, y))
    return total + ir.call(f"llvm.x86.{INT16_PAIRS[lanes]}", a, b, result=total.type)


def _vnni_dot(value: Value) -> Value:
    (x, y, total), terms, lanes = value.args, value.detail, value.lanes
    a, b = (reinterpret(ir.splat(v, lanes), f"int{32 // terms}") for v in (x, y))
    name = "vpdpbusd" if terms == 4 else INT16_DOT
    return ir.call(f"llvm.x86.avx512.{name}.{32 * lanes}", total, a, b)


def _bf16_dot(value: Value) -> Value:
    (x, y, total), lanes = value.args, value.lanes
    pairs = ir.Type("bfloat", 2 * lanes)
    a, b = (Value("reinterpret", pairs, (ir.splat(v, lanes),)) for v in (x, y))
    return ir.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", total, a, b)


def _emulated_dot(value: Value) -> Value:
    """Expands `dot` for a CPU that has no instruction for it."""
    x, y, total = value.args
    if total.dtype == "float32":
        for half in (lambda v: v & -(2**16), lambda v: binary("shift_left", v, 16)):
            total = ir.fma(reinterpret(half(x), "float32"), reinterpret(half(y), "float32"), total)
        return total
    bits = 32 // value.detail
    for first in range(0, 32, bits):
        a, b = (
            binary("shift_right", binary("shift_left", v, 32 - bits - first), 32 - bits)
            for v in (x, y)
        )
        total += (a & 0xFF if bits == 8 else a) * b
    return total


def _neon_dot(value: Value) -> Value:
    """Expands `dot` for NEON, where it differs from x86 in two ways.

    Bytes are multiplied as signed ones, so 128 is subtracted from each byte of x. For int16, y has
    the first of every lane's pair in its lower half, and the second in its upper half.
    """
    (x, y, total), lanes = value.args, value.lanes
    words, lane = (x.args[0], x.detail) if x.op == "lane" else (x, 0)  # to work on all at once
    if value.detail == 4:
        signed = ir.splat(ir.pick(binary("xor", words, _SIGNS), lane), lanes)
        a, b = reinterpret(signed, "int8"), reinterpret(y, "int8")
        return ir.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, b, a)
    for half in (0, 1):
        a = ir.splat(ir.pick(reinterpret(words, "int16"), 2 * lane + half), lanes)
        b = ir.pick(reinterpret(y, "int16"), half * lanes, lanes)
        total += ir.call("llvm.aarch64.neon.smull.v4i32", b, a, result=total.type)
    return total


def _dsp_dot(value: Value) -> Value:
    """Expands `dot` for Cortex-M: the even bytes, then the odd ones, as pairs of int16."""
    x, y, total = value.args
    for bits in (0, 8):
        a, b = (ir.call("llvm.fshr.i32", v, v, ir.constant(bits, v.type)) for v in (x, y))
        pairs = ir.call("llvm.arm.uxtb16", a), ir.call("llvm.arm.sxtb16", b)
        total = ir.call("llvm.arm.smlad", *pairs, total)
    return total


def _round(value: Value) -> Value:
    """Rounds to the nearest integer by adding and subtracting 2**23.

    Most Cortex-M cores have no instruction for it, and newlib has no function.
    """
    (x,), size = value.args, unary("abs", value.args[0])
    whole = reinterpret(select(size < _ALL_WHOLE, (size + _ALL_WHOLE) - _ALL_WHOLE, size), "int32")
    return reinterpret(binary("or", whole, reinterpret(x, "int32") & _SIGN), "float32")


def _floor(value: Value) -> Value:
    nearest = unary("round", x := value.args[0])
    return select(nearest > x, nearest - 1.0, nearest)


def _ceil(value: Value) -> Value:
    return unary("neg", unary("floor", unary("neg", value.args[0])))


def _add_multiple_fused(value: Value) -> Value:
    x, n = value.args
    return ir.fma(n, value.detail, x)


def _add_multiple_in_parts(value: Value) -> Value:
    """Expands `add_multiple` with the factor's leading bits first, whose product is exact."""
    (x, n), leading = value.args, round(value.detail * _LEADING) / _LEADING
    return ir.fma(n, value.detail - leading, ir.fma(n, leading, x))


def _limit_by_select(value: Value) -> Value:
    """Expands `at_least` and `at_most` into the selects that x86's max and min are."""
    (x,), bound = value.args, value.detail
    return select(x < bound if value.op == "at_least" else x > bound, bound, x)


def _neon_limit(value: Value) -> Value:
    """Expands `at_least` and `at_most` for NEON, where LLVM would compare and then blend."""
    name = "maximum" if value.op == "at_least" else "minimum"
    suffix = "f32" if value.lanes == 1 else f"v{value.lanes}f32"
    return ir.call(f"llvm.{name}.{suffix}", value.args[0], ir.constant(value.detail, value.type))


_LIMITS = ("at_least", "at_most")
_ANYWHERE: Expansions = {
    "add_multiple": _add_multiple_in_parts,
    **dict.fromkeys(_LIMITS, _limit_by_select),
}
USUAL: Expansions = {**_ANYWHERE, "high_product": _high_product_by_pairs}
_CORTEX_M: Expansions = {**_ANYWHERE, "high_product": _high_product, "dot": _dsp_dot}
_ROUNDINGS: Expansions = {"round": _round, "floor": _floor, "ceil": _ceil}


def expansions_of(isa: InstructionSet) -> Expansions:
    if isinstance(isa, CortexM):
        return {**_CORTEX_M, **_ROUNDINGS}
    features, is_arm = set(isa.features), isa.architecture == ARM

    def dot(value: Value) -> Value:
        if value.dtype == "float32":
            return _bf16_dot(value) if BF16 in features else _emulated_dot(value)
        if features & VNNI:
            return _vnni_dot(value)
        too_wide = value.lanes == 16 and "avx512bw" not in features
        if too_wide or (value.detail == 4 and DOT_PRODUCT not in features):
            return _emulated_dot(value)
        return _neon_dot(value) if is_arm else _x86_dot(value)

    fuses = is_arm or "fma" in features
    return {
        **dict.fromkeys(_LIMITS, _neon_limit if is_arm else _limit_by_select),
        "add_multiple": _add_multiple_fused if fuses else _add_multiple_in_parts,
        "high_product": _high_product if is_arm else _high_product_by_pairs,
        "dot": dot,
        "code_dot": CodeProducts(isa).code_dot,
        "pair_sums": CodeProducts(isa).pair_sums,
    }
