"""The run-time sizes of one import: their nodes, their conditions, and the arithmetic on them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.graph.builder import Builder, count_node
from tilewright.graph.frontends.ranges.tensor import RangeRefused
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Concat, Gather, Reduce, Reshape, Slice, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.padded import SizeInput
from tilewright.graph.signature import SizeCondition
from tilewright.graph.sizes import (
    Dim,
    Size,
    Symbol,
    bounds,
    exact_quotient,
    larger,
    smaller,
    symbols_of,
)
from tilewright.graph.tensor import Array, ShapeError

MOST_SIZES = 64  # in a tensor whose values are followed
SIZE_TYPES = ("int32", "int64", "bool")
CHECKED_LENGTHS = 256  # at each end of a range, for which a condition is tried when compiling


class _Undecided(Exception):
    """A value is not one polynomial for all the sizes in the ranges."""


class SizeTable:
    """Makes one input for each run-time size, and gathers what the nodes need of the sizes."""

    def __init__(self) -> None:
        self._inputs: dict[Size, Node] = {}
        self._values: dict[Node, Array | None] = {}
        self._conditions: dict[tuple[Dim, Dim, bool], SizeCondition] = {}
        # The symbols on which the work of a layer with weights depends, and those of its windows.
        self.layer_symbols: set[Symbol] = set()
        self.window_symbols: set[Symbol] = set()

    @property
    def conditions(self) -> tuple[SizeCondition, ...]:
        return tuple(self._conditions.values())

    def count(self, size: Dim) -> Node:
        """The node that holds a size."""
        node = count_node(size)
        return self._inputs.setdefault(size, node) if isinstance(size, Size) else node

    def node_of(self, g: Builder, values: Array, dtype: str) -> Node:
        """A node that holds an array of sizes."""
        if not any(isinstance(size, Size) for size in values.flat):
            return g.constant(values, dtype)
        joined = g.concat(list(map(self.count, values.flat)), 0)
        return g.cast(g.reshape(joined, values.shape), dtype)

    def depends_on_sizes(self, node: Node) -> bool:
        values = self.values_of(node)
        return values is not None and any(isinstance(size, Size) for size in values.flat)

    def values_of(self, node: Node) -> Array | None:
        """A small node's elements as sizes, if they follow from sizes and whole numbers alone."""
        values = self._partly_known(node)
        return None if values is None or any(size is None for size in values.flat) else values

    def _partly_known(self, node: Node) -> Array | None:
        """The same, with None for each element that is undecided."""
        if node not in self._values:
            try:
                self._values[node] = np.asarray(self._evaluated(node), object)
            except _Undecided:
                self._values[node] = None
        return self._values[node]

    def _evaluated(self, node: Node) -> Any:
        op = node.op
        if node.size > MOST_SIZES:
            raise _Undecided
        if isinstance(op, SizeInput):
            return [op.size]
        if node.value is not None and node.dtype in (*SIZE_TYPES, "float32"):
            return _ELEMENTWISE["whole"](node.value.astype(object))
        is_cast = op == Elementwise("cast", "float32")  # as for the bounds of a Range of floats
        is_move = isinstance(op, Reshape | Transpose | Slice | Concat)
        if not node.inputs or not (node.dtype in SIZE_TYPES or is_cast or is_move):
            raise _Undecided
        operands = [x for x in map(self._partly_known, node.inputs) if x is not None]
        if len(operands) < len(node.inputs):
            raise _Undecided
        if is_move:
            return op.evaluate(*operands)
        if isinstance(op, Gather) and node.inputs[1].value is not None:
            return op.evaluate(operands[0], node.inputs[1].value)
        if isinstance(op, Reduce) and op.function in ("sum", "prod") and None not in operands[0]:
            return getattr(operands[0], op.function)(axis=op.axes, keepdims=True)
        if op == Elementwise("cast", "bool"):
            return _ELEMENTWISE["xor"](_ELEMENTWISE["equal"](operands[0], 0), 1)
        if isinstance(op, Elementwise) and op.function in _ELEMENTWISE:
            return _ELEMENTWISE[op.function](*operands)
        raise _Undecided

    def require(self, condition: SizeCondition) -> None:
        """Has each call check a condition, unless it always holds.

        A library takes every size in a range, so one that rules out a length of an axis is refused.
        """
        first, second = condition.first, condition.second
        low, high = bounds(second - first)
        key = (first, second, condition.is_equality)
        if key in self._conditions or (low == high == 0 if condition.is_equality else low >= 0):
            return
        symbols, need = symbols_of(first, second), f"it needs {condition.relation}"
        if not symbols:
            raise ShapeError(need)
        if len(symbols) == 1:
            lengths = range(symbols[0].low, symbols[0].high + 1)
            for length in (*lengths[:CHECKED_LENGTHS], *lengths[-CHECKED_LENGTHS:]):
                if not condition.holds({symbols[0].name: length}):
                    raise RangeRefused.of(symbols, f"{need}, which fails for a length of {length}")
        elif condition.is_equality and not (isinstance(first, Size) and isinstance(second, Size)):
            raise RangeRefused.of(symbols, need)
        self._conditions[key] = condition


def _whole(number: float) -> int:
    if not float(number).is_integer():
        raise _Undecided
    return int(number)


def _number(size: Dim) -> int:
    if isinstance(size, Size):
        raise _Undecided
    return size


def _is_negative(size: Dim) -> int:
    low, high = bounds(size)
    if low < 0 <= high:
        raise _Undecided
    return int(high < 0)


def _equal(a: Dim, b: Dim) -> int:
    low, high = bounds(a - b)
    if low <= 0 <= high and low != high:
        raise _Undecided
    return int(low == 0)


def _divided(a: Dim, b: Dim) -> Dim:
    """Divides as ONNX does, towards zero. An integer over zero gives zero."""
    if bounds(b)[0] <= 0:
        raise _Undecided
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if max(map(abs, bounds(a))) < bounds(b)[0]:
        return 0
    return -(-a // _number(b)) if _is_negative(a) else a // _number(b)


_FUNCTIONS: Mapping[str, Callable[..., Dim]] = {
    "whole": _whole,
    "cast": lambda a: a,
    "neg": lambda a: -a,
    "abs": lambda a: larger(a, -a),
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _divided,
    "min": smaller,
    "max": larger,
    "equal": _equal,
    "less": lambda a, b: _is_negative(a - b),
    "less_equal": lambda a, b: _is_negative(a - b - 1),
    "and": lambda a, b: _number(a) & _number(b),
    "or": lambda a, b: _number(a) | _number(b),
    "xor": lambda a, b: _number(a) ^ _number(b),
    "where": lambda condition, a, b: a if _number(condition) else b,
}


def _element(name: str, *operands: Any) -> Dim | None:
    """One element of a function's result, or None if it is undecided."""
    if name == "and" and 0 in operands:
        return 0
    needed = operands[:1] if name == "where" else operands
    try:
        return None if None in needed else _FUNCTIONS[name](*operands)
    except _Undecided:
        return None


_ELEMENTWISE = {
    name: np.vectorize(functools.partial(_element, name), otypes=[object]) for name in _FUNCTIONS
}
