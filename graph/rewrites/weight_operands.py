"""Makes compressed and shared weights the very operand of a layer that `keep_compressed` looks at.

A model may scale them first, or multiply by them from the left.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Constant, Gather
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Dense, Layer
from tilewright.graph.rewrites.access import only_moves
from tilewright.graph.rewrites.compression import LEAST_COMPRESSED, encoded_of, kept_weights
from tilewright.graph.rewrites.shared_weights import SharedWeights

# A sum of unscaled weights is larger or smaller by the factor, and must stay in float32's range.
LARGEST_FACTOR = 2.0**16


@dataclass(frozen=True)
class _ScaledConstant:
    """A constant as another one, which is multiplied or divided by some numbers in turn."""

    unscaled: Node
    steps: tuple[tuple[str, float], ...] = ()


def fold_constants_but_factors(graph: Graph) -> Graph:
    """Folds constants, but moves a scalar factor of compressed or shared weights to the result."""
    scaled: dict[Node, _ScaledConstant] = {}

    def fold(node: Node, sole: Callable[[Node], bool]) -> Node:
        folded = Builder(node.name).folded(node)
        is_plain = isinstance(folded.op, Constant) and not folded.op.encoded
        if is_plain and (found := _as_scaled(node, scaled)):
            scaled[folded] = found
        return folded

    def scale_result(
        is_wanted: Callable[[Node], object], node: Node, sole: Callable[[Node], bool]
    ) -> Node:
        if not isinstance(node.op, Layer | Gather):
            return node
        found = [
            scaled[x] if x in scaled and is_wanted(scaled[x].unscaled) else _ScaledConstant(x)
            for x in node.inputs
        ]
        result = node.reading(tuple(own.unscaled for own in found))
        for function, factor in (step for own in found for step in own.steps):
            result = Builder(node.name).math(function, result, factor)
        return result

    graph = graph.rewrite(fold)
    if not scaled:
        return graph
    # Sharing shows only once the factors are gone.
    kept = kept_weights(graph.rewrite(functools.partial(scale_result, lambda x: True)))
    return graph.rewrite(functools.partial(scale_result, lambda x: x in kept or encoded_of(x)))


def _as_scaled(node: Node, known: dict[Node, _ScaledConstant]) -> _ScaledConstant | None:
    """An operator on constants as a scaled constant, if it scales one or moves one that is."""
    if node.size < LEAST_COMPRESSED:
        return None
    if only_moves(node) and (found := known.get(node.inputs[0])):
        moved = Builder(node.name).folded(node.reading((found.unscaled,)))
        return _ScaledConstant(moved, found.steps)
    if node.op not in (Elementwise("mul", "float32"), Elementwise("div", "float32")):
        return None
    assert isinstance(node.op, Elementwise)
    x, other = node.inputs
    if node.op.function == "mul" and x.size == 1:
        x, other = other, x
    if other.value is None or other.size > 1:
        return None
    if not 1 / LARGEST_FACTOR <= abs(factor := other.value.item()) <= LARGEST_FACTOR:
        return None
    found = known.get(x, _ScaledConstant(x))
    return _ScaledConstant(found.unscaled, (*found.steps, (node.op.function, factor)))


def weights_to_the_right(graph: Graph) -> Graph:
    """Computes `W x` as the transpose of `x' W'`, where W is compressed or shared."""
    shared = SharedWeights(graph)

    @functools.cache  # layers that have the same weights go on having the same
    def transposed_weights(weights: Node) -> Node | None:
        assert weights.value is not None
        is_kept = encoded_of(weights) or shared.has_view(weights.value)
        return _transposed(Builder(weights.name), weights) if is_kept else None

    def rule(node: Node, sole: Callable[[Node], bool]) -> Node:
        if not isinstance(node.op, Dense) or node.dtype != "float32":
            return node
        left, right = node.inputs
        if left.value is None or right.value is not None:
            return node
        g, weights = Builder(node.name), transposed_weights(left)
        return _transposed(g, g.apply(Dense(), _transposed(g, right), weights)) if weights else node

    return graph.rewrite(rule)


def _transposed(g: Builder, x: Node) -> Node:
    return g.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
