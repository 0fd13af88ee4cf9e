"""The elementwise primitives. Importers express other functions in terms of these."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilewright.graph.ops import fixed_point
from tilewright.graph.ops.fast_math import FAST_MATH
from tilewright.graph.ops.random import threefry
from tilewright.graph.tensor import FLOAT8S, Array, Op, TensorType, broadcast, require


def _divide(a: Array, b: Array) -> Array:
    """Divides as ONNX does: integers round towards zero. An integer over zero gives zero."""
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    return np.asarray((a - np.fmod(a, b)) // b)


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x))


def _round_to_bfloat16(x: Array) -> Array:
    """Rounds float32 to the nearest bfloat16, ties to even. The result is still a float32."""
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


# Kernels leave these to the C library, a lane at a time. Each has its name there, less the "f".
FROM_LIBM: Mapping[str, Callable[..., Array]] = {
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "pow": np.power,
    "fmod": np.fmod,
}
FLOAT64_FROM_LIBM = (*FROM_LIBM, "exp", "expm1", "log", "log1p", "erf", "tanh")
FLOAT_ONLY: Mapping[str, Callable[..., Array]] = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": _erf,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "round_to_bfloat16": _round_to_bfloat16,
    **FROM_LIBM,
    **FAST_MATH,
}
# These are right to a few last bits.
APPROXIMATED = FLOAT_ONLY.keys() - {"sqrt", "floor", "ceil", "round", "round_to_bfloat16"}
BITWISE: Mapping[str, Callable[..., Array]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}
# Their operands may differ in type: quantised values, and their scales.
QUANTISED: Mapping[str, Callable[..., Array]] = {
    "quantise": fixed_point.quantise,
    "dequantise": fixed_point.dequantise,
    "rescale": fixed_point.rescale,
    "rescale_once": fixed_point.rescale_once,
    "rescale_up": fixed_point.rescale_up,
    "weigh": fixed_point.weigh,
    "fixed_sigmoid": fixed_point.fixed_sigmoid,
    "fixed_tanh": fixed_point.fixed_tanh,
}
REFERENCES: Mapping[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
    "cast": np.asarray,
    "threefry": threefry,
    **FLOAT_ONLY,
    **BITWISE,
    **QUANTISED,
}
COMPARISONS = ("less", "less_equal", "equal")
ON_BOOLEANS = ("where", "cast", "equal", "and", "or", "xor")


@dataclass(frozen=True)
class Elementwise(Op):
    """One primitive on operands of equal rank, broadcast against each other."""

    function: str
    dtype: str  # of the result

    @property
    def calls_libm(self) -> bool:
        is_wide = self.dtype == "float64"
        return self.function in ((*FLOAT64_FROM_LIBM, "sigmoid") if is_wide else FROM_LIBM)

    def infer(self, *operands: TensorType) -> TensorType:
        dtypes = [operand.dtype for operand in operands]
        if self.function == "where":
            require(dtypes.pop(0) == "bool", "its condition is not boolean")
        alike = len(set(dtypes)) == 1 or self.function in QUANTISED
        require(alike, f"it mixes the types {' and '.join(dtypes)}")
        if self.function in FLOAT_ONLY:
            require(dtypes[0].startswith("float"), f"it needs floats, not {dtypes[0]}")
        if self.function in BITWISE:
            require(not dtypes[0].startswith("float"), "it cannot work on floats")
        if self.function not in ("where", "cast", "bitcast"):
            require(dtypes[0] not in FLOAT8S, f"it cannot compute in {dtypes[0]}")
        if self.function not in ON_BOOLEANS:
            require(dtypes[0] != "bool", "it needs numbers, not booleans")
        return TensorType(broadcast(*(operand.shape for operand in operands)), self.dtype)

    def evaluate(self, *operands: Array) -> Array:
        if self.function == "bitcast":
            return np.asarray(operands[0]).view(self.dtype)
        with np.errstate(all="ignore"):
            return np.asarray(REFERENCES[self.function](*operands)).astype(self.dtype, copy=False)
