"""Moves the scaling of squeeze-and-excite from an image into the weights that read it.

A 1x1 convolution of `image * gate` is a matrix product of the image with `gate * weights`. Where an
image has many more pixels than the layer has output channels, the weights are the smaller thing
to scale.
"""

import math
from collections.abc import Callable, Container

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Reshape
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Conv, Dense, WindowAxis
from tilewright.graph.rewrites.constants import LARGEST_FOLDED
from tilewright.graph.rewrites.plain_sums import ExactLayers

# Weights that are computed at run time are not packed, and every thread reads them from the core
# that scaled them. So they must be clearly fewer than the image's values.
LEAST_PIXELS_PER_OUTPUT = 4


def fold_gate(
    exact: ExactLayers, kept: Container[Node], node: Node, sole: Callable[[Node], bool]
) -> Node:
    """Rewrites a 1x1 convolution of an image that is scaled by a gate for each channel.

    As in `fold_scale`, the `exact` layers and the `kept` weights stay as they are.
    """
    if node.op != Conv((WindowAxis(),) * (node.rank - 2)) or node.dtype != "float32":
        return node
    scaled, weights = node.inputs
    if _function(scaled) != "mul" or not sole(scaled) or weights.value is None:
        return node
    batch, *size, channels = scaled.shape
    if math.prod(size) < LEAST_PIXELS_PER_OUTPUT * node.shape[-1]:
        return node
    gate, image = sorted(scaled.inputs, key=lambda x: x.size)
    ones = (1,) * len(size)
    if image.shape != scaled.shape or gate.shape != (batch, *ones, channels):
        return node
    if not _is_gate(gate) or not _is_modest(weights) or weights in kept or node in exact:
        return node
    g = Builder(node.name)
    matrix = g.constant(np.ascontiguousarray(weights.value.reshape(-1, channels).T))
    gated = g.math("mul", matrix, g.reshape(gate, (batch, *ones[1:], channels, 1)))
    return g.apply(Dense(), image, gated)


def _is_gate(node: Node) -> bool:
    """Whether a node is a sigmoid or a hard sigmoid. No weight overflows when multiplied by one."""
    function = _function(node)
    if isinstance(node.op, Reshape) or (function == "mul" and _is_modest(node.inputs[1])):
        return _is_gate(node.inputs[0])
    if function == "div" and (divisor := node.inputs[1].value) is not None:
        return bool((divisor >= 1).all()) and _is_gate(node.inputs[0])
    if function in ("min", "max"):
        inner = node.inputs[0]
        clips = {function, _function(inner)} == {"min", "max"}
        return clips and _is_modest(node.inputs[1]) and _is_modest(inner.inputs[1])
    return function == "sigmoid"


def _is_modest(node: Node) -> bool:
    return node.value is not None and bool(np.abs(node.value).max() < LARGEST_FOLDED)


def _function(node: Node) -> str | None:
    return node.op.function if isinstance(node.op, Elementwise) else None
