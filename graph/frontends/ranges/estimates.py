"""Estimates the integers that a graph computes from its data, to bound and to compare them.

An estimate ignores overflows and NaN. A run checks every bound that comes from one.
"""

from collections.abc import Hashable

import numpy as np

from tilewright.graph.frontends.ranges.intervals import Intervals
from tilewright.graph.frontends.ranges.size_values import MOST_SIZES, SIZE_TYPES, SizeValues
from tilewright.graph.model import Node, in_order
from tilewright.graph.ops.basic import Reshape, Slice
from tilewright.graph.ops.control import Control
from tilewright.graph.sizes import Dim, Size, Symbol, symbols_of
from tilewright.graph.tensor import INTEGERS, Array


class Unknown(Symbol):
    """An integer that depends on the data in a way that is no polynomial."""


class Estimates(SizeValues):
    """The elements of small tensors of integers, as polynomials in sizes and unknowns.

    Nodes that compute the same get the same unknowns, so `(i + 4) - i` is 4.
    """

    def __init__(self) -> None:
        super().__init__()
        self._intervals = Intervals()
        self._numbers: dict[Node, int] = {}  # which are equal if the nodes compute the same
        self._forms: dict[Hashable, int] = {}

    def single(self, node: Node) -> Dim:
        """The estimate of a node that holds one integer."""
        dim: Dim = np.asarray(self.of(node)).item()
        return dim

    def _completed(self, node: Node, values: Array | None) -> Array | None:
        if node.dtype not in INTEGERS or node.size > MOST_SIZES:
            return values
        values = np.full(node.shape, None, object) if values is None else values.copy()
        if undecided := [at for at, size in enumerate(values.flat) if size is None]:
            number, (low, high) = self._number(node), self._intervals.of(node)
            for at in undecided:
                values.flat[at] = Size.of(Unknown(f"{number}.{at}", int(low), int(high)))
        return values

    def _number(self, last: Node) -> int:
        for node in in_order([last]):
            if node not in self._numbers:
                self._numbers[node] = self._forms.setdefault(self._form(node), len(self._forms))
        return self._numbers[last]

    def _form(self, node: Node) -> Hashable:
        # The same element is often picked from different lists, such as two shapes.
        is_pick = isinstance(node.op, Slice | Reshape) and node.dtype in SIZE_TYPES
        if is_pick and self.of(node.inputs[0]) is not None:
            return node.dtype, node.shape, *np.asarray(self.of(node)).flat
        if node.inputs and not isinstance(node.op, Control):  # whose value its operands do not fix
            return node.task.key, *(self._numbers[x] for x in node.inputs)
        if node.value is not None and node.size <= MOST_SIZES:
            return node.dtype, node.shape, node.value.tobytes()
        return node


def has_unknowns(dim: Dim) -> bool:
    return any(isinstance(symbol, Unknown) for symbol in symbols_of(dim))
