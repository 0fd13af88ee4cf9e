"""A tensor of a run-time shape, as a node of a fixed shape that is padded."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.graph.model import Node, in_order
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.padded import SizeInput
from tilewright.graph.sizes import DataSymbol, Dim, Dims, Size, Symbol, bounds, product, symbols_of
from tilewright.graph.tensor import ShapeError


class RangeRefused(ShapeError):
    """A node cannot work on all the sizes in a range."""

    @staticmethod
    def of(symbols: Iterable[Symbol], cause: str) -> "RangeRefused":
        symbols = list(symbols)
        if nodes := dict.fromkeys(repr(x.node) for x in symbols if isinstance(x, DataSymbol)):
            return DataSizeRefused(
                f"an axis cannot have the size of {' or '.join(nodes)}, which is computed at run "
                f"time from the data: {cause}"
            )
        names = " or ".join(repr(symbol.name) for symbol in symbols)
        return RangeRefused(f"the axis {names} cannot have a range: {cause}")


class DataSizeRefused(RangeRefused):
    """A node cannot work on a size that depends on the data."""


class NeedsPadding(Exception):
    """A model has a size that depends on the data, so it has no graph of fixed true shapes."""


@dataclass(frozen=True)
class PaddedDigit:
    """A digit of an axis's index, which has room for `capacity` values and uses `size` of them."""

    size: Dim
    capacity: int

    @staticmethod
    def of(size: Dim) -> "PaddedDigit":
        """The digit with just enough room."""
        low, high = bounds(size)
        return PaddedDigit(high if low == high else size, high)

    @property
    def is_padded(self) -> bool:
        return isinstance(self.size, Size)


# The digits of an axis, slowest first. A reshape that merges [batch, tokens] moves no data, so the
# merged axis has two digits, and gaps between the samples.
Axis = tuple[PaddedDigit, ...]
Axes = tuple[Axis, ...]


def size_inputs_of(node: Node) -> list[Size]:
    """The sizes that a value is computed from, or none if it also depends on data."""
    sources = [x.op for x in in_order([node]) if isinstance(x.op, Input)]
    sizes = [op.size for op in sources if isinstance(op, SizeInput)]
    return sizes if len(sizes) == len(sources) else []


def axis_of_digits(*digits: PaddedDigit) -> Axis:
    """An axis of as few digits as give the same positions."""
    merged: list[PaddedDigit] = []
    for digit in digits:
        if merged and not digit.is_padded:
            merged[-1] = PaddedDigit(
                merged[-1].size * digit.size, merged[-1].capacity * digit.capacity
            )
        elif digit.size != 1:
            merged.append(digit)
    return tuple(merged)


def axis_of_size(size: Dim) -> Axis:
    return axis_of_digits(PaddedDigit.of(size))


def size_of(axis: Axis) -> Dim:
    return product(digit.size for digit in axis)


def capacity_of(axis: Axis) -> int:
    return math.prod(digit.capacity for digit in axis)


def is_padded(axis: Axis) -> bool:
    return any(digit.is_padded for digit in axis)


@dataclass(frozen=True)
class PaddedTensor:
    """A node, and where the true elements lie along each of its axes."""

    node: Node
    axes: Axes

    def __post_init__(self) -> None:
        assert self.node.shape == tuple(map(capacity_of, self.axes))

    @staticmethod
    def fixed(node: Node) -> "PaddedTensor":
        return PaddedTensor(node, tuple(map(axis_of_size, node.shape)))

    @property
    def dims(self) -> Dims:
        return tuple(map(size_of, self.axes))

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_of(*self.dims)

    @property
    def is_padded(self) -> bool:
        return any(map(is_padded, self.axes))

    def axes_with(self, position: int, *axes: Axis) -> Axes:
        """Its axes, with others in place of one."""
        return (*self.axes[:position], *axes, *self.axes[position + 1 :])
