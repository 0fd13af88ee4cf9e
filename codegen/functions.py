"""The elementwise primitives of the graph, on vectors of any width and with no library calls."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewright.codegen.ir import (
    Value,
    binary,
    cast,
    compare,
    fma,
    pick,
    reinterpret,
    select,
    shuffle,
    unary,
    vector,
)
from tilewright.graph.elementwise import Elementwise


def maximum(a: Value, b: Value) -> Value:
    return _keeping_nan(select(a < b, b, a), b)


def minimum(a: Value, b: Value) -> Value:
    return _keeping_nan(select(b < a, b, a), b)


def _keeping_nan(result: Value, b: Value) -> Value:
    """A comparison with NaN is false, so `select` passes on a NaN in a, but not one in b."""
    if b.dtype != "float32" or (b.op == "constant" and not math.isnan(b.detail)):
        return result
    return select(compare("unequal", b, b), b, result)


def negate(x: Value) -> Value:
    return unary("neg", x) if x.dtype == "float32" else binary("sub", 0, x)


def absolute(x: Value) -> Value:
    return unary("abs", x) if x.dtype == "float32" else select(x < 0, negate(x), x)


def divide(a: Value, b: Value) -> Value:
    if a.dtype == "float32":
        return a / b
    # The processor traps on x / 0 and on the lowest integer / -1, so neither reaches it.
    zero = compare("equal", b, 0)
    if a.dtype == "uint8":
        return select(zero, 0, a / select(zero, 1, b))
    minus_one = compare("equal", b, -1)
    quotient = a / select(zero, 1, select(minus_one, 1, b))
    return select(zero, 0, select(minus_one, negate(a), quotient))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """e^x = 2^n * e^r with |r| <= ln(2) / 2, where the Taylor series is exact to float32."""
    bounded = select(x > -104.0, select(x < 89.0, x, 89.0), -104.0)  # past these: 0 and infinity
    n = unary("round", bounded * math.log2(math.e))
    high = 355 / 512  # ln(2) to few bits, so that n * high is exact
    r = fma(n, high - math.log(2), fma(n, -high, bounded))
    result = _polynomial(r, [1 / math.factorial(power) for power in range(8)])
    # 2^n may not be a normal float, but each half of it is.
    whole = cast(n, "int32")
    half = binary("shift_right", whole, 1)
    for exponent in (half, whole - half):
        result *= reinterpret(binary("shift_left", exponent + 127, 23), "float32")
    return _keeping_nan(result, x)


def sigmoid(x: Value) -> Value:
    # Stopping short of the denormal floats costs no accuracy, and they are slow.
    return binary("div", 1.0, exp(negate(select(x > 80.0, 80.0, x))) + 1.0)


def tanh(x: Value) -> Value:
    # Near zero the closed form cancels, so the series takes over.
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    closed = 1.0 - binary("div", 2.0, exp(select(x < -20.0, -20.0, x) * 2.0) + 1.0)
    return select(absolute(x) < 0.3, series, closed)


def convert(x: Value, dtype: str) -> Value:
    if dtype == "bool":
        return compare("unequal", x, 0)
    if x.dtype == "float32" and dtype != "float32":
        # LLVM leaves a float that does not fit undefined. This is what x86, and NumPy, give.
        wide = "int64" if dtype == "int64" else "int32"
        least = int(np.iinfo(wide).min)
        x = cast(select(absolute(x) < -float(least), x, float(least)), wide)
    return cast(x, dtype)


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": divide,
    "min": minimum,
    "max": maximum,
    "neg": negate,
    "abs": absolute,
    "sqrt": functools.partial(unary, "sqrt"),
    "exp": exp,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": functools.partial(compare, "equal"),
    "where": select,
}


def apply(op: Elementwise, arguments: Sequence[Value]) -> Value:
    if op.function == "cast":
        return convert(arguments[0], op.dtype)
    return FUNCTIONS[op.function](*arguments)


def across_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Reduces a vector to a scalar by halves."""
    if x.lanes == 1:
        return x
    half = x.lanes // 2
    result = across_lanes(combine, combine(pick(x, 0, half), pick(x, half, half)))
    return combine(result, pick(x, x.lanes - 1)) if x.lanes % 2 else result


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Up to four vectors, as one short vector for each of their lanes.

    The shuffles stay within groups of four lanes, where they are cheap at every vector width.
    """
    count, lanes = len(rows), rows[0].lanes
    if count == 1 or lanes == 1:
        return [vector([pick(row, lane) for row in rows]) for lane in range(lanes)]
    width = -(-lanes // 4) * 4
    a, b, c, d = (
        shuffle(row, row, (min(lane, lanes - 1) for lane in range(width)))
        for row in (*rows, *rows)[:4]
    )

    def mixed(x: Value, y: Value, *pattern: int) -> Value:
        return shuffle(
            x, y, (g + p % 4 + p // 4 * width for g in range(0, width, 4) for p in pattern)
        )

    halves = ((0, 4, 1, 5), (2, 6, 3, 7))
    quads = [
        mixed(mixed(a, b, *half), mixed(c, d, *half), *pair)
        for half in halves
        for pair in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
    return [pick(quads[lane % 4], lane - lane % 4, count) for lane in range(lanes)]
