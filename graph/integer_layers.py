"""Layers on 8-bit values, in the form that kernels run fastest: unsigned data, signed weights.

No task holds a zero point, since calibrating a model again changes those.
"""

from dataclasses import replace

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Pad
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Conv, Convolution, Layer
from tilewright.graph.tensor import Array

BYTES = ("int8", "uint8")
QUANTISED_TYPES = (*BYTES, "int16", "uint16")  # a scale means nothing on any other
SIGN = 128  # added to a quantised value and its zero point to make them unsigned


def unsigned(g: Builder, data: Node) -> Node:
    """Converts int8 values to uint8 by adding 128. Other types pass through."""
    if data.dtype != "int8":
        return data
    if data.value is not None:
        return g.constant(data.value.view(np.uint8) ^ SIGN)
    if data.op == Elementwise("cast", "int8") and _is_flip(data.inputs[0]):
        return data.inputs[0].inputs[0]
    return g.math("xor", g.cast(data, "uint8"), SIGN)


def signed(g: Builder, data: Node) -> Node:
    """Converts uint8 values to int8 by subtracting 128."""
    return g.cast(g.math("xor", data, SIGN), "int8")


def _is_flip(x: Node) -> bool:
    return x.op == Elementwise("xor", "uint8") and bool(np.all(x.inputs[1].value == SIGN))


def channel_scales(op: Layer, scales: Array) -> Array | None:
    """The scale of each output channel, from the scales of the weights.

    Returns None if the terms of one sum have different scales.
    """
    if isinstance(op, Convolution):
        scales = op.by_group(scales)
        own = scales[(0,) * len(op.window)][:, :1]
        return own.ravel() if (scales == own).all() else None
    return scales[..., :1, :] if (scales == scales[..., :1, :]).all() else None


def integer_layer(
    g: Builder, op: Layer, data: Node, zero: Node, weights: Array, bias: Array | None = None
) -> Node:
    """Builds op(data - zero, weights) + bias, in int32.

    The weights have their zero point subtracted already. The quantised data and `zero` are uint8.
    The zero point may be computed at run time, and may differ from row to row.
    """
    fits = np.array_equal(weights.astype(np.int8), weights)
    constant = g.constant(weights, "int8" if fits else "int16")
    if zero.value is not None and zero.size == 1 and zero.value.any() and isinstance(op, Conv):
        op, data = _padded_first(g, op, data, zero.value.item())
    y = g.apply(op, data, constant)
    if zero.value is None:
        from_ones = g.constant(_from_ones(op, data, weights))
        y = g.math("sub", y, g.math("mul", g.cast(zero, "int32"), from_ones))
    elif zero.value.any():
        bias = (0 if bias is None else bias) - zero.value * _from_ones(op, data, weights)
    return y if bias is None else g.math("add", y, g.constant(bias.astype(np.int32)))


def _padded_first(g: Builder, op: Conv, data: Node, zero: int) -> tuple[Conv, Node]:
    """Moves a convolution's padding into a Pad that fills with the zero point.

    A convolution pads with the quantised value 0, which here does not stand for a real zero.
    """
    before, after = zip((0, 0), *((s.before, s.after) for s in op.window), (0, 0), strict=True)
    if not any(before + after):
        return op, data
    window = tuple(replace(slide, before=0, after=0) for slide in op.window)
    return replace(op, window=window), g.apply(Pad(before, after, zero), data)


def _from_ones(op: Layer, data: Node, weights: Array) -> Array:
    """The layer's result on data that is all ones, in the smallest shape that broadcasts to it."""
    if not isinstance(op, Convolution):
        return np.asarray(weights.sum(axis=-2, keepdims=True, dtype=np.int32))
    if isinstance(op, Conv) and not any(slide.before or slide.after for slide in op.window):
        return np.asarray(weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int32))
    return op.evaluate(np.ones((1, *data.shape[1:]), np.uint8), weights)
