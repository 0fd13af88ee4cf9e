"""Folds an explicit padding into the convolution that reads it."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Pad, Transpose
from tilewright.graph.ops.layers import Conv
from tilewright.graph.ops.padded import Mask
from tilewright.graph.rewrites.bounds import count_in


def fold_padding(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Makes zeros around an image a part of the window of a float convolution.

    The weights must be known, since a kernel skips the padding unless one of them is not finite.
    Along a 1-D axis with a range, the masks before the padding and before the window become one.
    """
    if not isinstance(node.op, Conv) or node.dtype != "float32":
        return node
    padded, weights = node.inputs
    order = tuple(range(padded.rank))
    mask = padded if padded.op == Mask(1, 0) and padded.rank == 3 else None
    if mask:
        padded = mask.inputs[0]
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
    (source,) = padded.inputs
    if not mask:
        image = g.merged_transpose(source, order)
    elif source.op == Mask(order[1], 0) and _counts_padding(mask, source, sum(sides[0])):
        image = g.apply(mask.op, g.merged_transpose(source.inputs[0], order), source.inputs[1])
    else:
        return node
    folded = g.apply(replace(node.op, window=window), image, weights)
    return fold_padding(folded, sole)  # each axis may have been padded by itself


def _counts_padding(outer: Node, inner: Node, padding: int) -> bool:
    """Whether a mask keeps just what an earlier one has kept, and the padding that was added."""
    kept, before = count_in(outer.inputs[1]), count_in(inner.inputs[1])
    return before is not None and kept == before + padding
