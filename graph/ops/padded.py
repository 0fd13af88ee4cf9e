"""The operators of a graph whose tensors are padded to their largest sizes.

Padding has any content, NaN included. These operators keep it from reaching a true result.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from tilewright.graph.ops.basic import Input
from tilewright.graph.sizes import Size, symbols_of, value_of
from tilewright.graph.tensor import Array, Op, Shape, TensorType, replaced

COUNT = TensorType((1,), "int64")  # the type of a run-time size
# The outputs past the last true one that a kernel's tile may compute. Stale data under those would
# do no harm, but it could change how Winograd rounds their neighbours from call to call.
OVERHANG = 12


@dataclass(frozen=True)
class SizeInput(Input):
    """An input that holds the value of a run-time size. The library computes it for each call.

    Its name among the graph's inputs is `input_name`, and a graph has one node for each size.
    """

    size: Size

    @property
    def input_name(self) -> str:
        return f"size {self.size}"


@dataclass(frozen=True)
class ComputedSize(Op):
    """Holds the value of a size that depends on the data. It has an operand for each symbol.

    If the size is a single `DataSymbol`, its operand is the count that defines that symbol.
    """

    size: Size

    def infer(self, *operands: TensorType) -> TensorType:
        return COUNT

    def evaluate(self, *operands: Array) -> Array:
        lengths = {s.name: x.item() for s, x in zip(symbols_of(self.size), operands, strict=True)}
        return np.array([value_of(self.size, lengths)], COUNT.dtype)


@dataclass(frozen=True)
class Mask(Op):
    """Keeps the first `count` elements along an axis, and replaces the others by a value.

    Its operands are the tensor and the count. It precedes whatever mixes elements along that axis.
    With a `halo`, only that many elements must be replaced, and the rest remain padding.
    """

    axis: int
    value: float
    halo: int | None = None
    in_place: bool = False  # its result has its operand's memory, so it writes only the halo

    def attributes(self) -> dict[str, object]:
        if self.halo is None:
            return {"attributes": {"axis": self.axis, "value": self.value}}
        return super().attributes()

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape, operands[0].dtype)

    def evaluate(self, *operands: Array) -> Array:
        x, count = operands
        result = x.copy()
        np.moveaxis(result, self.axis, 0)[count.item() :] = self.value
        return result


@dataclass(frozen=True)
class Append(Op):
    """Joins the true parts of two tensors along an axis, into one that is padded to `capacity`.

    Its operands are the two tensors, and then their two counts, whose sum is at most the capacity.
    If the first tensor has that capacity, it may share its memory with the result.
    """

    axis: int
    capacity: int

    def infer(self, *operands: TensorType) -> TensorType:
        first = TensorType(operands[0].shape, operands[0].dtype)
        return replace(first, shape=replaced(first.shape, self.axis, self.capacity))

    def evaluate(self, *operands: Array) -> Array:
        first, second, *counts = operands
        pairs = zip((first, second), counts, strict=True)
        joined = np.concatenate([np.moveaxis(x, self.axis, 0)[: n.item()] for x, n in pairs])
        result = np.zeros(replaced(first.shape, self.axis, self.capacity), first.dtype)
        np.moveaxis(result, self.axis, 0)[: len(joined)] = joined
        return result


@dataclass(frozen=True)
class Regroup(Op):
    """Moves the true elements of the last axis from one set of padded digits into another.

    Each set is given by its capacities, slowest first. The operands are the tensor, and then the
    true size of every digit. The elements keep their order, as in a reshape.
    """

    old: Shape
    new: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((*operands[0].shape[:-1], math.prod(self.new)), operands[0].dtype)

    def evaluate(self, *operands: Array) -> Array:
        x, *counts = operands
        corner, count = [slice(max(n.item(), 0)) for n in counts], len(self.old)
        sources, targets = (
            np.arange(math.prod(digits)).reshape(digits)[tuple(true)].ravel()
            for digits, true in ((self.old, corner[:count]), (self.new, corner[count:]))
        )
        result = np.zeros((*x.shape[:-1], math.prod(self.new)), x.dtype)
        result[..., targets[: len(sources)]] = x[..., sources[: len(targets)]]
        return result


@dataclass(frozen=True)
class Truncate(Op):
    """Says that only the first `count` elements along an axis are true, as the data decides.

    Its operands are the tensor and the count, which lies between 0 and the length of that axis. A
    converter may return it, and the importer then gives that axis a size of its own. It stays in
    the graph as the place where that padding starts.
    """

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape, operands[0].dtype)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]
