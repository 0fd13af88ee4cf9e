"""The elementwise primitives. Importers spell other functions in terms of these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.graph.tensor import Array, Op, TensorType, broadcast, require


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, as in ONNX, and dividing one by zero gives zero."""
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    return np.asarray((a - np.fmod(a, b)) // b)


REFERENCES: Mapping[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
    "cast": np.asarray,
}
COMPARISONS = ("less", "less_equal", "equal")
FLOAT_ONLY = ("sqrt", "exp", "tanh", "sigmoid")


@dataclass(frozen=True)
class Elementwise(Op):
    """One primitive on operands of equal rank, broadcast against each other."""

    function: str
    dtype: str  # of the result

    def infer(self, *operands: TensorType) -> TensorType:
        dtypes = [operand.dtype for operand in operands]
        if self.function == "where":
            require(dtypes.pop(0) == "bool", "its condition is not boolean")
        require(len(set(dtypes)) == 1, f"it mixes the types {' and '.join(dtypes)}")
        if self.function in FLOAT_ONLY:
            require(dtypes[0].startswith("float"), f"it needs floats, not {dtypes[0]}")
        if self.function not in ("where", "cast", "equal"):
            require(dtypes[0] != "bool", "it needs numbers, not booleans")
        return TensorType(broadcast(*(operand.shape for operand in operands)), self.dtype)

    def evaluate(self, *operands: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(REFERENCES[self.function](*operands)).astype(self.dtype, copy=False)
