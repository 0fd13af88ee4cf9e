"""Softmax, layer normalisation and their like, as one operator that works a row at a time."""

from dataclasses import dataclass

from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.tensor import Array, Op, TensorType


@dataclass(frozen=True)
class RowStep:
    """Its arguments are positions in a list of the operands and then the results so far."""

    op: Elementwise | Reduce  # of the last axis
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Rowwise(Op):
    steps: tuple[RowStep, ...]

    def types(self, *operands: TensorType) -> list[TensorType]:
        """Of the operands, and then of each step."""
        types = list(operands)
        for step in self.steps:
            types.append(step.op.infer(*(types[a] for a in step.arguments)))
        return types

    def infer(self, *operands: TensorType) -> TensorType:
        return self.types(*operands)[-1]

    def evaluate(self, *operands: Array) -> Array:
        values = list(operands)
        for step in self.steps:
            values.append(step.op.evaluate(*(values[a] for a in step.arguments)))
        return values[-1]
