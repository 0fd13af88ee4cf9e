"""The operators that mark a block: a part of a graph that runs any number of times, or not at all.

The graph stays flat. A block's nodes are those that depend on its `Begin` and lead to its `End`.
Rewrites know nothing of these operators, so they fuse and move nothing across them.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.graph.ops.faults import Fault, fault_error
from tilewright.graph.ops.padded import COUNT
from tilewright.graph.tensor import Array, Op, TensorType, replaced, require, require_condition

ENDLESS = 2**63 - 1  # the count of a loop that only its condition ends
STOPPED = -1  # the index of a block that does not run, or runs no more


class Control(Op):
    """An operator that marks a block. It takes no epilogue, and the memory plan places it."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape, operands[0].dtype)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]


@dataclass(frozen=True)
class Begin(Control):
    """Starts a block, and is the index of its present iteration.

    Its operands are the most iterations, and the condition for the first.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        count, condition = operands
        require((count.size, count.dtype) == (1, "int64"), "its count is no single int64")
        require_condition(condition)
        return COUNT

    def evaluate(self, *operands: Array) -> Array:
        count, condition = operands
        return np.array([0 if condition.item() and count.item() > 0 else STOPPED], COUNT.dtype)


@dataclass(frozen=True)
class Captured(Control):
    """A value from outside a block, as the block sees it. Its second operand is the `Begin`."""


@dataclass(frozen=True)
class Carried(Control):
    """A value that each iteration hands to the next. Its operands are the first, and `Begin`."""


@dataclass(frozen=True)
class Collect(Control):
    """Joins a value of all iterations along an axis, on which it has size 1.

    Its operands are the value, its position, and the count, from which on all rows are padding.
    """

    axis: int
    rows: int

    def infer(self, *operands: TensorType) -> TensorType:
        x = operands[0]
        return TensorType(replaced(x.shape, self.axis, self.rows), x.dtype)

    def evaluate(self, *operands: Array) -> Array:
        """The result if no other iteration has written to it."""
        shape = replaced(operands[0].shape, self.axis, self.rows)
        return self.write(np.zeros(shape, operands[0].dtype), *operands[:2])

    def write(self, whole: Array, x: Array, position: Array) -> Array:
        if 0 <= position.item() < self.rows:
            np.moveaxis(whole, self.axis, 0)[position.item()] = x.squeeze(self.axis)
        return whole


@dataclass(frozen=True)
class End(Control):
    """Ends an iteration.

    Its operands are the `Begin`, the condition for another iteration, each `Carried` with its next
    value after it, and then any other values that are read after the block.
    """

    carried: int
    limit: int = ENDLESS  # of the iterations; a run that needs more fails

    def infer(self, *operands: TensorType) -> TensorType:
        require_condition(operands[1])
        return COUNT


@dataclass(frozen=True)
class Final(Control):
    """A block's value as it is after the block. Its second operand is the `End`.

    If the block did not run, a carried value is its first one, and any other has any content.
    """


@dataclass(frozen=True)
class Advance(Control):
    """The kernel of an `End`: the next index, from the count, the condition and this index."""

    limit: int

    def infer(self, *operands: TensorType) -> TensorType:
        return COUNT

    def evaluate(self, *operands: Array) -> Array:
        count, condition, index = (x.item() for x in operands)
        goes_on = condition and index + 1 < count
        if goes_on and index + 1 >= self.limit:
            raise fault_error(Fault.LOOP_LIMIT)
        return np.array([index + 1 if goes_on else STOPPED], COUNT.dtype)
