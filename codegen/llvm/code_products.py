"""Expands the products of weights' integer codes with int8 data, for each kind of CPU."""

from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.ir import Value, binary, reinterpret, select
from tilewright.codegen.targets.isa import ARM, InstructionSet
from tilewright.codegen.targets.processors import DOT_PRODUCT

VNNI = frozenset({"avx512vnni", "avxvnni"})
# The names of x86's instructions, by the words in a vector.
INT16_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_BYTE_PAIRS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_WITH_SIGN = {4: "ssse3.psign.b.128", 8: "avx2.psign.b"}
_NEEDED = {4: "ssse3", 8: "avx2", 16: "avx512bw"}


@dataclass(frozen=True)
class CodeProducts:
    """The expansions of `code_dot` and `pair_sums` for one instruction set."""

    isa: InstructionSet

    def code_dot(self, value: Value) -> Value:
        (codes, data, total), words = value.args, value.args[0].lanes
        x, y = reinterpret(codes, "int8"), reinterpret(data, "int8")
        if total.dtype == "int16":
            return total + self._byte_pairs(x, y, signed=value.detail)
        if VNNI & {*self.isa.features}:
            return ir.call(f"llvm.x86.avx512.vpdpbusd.{32 * words}", total, x, y)
        if DOT_PRODUCT in self.isa.features:
            return ir.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, x, y)
        return total + self._int16_pairs(self._byte_pairs(x, y, signed=value.detail))

    def pair_sums(self, value: Value) -> Value:
        return self._int16_pairs(value.args[0])

    def _has_x86_instructions(self, words: int) -> bool:
        return _NEEDED[words] in self.isa.features

    def _byte_pairs(self, x: Value, y: Value, signed: bool) -> Value:
        """The sum of each two neighbouring products of bytes, in int16."""
        words = x.lanes // 4
        if not self._has_x86_instructions(words):
            (a, b), (c, d) = (_halves(reinterpret(v, "int16")) for v in (x, y))
            return a * c + b * d
        if signed:  # the instruction takes x as unsigned, so y gets its sign
            x, y = select(x < 0, 0 - x, x), _with_sign(y, x)
        return ir.call(f"llvm.x86.{_BYTE_PAIRS[words]}", x, y, result=ir.Type("int16", 2 * words))

    def _int16_pairs(self, x: Value) -> Value:
        sums = ir.Type("int32", x.lanes // 2)
        if self.isa.architecture == ARM:
            return ir.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", x, result=sums)
        if self._has_x86_instructions(sums.lanes):
            ones = ir.constant(1, x.type)
            return ir.call(f"llvm.x86.{INT16_PAIRS[sums.lanes]}", x, ones, result=sums)
        low, high = _halves(reinterpret(x, "int32"))
        return low + high


def _halves(x: Value) -> tuple[Value, Value]:
    """The signed numbers in the lower and the upper half of each lane."""
    bits = 8 if x.dtype == "int16" else 16
    return binary("shift_right", binary("shift_left", x, bits), bits), binary(
        "shift_right", x, bits
    )


def _with_sign(y: Value, x: Value) -> Value:
    """The bytes of y, negated where those of x are negative. Where x is 0, they are arbitrary."""
    if name := _WITH_SIGN.get(x.lanes // 4):
        return ir.call(f"llvm.x86.{name}", y, x)
    return select(x < 0, 0 - y, y)
