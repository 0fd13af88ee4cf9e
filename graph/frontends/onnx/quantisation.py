"""ONNX's quantised operators, as the float operators between a dequantise and a quantise.

`qdq.py` then gives the layers among them integer arithmetic.
"""

import numpy as np

from tilewright.graph.builder import axis_of, is_known
from tilewright.graph.frontends.onnx import layers
from tilewright.graph.frontends.onnx.arithmetic import converted
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_float32
from tilewright.graph.frontends.onnx.declared import dtype_name
from tilewright.graph.integer_layers import BYTES, QUANTISED_TYPES, integer_layer, signed, unsigned
from tilewright.graph.model import Node
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import FLOAT8S, Unsupported, broadcast, ceil_div, replaced, require

FLOAT = 1  # ONNX's number for the type
NIBBLES = {"int4": "int8", "uint4": "uint8"}  # with the types that hold them here


def _spread(g: Scope, parameter: Node, x: Node, axis: int, block: int = 0) -> Node:
    """A scale or a zero point, in a shape that broadcasts against x."""
    if is_known(parameter):
        parameter = g.constant(g.known(parameter, "scale"))
    if parameter.size == 1:
        return g.reshape(parameter, (1,) * x.rank)
    if parameter.rank > 1 and not block:  # for each matrix of a batch, and its rows or columns
        fits = broadcast(x.shape, parameter.shape) == x.shape
        require(fits, f"its scales or zero points do not fit {list(x.shape)}")
        return g.with_rank(parameter, x.rank)
    size = x.shape[axis := axis_of(x, axis)]
    wanted = replaced(x.shape, axis, ceil_div(size, block)) if block > 0 else (size,)
    fits = parameter.shape == wanted
    require(fits, f"its scales or zero points {list(parameter.shape)} do not fit {list(x.shape)}")
    if block > 0:
        return g.gather(parameter, g.constant(np.arange(size) // block), axis)
    return g.reshape(parameter, replaced((1,) * x.rank, axis, size))


def quantize(
    g: Scope,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    dtype = zero.dtype if zero else dtype_name(output_dtype) if output_dtype else "uint8"
    if dtype not in (*QUANTISED_TYPES, *FLOAT8S):
        raise Unsupported(f"{dtype} data")
    only_float32(x, scale)
    scale, zero = (_spread(g, p, x, axis, block_size) for p in (scale, zero or g.number(0, dtype)))
    if dtype in FLOAT8S:
        shifted = g.math("add", g.math("div", x, scale), g.cast(zero, "float32"))
        return converted(g, shifted, dtype, saturate)
    codes = g.quantise(g.math("div", x, scale), unsigned(g, zero))
    return signed(g, codes) if dtype == "int8" else codes


def dequantize(
    g: Scope,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    if x.dtype in NIBBLES:  # only constants have these types
        require(not zero or zero.dtype == x.dtype, "its zero points have another type")
        x, zero = g.cast(x, NIBBLES[x.dtype]), zero and g.cast(zero, NIBBLES[x.dtype])
    if x.dtype not in (*QUANTISED_TYPES, *FLOAT8S, "int32"):
        raise Unsupported(f"{x.dtype} data")
    only_float32(scale)
    given = (scale, zero or g.number(0, x.dtype))
    scale, zero = (_spread(g, parameter, x, axis, block_size) for parameter in given)
    require(zero.dtype == x.dtype, f"it mixes the types {x.dtype} and {zero.dtype}")
    if x.dtype in FLOAT8S:
        x, zero = g.cast(x, "float32"), g.cast(zero, "float32")
        is_centred = zero.value is not None and not zero.value.any()  # weights then stay compact
        return g.math("mul", x if is_centred else g.math("sub", x, zero), scale)
    return g.apply(Elementwise("dequantise", "float32"), unsigned(g, x), unsigned(g, zero), scale)


def dynamic_quantize(g: Scope, x: Node) -> list[Node]:
    only_float32(x)
    flat = g.reshape(x, (x.size,))
    low = g.math("min", g.reduce("min", flat, [0]), 0)
    width = g.math("sub", g.math("max", g.reduce("max", flat, [0]), 0), low)
    scale = g.math("where", g.math("equal", width, 0), 1, g.math("div", width, 255))
    zero = g.quantise(g.math("neg", g.math("div", low, scale)), g.number(0, "uint8"))
    scale, zero = g.reshape(scale, ()), g.reshape(zero, ())
    return [g.quantise(g.math("div", x, scale), zero), scale, zero]


def matmul_integer(
    g: Scope, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    require(a.dtype in BYTES and b.dtype in BYTES, "it needs 8-bit integers")
    a_zero = _of_each_row(g, a_zero or g.number(0, a.dtype))
    b_zero = b_zero or g.number(0, b.dtype)
    require((a_zero.dtype, b_zero.dtype) == (a.dtype, b.dtype), "a zero point has another type")

    for x, zero, summed in ((a, a_zero, -1), (b, b_zero, -2)):
        fits = (
            broadcast(x.shape, zero.shape)[-x.rank :] == x.shape
            and (1, 1, *zero.shape)[summed] == 1
        )
        require(fits, f"its zero points {list(zero.shape)} do not fit {list(x.shape)}")

    def centred(x: Node, zero: Node) -> Node:
        zero = g.reshape(zero, ()) if zero.size == 1 else zero
        return g.math("sub", g.cast(x, "int16"), g.cast(zero, "int16"))

    def product(left: Node, right: Node) -> Node:
        if not is_known(right):
            return g.apply(Dense(), centred(left, a_zero), right)
        codes, zero = unsigned(g, left), unsigned(g, a_zero)
        return integer_layer(g, Dense(), codes, zero, g.known(right, "weights"))

    return layers.as_matrices(g, a, centred(b, b_zero), product)


def scaled_matmul(
    g: Scope,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    """A product of quantised matrices as floats, in the steps that `quantize_dynamic` writes."""
    sums = matmul_integer(g, a, b, a_zero, b_zero)
    y = g.math("mul", g.cast(sums, "float32"), g.math("mul", a_scale, b_scale))
    y = g.math("add", y, bias) if bias else y
    require(y.shape == sums.shape, f"its scales or its bias do not fit {list(sums.shape)}")
    return y


def dynamic_matmul(
    g: Scope, a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    """A product of floats, which are quantised at run time, with quantised weights."""
    codes, scale, zero = dynamic_quantize(g, a)
    return scaled_matmul(g, codes, b, scale, b_scale, zero, b_zero, bias)


def _of_each_row(g: Scope, parameter: Node) -> Node:
    """Reshapes a parameter of a product's left matrix so that a vector has a value per row."""
    return g.reshape(parameter, (parameter.size, 1)) if parameter.rank == 1 else parameter


def linear_conv(g: Scope, *operands: Node, **attributes: object) -> Node:
    x, w = dequantize(g, *operands[:3]), dequantize(g, *operands[3:6], axis=0)
    bias = bias_of(g, operands[1], operands[4], *operands[8:])
    return quantize(g, layers.CONVERTERS["Conv"](g, x, w, bias, **attributes), *operands[6:8])


def bias_of(g: Scope, scale: Node, weight_scale: Node, codes: Node | None = None) -> Node | None:
    if codes is None:
        return None
    scales = g.math("mul", scale, weight_scale)
    return dequantize(g, g.expand(codes, scales.shape), scales, axis=-1)


def linear_matmul(g: Scope, *operands: Node) -> Node:
    a, b = dequantize(g, *operands[:3], axis=-2), dequantize(g, *operands[3:6], axis=-1)
    return quantize(g, layers.matmul(g, a, b), *operands[6:8])


CONVERTERS = {
    "DequantizeLinear": Converter(
        dequantize, {"output_dtype": (0, FLOAT)}, "8, 16 and 32 bits, or float8; constants of 4"
    ),
    "DynamicQuantizeLinear": Converter(dynamic_quantize),
    "MatMulInteger": Converter(matmul_integer),
    "QLinearConv": layers.CONVERTERS["Conv"].wrapped(linear_conv),
    "QLinearMatMul": Converter(linear_matmul),
    "QuantizeLinear": Converter(
        quantize, {"precision": (0, FLOAT)}, "Floats, to integers of 8 and 16 bits, or to float8"
    ),
}
