"""A pool or a reduction that reads codes, and widens each only as it gets to it."""

from dataclasses import dataclass, replace

from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.layers import Pool
from tilewright.graph.task import Step
from tilewright.graph.tensor import Array, Op, TensorType


@dataclass(frozen=True)
class Prologue(Op):
    steps: tuple[Step, ...]  # each takes literals, and the value before it as position 0
    then: Pool | Reduce

    def infer(self, *operands: TensorType) -> TensorType:
        return self.then.infer(replace(operands[0], dtype=self.steps[-1].op.dtype))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        for step in self.steps:
            x = step.op.evaluate(*step.arguments_from([x]))
        return self.then.evaluate(x)
