"""The operator that writes into a tensor at indices that arrive at run time."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from tilewright.graph.tensor import Array, Op, Shape, TensorType, replaced, require

REDUCTIONS: Mapping[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


@dataclass(frozen=True)
class IndexedUpdates(Op):
    """The base of the operators whose operands are a tensor, indices, and updates for those places.

    The indices are [updates, len(axes)]. The updates have the tensor's shape, except that the first
    of `axes` lists them and the others have size 1. If some of them are padding, a fourth operand
    has a flag for each that tells whether it is true. A negative index counts from the end.

    With `per_element`, each element of the updates has an index of its own on one axis, and keeps
    its other coordinates. The indices then have the updates' shape, and the flags broadcast to it.
    """

    axes: Shape  # that the indices are coordinates on
    per_element: bool = False

    def attributes(self) -> dict[str, object]:
        values = {x.name: (getattr(self, x.name), x.default) for x in fields(self)}
        return {"attributes": {name: own for name, (own, usual) in values.items() if own != usual}}

    def updates_shape(self, shape: Shape, count: int) -> Shape:
        own = dict.fromkeys(self.axes, 1) | {self.axes[0]: count}
        return tuple(own.get(axis, size) for axis, size in enumerate(shape))

    def _places(self, indices: Array, shape: Shape) -> list[Array]:
        """The coordinates in the tensor of each element of updates that have this shape."""
        places = list(np.indices(shape, sparse=True))
        for column, axis in enumerate(self.axes):
            places[axis] = indices if self.per_element else self._listed(indices[:, column], shape)
        return [np.broadcast_to(place, shape) for place in places]

    def _listed(self, values: Array, shape: Shape) -> Array:
        """A value for each update, in a shape that broadcasts against the updates."""
        return values.reshape(replaced((1,) * len(shape), self.axes[0], len(values)))


@dataclass(frozen=True)
class Scatter(IndexedUpdates):
    """Replaces parts of a tensor by updates, or combines the two, in the order of the updates.

    The result may share its memory with the tensor.
    """

    reduction: str | None = None  # one of REDUCTIONS

    def infer(self, *operands: TensorType) -> TensorType:
        x, indices, updates = operands[:3]
        require(indices.dtype.startswith("int"), f"its indices are {indices.dtype}, not integers")
        shape = indices.shape if self.per_element else self.updates_shape(x.shape, indices.shape[0])
        fits = (updates.shape, updates.dtype) == (shape, x.dtype)
        require(fits, f"its updates are {updates}, not {TensorType(shape, x.dtype)}")
        return TensorType(x.shape, x.dtype)

    def evaluate(self, *operands: Array) -> Array:
        x, indices, updates, *flags = operands
        result, places = x.copy(), self._places(indices, updates.shape)
        for flag in flags:
            own = flag if self.per_element else self._listed(flag, updates.shape)
            are_true = np.broadcast_to(own, updates.shape)
            updates, places = updates[are_true], [place[are_true] for place in places]
        for axis in self.axes:
            inside = (-x.shape[axis] <= places[axis]) & (places[axis] < x.shape[axis])
            require(bool(inside.all()), f"an index lies outside {list(x.shape)}")
        if self.reduction:
            with np.errstate(all="ignore"):
                REDUCTIONS[self.reduction].at(result, tuple(places), updates)
        else:
            result[tuple(places)] = updates
        return result


@dataclass(frozen=True)
class Overwritten(IndexedUpdates):
    """The parts of a tensor that a `Scatter` of the same operands changes, listed as updates.

    Scattering them undoes it. The entry of an update that is padding or out of range is padding.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[2].shape, operands[2].dtype)

    def evaluate(self, *operands: Array) -> Array:
        x, indices, updates, *_ = operands
        return np.asarray(x[tuple(map(np.mod, self._places(indices, updates.shape), x.shape))])
