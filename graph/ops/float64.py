"""The matrix product of float64."""

from dataclasses import dataclass

from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Array, Op, TensorType


@dataclass(frozen=True)
class Float64Dense(Op):
    """A `Dense` of float64. It is no `Layer`, since their rewrites and templates assume 32 bits."""

    name = "dense_float64"

    def infer(self, *operands: TensorType) -> TensorType:
        return Dense().infer(*operands)

    def evaluate(self, *operands: Array) -> Array:
        return Dense().evaluate(*operands)

    def multiplies(self, *operands: TensorType) -> int:
        return Dense().multiplies(*operands)
