"""Convolutions and matrix products whose weights are quantised."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.quantisation import (
    HIGHEST,
    Quantisation,
    QuantisedTensor,
    rescaled,
    rescaled_above_zero,
    rounded,
)
from tilewright.graph.integer_layers import SIGN, channel_scales, integer_layer
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import Dense, Layer
from tilewright.graph.tensor import Array, Unsupported, require

Arranged = tuple[Layer, Node, Node]  # with its data and its weights as the graph has them
Arranger = Callable[[Node], Arranged]  # for the weights, or for anything of their shape


def integer(
    g: OnnxOpBuilder,
    arranged: Arranger,
    data: Quantisation,
    w: QuantisedTensor,
    bias: Node | None,
    result: Quantisation,
    once: bool,
) -> Node:
    """Builds a layer on quantised data. Returns its quantised result less the zero point."""
    # Of the kernels for signed weights, only matrix products with one scale read their zero point.
    is_product = isinstance(arranged(w.codes)[0], Dense)
    if w.grid.signed and not (is_product and w.grid.scales.size == 1):
        w = QuantisedTensor(w.codes, replace(w.grid, zeros=np.full_like(w.grid.zeros, SIGN)))
    if w.codes.value is None:
        op, x, other = arranged(g.cast(w.steps(g), "int16"))
        sums = g.apply(op, g.cast(QuantisedTensor(x, data).steps(g), "int16"), other)
        sums, scales = g.math("add", sums, bias) if bias else sums, np.asarray(w.grid.scale)
    else:
        op, x, weights, scales = _constant(
            g, arranged, w, w.codes.value.astype(np.int16) - w.grid.zeros
        )
        require(not bias or bias.dtype == "int32", "its bias is not int32")
        amounts = g.known(bias, "a bias").ravel() if bias else None
        sums = integer_layer(g, op, x, g.number(data.zero, "uint8"), weights, amounts)
    # The kernels for unsigned convolutions and batched products multiply their scales as floats.
    wide = once or w.grid.scales.size > 1 or (w.grid.signed and not is_product)
    products = np.multiply(scales, data.scale, dtype="float64" if wide else "float32")
    factors = products.astype(np.float64) / float(result.scale)
    if result.zero == 0 and not once:  # as after a ReLU
        return rescaled_above_zero(g, sums, factors)
    return rescaled(g, sums, factors, once)


def hybrid(
    g: OnnxOpBuilder, arranged: Arranger, w: QuantisedTensor, bias: Node | None, asymmetric: bool
) -> Node:
    """Builds a layer with quantised weights and float data.

    As in LiteRT, the data is quantised at run time: each image, or each row, by itself.
    """
    given = g.known(w.codes, "weights")
    # Early converters wrote signed weights and called them unsigned.
    op, x, weights, scales = _constant(
        g, arranged, w, (given ^ SIGN if w.grid.signed else given).view(np.int8)
    )
    axes = [-1] if isinstance(op, Dense) else range(1, x.rank)
    codes, zero, scale = (_asymmetric if asymmetric else _symmetric)(g, x, axes)
    sums = integer_layer(g, op, codes, zero, weights)
    y = g.math("mul", g.math("mul", g.cast(sums, "float32"), g.constant(scales)), scale)
    return g.math("add", y, g.reshape(bias, y.shape[-1:])) if bias else y


def _symmetric(g: OnnxOpBuilder, x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """Quantises x so that its largest magnitude is 127 steps from the zero point.

    Returns the quantised values, the zero point and the scale.
    """
    largest = _not_zero(g, g.reduce("max", g.math("abs", x), axes))
    steps, zero = g.math("mul", x, g.math("div", SIGN - 1, largest)), g.number(SIGN, "uint8")
    return g.quantise(rounded(g, steps), zero), zero, g.math("div", largest, SIGN - 1)


def _asymmetric(g: OnnxOpBuilder, x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """Quantises x so that its range, extended to include 0, spans all 256 values.

    Returns the quantised values, the zero point and the scale.
    """
    low, high = (g.math(end, g.reduce(end, x, axes), 0) for end in ("min", "max"))
    width, sign = _not_zero(g, g.math("sub", high, low)), g.number(SIGN, "uint8")
    scale = g.math("div", width, HIGHEST)
    # Ties go away from the signed value 0. Dividing first keeps a symmetric range's tie exact.
    zero = rounded(g, g.math("sub", SIGN - 1, g.math("mul", g.math("div", high, width), HIGHEST)))
    codes = rounded(g, g.math("add", g.math("mul", x, g.math("div", 1, scale)), zero))
    return g.quantise(codes, sign), g.quantise(zero, sign), scale


def _not_zero(g: OnnxOpBuilder, x: Node) -> Node:
    return g.math("where", g.math("equal", x, 0), 1, x)


def _constant(
    g: OnnxOpBuilder, arranged: Arranger, w: QuantisedTensor, centred: Array
) -> tuple[Layer, Node, Array, Array]:
    """The operator, its data, its weights, and the scale of each output channel."""
    op, x, weights = arranged(g.constant(centred))
    spread = arranged(g.constant(np.broadcast_to(w.grid.scales, centred.shape)))[2]
    scales = channel_scales(op, g.known(spread, "scales"))
    if scales is None:
        raise Unsupported("weights whose scales differ within one sum")
    return op, x, g.known(weights, "weights"), scales
