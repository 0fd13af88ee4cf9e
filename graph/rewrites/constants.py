"""Constant folding, and the folding of scales and shifts into layers."""

from collections.abc import Callable, Container

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Constant
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Conv, ConvTranspose, Layer
from tilewright.graph.rewrites.plain_sums import ExactLayers
from tilewright.graph.tensor import Array

# Adding a huge number and taking it away again is a way to round, which folding would undo.
LARGEST_FOLDED = 4096


def fold_constant(node: Node, sole: Callable[[Node], bool]) -> Node:
    return Builder(node.name).folded(node)


def fold_scale(
    exact: ExactLayers, kept: Container[Node], node: Node, sole: Callable[[Node], bool]
) -> Node:
    """Moves a per-channel scale and shift, such as a BatchNorm, into the layer before it.

    The `exact` layers keep their weights: nine ninths, each rounded, do not add up to one.
    Nor do the `kept` weights change, which stay compressed or are stored once for several layers.
    """
    for function in ("mul", "add"):
        if found := _per_channel(node, function):
            break
    else:
        return node
    x, amount = found
    layer, bias = _per_channel(x, "add") or (x, None)
    if not (sole(x) and sole(layer) and isinstance(layer.op, Layer)):
        return node
    if (function == "add" and bias is None) or layer in exact:
        return node
    g = Builder(layer.name)
    if function == "add":
        return g.math("add", layer, g.constant(bias + amount))
    data, weights = layer.inputs
    if not isinstance(weights.op, Constant) or weights in kept:
        return node
    folded = Constant(_scaled(layer, weights.op.value, amount), widened=weights.op.widened)
    scaled = g.apply(layer.op, data, g.apply(folded))
    return scaled if bias is None else g.math("add", scaled, g.constant(bias * amount))


def _per_channel(node: Node, function: str) -> tuple[Node, Array] | None:
    """Splits `function(x, c)`, where c is a modest constant that varies by channel at most."""
    if node.op != Elementwise(function, "float32") or not node.shape:
        return None
    for x, other in (node.inputs, node.inputs[::-1]):
        value = other.value
        by_channel = x.shape == node.shape and other.size == other.shape[-1]
        if by_channel and value is not None and np.abs(value).max() < LARGEST_FOLDED:
            return x, value.ravel()
    return None


def _scaled(layer: Node, weights: Array, scale: Array) -> Array:
    scale = np.broadcast_to(scale, layer.shape[-1])
    kernel_axes = (1,) * (weights.ndim - 2)
    if isinstance(layer.op, Conv):
        scale = scale.reshape(-1, 1, *kernel_axes)
    elif isinstance(layer.op, ConvTranspose):
        by_group = scale.reshape(layer.op.groups, -1, *kernel_axes)
        scale = by_group.repeat(len(weights) // layer.op.groups, axis=0)
    return np.asarray(weights * scale)
