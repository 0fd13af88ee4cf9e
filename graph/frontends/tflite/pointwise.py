"""TFLite's activations, and its other functions of one value."""

import numpy as np

from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.arithmetic import via_onnx
from tilewright.graph.frontends.tflite.conversions import DEQUANTIZE, QUANTIZE
from tilewright.graph.frontends.tflite.fixed_math import by_inverse_root
from tilewright.graph.frontends.tflite.operator import SHORT_INTEGERS, Operator
from tilewright.graph.frontends.tflite.quantisation import (
    HIGHEST,
    Quantisation,
    QuantisedTensor,
    looked_up,
    rescaled,
)
from tilewright.graph.model import Node
from tilewright.graph.ops.fixed_point import as_fraction, high_product, rounding_shift
from tilewright.graph.tensor import Array, require

AS_IN_ONNX = {
    name.upper(): name
    for name in ("Ceil", "Cos", "Elu", "Exp", "Floor", "Log", "Round", "Sign", "Sin")
}
AS_IN_ONNX |= {"LOGISTIC": "Sigmoid", "TANH": "Tanh"}
ONE = 1 << 15  # in the 16-bit fractions of the hard swish
ROOT_BITS = 20  # of the fractions of the inverse square root


def _on_other_grid(
    g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor, times: float = 1
) -> Node:
    return rescaled(g, x.steps(g), float(x.grid.scale) * times / float(grid.scale))


def _bounded(low: float, high: float | None) -> Operator:
    def integer(g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor) -> Node:
        bounds = [
            None if at is None else grid.quantise_scalar(at) - grid.zero for at in (low, high)
        ]
        return g.onnx("Clip", _on_other_grid(g, grid, x), min=bounds[0], max=bounds[1])

    return Operator(via_onnx("Clip", min=low, max=high), integer, needs_scale=SHORT_INTEGERS)


def _integer_leaky_relu(
    g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor, *, alpha: float
) -> Node:
    below, above = (_on_other_grid(g, grid, x, times) for times in (alpha, 1))
    return g.math("where", g.math("less", x.steps(g), 0), below, above)


def _integer_abs(g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor) -> Node:
    return rescaled(g, g.math("abs", x.steps(g)), float(x.grid.scale) / float(grid.scale))


def _integer_hard_swish(g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor) -> Node:
    """Quantised HARD_SWISH, as a lookup table.

    LiteRT computes it in 16 bits: the value on the result's scale, times a ramp from 0 to 1.
    """

    def short(factor: float) -> tuple[int, int]:
        multiplier, exponent = as_fraction(factor)
        return min((multiplier + ONE) >> 16, ONE - 1), exponent

    def shifted(values: Array, count: int) -> Array:
        return (
            (values << count).clip(-ONE, ONE - 1) if count >= 0 else rounding_shift(values, -count)
        )

    fine, scale = (np.arange(HIGHEST + 1) - x.grid.zero) << 7, x.grid.scale / 128
    (size, down), (slope, up) = short(float(scale / grid.scale)), short(float(scale / (3 / ONE)))
    require(down <= 0, "its scales are too far apart")
    early = max(up - 1, 0)
    ramp = (shifted(high_product(shifted(fine, early), slope, 15), up - early) + ONE) >> 1
    product = np.trunc(ramp * high_product(fine, size, 15) / ONE).astype(np.int64)
    codes = (shifted(product, down) + grid.zero).clip(0, HIGHEST)
    return QuantisedTensor(looked_up(g, x, lambda _: g.constant(codes, "uint8")), grid).steps(g)


def _integer_sqrt(g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor) -> Node:
    """Quantised SQRT, which LiteRT rounds down."""

    def steps(every: QuantisedTensor) -> Node:
        roots = g.math("sqrt", g.math("max", every.decoded(g), 0))
        return g.cast(g.math("min", g.math("div", roots, float(grid.scale)), HIGHEST), "int32")

    return looked_up(g, x, steps)


def _integer_rsqrt(g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor) -> Node:
    every = g.constant(np.maximum(np.arange(HIGHEST + 1) - x.grid.zero, 1), "int32")
    roots = by_inverse_root(g, g.number(1, "int32"), every, ROOT_BITS)
    steps = rescaled(g, roots, 1 / float(np.sqrt(x.grid.scale) * grid.scale) / 2**ROOT_BITS)
    return g.math("where", g.math("less", 0, x.steps(g)), looked_up(g, x, lambda _: steps), HIGHEST)


def gelu(g: OnnxOpBuilder, x: Node, *, approximate: bool = False) -> Node:
    return g.onnx("Gelu", x, approximate="tanh" if approximate else "none")


OPERATORS = {
    **{name: Operator(via_onnx(twin), pointwise=True) for name, twin in AS_IN_ONNX.items()},
    "ABS": Operator(via_onnx("Abs"), _integer_abs),
    "DEQUANTIZE": DEQUANTIZE,
    "GELU": Operator(gelu, pointwise=True),
    "HARD_SWISH": Operator(via_onnx("HardSwish"), _integer_hard_swish),
    "LEAKY_RELU": Operator(
        lambda g, x, *, alpha: g.onnx("LeakyRelu", x, alpha=alpha),
        _integer_leaky_relu,
        needs_scale=SHORT_INTEGERS,
    ),
    "NEG": Operator(via_onnx("Neg"), ignores_scales=True),
    "QUANTIZE": QUANTIZE,
    "RELU": _bounded(0, None),
    "RELU6": _bounded(0, 6),
    "RELU_0_TO_1": _bounded(0, 1),
    "RELU_N1_TO_1": _bounded(-1, 1),
    "RSQRT": Operator(lambda g, x: g.math("div", 1, g.math("sqrt", x)), _integer_rsqrt),
    "SQRT": Operator(via_onnx("Sqrt"), _integer_sqrt),
    "SQUARE": Operator(lambda g, x: g.math("mul", x, x), pointwise=True),
}
