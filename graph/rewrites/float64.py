"""Turns the layers of float64 into the one matrix product that has a kernel for that type."""

import math
from collections.abc import Callable

import numpy as np

from tilewright.errors import InputError
from tilewright.graph.builder import Builder, TooLarge, check_weight_bytes
from tilewright.graph.model import Node
from tilewright.graph.ops.float64 import Float64Dense
from tilewright.graph.ops.layers import Conv, Convolution, Dense
from tilewright.graph.ops.patches import pixels_read
from tilewright.graph.tensor import Shape


def lower_float64_layer(node: Node, sole: Callable[[Node], bool]) -> Node:
    if node.dtype != "float64" or not isinstance(node.op, Dense | Convolution):
        return node
    g = Builder(node.name)
    if isinstance(node.op, Dense):
        return g.apply(Float64Dense(), *node.inputs)
    try:
        return _by_patches(g, node.op, *node.inputs, shape=node.shape)
    except TooLarge as error:
        raise InputError(
            f"The float64 convolution {node.name!r} copies each of its windows, and {error}. "
            "Export the model in float32, or use a smaller input."
        ) from None


def _by_patches(g: Builder, op: Convolution, x: Node, weights: Node, *, shape: Shape) -> Node:
    """A convolution as a product with a matrix that has each output pixel's window in a row."""
    batch, *size, channels = x.shape
    depth, taps = channels // op.groups, math.prod(weights.shape[2:])
    rows = math.prod(shape[:-1])
    g.check_size((rows, taps, channels))
    check_weight_bytes(rows // batch * taps * np.dtype(np.int64).itemsize)

    pixels = g.padded(g.reshape(x, (batch, math.prod(size), channels)), 1, 0, 1)
    windows = g.gather(pixels, g.constant(pixels_read(op, tuple(size), shape[1:-1]), "int32"), 1)
    windows = g.transpose(g.reshape(windows, (rows, taps, op.groups, depth)), (2, 0, 1, 3))

    filters = g.reshape(weights, (op.groups, weights.shape[0] // op.groups, weights.shape[1], taps))
    filters = g.transpose(filters, (0, 3, 2, 1) if isinstance(op, Conv) else (0, 3, 1, 2))
    y = g.apply(
        Float64Dense(),
        g.reshape(windows, (op.groups, rows, taps * depth)),
        g.reshape(filters, (op.groups, taps * depth, shape[-1] // op.groups)),
    )
    return g.reshape(g.transpose(y, (1, 0, 2)), shape)
