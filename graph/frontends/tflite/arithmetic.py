"""TFLite's operators on several tensors, element by element."""

import functools
from collections.abc import Callable

import numpy as np

from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.conversions import CAST
from tilewright.graph.frontends.tflite.fast_add import as_plane
from tilewright.graph.frontends.tflite.fixed_math import ONE, half_inverse
from tilewright.graph.frontends.tflite.operator import SHORT_INTEGERS, Operator, copied
from tilewright.graph.frontends.tflite.quantisation import (
    HIGHEST,
    Quantisation,
    QuantisedTensor,
    looked_up,
    rescaled,
)
from tilewright.graph.integer_layers import BYTES
from tilewright.graph.model import Node
from tilewright.graph.ops.fixed_point import FRACTION_BITS, as_fraction
from tilewright.graph.tensor import require

SUM_BITS, SQUARE_BITS = 20, 7  # by which operands are widened before they get a common scale
COMPARISON_BITS = 8  # of the fraction that operands keep when they are compared
AS_IN_ONNX = {
    "ADD_N": "Sum",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "POW": "Pow",
}


def via_onnx(name: str, **attributes: object) -> Callable[..., Node]:
    return lambda g, *operands: g.onnx(name, *operands, **attributes)


def _aligned(
    g: OnnxOpBuilder, a: QuantisedTensor, b: QuantisedTensor, bits: int
) -> tuple[Node, Node, float]:
    """Rescales both operands to a common scale. Returns them, and that scale."""
    common = 2 * float(max(a.grid.scale, b.grid.scale))
    x, y = (
        rescaled(g, g.math("mul", v.steps(g), 1 << bits), float(v.grid.scale) / common)
        for v in (a, b)
    )
    return x, y, common / (1 << bits)


def _integer_sum(
    function: str, g: OnnxOpBuilder, grid: Quantisation, a: QuantisedTensor, b: QuantisedTensor
) -> Node:
    def as_in_litert(a: QuantisedTensor, b: QuantisedTensor) -> Node:
        x, y, scale = _aligned(g, a, b, SUM_BITS)
        return rescaled(g, g.math(function, x, y), scale / float(grid.scale))

    slopes = [float(x.grid.scale) / float(grid.scale) for x in (a, b)]
    slopes[1] *= -1 if function == "sub" else 1
    return as_plane(g, as_in_litert, grid, (a, b), slopes) or as_in_litert(a, b)


def _integer_product(
    g: OnnxOpBuilder, grid: Quantisation, a: QuantisedTensor, b: QuantisedTensor
) -> Node:
    factor = float(a.grid.scale) * float(b.grid.scale) / float(grid.scale)
    return rescaled(g, g.math("mul", a.steps(g), b.steps(g)), factor)


def _integer_quotient(
    g: OnnxOpBuilder, grid: Quantisation, a: QuantisedTensor, b: QuantisedTensor
) -> Node:
    """Quantised DIV, rounded as in LiteRT.

    LiteRT shifts the dividend up as far as it goes, and multiplies by the divisor's inverse.
    """
    multiplier, exponent = as_fraction(
        float(a.grid.scale) / (float(b.grid.scale) * float(grid.scale))
    )
    dividend = a.steps(g)
    dividend = g.math("where", g.math("less", b.steps(g), 0), g.math("neg", dividend), dividend)
    room = [FRACTION_BITS - max(n, ~n).bit_length() for n in range(-HIGHEST, HIGHEST + 1)]
    headroom = g.gather(g.constant(room, "int32"), g.math("add", dividend, HIGHEST), 0)

    divisors = np.maximum(np.abs(np.arange(HIGHEST + 1) - b.grid.zero), 1)
    lengths = np.frexp(divisors)[1]
    normalised = g.constant(divisors << (FRACTION_BITS - lengths), "int32")
    inverse = looked_up(g, b, lambda _: half_inverse(g, normalised))
    shifts = lengths - 1 - exponent
    shifts[b.grid.zero] = -FRACTION_BITS  # LiteRT fails on a divisor of zero. Here it saturates
    shift = g.math("add", headroom, looked_up(g, b, lambda _: g.constant(shifts, "int32")))

    quotient = g.math("rescale", g.math("shift_left", dividend, headroom), inverse, 0)
    y = g.math("rescale", quotient, multiplier, g.math("max", shift, 1))
    # LiteRT's kernel is undefined for so long a shift. The quotient is under half a step there.
    return g.math("where", g.math("less", FRACTION_BITS, shift), 0, y)


def _comparison(compare: Callable[..., Node]) -> Operator:
    def from_quantised(g: OnnxOpBuilder, *operands: QuantisedTensor) -> Node:
        """Compares quantised operands as LiteRT does.

        It rounds both real values to multiples of 1/256, so close ones count as equal.
        """
        widened = [g.math("mul", x.steps(g), 1 << COMPARISON_BITS) for x in operands]
        scales = [float(x.grid.scale) for x in operands]
        fits = max(scales) * (HIGHEST << COMPARISON_BITS) < ONE // 2
        require(fits, "one of its scales is too large")
        return compare(g, *(rescaled(g, *pair) for pair in zip(widened, scales, strict=True)))

    return Operator(compare, from_quantised=from_quantised, needs_scale=BYTES)


def squared_difference(g: OnnxOpBuilder, a: Node, b: Node) -> Node:
    difference = g.math("sub", a, b)
    return g.math("mul", difference, difference)


def _integer_squared_difference(
    g: OnnxOpBuilder, grid: Quantisation, a: QuantisedTensor, b: QuantisedTensor
) -> Node:
    x, y, scale = _aligned(g, a, b, SQUARE_BITS)
    return rescaled(g, squared_difference(g, x, y), scale**2 / float(grid.scale))


def _integer_prelu(
    g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor, slope: QuantisedTensor
) -> Node:
    steps, scale = x.steps(g), float(x.grid.scale)
    sloped = g.math("mul", steps, slope.steps(g))
    below = rescaled(g, sloped, scale * float(slope.grid.scale) / float(grid.scale))
    above = rescaled(g, steps, scale / float(grid.scale))
    return g.math("where", g.math("less", steps, 0), below, above)


def floor_div(g: OnnxOpBuilder, a: Node, b: Node) -> Node:
    quotient, rest = g.math("div", a, b), g.onnx("Mod", a, b)
    if a.dtype != "float32":
        # An integer quotient goes towards zero, which is up where the two remainders differ.
        alike = g.math("equal", rest, g.onnx("Mod", a, b, fmod=1))
        return g.math("where", alike, quotient, g.math("sub", quotient, 1))
    # LiteRT divides in float64. In float32, a quotient just below a whole number rounds up to it.
    floor = g.math("floor", quotient)
    large_rest = g.math("less", g.math("abs", g.math("mul", b, 0.5)), g.math("abs", rest))
    rounded_up = g.math("and", g.math("equal", floor, quotient), large_rest)
    return g.math("where", rounded_up, g.math("sub", floor, 1), floor)


def select(g: OnnxOpBuilder, condition: Node, a: Node, b: Node) -> Node:
    """TFLite's SELECT, in which a condition of lower rank goes along the first axis."""
    return g.math(
        "where", g.reshape(condition, (*condition.shape, *[1] * (a.rank - condition.rank))), a, b
    )


OPERATORS = {
    **{name: Operator(via_onnx(twin)) for name, twin in AS_IN_ONNX.items()},
    "ADD": Operator(via_onnx("Add"), functools.partial(_integer_sum, "add"), needs_scale=BYTES),
    "CAST": CAST,
    "DIV": Operator(via_onnx("Div"), _integer_quotient, needs_scale=SHORT_INTEGERS),
    "EQUAL": _comparison(via_onnx("Equal")),
    "FLOOR_DIV": Operator(floor_div, ignores_scales=True),
    "FLOOR_MOD": Operator(via_onnx("Mod"), ignores_scales=True),
    "GREATER": _comparison(via_onnx("Greater")),
    "GREATER_EQUAL": _comparison(via_onnx("GreaterOrEqual")),
    "LESS": _comparison(via_onnx("Less")),
    "LESS_EQUAL": _comparison(via_onnx("LessOrEqual")),
    "MAXIMUM": Operator(via_onnx("Max"), moves=copied),
    "MINIMUM": Operator(via_onnx("Min"), moves=copied),
    "MUL": Operator(via_onnx("Mul"), _integer_product, needs_scale=BYTES),
    "NOT_EQUAL": _comparison(lambda g, a, b: g.onnx("Not", g.math("equal", a, b))),
    "PRELU": Operator(via_onnx("PRelu"), _integer_prelu, needs_scale=SHORT_INTEGERS),
    "SELECT": Operator(select, moves=copied),
    "SELECT_V2": Operator(via_onnx("Where"), moves=copied),
    "SQUARED_DIFFERENCE": Operator(squared_difference, _integer_squared_difference),
    "SUB": Operator(via_onnx("Sub"), functools.partial(_integer_sum, "sub"), needs_scale=BYTES),
}
