"""Winograd's transforms of data along one axis, in as few operations as their structure allows."""

from collections.abc import Callable, Sequence

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import negate
from tilewright.codegen.ir import Value
from tilewright.graph.ops.winograd import Filtering
from tilewright.graph.tensor import Array

Line = Sequence[Value]
Transform = Callable[[Filtering, Line], list[Value]]


def input_transform(filtering: Filtering, data: Line) -> list[Value]:
    """Applies the input matrix to one line of a tile."""
    return _by_parity(filtering.input_matrix(), data)


def weight_transform(filtering: Filtering, taps: Line) -> list[Value]:
    """Applies the kernel matrix to one line of a filter."""
    return _by_parity(filtering.kernel_matrix(), taps)


def _by_parity(matrix: Array, data: Line) -> list[Value]:
    """Multiplies by a matrix with a row for each point.

    The rows of opposite points have the same even and odd parts, but for sign.
    """
    results = []
    for weights in matrix.tolist():
        parts = []
        for parity in (0, 1):
            if terms := [
                (w, x) for w, x in zip(weights[parity::2], data[parity::2], strict=True) if w
            ]:
                scale = terms[-1][0]
                parts.append((scale, _weighted([(w / scale, x) for w, x in terms])))
        results.append(_weighted(parts))
    return results


def output_transform(filtering: Filtering, products: Line) -> list[Value]:
    """Applies the output matrix: output i weighs each product by its point to the power i."""
    at = dict(zip(filtering.points, products, strict=False))
    results = []
    for power in range(filtering.outputs):
        terms = [(1.0, products[-1])] if power == filtering.outputs - 1 else []
        for point, value in at.items():
            if point > 0 and -point in at:
                value = value - at[-point] if power % 2 else value + at[-point]
            if point >= 0 and point**power:
                terms.append((point**power, value))
        results.append(_weighted(terms))
    return results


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
    transform: Transform, down: Filtering, across: Filtering, columns: Sequence[Line]
) -> list[list[Value]]:
    """Transforms each column of a tile, then each row of that. Returns rows."""
    halfway = [transform(down, column) for column in columns]
    return [transform(across, row) for row in zip(*halfway, strict=True)]
