"""Winograd's minimal filtering along one axis, by the Toom-Cook construction.

F(m, r) makes m outputs of an r-tap filter from m + r - 1 products. Each product belongs to a point
at which polynomials are evaluated; the last point is infinity.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import polynomial

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import negate
from tilewright.codegen.ir import Value
from tilewright.graph.tensor import Array

_ROOT = math.sqrt(2)
# The finite points, by the number of products. Opposite points share their arithmetic, and points
# near one keep rounding small. With more than six products it would grow too large.
POINTS = {
    1: (),
    2: (0.0,),
    3: (0.0, 1.0),
    4: (0.0, 1.0, -1.0),
    5: (0.0, 1.0, -1.0, 2.0),
    6: (0.0, 1 / _ROOT, -1 / _ROOT, _ROOT, -_ROOT),
}
MOST_PRODUCTS = max(POINTS)

Line = Sequence[Value]


@dataclass(frozen=True)
class Filtering:
    """The transforms of F(outputs, taps) along one axis."""

    outputs: int
    taps: int

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def _points(self) -> tuple[float, ...]:
        return POINTS[self.products]

    def kernel_matrix(self) -> Array:
        """The weight transform, as a matrix [products, taps].

        It evaluates the filter at each point, and includes the divisions of the interpolation.
        """
        rows = [
            [p**tap / math.prod(p - q for q in self._points if q != p) for tap in range(self.taps)]
            for p in self._points
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def spread(self, data: Line) -> list[Value]:
        """Applies the input transform to one line of a tile.

        Each result weighs the data by the polynomial whose roots are all the other points. For
        opposite points its even and odd parts are the same, but for sign.
        """
        results = []
        for point in (*self._points, math.inf):
            weights = _with_roots(tuple(p for p in self._points if p != point))
            parts = []
            for parity in (0, 1):
                terms = [
                    (w, x) for w, x in zip(weights[parity::2], data[parity::2], strict=False) if w
                ]
                if terms:
                    scale = terms[-1][0]
                    parts.append((scale, _weighted([(w / scale, x) for w, x in terms])))
            results.append(_weighted(parts))
        return results

    def gather(self, products: Line) -> list[Value]:
        """The output transform: output i weighs each product by its point to the power i."""
        at = dict(zip(self._points, products, strict=False))
        results = []
        for power in range(self.outputs):
            terms = [(1.0, products[-1])] if power == self.outputs - 1 else []
            for point, value in at.items():
                if point > 0 and -point in at:
                    value = value - at[-point] if power % 2 else value + at[-point]
                if point >= 0 and point**power:
                    terms.append((point**power, value))
            results.append(_weighted(terms))
        return results


@cache
def _with_roots(roots: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(polynomial.polyfromroots(roots).round(12).tolist())


def _weighted(terms: Sequence[tuple[float, Value]]) -> Value:
    """A weighted sum in one operation for each term, or one fewer if a weight is 1."""
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    if weight != 1:
        total = negate(total) if weight == -1 else total * float(weight)
    for weight, x in rest:
        total = (
            total + x if weight == 1 else total - x if weight == -1 else ir.fma(x, weight, total)
        )
    return total


def both_ways(
    down: Callable[[Line], list[Value]],
    across: Callable[[Line], list[Value]],
    columns: Sequence[Line],
) -> list[list[Value]]:
    """Transforms each column of a tile, then each row of that. Returns rows."""
    return [across(row) for row in zip(*map(down, columns), strict=True)]
