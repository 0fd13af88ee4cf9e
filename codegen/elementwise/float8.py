"""Casts between float32 and the 8-bit floats, which are handled as raw bytes."""

import math
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from tilewright.codegen.ir import Value, binary, cast, compare, reinterpret, select, unary

SIGN = 0x80
FLOAT32_BIAS, FLOAT32_FRACTION_BITS = 127, 23


@dataclass(frozen=True)
class Float8:
    """One format of 8-bit floats. Formats differ in their fields, and in their special codes."""

    dtype: str

    def decoded(self, x: Value) -> Value:
        code = cast(reinterpret(x, "uint8"), "int32")
        size = code & (SIGN - 1)
        normal = reinterpret(binary("shift_left", size + self._rebias, self._extra_bits), "float32")
        result = select(normal < self._least_normal, cast(size, "float32") * self._step, normal)
        result = select(code >= SIGN, unary("neg", result), result)
        for special, value in enumerate(np.arange(256, dtype=np.uint8).view(self.dtype).tolist()):
            if not math.isfinite(value):
                result = select(compare("equal", code, special), value, result)
        return result

    def encoded(self, x: Value) -> Value:
        """Rounds to the nearest, ties to even. What is too large becomes infinite, or else NaN."""
        size, extra = unary("abs", x), self._extra_bits
        bits = reinterpret(size, "int32")
        odd = binary("shift_right", bits, extra) & 1
        normal = binary("shift_right", bits + odd + (2 ** (extra - 1) - 1), extra) - self._rebias
        small = size < self._least_normal
        steps = cast(unary("round", select(small, size, 0.0) * (1 / self._step)), "int32")
        code = select(small, steps, normal)
        code = select(code > self._code_of(float(self._info.max)), self._code_of(math.inf), code)
        code = select(compare("unequal", x, x), self._code_of(math.nan), code)
        signed = select(reinterpret(x, "int32") < 0, binary("or", code, SIGN), code)
        signed = select(compare("equal", signed, SIGN) & (code < SIGN), self._code_of(-0.0), signed)
        return reinterpret(cast(signed, "uint8"), self.dtype)

    def _code_of(self, number: float) -> int:
        return int(np.array(number, np.float32).astype(self.dtype).view(np.uint8))

    @cached_property
    def _info(self) -> "np.finfo[np.float32]":
        return ml_dtypes.finfo(self.dtype)

    @property
    def _extra_bits(self) -> int:
        """The bits that the fraction of a float32 has over this format's."""
        return FLOAT32_FRACTION_BITS - self._info.nmant

    @property
    def _rebias(self) -> int:
        """The difference of the exponents' biases, in this format's field."""
        return (FLOAT32_BIAS - 1 + self._info.minexp) << self._info.nmant

    @property
    def _least_normal(self) -> float:
        return 2.0**self._info.minexp

    @property
    def _step(self) -> float:
        """The distance between denormals."""
        return self._least_normal / 2.0**self._info.nmant
