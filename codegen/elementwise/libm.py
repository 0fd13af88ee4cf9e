"""Math functions in kernel IR for GPUs, in place of the C library's that a CPU calls.

NVIDIA's own versions would need the CUDA toolkit.
"""

import math
from collections.abc import Callable, Mapping

from tilewright.codegen.elementwise.transcendental import exp, expm1, log, log1p, polynomial
from tilewright.codegen.ir import Value, binary, cast, compare, constant, reinterpret, select, unary

TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB  # times 2^224
HUGE = 2.0**14  # beyond which x^2 + 1 is x^2
MULTIPLIED_BITS = 6  # of a whole exponent; products are exact where powers of small integers are


def _size(x: Value) -> Value:
    return unary("abs", x)


def _signed_as(x: Value, size: Value) -> Value:
    return select(reinterpret(x, "int32") < 0, unary("neg", size), size)


def _parts(x: Value) -> tuple[Value, Value]:
    """Returns the integers m and e for which |x| = m * 2^(e - 150)."""
    bits = cast(reinterpret(_size(x), "int32"), "uint64")
    field, fraction = binary("shift_right", bits, 23), bits & (2**23 - 1)
    return select(field > 0, fraction + 2**23, fraction), select(field > 0, field, 1)


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """Reduces |x| by pi / 2. Returns the quotient, and the remainder's sine and cosine.

    Only 96 bits of 2 / pi affect the result, and the exponent of x says which. So the reduction is
    accurate at any magnitude.
    """
    m, e = _parts(x)
    start = select(e > 120, e - 120, 0)  # counted from 32 bits before the point
    word, shift = binary("shift_right", start, 5), start & 31

    def bits(at: int) -> Value:
        pair = constant(0, m.type)
        for index in range(5):
            both = TWO_OVER_PI >> 32 * (6 - index - at) & (2**64 - 1)
            pair = select(compare("equal", word, index), both, pair)
        return binary("shift_right", binary("shift_left", pair, shift), 32)

    turns = binary("shift_left", m * bits(0), 32) + m * bits(1)
    turns += binary("shift_right", m * bits(2), 32)  # with 62 bits after the point
    small = _size(x) < math.pi / 4
    count = select(small, 0, binary("shift_right", turns + 2**61, 62))
    rest = cast(cast(binary("shift_left", turns, 2), "int64"), "float32") * (math.pi / 2**65)
    r = select(small, _size(x), select(_size(x) < math.inf, rest, math.nan))
    sine, cosine = (
        polynomial(r * r, [(-1) ** n / math.factorial(2 * n + odd) for n in range(6)])
        for odd in (1, 0)
    )
    return count, r * sine, cosine


def _wave(x: Value, ahead: int) -> Value:
    count, sine, cosine = _quarter_turns(x)
    value = select(((count + ahead) & 1) > 0, cosine, sine)
    return select(((count + ahead) & 2) > 0, unary("neg", value), value)


def _tan(x: Value) -> Value:
    count, sine, cosine = _quarter_turns(x)
    return _signed_as(x, select((count & 1) > 0, unary("neg", cosine) / sine, sine / cosine))


def _atan(x: Value) -> Value:
    """The arc tangent, by a series around the nearest of 0, 1 and infinity."""
    size = _size(x)
    low, high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    t = select(low, size, select(high, -1.0, size - 1.0) / select(high, size, size + 1.0))
    series = t * polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(9)])
    return _signed_as(
        x, select(low, series, select(high, series + math.pi / 2, series + math.pi / 4))
    )


def _half_exp(size: Value) -> Value:
    """e^size / 2, also where e^size itself would overflow."""
    root = exp(size * 0.5)
    return root * 0.5 * root


def _sinh(x: Value) -> Value:
    t = expm1(_size(x))
    return _signed_as(x, select(_size(x) > 16.0, _half_exp(_size(x)), (t + t / (t + 1.0)) * 0.5))


def _cosh(x: Value) -> Value:
    whole = exp(_size(x))
    return select(_size(x) > 16.0, _half_exp(_size(x)), (whole + binary("div", 1.0, whole)) * 0.5)


def _asinh(x: Value) -> Value:
    size, square = _size(x), x * x
    near = log1p(size + square / (unary("sqrt", square + 1.0) + 1.0))
    return _signed_as(x, select(size > HUGE, log(size) + math.log(2), near))


def _acosh(x: Value) -> Value:
    t = select(x < 1.0, math.nan, x - 1.0)
    return select(x > HUGE, log(x) + math.log(2), log1p(t + unary("sqrt", t * (t + 2.0))))


def _atanh(x: Value) -> Value:
    size = select(_size(x) > 1.0, math.nan, _size(x))
    return _signed_as(x, log1p(size * 2.0 / (1.0 - size)) * 0.5)


def _pow(x: Value, y: Value) -> Value:
    def is_whole(number: Value) -> Value:
        return compare("equal", unary("floor", number), number)

    one, few = constant(1.0, x.type), is_whole(y) & (_size(y) < 2.0**MULTIPLIED_BITS)
    count = cast(select(few, _size(y), 0.0), "int32")
    product, square = one, select(y < 0.0, one / _size(x), _size(x))
    for bit in range(MULTIPLIED_BITS):
        product, square = select((count & 1 << bit) > 0, product * square, product), square * square
    size = select(
        compare("equal", _size(x), 1.0), one, select(few, product, exp(y * log(_size(x))))
    )
    size = select(compare("equal", x, -1.0) & compare("unequal", y, y), y, size)
    signed = select(is_whole(y * 0.5), size, _signed_as(x, size))
    return select(is_whole(y), signed, select((x < 0.0) & (x > -math.inf), math.nan, size))


def _fmod(x: Value, y: Value) -> Value:
    """C's `fmodf`, by long division of the two mantissas, 39 bits at a time."""
    (rest, high), (m, low) = _parts(x), _parts(y)
    m, left = select(m > 0, m, 1), select(high > low, high - low, 0)
    for _ in range(7):
        step = select(left < 39, left, 39)
        rest, left = binary("remainder", binary("shift_left", rest, step), m), left - step
    unit = reinterpret(cast(binary("shift_left", low, 23), "int32"), "float32")
    result = select(_size(x) < _size(y), x, _signed_as(x, cast(rest, "float32") * 2.0**-23 * unit))
    return select((_size(x) < math.inf) & (_size(y) > 0.0), result, math.nan)


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "sinf": lambda x: _signed_as(x, _wave(x, 0)),
    "cosf": lambda x: _wave(x, 1),
    "tanf": _tan,
    "asinf": lambda x: _atan(x / unary("sqrt", (1.0 - x) * (x + 1.0))),
    "acosf": lambda x: _atan(unary("sqrt", (1.0 - x) / (x + 1.0))) * 2.0,
    "atanf": _atan,
    "sinhf": _sinh,
    "coshf": _cosh,
    "asinhf": _asinh,
    "acoshf": _acosh,
    "atanhf": _atanh,
    "powf": _pow,
    "fmodf": _fmod,
}
