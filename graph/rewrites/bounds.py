"""Which elements of a tensor are padding, and how that looks through a strided access."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.graph import sizes
from tilewright.graph.model import Node, unreshaped
from tilewright.graph.ops.padded import ComputedSize, SizeInput
from tilewright.graph.sizes import Dim, Dims
from tilewright.graph.strided import Strided, joined
from tilewright.graph.task import Operand
from tilewright.graph.tensor import Array, Shape, inverse


class _Run(NamedTuple):
    """A run of an access, with its stride in the source and in the access's own flat index."""

    size: int
    stride: int
    own_stride: int


@dataclass(frozen=True)
class Bound:
    """The element at flat index `i` is padding if `i // stride % size` is `count` or more.

    A reshape keeps each element's flat index, and so each bound.
    """

    stride: int
    size: int
    count: Dim
    is_filled: bool = False  # by a mask, so that these elements must be computed all the same

    @property
    def period(self) -> int:
        return self.stride * self.size

    def through(self, access: Strided) -> "Bound | None":
        """The bound of a source as one on the tensor that an access reads, within a single axis.

        Returns None if the access does not step along the digit, or if a step can carry over.
        """
        runs = [run for run in self._split(access) if run.stride % self.period]
        along = [run for run in runs if run.stride % self.stride == 0]
        below = [run for run in runs if run.stride % self.stride]
        start, inner = divmod(access.offset % self.period, self.stride)
        if not along or inner + _reach(below) >= self.stride:
            return None
        if start + _reach(along) // self.stride >= self.size:
            return None
        slowest = max(along, key=lambda run: run.stride)
        step = slowest.stride // self.stride
        count = (self.count - start + (step - 1)) // step
        return Bound(slowest.own_stride, slowest.size, count, self.is_filled)

    def gathered(self, positions: Array) -> "Bound | None":
        """The bound of a list as one on its elements at some positions, if these keep the digit."""
        digits = positions // self.stride % self.size
        stride = int(np.argmax(digits > 0))
        if not stride or len(digits) % (stride * self.size):
            return None
        is_kept = np.array_equal(digits, np.arange(len(digits)) // stride % self.size)
        return replace(self, stride=stride) if is_kept else None

    def _split(self, access: Strided) -> Iterator[_Run]:
        """The runs of an access, cut where one goes over either end of the digit."""
        own_stride = math.prod(access.shape)
        for size, stride in itertools.chain(*access.axes):
            for edge in (self.period, self.stride):
                if stride < edge < size * stride and edge % stride == size * stride % edge == 0:
                    outer, size = size * stride // edge, edge // stride
                    own_stride //= outer
                    yield _Run(outer, edge, own_stride)
            own_stride //= size
            yield _Run(size, stride, own_stride)


def _reach(runs: Iterable[_Run]) -> int:
    return sum((run.size - 1) * run.stride for run in runs)


def all_through(bounds: Iterable[Bound], access: Strided) -> list[Bound]:
    return [seen for bound in bounds if (seen := bound.through(access))]


def on_separate_digits(bounds: Iterable[Bound]) -> list[Bound]:
    """Those of some bounds that can leave out an element and do not overlap, slowest first."""
    kept: list[Bound] = []
    for bound in sorted(bounds, key=lambda own: (own.is_filled, -own.size)):
        is_apart = all(bound.stride % x.period == 0 or x.stride % bound.period == 0 for x in kept)
        if is_apart and bound.size > max(1, sizes.bounds(bound.count)[0]):
            kept.append(bound)
    return sorted(kept, key=lambda bound: -bound.stride)


def access_of(operand: Operand) -> Strided:
    """Where an operand's elements lie in its node's value, not counting any gaps in that."""
    if operand.access:
        return operand.access
    stored = Strided.whole(operand.stored_shape)
    return stored.transposed(inverse(operand.layout)) if operand.layout else stored


def with_only_axes(access: Strided, kept: Container[int], shape: Shape) -> Strided:
    """An access in another shape, which stays at the start of every axis that is not kept."""
    axes = (access.axes[at] if at in kept else joined([(n, 0)]) for at, n in enumerate(shape))
    return replace(access, axes=tuple(axes))


def in_source(bounds: Iterable[Bound], access: Strided) -> list[Bound]:
    """The bounds of a tensor that an access reads, as bounds on its source.

    There are none unless it reads all of the source. An element that it repeats counts only if all
    the repetitions do.
    """
    runs, size = access.runs, math.prod(access.source)
    own = [_Run(*run, math.prod(n for n, _ in runs[at + 1 :])) for at, run in enumerate(runs)]
    own.sort(key=lambda run: (run.stride != 0, -run.stride))  # the repetitions, then stored order
    if joined([run[:2] for run in own if run.stride]) != joined([(size, 1)]):
        return []
    inverted = Strided(access.shape, 0, (tuple((run.size, run.own_stride) for run in own),))
    return [bound for bound in all_through(bounds, inverted) if bound.period <= size]


def on_axis(shape: Shape, axis: int, count: Dim) -> Bound:
    return Bound(math.prod(shape[axis + 1 :]), shape[axis], count)


def of_true_shape(padded: Shape, true: Dims) -> list[Bound]:
    """The bounds of a tensor whose true part lies in the corner."""
    bounds = (on_axis(padded, axis, count) for axis, count in enumerate(true))
    return on_separate_digits(bounds) if all(padded) else []


def count_in(node: Node) -> Dim | None:
    """The size that an operand holds, if that is known."""
    source = unreshaped(node)
    if isinstance(source.op, SizeInput | ComputedSize) and not source.task.epilogue:
        return source.op.size
    return None if source.value is None else int(source.value.item())
