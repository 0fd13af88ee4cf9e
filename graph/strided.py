"""Strided access: a reshaped, transposed, sliced or broadcast tensor, left in its source."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.graph.tensor import Array, Shape

Run = tuple[int, int]  # size and stride
Axis = tuple[Run, ...]  # an axis that is not evenly spaced has several runs, slowest first


def joined(runs: Sequence[Run]) -> Axis:
    """An axis of as few runs as give the same offsets."""
    axis: list[Run] = []
    for size, stride in runs:
        if axis and axis[-1][1] == size * stride:
            axis[-1] = axis[-1][0] * size, stride
        elif size > 1:
            axis.append((size, stride))
    return tuple(axis)


@dataclass(frozen=True)
class Strided:
    """Where each element of a tensor lies in a stored tensor of the shape `source`."""

    source: Shape
    offset: int  # of the first element
    axes: tuple[Axis, ...]

    @staticmethod
    def whole(shape: Shape) -> "Strided":
        runs = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
        return Strided(shape, 0, tuple(joined([run]) for run in runs))

    @staticmethod
    def fitting(source: Shape, positions: Array) -> "Strided | None":
        """The access of one axis that gives a list of positions, if they are regular enough."""
        runs: list[Run] = []
        while len(positions) > 1:
            stride = int(positions[1] - positions[0])
            uneven = np.diff(positions) != stride
            size = int(uneven.argmax()) + 1 if uneven.any() else len(positions)
            if stride < 0 or len(positions) % size:
                return None
            if (np.diff(positions.reshape(-1, size)) != stride).any():
                return None
            runs.insert(0, (size, stride))
            positions = positions[::size]
        return Strided(source, int(positions[0]), (tuple(runs),))

    @property
    def runs(self) -> Axis:
        """All its elements as one axis."""
        return joined(list(itertools.chain(*self.axes)))

    @property
    def is_reshape(self) -> bool:
        """Whether it has all of the source's elements, in their order."""
        return self.runs == joined([(math.prod(self.source), 1)])

    def keeps_rows(self, shortest: int) -> bool:
        """Whether vectors can be loaded along its last axis, for at least `shortest` elements."""
        if not self.runs or self.is_reshape:
            return True
        size, stride = self.runs[-1]
        return len(self.axes[-1]) <= 1 and stride <= 1 and size >= shortest

    def is_contiguous_along(self, axis: int) -> bool:
        return all(stride == 1 for _, stride in self.axes[axis])

    def by_runs(self) -> "Strided":
        """The same elements with an axis for each run."""
        return replace(self, axes=tuple((run,) for run in self.runs) or ((),))

    def permutation(self) -> Shape | None:
        """The order by which it transposes a reshape of the source, if that is all that it does."""
        by_stride = sorted(range(len(self.axes)), key=lambda a: [-s for _, s in self.axes[a]])
        if not self.transposed(by_stride).is_reshape:
            return None
        return tuple(by_stride.index(axis) for axis in range(len(self.axes)))

    def unbroadcast(self) -> "Strided":
        """The access with size 1 on each axis along which it only repeats."""
        axes = (axis if any(stride for _, stride in axis) else () for axis in self.axes)
        return replace(self, axes=tuple(axes))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    def transposed(self, order: Sequence[int]) -> "Strided":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def broadcast(self, shape: Shape) -> "Strided":
        pairs = zip(self.axes, shape, strict=True)
        return replace(self, axes=tuple(axis or joined([(size, 0)]) for axis, size in pairs))

    def reshaped(self, shape: Shape) -> "Strided | None":
        """The same elements in another shape, or None if an axis would end inside a run."""
        left, axes = list(self.runs), []
        for wanted in shape:
            axis = []
            while wanted > 1:
                size, stride = left.pop(0)
                if (taken := min(size, wanted)) != math.gcd(size, wanted):
                    return None
                if taken < size:
                    left.insert(0, (size // taken, stride))
                axis.append((taken, stride * (size // taken)))
                wanted //= taken
            axes.append(tuple(axis))
        return replace(self, axes=tuple(axes))

    def sliced(self, starts: Shape, steps: Shape, shape: Shape) -> "Strided | None":
        """The elements of a `Slice`, or None if that runs backwards or cuts an uneven axis."""
        offset, axes = self.offset, []
        for axis, whole, *own in zip(self.axes, self.shape, starts, steps, shape, strict=True):
            start, step, size = own
            if (start, step, size) == (0, 1, whole):
                axes.append(axis)
            elif len(axis) > 1 or step < 0:
                return None
            else:
                stride = axis[0][1] if axis else 0
                offset += start * stride
                axes.append(joined([(size, step * stride)]))
        return replace(self, offset=offset, axes=tuple(axes))

    def read(self, stored: Array) -> Array:
        return self._in_place(np.ascontiguousarray(stored)).reshape(self.shape)

    def written(self, array: Array) -> Array:
        """A stored tensor from which `read` gives the array. Its other elements are zero."""
        stored = np.zeros(self.source, array.dtype)
        elements = self._in_place(stored)
        elements[...] = array.reshape(elements.shape)
        return stored

    def _in_place(self, stored: Array) -> Array:
        runs = list(itertools.chain(*self.axes))
        strides = [stride * stored.itemsize for _, stride in runs]
        return as_strided(stored.reshape(-1)[self.offset :], [size for size, _ in runs], strides)
