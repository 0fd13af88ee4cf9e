"""The ways in which a run can fail on the values of its inputs, and the operator that checks."""

from dataclasses import dataclass
from enum import IntEnum

from tilewright.graph.tensor import Array, Op, ShapeError, TensorType, require_condition


class Fault(IntEnum):
    """Why a run failed. A kernel writes it to the fault flag, and C returns it as the status."""

    BAD_INDEX = 5
    LOOP_LIMIT = 12
    OVER_BOUND = 13
    SHAPE_MISMATCH = 14


_CAUSES = {
    Fault.BAD_INDEX: "an index is out of range",
    Fault.LOOP_LIMIT: "a loop does not end within its limit",
    Fault.OVER_BOUND: "a size that depends on the data passes its bound",
    Fault.SHAPE_MISMATCH: "the shapes of a node's operands do not fit each other",
}


def fault_error(fault: Fault) -> ShapeError:
    """What the reference raises where a kernel would fail the run."""
    return ShapeError(_CAUSES[fault])


def fault_of(error: ShapeError) -> Fault:
    """The fault that an error of the reference stands for. Indices word their own errors."""
    return next((x for x, cause in _CAUSES.items() if cause == str(error)), Fault.BAD_INDEX)


@dataclass(frozen=True)
class Checked(Op):
    """Passes on a small tensor, such as a count, and fails the run unless a condition holds.

    Its operands are the tensor and one boolean. A run goes on after a fault, so the tensor must be
    safe to use either way: clamp a count before checking it.
    """

    fault: Fault

    def infer(self, *operands: TensorType) -> TensorType:
        x, condition = operands
        require_condition(condition)
        return TensorType(x.shape, x.dtype)

    def evaluate(self, *operands: Array) -> Array:
        x, condition = operands
        if not condition.item():
            raise fault_error(self.fault)
        return x
