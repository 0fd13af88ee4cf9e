"""Gives integer arithmetic to each layer whose data and weights are both dequantised.

It is part of importing and no optimisation: a float that differs in its last bit can round to
another quantised value, and every `-O` level has to give the same answers.
"""

from collections.abc import Callable

import numpy as np

from tilewright.graph.builder import Builder, is_known
from tilewright.graph.integer_layers import channel_scales, integer_layer
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Reshape, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Convolution, Layer, Pool
from tilewright.graph.tensor import Array

DEQUANTISE, DIVIDE = Elementwise("dequantise", "float32"), Elementwise("div", "float32")


def with_integer_layers(graph: Graph) -> Graph:
    if not any(node.op == DEQUANTISE for node in graph.nodes):
        return graph
    return graph.rewrite(_lowered)


def _lowered(node: Node, sole: Callable[[Node], bool]) -> Node:
    g, op, first = Builder(node.name), node.op, node.inputs[0]
    if isinstance(op, Elementwise) and op.function == "quantise":
        return node.reading((_without_division(g, first), node.inputs[1]))
    if not _has_one_scale(first):
        return node
    codes, zero, scale = first.inputs
    if isinstance(op, Reshape | Transpose) or (isinstance(op, Pool) and op.function == "max"):
        moved = g.apply(op, codes)
        ones = (1,) * moved.rank
        return g.apply(DEQUANTISE, moved, g.reshape(zero, ones), g.reshape(scale, ones))
    if isinstance(op, Layer) and (found := _integer_weights(g, op, node.inputs[1])):
        if _could_overflow(op, found[0]):
            return node
        sums = integer_layer(g, op, codes, zero, found[0])
        return g.math("mul", g.cast(sums, "float32"), g.constant(scale.value * found[1]))
    return node


def _could_overflow(op: Layer, weights: Array) -> bool:
    """Whether a layer's sums could overflow int32 with these weights.

    The operator is defined in floats, so its sums must not wrap around.
    """
    sizes = np.abs(op.by_group(weights) if isinstance(op, Convolution) else weights)
    taps = range(len(op.window)) if isinstance(op, Convolution) else ()
    return bool(255 * sizes.sum(axis=(*taps, -2), dtype=np.int64).max() >= 2**31)


def _has_one_scale(x: Node) -> bool:
    if x.op != DEQUANTISE or x.inputs[0].dtype != "uint8":
        return False
    zero, scale = (p.value for p in x.inputs[1:])
    return (
        zero is not None and scale is not None and zero.size == scale.size == 1 and scale.item() > 0
    )


def _integer_weights(g: Builder, op: Layer, weights: Node) -> tuple[Array, Array] | None:
    """The integer weights less their zero point, and each output channel's scale.

    Returns None unless they are a dequantised 8-bit constant with one scale for each output
    channel.
    """
    moves = []
    while isinstance(weights.op, Reshape | Transpose):
        moves.append(weights.op)
        weights = weights.inputs[0]
    if weights.op != DEQUANTISE or weights.inputs[0].dtype != "uint8" or not is_known(weights):
        return None
    codes, zero, scales = (g.known(x, "weights") for x in weights.inputs)
    centred, scales = codes.astype(np.int16) - zero, np.broadcast_to(scales, codes.shape)
    for move in reversed(moves):
        centred, scales = move.evaluate(centred), move.evaluate(scales)
    own = channel_scales(op, scales)
    return None if own is None else (centred, own)


def _without_division(g: Builder, x: Node) -> Node:
    """Turns division by a constant into multiplication, in an integer layer's epilogue.

    A division there can take as long as the layer's sums.
    """
    if x.op != DIVIDE or (scale := x.inputs[1].value) is None or not _is_in_an_epilogue(x):
        return x
    with np.errstate(all="ignore"):
        inverse = 1 / scale
    return g.math("mul", x.inputs[0], g.constant(inverse)) if np.isfinite(inverse).all() else x


def _is_in_an_epilogue(x: Node) -> bool:
    reached = [x]
    for node in reached:
        if isinstance(node.op, Layer) and node.dtype == "int32":
            return True
        if isinstance(node.op, Elementwise | Transpose):
            reached += [operand for operand in node.inputs if operand not in reached]
    return False
