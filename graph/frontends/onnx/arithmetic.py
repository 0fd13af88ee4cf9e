"""ONNX's arithmetic, comparisons, logic and casts, in terms of the graph's primitives."""

import functools
import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from tilewright.graph.builder import Builder, is_known
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.declared import dtype_name
from tilewright.graph.model import Node
from tilewright.graph.tensor import (
    DTYPES,
    FLOAT8S,
    FLOATS,
    NARROW_FLOATS,
    Unsupported,
    broadcast,
    require,
)

MOST_MULTIPLIED = 16  # a float's exponent; beyond it, the roundings of the products add up
PRIMITIVES = {  # by ONNX's name
    name: name.lower()
    for name in (
        *("Abs", "Neg", "Add", "Sub", "Mul", "Div", "Sqrt", "Exp", "Log", "Erf"),
        *("Floor", "Ceil", "Round", "Equal", "Less", "Where", "And", "Or", "Xor"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    )
}
PRIMITIVES |= {"LessOrEqual": "less_equal"}
PRIMITIVES |= {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"}


def primitive(function: str, swapped: bool = False) -> Converter:
    return Converter(lambda g, *xs: g.math(function, *(xs[::-1] if swapped else xs)))


def _variadic(function: str) -> Converter:
    return Converter(lambda g, *xs: _combined(g, function, xs))


def _combined(g: Scope, function: str, operands: tuple[Node | None, ...]) -> Node:
    present = [x for x in operands if x]
    require(len(present) == len(operands), "one of its inputs has no name")
    return functools.reduce(lambda a, b: g.math(function, a, b), present)


def inverted(g: Builder, x: Node) -> Node:
    require(not x.dtype.startswith("float"), "it cannot work on floats")
    return g.math("xor", x, g.constant(~np.zeros((), x.dtype)))


def is_nan(g: Builder, x: Node) -> Node:
    x = g.cast(x, "float32") if x.dtype in NARROW_FLOATS else x
    return inverted(g, g.math("equal", x, x))


def is_inf(g: Scope, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    x = g.cast(x, "float32") if x.dtype in NARROW_FLOATS else x  # rounded, so that overflow shows
    require(x.dtype in FLOATS, f"it needs floats, not {x.dtype}")
    found = g.expand(g.constant(False), x.shape)
    for wanted, value in ((detect_negative, -math.inf), (detect_positive, math.inf)):
        found = g.math("or", g.math("equal", x, value), found) if wanted else found
    return found


def sign(g: Scope, x: Node) -> Node:
    minus_one = g.constant(np.asarray(-1).astype(x.dtype))
    return g.math(
        "where", g.math("less", 0, x), 1, g.math("where", g.math("less", x, 0), minus_one, x)
    )


def mod(g: Scope, a: Node, b: Node, *, fmod: int = 0) -> Node:
    """ONNX's Mod. The result has the sign of a with `fmod`, and otherwise that of b."""
    if a.dtype.startswith("float"):
        rest = g.math("fmod", a, b)
    else:
        rest = g.math("sub", a, g.math("mul", g.math("div", a, b), b))
        rest = g.math("where", g.math("equal", b, 0), 0, rest)
    if fmod:
        return rest
    opposed = g.math("xor", g.math("less", rest, 0), g.math("less", b, 0))
    short = g.math("and", opposed, inverted(g, g.math("equal", rest, 0)))
    return g.math("where", short, g.math("add", rest, b), rest)


def power(g: Scope, x: Node, exponent: Node) -> Node:
    floats = x.dtype.startswith("float")
    x = g.with_rank(x, len(broadcast(x.shape, exponent.shape)))
    if exponent.size == 1 and is_known(exponent):
        fixed = g.known(exponent, "exponent").item()
        if floats and fixed == 0.5:
            return _to_the_half(g, x)
        if fixed % 1 == 0 and 1 <= fixed <= (MOST_MULTIPLIED if floats else math.inf):
            return _multiplied(g, x, int(fixed))
    if floats:
        return g.math("pow", x, g.cast(exponent, x.dtype))
    if is_known(x) and is_known(exponent):
        with np.errstate(all="ignore"):
            wide = np.power(g.known(x, ""), g.known(exponent, ""), dtype=np.longdouble)
            return g.constant(wide.astype(x.dtype))
    if exponent.dtype in FLOATS:
        return g.cast(g.math("pow", g.cast(x, "float64"), g.cast(exponent, "float64")), x.dtype)
    return _integer_power(g, x, exponent)


def _integer_power(g: Scope, x: Node, exponent: Node) -> Node:
    """x to a whole power, by a squaring for each of the exponent's bits. It wraps around.

    A negative power is rounded towards zero, so only those of 1 and -1 are not 0.
    """
    result, square = g.number(1, x.dtype), x
    for bit in range(int(np.iinfo(exponent.dtype).max).bit_length()):
        is_set = g.cast(g.math("and", exponent, 1 << bit), "bool")
        result = g.math("where", is_set, g.math("mul", result, square), result)
        square = g.math("mul", square, square)
    is_unit = g.math("equal", g.math("abs", x), 1)
    return g.math("where", g.math("or", g.math("less_equal", 0, exponent), is_unit), result, 0)


def _to_the_half(g: Scope, x: Node) -> Node:
    """x to the power 0.5. Unlike a square root, it is infinity at -infinity, and +0 at -0."""
    root = g.math("abs", g.math("sqrt", x))
    return g.math("where", g.math("equal", x, -math.inf), math.inf, root)


def _multiplied(g: Scope, x: Node, exponent: int) -> Node:
    result = x
    for bit in f"{exponent:b}"[1:]:
        result = g.math("mul", result, result)
        result = g.math("mul", result, x) if bit == "1" else result
    return result


def cast(g: Scope, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    # `round_mode` concerns only the type float8e8m0, which is refused.
    return converted(g, x, dtype_name(to), saturate)


def cast_like(g: Scope, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return converted(g, x, like.dtype, saturate)


def converted(g: Scope, x: Node, dtype: str, saturate: int) -> Node:
    """A cast. With `saturate`, what is too large for an 8-bit float becomes its largest number."""
    if dtype not in DTYPES:
        raise Unsupported(f"a cast from {x.dtype} to {dtype}")
    if saturate and dtype in FLOAT8S:
        limit = float(ml_dtypes.finfo(dtype).max)
        x = g.clamped(g.cast(x, "float32"), -limit, limit)
    return g.cast(x, dtype)


def bit_cast(g: Scope, x: Node, *, to: int) -> Node:
    if not {x.dtype, dtype_name(to)} <= {*DTYPES}:
        raise Unsupported(f"a cast from {x.dtype} to {dtype_name(to)}")
    return g.bitcast(x, dtype_name(to))


CONVERTERS = {
    **{name: primitive(function) for name, function in PRIMITIVES.items()},
    "BitCast": Converter(bit_cast, takes_float16=True),
    "BitShift": Converter(
        lambda g, x, count, *, direction: g.math(f"shift_{direction.lower()}", x, count),
        {"direction": ("LEFT", "RIGHT")},
    ),
    "BitwiseNot": Converter(inverted),
    "Cast": Converter(cast, takes_float16=True),
    "CastLike": Converter(cast_like, takes_float16=True),
    "Expm1": replace(primitive("expm1"), since=29),
    "Greater": primitive("less", swapped=True),
    "GreaterOrEqual": primitive("less_equal", swapped=True),
    "IsInf": Converter(is_inf, takes_float16=True),
    "IsNaN": Converter(is_nan),
    "Log1p": replace(primitive("log1p"), since=29),
    "Max": _variadic("max"),
    "Mean": Converter(lambda g, *xs: g.math("div", _combined(g, "add", xs), len(xs))),
    "Min": _variadic("min"),
    "Mod": Converter(mod),
    "Not": Converter(inverted),
    "Pow": Converter(power),
    "Reciprocal": Converter(lambda g, x: g.math("div", 1, x)),
    "Sign": Converter(sign),
    "Sum": _variadic("add"),
}
