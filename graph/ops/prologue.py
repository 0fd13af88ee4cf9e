"""A pool or a reduction that dequantises each value as it reads it."""

from dataclasses import dataclass

from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.layers import Pool
from tilewright.graph.ops.steps import ElementwiseSteps, evaluate_steps, infer_steps
from tilewright.graph.tensor import Array, Op, TensorType


@dataclass(frozen=True)
class Prologue(Op):
    """The operator `then`, with elementwise steps fused into the reading of its one operand."""

    steps: ElementwiseSteps
    then: Pool | Reduce

    def infer(self, *operands: TensorType) -> TensorType:
        return self.then.infer(infer_steps(self.steps, operands)[-1])

    def evaluate(self, *operands: Array) -> Array:
        return self.then.evaluate(evaluate_steps(self.steps, operands))
