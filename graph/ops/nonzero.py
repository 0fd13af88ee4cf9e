"""The operator that lists where a mask is true."""

from dataclasses import dataclass

import numpy as np

from tilewright.graph.tensor import Array, Op, TensorType, require


@dataclass(frozen=True)
class NonZero(Op):
    """The coordinates of a mask's true elements in row-major order, as [rank, size of the mask].

    The columns after the last true element's are padding.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        (mask,) = operands
        require(mask.dtype == "bool" and mask.rank > 0, f"{mask} is no mask")
        return TensorType((mask.rank, mask.size), "int64")

    def evaluate(self, *operands: Array) -> Array:
        (mask,) = operands
        found = np.array(np.nonzero(mask), np.int64)
        return np.pad(found, ((0, 0), (0, mask.size - found.shape[1])))
