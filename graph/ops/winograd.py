"""The matrices of Winograd's minimal filtering along one axis, by the Toom-Cook construction.

F(m, r) makes m outputs of an r-tap filter from m + r - 1 products. Each product belongs to a point
at which polynomials are evaluated; the last point is infinity.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import polynomial

from tilewright.graph.tensor import Array

_ROOT = math.sqrt(2)
# The finite points, by the number of products. Opposite points share their arithmetic, and points
# near one keep rounding small.
POINTS = {
    1: (),
    2: (0.0,),
    3: (0.0, 1.0),
    4: (0.0, 1.0, -1.0),
    5: (0.0, 1.0, -1.0, 2.0),
    6: (0.0, 1 / _ROOT, -1 / _ROOT, _ROOT, -_ROOT),
    7: (0.0, 1.0, -1.0, 0.5, -0.5, 2.0),
    8: (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0),
}
MOST_PRODUCTS = 6  # without an error budget, since more would round more than float32 should
MOST_LINE_PRODUCTS = 8  # in 1-D, where no second transform multiplies the error of the first


@dataclass(frozen=True)
class Filtering:
    """F(outputs, taps) along one axis."""

    outputs: int
    taps: int

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def points(self) -> tuple[float, ...]:
        return POINTS[self.products]

    def kernel_matrix(self) -> Array:
        """The weight transform, as a matrix [products, taps].

        It evaluates the filter at each point, and includes the divisions of the interpolation.
        """
        rows = [
            [p**tap / math.prod(p - q for q in self.points if q != p) for tap in range(self.taps)]
            for p in self.points
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def input_matrix(self) -> Array:
        """The input transform [products, products].

        Each row has the coefficients of the polynomial whose roots are all the other points.
        """
        others = [tuple(p for p in self.points if p != own) for own in (*self.points, math.inf)]
        return np.array([(*_with_roots(roots), 0.0)[: self.products] for roots in others])

    def output_matrix(self) -> Array:
        """The output transform [outputs, products]: each point to the power of the row."""
        powers = np.array(self.points) ** np.arange(self.outputs)[:, None]
        return np.column_stack([powers, np.eye(self.outputs)[-1]])


@cache
def _with_roots(roots: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(polynomial.polyfromroots(roots).round(12).tolist())
