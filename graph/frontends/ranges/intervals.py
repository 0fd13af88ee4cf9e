"""Finds the least and the most that the elements of a tensor can be, by interval arithmetic."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Concat, Gather, Pad, Reduce, Reshape, Slice, Transpose
from tilewright.graph.ops.control import Begin, Captured
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.faults import Checked
from tilewright.graph.ops.padded import Append, ComputedSize, Mask, SizeInput, Truncate
from tilewright.graph.sizes import bounds
from tilewright.graph.tensor import INTEGERS

Interval = tuple[float, float]  # both ends are inclusive
ANY: Interval = (-math.inf, math.inf)
DEEPEST = 48  # nodes that are followed back from a value


class Intervals:
    """An interval for all elements of each tensor, worked out once. That of integers is finite."""

    def __init__(self) -> None:
        self._found: dict[Node, Interval] = {}

    def of(self, node: Node, depth: int = DEEPEST) -> Interval:
        if not depth:
            return _within_type(ANY, node.dtype)
        if node not in self._found:
            self._found[node] = _within_type(self._derived(node, depth - 1), node.dtype)
        return self._found[node]

    def _derived(self, node: Node, depth: int) -> Interval:
        def operand(position: int) -> Interval:
            return self.of(node.inputs[position], depth)

        if node.value is not None and node.size:
            return node.value.min().item(), node.value.max().item()
        match node.op:
            case SizeInput(size=size) | ComputedSize(size):
                return bounds(size)
            case Reshape() | Transpose() | Slice() | Gather() | Checked() | Truncate():
                return operand(0)
            case Captured():
                return operand(0)
            case Begin():
                return 0, max(operand(0)[1] - 1, 0)
            case Mask(value=value) | Pad(value=value):
                return _union(operand(0), (value, value))
            case Append():
                return _union(operand(0), operand(1))
            case Concat():
                return _union(*map(operand, range(len(node.inputs))))
            case Reduce("min" | "max" | "mean"):
                return operand(0)
            case Reduce("sum") if node.size:
                terms = node.inputs[0].size // node.size
                return _at_corners(_product, operand(0), (terms, terms))
            case Elementwise(function) if function in _FUNCTIONS and node.dtype != "bool":
                return _FUNCTIONS[function](*map(operand, range(len(node.inputs))))
        return ANY


def _within_type(interval: Interval, dtype: str) -> Interval:
    low, high = ANY if any(map(math.isnan, interval)) else interval
    if dtype == "bool":
        return 0, 1
    if dtype not in INTEGERS:
        return low, high
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if most < 2**16 and not least <= low <= high <= most:  # so it may well wrap around
        return least, most
    return int(min(max(low, least), most)), int(min(max(high, least), most))


def _union(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _at_corners(function: Callable[..., float], *operands: Interval) -> Interval:
    """The interval of a function that is monotonic in each operand."""
    values = [function(*corner) for corner in itertools.product(*operands)]
    return ANY if any(map(math.isnan, values)) else (min(values), max(values))


def _product(a: float, b: float) -> float:
    return a * b if a and b else 0


def _quotient(a: Interval, b: Interval) -> Interval:
    return ANY if b[0] <= 0 <= b[1] else _at_corners(lambda x, y: x / y, a, b)


def _rounded(function: Callable[[float], float]) -> Callable[[Interval], Interval]:
    return lambda a: _at_corners(lambda x: x if math.isinf(x) else function(x), a)


_FUNCTIONS: Mapping[str, Callable[..., Interval]] = {
    "cast": lambda a: a,
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: _at_corners(_product, a, b),
    "div": _quotient,
    "min": lambda a, b: _at_corners(min, a, b),
    "max": lambda a, b: _at_corners(max, a, b),
    "where": lambda _, a, b: _union(a, b),
    "floor": _rounded(math.floor),
    "ceil": _rounded(math.ceil),
    "round": _rounded(round),
    "sigmoid": lambda _: (0, 1),
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), lambda _: (-1, 1)),
}
