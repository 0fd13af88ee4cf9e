"""TFLite's convolutions, matrix products and pooling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.graph.frontends.onnx.converter import only_floats
from tilewright.graph.frontends.onnx_op_builder import (
    OnnxOpBuilder,
    same,
    transposed_window,
    unpadded_window,
)
from tilewright.graph.frontends.tflite import quantised_layers
from tilewright.graph.frontends.tflite.operator import Operator, copied
from tilewright.graph.frontends.tflite.quantisation import (
    Quantisation,
    QuantisedTensor,
    Value,
    node_of,
    rounded,
)
from tilewright.graph.frontends.tflite.quantised_layers import Arranged, Arranger
from tilewright.graph.integer_layers import SIGN
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import Conv, ConvTranspose, Dense, Pool, Window
from tilewright.graph.tensor import Shape, Unsupported

SAME = 0  # the schema's number


def _window(x: Node, kernel: Shape, padding: int, strides: Shape, dilations: Shape = ()) -> Window:
    window = unpadded_window(x, kernel, strides, dilations)
    return same(window, x.shape[1:-1]) if padding == SAME else window


def _convolution(order: Shape) -> Callable[..., Arranged]:
    """The `arrange` function of a convolution.

    `order` transposes its weights to [out, in, height, width].
    """

    def arrange(
        g: OnnxOpBuilder,
        x: Node,
        w: Node,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        dilation_h_factor: int,
        dilation_w_factor: int,
    ) -> Arranged:
        w, dilations = g.transpose(w, order), (dilation_h_factor, dilation_w_factor)
        window = _window(x, w.shape[2:], padding, (stride_h, stride_w), dilations)
        groups, rest = divmod(x.shape[3], w.shape[1])
        return Conv(window, 1 if rest else groups), x, w

    return arrange


def _transposed(
    g: OnnxOpBuilder, x: Node, w: Node, shape: Node, *, padding: int, stride_h: int, stride_w: int
) -> Arranged:
    w, wanted = g.transpose(w, (3, 0, 1, 2)), g.integers(shape, "output shape")[1:3]
    window = unpadded_window(x, w.shape[2:], (stride_h, stride_w))
    return ConvTranspose(transposed_window(window, x.shape[1:3], wanted, padding == SAME)), x, w


def _convolution_3d(
    g: OnnxOpBuilder,
    x: Node,
    w: Node,
    shape: Node | None = None,  # of the result, which only the transposed one has
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
) -> Arranged:
    w, strides = g.transpose(w, (4, 3, 0, 1, 2)), (stride_d, stride_h, stride_w)
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    if shape is None:
        return Conv(_window(x, w.shape[2:], padding, strides, dilations)), x, w
    window, wanted = unpadded_window(x, w.shape[2:], strides, dilations), g.integers(shape, "shape")
    window = transposed_window(window, x.shape[1:-1], wanted[1:-1], padding == SAME)
    return ConvTranspose(window), x, w


def _fully_connected(
    g: OnnxOpBuilder,
    x: Node,
    w: Node,
    *,
    keep_num_dims: bool = False,
    sparse_weights: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Arranged:
    x = x if keep_num_dims else g.reshape(x, (x.size // w.shape[1], w.shape[1]))
    return Dense(), x, g.with_rank(g.transpose(w, (1, 0)), x.rank)


def _batch_matmul(
    g: OnnxOpBuilder,
    x: Node,
    w: Node,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Arranged:
    rank = max(x.rank, w.rank)
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    x, w = g.with_rank(x, rank), g.with_rank(w, rank)
    return Dense(), g.transpose(x, swapped) if adj_x else x, g.transpose(w, swapped) if adj_y else w


def _layer(
    arrange: Callable[..., Arranged],
    shape_first: bool = False,
    rounds_once: bool = False,
    one_scale: bool = False,
    asymmetric: Callable[[Node, QuantisedTensor], bool] = lambda x, w: True,
) -> Operator:
    """A convolution or a matrix product.

    With `one_scale`, LiteRT's kernel for quantised data cannot read a scale for each channel.
    With float data and quantised weights, `asymmetric(x, w)` says whether LiteRT gives the data a
    zero point, for a layer that has no option for that.
    """

    def parts(operands: tuple[Any, ...]) -> tuple[Any, Any, Any, tuple[Any, ...]]:
        """The data, the weights, the bias, and what else `arrange` takes."""
        first, w, third, fourth = (*operands, None, None)[:4]
        return (third, w, fourth, (first,)) if shape_first else (first, w, third, ())

    def real(g: OnnxOpBuilder, *operands: Node | None, **options: object) -> Node:
        x, w, bias, more = parts(operands)
        only_floats(x, w)
        y = g.apply(*arrange(g, x, w, *more, **options))
        return g.math("add", y, g.reshape(bias, y.shape[-1:])) if bias else y

    def split(
        g: OnnxOpBuilder, operands: tuple[Value | None, ...], options: dict[str, object]
    ) -> tuple[Any, QuantisedTensor, Any, Arranger]:
        """The data, the weights, the bias, and what arranges the layer for given weights."""
        x, w, bias, more = parts(operands)
        if not isinstance(w, QuantisedTensor):
            raise Unsupported("quantised data and weights that have no scale")
        return x, w, bias, lambda weights: arrange(g, node_of(x), weights, *more, **options)

    def integer(
        g: OnnxOpBuilder, grid: Quantisation, *operands: Value | None, **options: object
    ) -> Node:
        x, w, bias, arranged = split(g, operands, options)
        if one_scale and w.grid.scales.size > 1:
            raise Unsupported("quantised data, and weights that have a scale for each channel")
        once = rounds_once and not options.get("sparse_weights")
        return quantised_layers.integer(g, arranged, x.grid, w, bias, grid, once)

    def hybrid(g: OnnxOpBuilder, *operands: Value | None, **options: object) -> Node:
        x, w, bias, arranged = split(g, operands, options)
        if isinstance(x, QuantisedTensor):
            raise Unsupported("quantised data and a result that has no scale")
        only_floats(x)
        wanted = options.get("asymmetric_quantize_inputs", asymmetric(x, w))
        return quantised_layers.hybrid(g, arranged, w, bias, bool(wanted))

    return Operator(real, integer, from_quantised=hybrid, settings_of=arrange)


def _grouped_or_by_channel(x: Node, w: QuantisedTensor) -> bool:
    """Whether a convolution has groups, or weights whose scales are not all the same."""
    return x.shape[-1] != w.codes.shape[-1] or bool(np.ptp(w.grid.scales))


def _pool(function: str) -> Callable[..., Node]:
    def real(
        g: OnnxOpBuilder,
        x: Node,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        filter_height: int,
        filter_width: int,
    ) -> Node:
        if function == "mean" or x.dtype != "uint8":
            only_floats(x)
        window = _window(x, (filter_height, filter_width), padding, (stride_h, stride_w))
        return g.apply(Pool(function, window), x)

    return real


def _integer_average(
    g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor, **options: int
) -> Node:
    """Quantised AVERAGE_POOL_2D, which ignores the scales.

    Sums of so few bits are exact in floats, and so are ties.
    """
    offset = SIGN * x.grid.signed
    mean = _pool("mean")(g, g.math("sub", g.cast(x.codes, "float32"), offset), **options)
    return g.math("add", g.cast(rounded(g, mean), "int32"), offset - grid.zero)


OPERATORS = {
    "AVERAGE_POOL_2D": Operator(_pool("mean"), _integer_average),
    "BATCH_MATMUL": _layer(_batch_matmul, one_scale=True),
    "CONV_2D": _layer(_convolution((0, 3, 1, 2)), asymmetric=_grouped_or_by_channel),
    "CONV_3D": _layer(_convolution_3d),
    "CONV_3D_TRANSPOSE": _layer(_convolution_3d, shape_first=True),
    "DEPTHWISE_CONV_2D": _layer(_convolution((3, 0, 1, 2))),
    "FULLY_CONNECTED": _layer(_fully_connected, rounds_once=True),
    "MAX_POOL_2D": Operator(_pool("max"), moves=copied),
    "TRANSPOSE_CONV": _layer(_transposed, shape_first=True),
}
