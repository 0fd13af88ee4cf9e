"""Finds the layers that must be summed tap by tap, just as their definition says.

A fast kernel may transform its weights, skip the padding, or take a scale into its weights. That
changes only the last bits, except in three cases:

- The plain sum is exact, as a count of ones is, and a later step turns any error into a large one.
- A filter has a tap that is zero in every channel, as in a masked convolution. The pixel under that
  tap is not in the filter's window.
- A weight is infinite or NaN.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from tilewright.graph.builder import Builder, is_known
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Pad
from tilewright.graph.ops.elementwise import COMPARISONS, Elementwise
from tilewright.graph.ops.layers import Convolution, ConvTranspose, WindowAxis
from tilewright.graph.tensor import Array

# Functions that jump, have a pole, or give NaN beyond an edge. A division's divisor counts too.
SENSITIVE = (
    *(*COMPARISONS, "floor", "ceil", "round", "round_to_bfloat16", "cast", "quantise", "fmod"),
    *("sqrt", "log", "log1p", "pow", "asin", "acos", "acosh", "atanh"),
)
WEIGHT_BITS = 12  # a weight with no more than these gives exact products with small whole numbers
DEAD = 2.0**-64  # training can leave a channel with weights below this, which have few bits too


@dataclass(frozen=True)
class ExactLayers:
    """Tells which layers of a graph have exact sums that a later step relies on.

    It knows a layer by its weights, so it also serves for what rewrites make of the graph.
    """

    graph: Graph

    def __contains__(self, layer: Node) -> bool:
        weights = layer.inputs[1].value
        if weights is None or layer.inputs[1] not in self._relied_on:
            return False
        if isinstance(layer.op, Convolution):
            weights = layer.op.by_group(weights)
            weights = np.moveaxis(weights, -3, 0).reshape(layer.op.groups, -1, weights.shape[-1])
        return _can_sum_exactly(weights)

    @cached_property
    def _relied_on(self) -> set[Node]:
        """The values that reach a sensitive function."""
        found: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node in found or _function(node) in SENSITIVE:
                found.update(node.inputs)
            elif _function(node) == "div":
                found.add(node.inputs[1])
        return found


def _function(node: Node) -> str | None:
    """The name of an elementwise function of floats."""
    if isinstance(node.op, Elementwise) and node.inputs[0].dtype == "float32":
        return node.op.function
    return None


def _can_sum_exactly(weights: Array) -> bool:
    """Whether a column of [..., depth, columns] has few bits in each weight, or is half zeros."""
    with np.errstate(all="ignore"):
        largest = np.abs(weights).max(axis=-2, keepdims=True)
        step = np.minimum(1, np.exp2(np.ceil(np.log2(largest)) - WEIGHT_BITS))
        steps = weights / step
        few_bits = (steps == np.rint(steps)).all(axis=-2, keepdims=True)
    sparse = 2 * np.count_nonzero(weights, axis=-2, keepdims=True) <= weights.shape[-2]
    return bool(((few_bits | sparse) & (largest > DEAD)).any())


def require_plain_sums(exact: ExactLayers, node: Node, sole: Callable[[Node], bool]) -> Node:
    """Marks a convolution that only a plain sum computes rightly."""
    if not isinstance(node.op, Convolution) or node.dtype != "float32":
        return node
    op, weights = node.op, node.inputs[1].value
    if weights is None:
        return _with_unfolded_weights(node)
    if np.isfinite(weights).all():
        # Winograd needs several taps and outputs. Marking other layers would only change their ids.
        transformable = math.prod(weights.shape[2:]) > 1 and node.shape[-1] > op.groups
        if not (transformable and (_has_masked_tap(op, weights) or node in exact)):
            return node
    elif isinstance(op, ConvTranspose):
        return _tap_by_tap(Builder(node.name), op, *node.inputs)
    return Builder(node.name).apply(replace(op, plain=True), *node.inputs)


def _with_unfolded_weights(node: Node) -> Node:
    """A convolution whose weights are no constant. At level 0, they may be known all the same."""
    g, (x, weights) = Builder(node.name), node.inputs
    if not (isinstance(node.op, ConvTranspose) and is_known(weights)):
        return node
    is_finite = np.isfinite(g.known(weights, "weights")).all()
    return node if is_finite else _tap_by_tap(g, node.op, x, weights)


def _has_masked_tap(op: Convolution, weights: Array) -> bool:
    sizes = np.abs(op.by_group(weights)).max(axis=-2)  # [*taps, group, output]
    by_filter = sizes.reshape(-1, *sizes.shape[-2:])
    return bool(((by_filter.min(axis=0) == 0) & (by_filter.max(axis=0) > DEAD)).any())


def _tap_by_tap(g: Builder, op: ConvTranspose, x: Node, weights: Node) -> Node:
    """A transposed convolution as a sum of shifted images, one for each tap.

    Its kernels multiply zeros beyond the edges of the input, and its definition does not. With an
    infinite weight, that would give NaN.
    """
    spread = replace(op, window=tuple(WindowAxis(stride=slide.stride) for slide in op.window))

    def image(tap: tuple[int, ...]) -> Node:
        own = g.sliced(weights, {axis: range(t, t + 1) for axis, t in enumerate(tap, start=2)})
        before = [t * slide.dilation for t, slide in zip(tap, op.window, strict=True)]
        after = [slide.reach - 1 - n for n, slide in zip(before, op.window, strict=True)]
        return g.apply(Pad((0, *before, 0), (0, *after, 0), 0), g.apply(spread, x, own))

    taps = itertools.product(*(range(slide.kernel) for slide in op.window))
    whole = reduce(lambda a, b: g.math("add", a, b), map(image, taps))
    for axis, slide in enumerate(op.window, start=1):
        whole = g.padded(whole, axis, 0, -slide.after)  # first, since this may lengthen it
        whole = g.padded(whole, axis, -slide.before, 0)
    return whole
