"""Softmax, layer normalisation and their like, as one operator that works a row at a time."""

from dataclasses import dataclass

from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.steps import Steps, evaluate_steps, infer_steps
from tilewright.graph.tensor import Array, Op, Shape, TensorType

LONG_ROW = 1 << 14  # a longer one leaves the cache, and its plain sum loses precision


@dataclass(frozen=True)
class Rowwise(Op):
    """Reductions and the arithmetic between them, as steps on its operands.

    All reduce the same neighbouring axes. A row is the elements that one total combines.
    """

    steps: Steps

    @property
    def axes(self) -> Shape:
        return next(step.op.axes for step in self.steps if isinstance(step.op, Reduce))

    def infer(self, *operands: TensorType) -> TensorType:
        return infer_steps(self.steps, operands)[-1]

    def evaluate(self, *operands: Array) -> Array:
        return evaluate_steps(self.steps, operands)
