"""The sigmoid and tanh of an integer LSTM, in int32 lanes that hold 16-bit fixed-point numbers.

They round as their references in `graph/ops/fixed_point.py` do. An exact table would take 64 KiB
for each, which a microcontroller does not have.
"""

from tilewright.codegen.ir import Value, binary, compare, select
from tilewright.graph.ops.fixed_point import (
    CURVE_ONE,
    CURVE_POINT,
    CURVE_REACH,
    EXP_FACTORS,
    EXP_OF_EIGHTH,
    NEWTON_ONE,
    NEWTON_SLOPE,
    NEWTON_START,
    NEWTON_STEPS,
    QUARTER,
)

LARGEST = CURVE_ONE - 1


def fixed_sigmoid(x: Value) -> Value:
    y = _at_most(_two_over_one_plus(_exp_of_minus(_magnitude(x, CURVE_REACH))) * 2, LARGEST)
    return select(x > 0, y, select(x < 0, LARGEST - y, CURVE_ONE // 2))


def fixed_tanh(x: Value) -> Value:
    inverse = _two_over_one_plus(_exp_of_minus(_magnitude(x, CURVE_REACH // 2) * 2))
    y = _at_most((inverse - NEWTON_ONE) * 4, LARGEST)
    return select(x > 0, y, select(x < 0, 0 - y, 0))


def _magnitude(x: Value, limit: int) -> Value:
    size = select(x < 0, 0 - x, x)
    return select(compare("below", size, limit), size, limit)  # unsigned, for the lowest integer


def _exp_of_minus(x: Value) -> Value:
    last = ((0 - x) & (QUARTER - 1)) - QUARTER
    t = last + QUARTER // 2
    square = _times(t, t)
    higher = _times(_shifted(_times(square, square), 2) + _times(square, t), round(CURVE_ONE / 3))
    series = t + _shifted(higher + square, 1)
    power = _at_most(_times(series, EXP_OF_EIGHTH) + EXP_OF_EIGHTH, LARGEST)
    for bit, factor in EXP_FACTORS.items():
        power = select(compare("equal", (last + x) & bit, 0), power, _times(power, factor))
    return power


def _two_over_one_plus(x: Value) -> Value:
    half = binary("shift_right", x + CURVE_ONE, 1)
    inverse = _times(half, NEWTON_SLOPE) + NEWTON_START
    for _ in range(NEWTON_STEPS):
        inverse = inverse + _times(inverse, NEWTON_ONE - _times(half, inverse)) * 4
    return inverse


def _times(a: Value, b: Value | int) -> Value:
    return _shifted(a * b, CURVE_POINT)


def _shifted(x: Value, count: int) -> Value:
    """x / 2**count. A tie goes up."""
    return binary("shift_right", x + (1 << (count - 1)), count)


def _at_most(x: Value, limit: int) -> Value:
    return select(x < limit, x, limit)
