"""Folds an explicit padding into the convolution that reads it."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Pad, Transpose
from tilewright.graph.ops.layers import Conv


def fold_padding(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Makes zeros around an image a part of the window of a float convolution.

    The weights must be known, since a kernel skips the padding unless one of them is not finite.
    """
    if not isinstance(node.op, Conv) or node.dtype != "float32":
        return node
    padded, weights = node.inputs
    order = tuple(range(padded.rank))
    if isinstance(padded.op, Transpose):  # a channels-first input is padded before that
        order, (padded,) = padded.op.order, padded.inputs
    if not isinstance(pad := padded.op, Pad) or pad.value != 0 or weights.value is None:
        return node
    batch, *sides, channels = ((pad.before[axis], pad.after[axis]) for axis in order)
    if any((*batch, *channels)) or min(map(min, sides)) < 0:
        return node
    window = tuple(
        replace(axis, before=axis.before + before, after=axis.after + after)
        for axis, (before, after) in zip(node.op.window, sides, strict=True)
    )
    g = Builder(node.name)
    image = g.merged_transpose(padded.inputs[0], order)
    folded = g.apply(replace(node.op, window=window), image, weights)
    return fold_padding(folded, sole)  # each axis may have been padded by itself
