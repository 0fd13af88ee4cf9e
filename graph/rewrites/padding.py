"""Folds an explicit padding into the convolution that reads it."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Pad
from tilewright.graph.ops.layers import Conv


def fold_padding(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Makes zeros around an image a part of the window of a float convolution.

    The weights must be known, since a kernel skips the padding unless one of them is not finite.
    """
    if not isinstance(node.op, Conv) or node.dtype != "float32":
        return node
    padded, weights = node.inputs
    if not isinstance(pad := padded.op, Pad) or pad.value != 0 or weights.value is None:
        return node
    batch, *sides, channels = zip(pad.before, pad.after, strict=True)
    if any((*batch, *channels)) or min(map(min, sides)) < 0:
        return node
    window = tuple(
        replace(axis, before=axis.before + before, after=axis.after + after)
        for axis, (before, after) in zip(node.op.window, sides, strict=True)
    )
    folded = Builder(node.name).apply(replace(node.op, window=window), padded.inputs[0], weights)
    return fold_padding(folded, sole)  # each axis may have been padded by itself
