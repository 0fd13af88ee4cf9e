"""Transcendental functions of float32 vectors, as polynomials, with no library calls."""

import math
from collections.abc import Sequence

from tilewright.codegen.elementwise.quantised import WHOLE
from tilewright.codegen.ir import (
    Operand,
    Value,
    binary,
    cast,
    compare,
    fma,
    reinterpret,
    select,
    unary,
)
from tilewright.graph.ops.fast_math import EXP2, OddRational

BIAS = 127  # of a float32's exponent
LEAST_NORMAL = 2.0**-126
VANISHING = -88.0  # e^x is below the normal floats from here down
# e^x for |x| <= ln(2) / 2, to 1e-7. A minimax fit.
EXP_NEAR_ZERO = (1.0, 0.999999707, 0.499991494, 0.166676362, 0.0418979432, 0.00829032023)
# The same to 3e-9.
EXP_NEAR_ZERO_CLOSER = (1, 1, 0.499999984, 0.166665189, 0.0416669294, 0.00836888935, 0.00139057022)
EXP_ZERO, EXP_INFINITE = -104.0, 89.0  # e^x rounds to these from here on
SIGMOID_END = 87.0  # past which the sigmoid is 1, or below the normal floats
SHORT_LN2 = 355 / 512  # ln(2) to few bits, so that its multiples are exact
ROOT_HALF_BITS = 0x3F3504F3  # of the square root of 1/2

# Minimax fits, each with a relative error under 2e-8. Past its end, each rounds to 1.
ERF = OddRational(
    3.85,
    (1.12837915, 0.187912834, 0.0524813092, 0.00367447998, 0.000285669161, 2.10791682e-06),
    (1.0, 0.499866287, 0.113134855, 0.0147859957, 0.00114560153, 3.87278929e-05),
)
TANH = OddRational(
    8.7,
    (1.0, 0.134004134, 0.00351868027, 2.0992756e-05, 1.38960707e-08),
    (1.0, 0.467337337, 0.0259646528, 0.000332354261, 7.99590419e-07),
)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The coefficients start at the lowest power."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """e^x = 2^n * e^r with |r| <= ln(2) / 2."""
    bounded = _clamped(x, EXP_ZERO, EXP_INFINITE)
    # 2^n may not be a normal float, but each half of it is. So there is a bias for each.
    n, exponents = _rounded_product(bounded, math.log2(math.e), 2 * BIAS)
    half = binary("shift_right", exponents, 1)
    # A masked softmax has many zeros, and some processors are slow to reach them by underflow.
    first = select(x <= EXP_ZERO, 0.0, _power_of_two(half))
    near = polynomial(_less_ln2_times(bounded, n), EXP_NEAR_ZERO_CLOSER)
    return near * first * _power_of_two(exponents - half)


def exp_of_negative(x: Value) -> Value:
    """e^x for an x that is not above 0, as in a softmax. It is 0 from VANISHING down."""
    bounded = _limited("at_least", x, VANISHING)
    n, exponent = _rounded_product(bounded, math.log2(math.e))
    return polynomial(_less_ln2_times(bounded, n), EXP_NEAR_ZERO) * _power_of_two(exponent)


def expm1(x: Value) -> Value:
    series = x * polynomial(x, [1 / math.factorial(power) for power in range(1, 8)])
    return select(unary("abs", x) < 0.3, series, exp(x) - 1.0)


def sigmoid(x: Value) -> Value:
    """1 / (1 + e^-x), with e^-x = 2^n * e^-r. Results below 4e-38 become zero."""
    bounded = _clamped(x, -SIGMOID_END, SIGMOID_END)
    n, exponent = _rounded_product(bounded, -math.log2(math.e))
    r = _add_multiple(bounded, n, math.log(2))
    even = fma(r, r, 10.0025135)  # these three numbers are a minimax fit, to 1e-10
    return _sigmoid_from(r, even, fma(even, 0.0832292291, 4.16875526), exponent)


def _sigmoid_from(r: Value, even: Value, slope: Operand, exponent: Value) -> Value:
    """1 / (1 + 2^n * e^-r), where e^-r = (even - slope * r) / (even + slope * r).

    That ratio takes fewer operations than a polynomial, and shares the sigmoid's one division.
    """
    above, below = fma(unary("neg", r), slope, even), fma(r, slope, even)
    return below / fma(above, _power_of_two(exponent), below)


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
    return polynomial(power - n, EXP2) * _power_of_two(reinterpret(n + (WHOLE + BIAS), "int32"))


def fast_sigmoid(x: Value) -> Value:
    """The sigmoid to 5e-6, with a ratio of lower degree."""
    bounded = _clamped(x, -SIGMOID_END, SIGMOID_END)
    n, exponent = _rounded_product(bounded, -math.log2(math.e))
    r = fma(n, math.log(2), bounded)
    return _sigmoid_from(r, fma(r, r, 12.0300836), 6.01500434, exponent)


def odd_rational(function: OddRational, x: Value) -> Value:
    """Evaluates erf or tanh. Past the end, the ratio grows with x, and is then cut to 1."""
    square = _limited("at_most", x * x, function.end**2)
    ratio = x * polynomial(square, function.p) / polynomial(square, function.q)
    return _clamped(ratio, -1.0, 1.0)  # a last bit beyond would make sqrt(1 - tanh(x)^2) NaN


def _rounded_product(x: Value, factor: float, bias: int = BIAS) -> tuple[Value, Value]:
    """Returns n = round(x * factor) as a float, and an integer whose low bits are n + bias."""
    shifted = fma(x, factor, WHOLE + bias)
    return shifted - (WHOLE + bias), reinterpret(shifted, "int32")


def _less_ln2_times(x: Value, n: Value) -> Value:
    """x - n * ln(2), in two steps, so that nothing is lost where the terms cancel."""
    return fma(n, SHORT_LN2 - math.log(2), fma(n, -SHORT_LN2, x))


def _add_multiple(x: Value, n: Value, factor: float) -> Value:
    """x + n * factor for a small whole n, without rounding the product.

    That is one FMA, or two multiplications by parts of the factor on a target without it.
    """
    return Value("add_multiple", x.type, (x, n), factor)


def _power_of_two(exponent: Value) -> Value:
    """The float whose biased exponent is in the low bits of an integer."""
    return reinterpret(binary("shift_left", exponent, 23), "float32")


def _clamped(x: Value, low: float, high: float) -> Value:
    """Limits x to a range. A NaN stays one."""
    return _limited("at_most", _limited("at_least", x, low), high)


def _limited(side: str, x: Value, bound: float) -> Value:
    """Limits x on one side, in one min or max instruction where there is one that keeps a NaN."""
    return Value(side, x.type, (x,), bound)
