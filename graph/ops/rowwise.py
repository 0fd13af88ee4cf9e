"""Softmax, layer normalisation and their like, as one operator that works a row at a time."""

from dataclasses import dataclass

from tilewright.graph.ops.steps import Steps, evaluate_steps, infer_steps
from tilewright.graph.tensor import Array, Op, TensorType


@dataclass(frozen=True)
class Rowwise(Op):
    """Reductions of the last axis and the arithmetic between them, as steps on its operands."""

    steps: Steps

    def infer(self, *operands: TensorType) -> TensorType:
        return infer_steps(self.steps, operands)[-1]

    def evaluate(self, *operands: Array) -> Array:
        return evaluate_steps(self.steps, operands)
