"""Follows the arithmetic that a graph does on sizes, as polynomials."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Concat, Gather, Reduce, Reshape, Slice, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.padded import ComputedSize, SizeInput
from tilewright.graph.sizes import Dim, Size, bounds, exact_quotient, larger, smaller
from tilewright.graph.tensor import FLOATS, Array

MOST_SIZES = 64  # in a tensor whose values are followed
SIZE_TYPES = ("int32", "int64", "bool")


class _Undecided(Exception):
    """A value is not one polynomial for all the sizes in the ranges."""


class SizeValues:
    """The elements of small tensors as sizes, each worked out once."""

    def __init__(self) -> None:
        self._values: dict[Node, Array | None] = {}

    def of(self, node: Node) -> Array | None:
        """A small node's elements as sizes, if they follow from sizes and whole numbers alone."""
        values = self._partly_known(node)
        return None if values is None or any(size is None for size in values.flat) else values

    def _partly_known(self, node: Node) -> Array | None:
        """A small node's elements as sizes, with None for each that is undecided."""
        if node not in self._values:
            try:
                values = np.asarray(self._evaluated(node), object)
            except _Undecided:
                values = None
            self._values[node] = self._completed(node, values)
        return self._values[node]

    def _completed(self, node: Node, values: Array | None) -> Array | None:
        """A node's values, with whatever a subclass puts in place of the undecided ones."""
        return values

    def _evaluated(self, node: Node) -> Any:
        op = node.op
        if node.size > MOST_SIZES:
            raise _Undecided
        if isinstance(op, SizeInput | ComputedSize):
            return [op.size]
        if node.value is not None and node.dtype in (*SIZE_TYPES, *FLOATS):
            return _ELEMENTWISE["whole"](node.value.astype(object))
        is_cast = op in [Elementwise("cast", own) for own in FLOATS]  # as for a Range of floats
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
        if isinstance(op, Reduce) and op.function in _REDUCERS and None not in operands[0]:
            reducer, values = np.frompyfunc(_FUNCTIONS[_REDUCERS[op.function]], 2, 1), operands[0]
            for axis in op.axes if values.size else ():
                values = reducer.reduce(values, axis, keepdims=True)
            if values.shape == node.shape:
                return values
        if op == Elementwise("cast", "bool"):
            return _ELEMENTWISE["xor"](_ELEMENTWISE["equal"](operands[0], 0), 1)
        if isinstance(op, Elementwise) and op.function in _ELEMENTWISE:
            return _ELEMENTWISE[op.function](*operands)
        raise _Undecided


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


_REDUCERS = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}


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
