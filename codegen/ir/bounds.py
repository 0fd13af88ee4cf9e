"""The values that an index can take, as far as its expression shows."""

import math

from tilewright.codegen.ir import Index


def bounds(x: Index) -> tuple[float, float]:
    """Returns an inclusive lower and upper bound of an index, infinite where unknown."""
    if isinstance(x, int):
        return x, x
    if x.op == "constant":
        return x.detail, x.detail
    if x.op in ("counter", "thread", "load", "reinterpret") and x.detail:
        return bounds(x.detail[0])[0], bounds(x.detail[1])[1] - 1
    if x.op in ("add", "sub"):
        (a, b), (c, d) = map(bounds, x.args)
        return (a + c, b + d) if x.op == "add" else (a - d, b - c)
    if x.op in ("mul", "quotient", "remainder") and x.args[1].op == "constant":
        (low, high), number = bounds(x.args[0]), x.args[1].detail
        if x.op == "mul":
            return min(low * number, high * number), max(low * number, high * number)
        if 0 <= low <= high < math.inf:
            return (
                (low // number, high // number)
                if x.op == "quotient"
                else (0, min(high, number - 1))
            )
    return -math.inf, math.inf
