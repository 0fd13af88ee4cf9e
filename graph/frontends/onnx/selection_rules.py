"""The ONNX operators that select the best elements, on operands that are padded."""

from collections.abc import Callable, Mapping

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.onnx.ranged_rules import RangedCall, Results
from tilewright.graph.frontends.onnx.sorting import values_at
from tilewright.graph.frontends.ranges.tensor import PaddedTensor, axis_of_size
from tilewright.graph.ops.sort import ArgSort
from tilewright.graph.sizes import bounds, depends_on_data
from tilewright.graph.tensor import require


def _top_k(call: RangedCall) -> Results:
    """A TopK whose k is a run-time size, or that must check in each run that it has so many."""
    b, g, x = call.b, call.g, call.operand(0)
    counts = call.dims(1, "counts") if call.has(1) else (call.attributes["k"],)
    require(len(counts) == 1, "it needs one count")
    (k,), axis = counts, axis_of(x.node, call.attributes.get("axis", -1))
    if isinstance(k, int) and not depends_on_data(x.dims[axis]):
        return None
    b.require_at_most(0, k)
    b.require_at_most(k, x.dims[axis])
    x = b.without_gaps(x, axis)
    most = min(bounds(k)[1], x.node.shape[axis])
    op = ArgSort(axis, bool(call.attributes.get("largest", 1)), most)
    node = g.apply(op, x.node, b.sizes.count(x.dims[axis]), b.sizes.count(k))
    safe = positions = b.truncated(
        PaddedTensor(node, x.axes_with(axis, axis_of_size(most))), axis, k
    )
    for at in range(node.rank):
        safe = b.masked(safe, at, 0)
    return [PaddedTensor(values_at(g, x.node, safe.node, axis), positions.axes), positions]


def _non_max_suppression(call: RangedCall) -> Results:
    b, boxes, scores = call.b, call.operand(0), call.operand(1)
    require(boxes.node.rank == scores.node.rank == 3, "its boxes and scores need three axes each")
    for at in range(3):
        scores = b.without_gaps(scores, at)
    boxes = b.rearranged(b.rearranged(boxes, 0, scores.axes[0]), 1, scores.axes[2])
    limits = [call.operand(at) if call.has(at) else None for at in range(2, 5)]
    sizes = [PaddedTensor.fixed(b.sizes.count(size)) for size in scores.dims]
    return call.converted(operands=[boxes, scores, *limits, *sizes])


SELECTION_RULES: Mapping[str, Callable[[RangedCall], Results]] = {
    "NonMaxSuppression": _non_max_suppression,
    "TopK": _top_k,
}
