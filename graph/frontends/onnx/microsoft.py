"""The operators that ONNX Runtime's quantiser writes beside the standard ones."""

from tilewright.graph.frontends.onnx import (
    activations,
    layers,
    low_bit_weights,
    normalisations,
    quantisation,
    reductions,
    shapes,
)
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.quantisation import bias_of, dequantize, quantize
from tilewright.graph.model import Node
from tilewright.graph.tensor import require

DOMAIN = "com.microsoft"


def _like(g: Scope, y: Node, codes: Node, scale: Node, zero: Node | None) -> Node:
    """Quantises y to the type of the quantised tensor `codes`."""
    return quantize(g, y, scale, zero or g.number(0, codes.dtype))


def _unary(twin: Converter) -> Converter:
    def convert(
        g: Scope,
        x: Node,
        scale: Node,
        zero: Node | None,
        y_scale: Node,
        y_zero: Node | None = None,
        *,
        channels_last: int = 0,
        **attributes: object,
    ) -> Node:
        return _like(g, twin(g, dequantize(g, x, scale, zero), **attributes), x, y_scale, y_zero)

    return twin.wrapped(convert, channels_last=(0,))


def _binary(function: str) -> Converter:
    def convert(
        g: Scope,
        a: Node,
        a_scale: Node,
        a_zero: Node | None,
        b: Node,
        b_scale: Node,
        b_zero: Node | None,
        y_scale: Node,
        y_zero: Node | None = None,
    ) -> Node:
        y = g.math(function, dequantize(g, a, a_scale, a_zero), dequantize(g, b, b_scale, b_zero))
        return _like(g, y, a, y_scale, y_zero)

    return Converter(convert)


def concat(g: Scope, y_scale: Node, y_zero: Node, *triples: Node, axis: int) -> Node:
    require(len(triples) % 3 == 0 and all(triples), "a part lacks its scale or its zero point")
    parts = [dequantize(g, *triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return quantize(g, shapes.concat(g, *parts, axis=axis), y_scale, y_zero)


def gemm(
    g: Scope,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    c: Node | None = None,
    y_scale: Node | None = None,
    y_zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a, b = dequantize(g, a, a_scale, a_zero), dequantize(g, b, b_scale, b_zero, axis=1 - transB)
    bias = bias_of(g, a_scale, b_scale, c)
    y = layers.gemm(g, a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return quantize(g, y, y_scale, y_zero) if y_scale else y


def _softmax(g: Scope, x: Node, *, opset: int, axis: int = -1) -> Node:
    scope = Scope(g.name, opset, expansion=g.expansion)
    return normalisations.CONVERTERS["Softmax"](scope, x, axis=axis)


CONVERTERS = {
    f"{DOMAIN}.{name}": converter
    for name, converter in {
        **low_bit_weights.CONVERTERS,
        "DequantizeLinear": quantisation.CONVERTERS["DequantizeLinear"],
        "QGemm": Converter(gemm),
        "QLinearAdd": _binary("add"),
        "QLinearAveragePool": _unary(layers.CONVERTERS["AveragePool"]),
        "QLinearConcat": Converter(concat),
        "QLinearGlobalAveragePool": _unary(reductions.CONVERTERS["GlobalAveragePool"]),
        "QLinearLeakyRelu": _unary(activations.CONVERTERS["LeakyRelu"]),
        "QLinearMul": _binary("mul"),
        "QLinearSigmoid": _unary(activations.CONVERTERS["Sigmoid"]),
        "QLinearSoftmax": _unary(Converter(_softmax)),
        "QuantizeLinear": quantisation.CONVERTERS["QuantizeLinear"],
    }.items()
}
