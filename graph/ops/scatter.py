"""The operator that writes into a tensor at indices that arrive at run time."""

from dataclasses import dataclass

import numpy as np

from tilewright.graph.tensor import Array, Op, Shape, TensorType, require


@dataclass(frozen=True)
class Scatter(Op):
    """Replaces parts of a tensor by a list of updates. Of two for one place, the later stays.

    Its operands are the tensor, the indices [updates, len(axes)], the updates, and if some of those
    are padding, a flag for each that tells whether it is true. The updates have the tensor's shape,
    except that the first of `axes` lists them and the others have size 1. A negative index counts
    from the end. The result may share its memory with the tensor.
    """

    axes: Shape  # that the indices are coordinates on

    def infer(self, *operands: TensorType) -> TensorType:
        x, indices, updates = operands[:3]
        require(indices.dtype.startswith("int"), f"its indices are {indices.dtype}, not integers")
        wanted = TensorType(self.updates_shape(x.shape, indices.shape[0]), x.dtype)
        fits = (updates.shape, updates.dtype) == (wanted.shape, wanted.dtype)
        require(fits, f"its updates are {updates}, not {wanted}")
        return TensorType(x.shape, x.dtype)

    def updates_shape(self, shape: Shape, count: int) -> Shape:
        own = dict.fromkeys(self.axes, 1) | {self.axes[0]: count}
        return tuple(own.get(axis, size) for axis, size in enumerate(shape))

    def evaluate(self, *operands: Array) -> Array:
        x, indices, updates, *flags = operands
        result, leading = x.copy(), range(len(self.axes))
        places, listed = (np.moveaxis(own, self.axes, leading) for own in (result, updates))
        sizes = np.array(places.shape[: len(leading)])
        for at in np.flatnonzero(*flags) if flags else range(len(indices)):
            inside = (-sizes <= indices[at]) & (indices[at] < sizes)
            require(bool(inside.all()), f"an index lies outside {list(x.shape)}")
            places[tuple(indices[at])] = listed[at].reshape(places.shape[len(leading) :])
        return result


@dataclass(frozen=True)
class Overwritten(Op):
    """The parts of a tensor that a `Scatter` of the same operands replaces, listed as updates.

    Scattering them undoes it. The entry of an update that is padding or out of range is padding.
    """

    axes: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[2].shape, operands[2].dtype)

    def evaluate(self, *operands: Array) -> Array:
        x, indices, updates, *_ = operands
        result, leading = np.zeros_like(updates), range(len(self.axes))
        places, listed = (np.moveaxis(own, self.axes, leading) for own in (x, result))
        for at, place in enumerate(indices % places.shape[: len(leading)]):
            listed[at] = places[tuple(place)]
        return result
