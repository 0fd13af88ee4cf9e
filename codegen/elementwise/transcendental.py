"""Transcendental functions of float32 vectors, as polynomials, with no library calls."""

import math
from collections.abc import Sequence

from tilewright.codegen.elementwise.quantised import WHOLE
from tilewright.codegen.ir import Value, binary, cast, compare, fma, reinterpret, select, unary
from tilewright.graph.ops.fast_math import EXP2, OddRational

LEAST_NORMAL = 2.0**-126
VANISHING = -88.0  # e^x is below the normal floats from here down
# e^x for |x| <= ln(2) / 2, to 1e-7. A minimax fit.
EXP_NEAR_ZERO = (1.0, 0.999999707, 0.499991494, 0.166676362, 0.0418979432, 0.00829032023)
ROOT_HALF_BITS = 0x3F3504F3  # of the square root of 1/2

# erf(x) = x P(x^2) / Q(x^2) up to ERF_END, past which it rounds to 1. A least-squares fit.
ERF_END = 3.9
ERF_P = (1.12837915, 0.18923674, 0.0526118258, 0.00372030664, 0.000284728929, 2.07058221e-06)
ERF_Q = (1.0, 0.50103953, 0.113641824, 0.0148777858, 0.0011531555, 3.82954805e-05)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The coefficients start at the lowest power."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """e^x = 2^n * e^r with |r| <= ln(2) / 2, where the Taylor series is exact to float32."""
    # Past these bounds the result is 0 and infinity. A masked softmax has many zeros, and some
    # processors are slow to reach them by underflow.
    alive = x > -104.0
    bounded = select(alive, select(x < 89.0, x, 89.0), 0.0)
    n = unary("round", bounded * math.log2(math.e))
    high = 355 / 512  # ln(2) to few bits, so that n * high is exact
    r = fma(n, high - math.log(2), fma(n, -high, bounded))
    result = polynomial(r, [1 / math.factorial(power) for power in range(8)])
    # 2^n may not be a normal float, but each half of it is.
    whole = cast(n, "int32")
    half = binary("shift_right", whole, 1)
    for exponent in (half, whole - half):
        result *= reinterpret(binary("shift_left", exponent + 127, 23), "float32")
    return select(alive, result, select(x < 0.0, 0.0, x))  # a NaN stays one


def exp_of_negative(x: Value) -> Value:
    """e^x for an x that is not above 0, as in a softmax. It is 0 from VANISHING down."""
    bounded = select(x < VANISHING, VANISHING, x)
    shifted = fma(bounded, math.log2(math.e), WHOLE + 127)  # its low bits are the exponent of 2^n
    n = shifted - (WHOLE + 127)
    high = 355 / 512
    r = fma(n, high - math.log(2), fma(n, -high, bounded))
    power = reinterpret(binary("shift_left", reinterpret(shifted, "int32"), 23), "float32")
    return polynomial(r, EXP_NEAR_ZERO) * power


def expm1(x: Value) -> Value:
    series = x * polynomial(x, [1 / math.factorial(power) for power in range(1, 8)])
    return select(unary("abs", x) < 0.3, series, exp(x) - 1.0)


def sigmoid(x: Value) -> Value:
    # Stopping short of the denormal floats costs no accuracy, and they are slow.
    return binary("div", 1.0, exp(unary("neg", select(x > 80.0, 80.0, x))) + 1.0)


def tanh(x: Value) -> Value:
    # Near zero the closed form cancels, so the series takes over.
    series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    closed = 1.0 - binary("div", 2.0, exp(select(x < -20.0, -20.0, x) * 2.0) + 1.0)
    return select(unary("abs", x) < 0.3, series, closed)


def erf(x: Value) -> Value:
    inside = select(x > ERF_END, ERF_END, select(x < -ERF_END, -ERF_END, x))
    square = inside * inside
    ratio = inside * polynomial(square, ERF_P) / polynomial(square, ERF_Q)
    return select(x >= ERF_END, 1.0, select(x <= -ERF_END, -1.0, ratio))


def log(x: Value) -> Value:
    """The natural logarithm.

    It writes x = 2^n * m with m near 1, and uses ln(m) = 2 atanh(s) for s = (m - 1) / (m + 1).
    """
    denormal = x < LEAST_NORMAL
    bits = reinterpret(select(denormal, x * 2.0**23, x), "int32")
    whole = binary("shift_right", bits - ROOT_HALF_BITS, 23)
    m = reinterpret(bits - binary("shift_left", whole, 23), "float32")
    n = cast(select(denormal, whole - 23, whole), "float32")
    s = (m - 1.0) / (m + 1.0)
    result = fma(n, math.log(2), s * polynomial(s * s, [2 / power for power in (1, 3, 5, 7, 9)]))
    special = select(x < 0.0, math.nan, select(compare("equal", x, 0.0), -math.inf, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    """ln(1 + x), accurate also for a small x.

    The sum 1 + x keeps only a part of a small x, so its logarithm is scaled to make up for what was
    lost.
    """
    whole = x + 1.0
    kept = whole - 1.0
    scaled = log(whole) * select(compare("equal", kept, x), 1.0, x / kept)
    return select(compare("equal", kept, 0.0), x, scaled)


def fast_exp(x: Value) -> Value:
    """e^x = 2^n * 2^r with 0 <= r < 1. Results below the normal floats become zero."""
    power = _clamped(x * math.log2(math.e), -127.0, 128.0)  # where 2^n gets the bits of 0 and inf
    n = unary("floor", power)
    bits = binary("shift_left", reinterpret(n + (WHOLE + 127), "int32"), 23)
    return polynomial(power - n, EXP2) * reinterpret(bits, "float32")


def fast_sigmoid(x: Value) -> Value:
    return binary("div", 1.0, fast_exp(unary("neg", x)) + 1.0)


def odd_rational(function: OddRational, x: Value) -> Value:
    inside = _clamped(x, -function.end, function.end)
    square = inside * inside
    ratio = inside * polynomial(square, function.p) / polynomial(square, function.q)
    return _clamped(ratio, -1.0, 1.0)  # a last bit beyond would make sqrt(1 - tanh(x)^2) NaN


def _clamped(x: Value, low: float, high: float) -> Value:
    """Limits x to a range. A NaN stays one."""
    x = select(x < low, low, x)
    return select(x > high, high, x)
