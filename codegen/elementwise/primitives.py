"""The elementwise primitives of the graph, on vectors of any width."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.elementwise.casts import convert, round_to_bfloat16
from tilewright.codegen.elementwise.fixed_curves import fixed_sigmoid, fixed_tanh
from tilewright.codegen.elementwise.quantised import (
    dequantise,
    quantise,
    rescale,
    rescale_up,
    weigh,
)
from tilewright.codegen.elementwise.threefry import threefry
from tilewright.codegen.elementwise.transcendental import (
    ERF,
    TANH,
    exp,
    expm1,
    fast_exp,
    fast_sigmoid,
    log,
    log1p,
    odd_rational,
    sigmoid,
)
from tilewright.codegen.ir import (
    Value,
    binary,
    call,
    compare,
    pick,
    select,
    shuffle,
    splat,
    unary,
    vector,
)
from tilewright.graph.ops import fast_math
from tilewright.graph.ops.elementwise import FLOAT64_FROM_LIBM, FROM_LIBM, Elementwise
from tilewright.graph.ops.steps import ElementwiseSteps, Literal
from tilewright.graph.tensor import FLOATS


def maximum(a: Value, b: Value) -> Value:
    return _keeping_nan(select(a < b, b, a), b)


def minimum(a: Value, b: Value) -> Value:
    return _keeping_nan(select(b < a, b, a), b)


def _keeping_nan(result: Value, b: Value) -> Value:
    """Returns `result`, or b where b is NaN.

    A comparison with NaN is false, so the caller's `select` propagates a NaN in its first operand,
    but not one in b.
    """
    if b.dtype not in FLOATS or (b.op == "constant" and not math.isnan(b.detail)):
        return result
    return select(compare("unequal", b, b), b, result)


def negate(x: Value) -> Value:
    return unary("neg", x) if x.dtype in FLOATS else binary("sub", 0, x)


def absolute(x: Value) -> Value:
    return unary("abs", x) if x.dtype in FLOATS else select(x < 0, negate(x), x)


def divide(a: Value, b: Value) -> Value:
    if a.dtype in FLOATS:
        return a / b
    # The processor traps on x / 0 and on the lowest integer / -1, so neither reaches it.
    zero = compare("equal", b, 0)
    if a.dtype.startswith("uint"):
        return select(zero, 0, a / select(zero, 1, b))
    minus_one = compare("equal", b, -1)
    quotient = a / select(zero, 1, select(minus_one, 1, b))
    return select(zero, 0, select(minus_one, negate(a), quotient))


def shift(direction: str, x: Value, count: Value) -> Value:
    """Shifts x left or right. A count of the type's width or more shifts all bits out.

    LLVM leaves the result of such a count undefined.
    """
    bits = 8 * np.dtype(x.dtype).itemsize
    emptied = binary(direction, binary(direction, x, bits - 1), 1)
    return select(compare("below", count, bits), binary(direction, x, count), emptied)


def from_libm(name: str, *arguments: Value) -> Value:
    """Calls a float function of the C library on each lane."""
    lanes = max(x.lanes for x in arguments)
    wide = [splat(x, lanes) for x in arguments]
    symbol = name if wide[0].dtype == "float64" else f"{name}f"
    return vector([call(symbol, *(pick(x, lane) for x in wide)) for lane in range(lanes)])


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": divide,
    "min": minimum,
    "max": maximum,
    "neg": negate,
    "abs": absolute,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "erf": functools.partial(odd_rational, ERF),
    "tanh": functools.partial(odd_rational, TANH),
    "sigmoid": sigmoid,
    "fast_exp": fast_exp,
    "fast_sigmoid": fast_sigmoid,
    "fast_tanh": functools.partial(odd_rational, fast_math.TANH),
    "fast_erf": functools.partial(odd_rational, fast_math.ERF),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": functools.partial(compare, "equal"),
    "where": select,
    "quantise": quantise,
    "dequantise": dequantise,
    "rescale": rescale,
    "rescale_once": functools.partial(rescale, once=True),
    "rescale_up": rescale_up,
    "weigh": weigh,
    "threefry": threefry,
    "fixed_sigmoid": fixed_sigmoid,
    "fixed_tanh": fixed_tanh,
    "round_to_bfloat16": round_to_bfloat16,
    **{name: functools.partial(unary, name) for name in ("sqrt", "floor", "ceil", "round")},
    **{name: functools.partial(binary, name) for name in ("and", "or", "xor")},
    **{name: functools.partial(shift, name) for name in ("shift_left", "shift_right")},
    **{name: functools.partial(from_libm, name) for name in FROM_LIBM},
}
# The polynomials above have only float32's precision.
FLOAT64_FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    **FUNCTIONS,
    **{name: functools.partial(from_libm, name) for name in FLOAT64_FROM_LIBM},
    "sigmoid": lambda x: binary("div", 1.0, from_libm("exp", negate(x)) + 1.0),
}


def apply(op: Elementwise, arguments: Sequence[Value]) -> Value:
    if op.function == "cast":
        return convert(arguments[0], op.dtype)
    if op.function == "bitcast":
        return ir.reinterpret(arguments[0], op.dtype)
    functions = FLOAT64_FUNCTIONS if op.dtype == "float64" else FUNCTIONS
    return functions[op.function](*arguments)


def apply_steps(steps: ElementwiseSteps, inputs: Sequence[Value]) -> Value:
    """The last value of some steps."""
    values = list(inputs)
    for step in steps:
        values.append(apply(step.op, step.arguments_from(values.__getitem__, literal)))
    return values[-1]


def literal(number: Literal) -> Value:
    return ir.constant(number.value, ir.Type(number.dtype))


def across_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Reduces a vector to a scalar by halves."""
    if x.lanes == 1:
        return x
    half = x.lanes // 2
    result = across_lanes(combine, combine(pick(x, 0, half), pick(x, half, half)))
    return combine(result, pick(x, x.lanes - 1)) if x.lanes % 2 else result


def lane_sums(vectors: Sequence[Value]) -> list[Value]:
    """The sum of each vector's lanes.

    Four vectors are transposed as they are added up, which takes a third of the shuffles.
    """
    lanes = vectors[0].lanes
    if lanes not in (4, 8, 16) or len(vectors) == 1:
        return [across_lanes(Value.__add__, x) for x in vectors]

    def added(x: Value, y: Value, *halves: Sequence[int]) -> Value:
        """Adds two selections from each group of four lanes. Those of y count from 4."""
        low, high = (
            shuffle(x, y, (g + p % 4 + p // 4 * lanes for g in range(0, lanes, 4) for p in half))
            for half in halves
        )
        return low + high

    totals = []
    for first in range(0, len(vectors), 4):
        group = list(vectors[first : first + 4])
        a, b, c, d = (group * 4)[:4]
        ab, cd = (added(*pair, (0, 4, 1, 5), (2, 6, 3, 7)) for pair in ((a, b), (c, d)))
        sums = added(ab, cd, (0, 1, 4, 5), (2, 3, 6, 7))
        while (half := sums.lanes // 2) >= 4:
            sums = pick(sums, 0, half) + pick(sums, half, half)
        totals += [pick(sums, lane) for lane in range(len(group))]
    return totals


def extended(x: Value, lanes: int, number: float = 0) -> Value:
    """A vector of `lanes` that starts with x, and has a number in its other lanes."""
    if x.lanes == lanes:
        return x
    filler = ir.constant(number, x.type)
    if x.lanes == 1:
        return vector([x, *[filler] * (lanes - 1)])
    return shuffle(x, filler, (min(lane, x.lanes) for lane in range(lanes)))


def first_lanes(x: Value, count: ir.Index, number: float = 0) -> Value:
    """A vector with a number in place of all lanes from `count` on, which may be out of range."""
    numbers = vector([ir.constant(lane, ir.Type("int32")) for lane in range(x.lanes)])
    return select(numbers < ir.cast(ir.as_value(count), "int32"), x, number)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transposes up to four vectors into one short vector for each of their lanes.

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
