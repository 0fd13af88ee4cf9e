"""The results of operators where a tensor has no elements. They are known when compiling."""

from collections.abc import Sequence

import numpy as np

from tilewright.graph.ops.basic import Gather, Pad, Reduce
from tilewright.graph.ops.layers import Layer, highest, lowest
from tilewright.graph.ops.padded import Truncate
from tilewright.graph.tensor import Array, Op, TensorType, require


def result_of_nothing(op: Op, operands: Sequence[TensorType], result: TensorType) -> Array | None:
    """An operator's result if that is empty, or if it reads no element. Otherwise None."""
    if isinstance(op, Truncate):  # its true shape is still to be found
        return None
    value = _filling(op, operands) if result.size else 0
    return None if value is None else np.broadcast_to(np.array(value, result.dtype), result.shape)


def _filling(op: Op, operands: Sequence[TensorType]) -> float | None:
    """The value of all elements of a result for which the operator reads none."""
    if isinstance(op, Pad):
        return op.value if op.keeps_nothing(operands[0].shape) else None
    if all(x.size for x in operands):
        return None
    require(not isinstance(op, Gather), f"an index lies outside {list(operands[0].shape)}")
    if isinstance(op, Reduce):
        dtype = operands[0].dtype
        return {"max": lowest(dtype), "min": highest(dtype), "prod": 1}.get(op.function, 0)
    return 0 if isinstance(op, Layer) else None
