"""The operator that sorts along an axis, and so also finds the k best."""

from dataclasses import dataclass

import numpy as np

from tilewright.graph.tensor import Array, Op, TensorType, replaced, require


@dataclass(frozen=True)
class ArgSort(Op):
    """The positions along an axis in the order of their values, or the first `most` of those.

    Equal values keep their order in either direction. NaN ranks above infinity, and -0 equals 0.

    Its operands are the tensor and up to two counts: the true length of a padded axis, and how many
    positions are wanted in this run. Zeros follow the last position.
    """

    axis: int
    descending: bool = False
    most: int | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        shape = operands[0].shape
        most = shape[self.axis] if self.most is None else self.most
        require(0 <= most <= shape[self.axis], f"it cannot take {most} from {list(shape)}")
        return TensorType(replaced(shape, self.axis, most), "int64")

    def evaluate(self, *operands: Array) -> Array:
        x = np.moveaxis(operands[0], self.axis, -1)
        counts: list[int] = [count.item() for count in operands[1:]]
        result = np.zeros_like(x[..., : self.most], np.int64)
        order = stable_order(x[..., : counts[0]] if counts else x, self.descending)
        count = min([np.size(result, -1), *counts])
        result[..., :count] = order[..., :count]
        return np.moveaxis(result, -1, self.axis)


def stable_order(x: Array, descending: bool) -> Array:
    """The positions along the last axis, sorted by value and then by position."""
    if not descending:
        return np.argsort(x, kind="stable")
    return np.asarray(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1])
