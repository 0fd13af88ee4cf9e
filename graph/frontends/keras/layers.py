"""Keras's convolutions, dense layers and pooling."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.graph.frontends.keras.converter import Kind, LayerScope, counted
from tilewright.graph.frontends.onnx_op_builder import same, transposed_window, unpadded_window
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import Conv, ConvTranspose, Pool, Window
from tilewright.graph.tensor import Shape, require

Sizes = int | Shape | None  # for each axis of the image, or one for all


def _each(sizes: Sizes, count: int) -> Shape:
    return (
        tuple(sizes)
        if isinstance(sizes, list | tuple)
        else (1 if sizes is None else sizes,) * count
    )


def _window(x: Node, kernel: Shape, padding: str, strides: Sizes, dilations: Sizes = 1) -> Window:
    window = unpadded_window(x, kernel, _each(strides, len(kernel)), _each(dilations, len(kernel)))
    require(padding in ("valid", "same", "causal"), f"its padding is {padding!r}")
    if padding == "causal":
        return tuple(replace(slide, before=slide.reach - 1) for slide in window)
    return same(window, x.shape[1:-1]) if padding == "same" else window


def _kernel_last(g: LayerScope, w: Node) -> Node:
    """Transposes weights from [*kernel, a, b] to [b, a, *kernel]."""
    return g.transpose(w, (w.rank - 1, w.rank - 2, *range(w.rank - 2)))


def _biased(g: LayerScope, y: Node, kernels: int = 1) -> Node:
    for bias in g.weights[kernels:]:
        require(bias.shape == y.shape[-1:], f"its bias does not have {y.shape[-1]} values")
        y = g.math("add", y, bias)
    return y


def dense(g: LayerScope, x: Node) -> Node:
    return _biased(g, g.onnx("MatMul", x, g.weights[0]))


def conv(
    g: LayerScope,
    x: Node,
    *,
    padding: str,
    strides: Sizes,
    dilation_rate: Sizes = 1,
    groups: int = 1,
) -> Node:
    w = _kernel_last(g, g.weights[0])
    window = _window(x, w.shape[2:], padding, strides, dilation_rate)
    return _biased(g, g.apply(Conv(window, groups), x, w))


def separable(
    g: LayerScope, x: Node, *, padding: str, strides: Sizes, dilation_rate: Sizes = 1
) -> Node:
    """A separable convolution, or a depthwise one if the layer has no second kernel."""
    *kernel, channels, multiplier = (w := g.weights[0]).shape
    w = _kernel_last(g, g.reshape(w, (*kernel, 1, channels * multiplier)))
    y = g.apply(Conv(_window(x, w.shape[2:], padding, strides, dilation_rate), channels), x, w)
    mixers = [_kernel_last(g, own) for own in g.weights[1:2] if own.rank > 1]
    for w in mixers:
        y = g.apply(Conv(_window(y, w.shape[2:], "valid", 1)), y, w)
    return _biased(g, y, 1 + len(mixers))


def conv_transpose(
    g: LayerScope,
    x: Node,
    *,
    padding: str,
    strides: Sizes,
    dilation_rate: Sizes = 1,
    output_padding: Sizes = None,
) -> Node:
    w, size = _kernel_last(g, g.weights[0]), x.shape[1:-1]
    window = _window(x, w.shape[2:], "valid", strides, dilation_rate)
    extras = (
        [None] * len(size)
        if output_padding is None
        else np.broadcast_to(output_padding, len(size)).tolist()
    )
    wanted = []
    for slide, n, extra in zip(window, size, extras, strict=True):
        if extra is None:
            last = slide.stride if padding == "same" else max(slide.reach, slide.stride)
        else:
            last = (slide.reach % 2 if padding == "same" else slide.reach) + extra
        wanted.append((n - 1) * slide.stride + last)
    op = ConvTranspose(transposed_window(window, size, tuple(wanted), padding == "same"))
    return _biased(g, g.apply(op, x, w))


def _pool(function: str) -> Kind:
    def convert(g: LayerScope, x: Node, *, pool_size: Sizes, padding: str, strides: Sizes) -> Node:
        strides = pool_size if strides is None else strides
        window = _window(x, _each(pool_size, x.rank - 2), padding, strides)
        require(x.dtype != "bool", "it needs numbers, not booleans")
        return g.apply(Pool(function, window), x)

    return Kind(convert, images=True, any_type=function == "max")


def _global_pool(function: str) -> Kind:
    def convert(g: LayerScope, x: Node, *, keepdims: bool = False) -> Node:
        # In Keras 2, the mean of integers is an integer.
        if function == "mean" and (g.dialect.version >= (3,) or x.dtype == "bool"):
            x = g.cast(x, "float32")
        y = g.reduce(function, x, range(1, x.rank - 1))
        return y if keepdims else g.reshape(y, (x.shape[0], x.shape[-1]))

    return Kind(convert, images=True, any_type=True)


def embedding(g: LayerScope, x: Node) -> Node:
    return g.gather(g.weights[0], x if x.dtype.startswith("int") else g.cast(x, "int32"), 0)


def _convolution(convert: Callable[..., Node], kernels: int = 1) -> Kind:
    # Keras 2 saves groups=1 for the kinds that cannot have more.
    ignored = ("rank", "depth_multiplier", "groups", "filters", "kernel_size", "use_bias")
    return Kind(convert, counted(kernels, "use_bias"), ignored=ignored, images=True, activated=True)


_BY_RANK = {
    "AveragePooling{}D": _pool("mean"),
    "Conv{}D": _convolution(conv),
    "Conv{}DTranspose": _convolution(conv_transpose),
    "GlobalAveragePooling{}D": _global_pool("mean"),
    "GlobalMaxPooling{}D": _global_pool("max"),
    "MaxPooling{}D": _pool("max"),
}
_UP_TO_2D = {
    "DepthwiseConv{}D": _convolution(separable),
    "SeparableConv{}D": _convolution(separable, kernels=2),
}
LAYERS = {
    **{name.format(rank): kind for name, kind in _BY_RANK.items() for rank in (1, 2, 3)},
    **{name.format(rank): kind for name, kind in _UP_TO_2D.items() for rank in (1, 2)},
    "Dense": Kind(
        dense,
        counted(1, "use_bias"),
        ignored=("units", "use_bias"),
        always_saved=("units",),
        activated=True,
    ),
    "Embedding": Kind(
        embedding,
        counted(1),
        ignored=("input_dim", "output_dim", "input_length"),
        always_saved=("input_dim", "output_dim"),
        any_type=True,
        limits="No `mask_zero`",
    ),
}
