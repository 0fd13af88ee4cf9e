"""The operators of ONNX Runtime's own domain. Those that its quantiser writes are defined here."""

import onnx

from tilewright.graph.frontends.onnx import (
    activations,
    group_query_attention,
    layers,
    low_bit_weights,
    microsoft_attention,
    microsoft_fused,
    normalisations,
    quantisation,
    recurrent,
    reductions,
    shapes,
)
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.quantisation import (
    bias_of,
    dequantize,
    dynamic_matmul,
    quantize,
    scaled_matmul,
)
from tilewright.graph.model import Node
from tilewright.graph.tensor import require

DOMAIN = "com.microsoft"
DOMAIN_HINTS = {
    f"{DOMAIN}.nchwc": (
        " (it is laid out for the CPU that saved the file: compile the original model, or save it "
        "at the level ORT_ENABLE_EXTENDED)"
    )
}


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
        **attributes: object,
    ) -> Node:
        return _like(g, twin(g, dequantize(g, x, scale, zero), **attributes), x, y_scale, y_zero)

    return twin.wrapped(convert)


def _in_either_layout(twin: Converter, usual: int = 0) -> Converter:
    """An operator on images that takes them channels-last too, if an attribute says so."""

    def convert(
        g: Scope, x: Node, *others: Node | None, channels_last: int = usual, **attributes: object
    ) -> Node:
        if not channels_last:
            return twin(g, x, *others, **attributes)
        return g.channels_last(twin(g, g.channels_first(x), *others, **attributes))

    return twin.wrapped(convert)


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


def where(g: Scope, condition: Node, *operands: Node) -> Node:
    x, y = dequantize(g, *operands[:3]), dequantize(g, *operands[3:6])
    return _like(g, g.math("where", condition, x, y), operands[0], *operands[6:])


def _softmax(g: Scope, x: Node, *, opset: int, axis: int = -1) -> Node:
    scope = Scope(g.name, opset, expansion=g.expansion)
    return normalisations.CONVERTERS["Softmax"](scope, x, axis=axis)


def _in_domain(converters: dict[str, Converter]) -> dict[str, Converter]:
    return {f"{DOMAIN}.{name}": converter for name, converter in converters.items()}


QUANTISED = _in_domain(
    {
        **low_bit_weights.CONVERTERS,
        "DequantizeLinear": quantisation.CONVERTERS["DequantizeLinear"],
        "DynamicQuantizeLSTM": recurrent.CONVERTERS["LSTM"].wrapped(recurrent.quantised_lstm),
        "DynamicQuantizeMatMul": Converter(dynamic_matmul),
        "MatMulIntegerToFloat": Converter(scaled_matmul),
        "NhwcMaxPool": _in_either_layout(layers.CONVERTERS["MaxPool"], usual=1),
        "QGemm": Converter(gemm),
        "QLinearAdd": _binary("add"),
        "QLinearAveragePool": _in_either_layout(_unary(layers.CONVERTERS["AveragePool"])),
        "QLinearConcat": Converter(concat),
        "QLinearConv": _in_either_layout(quantisation.CONVERTERS["QLinearConv"]),
        "QLinearGlobalAveragePool": _in_either_layout(
            _unary(reductions.CONVERTERS["GlobalAveragePool"])
        ),
        "QLinearLeakyRelu": _unary(activations.CONVERTERS["LeakyRelu"]),
        "QLinearMul": _binary("mul"),
        "QLinearSigmoid": _unary(activations.CONVERTERS["Sigmoid"]),
        "QLinearSoftmax": _unary(Converter(_softmax)),
        "QLinearWhere": Converter(where),
        "QuantizeLinear": quantisation.CONVERTERS["QuantizeLinear"],
    }
)
FUSED = microsoft_fused.IN_DEFAULT_DOMAIN | _in_domain(
    microsoft_attention.CONVERTERS | group_query_attention.CONVERTERS | microsoft_fused.CONVERTERS
)


def is_own_operator(node: onnx.NodeProto, opset: int) -> bool:
    """Whether a node of the default domain is defined by ONNX Runtime, and not by this opset."""
    if node.op_type == "LayerNormalization":
        return opset < 17
    return node.op_type in microsoft_fused.IN_DEFAULT_DOMAIN
