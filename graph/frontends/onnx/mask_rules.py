"""The ONNX operators that make or take lists whose lengths depend on the data, when padded."""

import itertools
from collections.abc import Callable, Mapping

from tilewright.graph.builder import axes_of, axis_of
from tilewright.graph.frontends.onnx.masks import true_places
from tilewright.graph.frontends.onnx.ranged_rules import RangedCall, Results
from tilewright.graph.frontends.onnx.unique import distinct_slices
from tilewright.graph.frontends.ranges.tensor import PaddedTensor
from tilewright.graph.sizes import depends_on_data, product, smaller
from tilewright.graph.tensor import require


def _false_in_padding(call: RangedCall, x: PaddedTensor) -> PaddedTensor:
    """A tensor as a mask in which each true element has its own coordinates."""
    mask = PaddedTensor(call.g.cast(x.node, "bool"), x.axes)
    for at in range(x.node.rank):
        mask = call.b.masked(call.b.without_gaps(mask, at), at, False)
    return mask


def _non_zero(call: RangedCall) -> Results:
    return call.converted(operands=[_false_in_padding(call, call.operand(0))])


def _along_axis(call: RangedCall) -> tuple[PaddedTensor, int]:
    """The first operand and the node's axis. Without an axis, that operand is flattened."""
    x = call.operand(0)
    if "axis" not in call.attributes:
        return call.b.reshape(x, (product(x.dims),)), 0
    return x, axis_of(x.node, call.attributes["axis"])


def _compress(call: RangedCall) -> Results:
    b, (x, axis), condition = call.b, _along_axis(call), call.operand(1)
    is_list = (condition.node.rank, condition.node.dtype) == (1, "bool")
    require(is_list, "its condition is no list of booleans")
    kept = b.sliced(condition, 0, 0, 1, smaller(condition.dims[0], x.dims[axis]))
    places, count = true_places(call.g, _false_in_padding(call, kept).node)
    listed = PaddedTensor.fixed(call.g.reshape(places, (places.size,)))
    return [b.gather(x, b.counted(listed, 0, count), axis)]


def _unique(call: RangedCall) -> Results:
    b, (x, axis) = call.b, _along_axis(call)
    x = compared = b.without_gaps(x, axis)
    for at in range(x.node.rank):
        compared = compared if at == axis else b.masked(compared, at, 0)
    length, by_value = b.sizes.count(x.dims[axis]), bool(call.attributes.get("sorted", 1))
    *lists, found = distinct_slices(call.g, compared.node, axis, length, by_value)
    firsts, counts = (b.counted(PaddedTensor.fixed(own), 0, found) for own in lists[::2])
    return [b.gather(x, firsts, axis), firsts, PaddedTensor(lists[1], (x.axes[axis],)), counts]


def _squeeze(call: RangedCall) -> Results:
    """Removes an axis whose size depends on the data, which must then be 1."""
    x, given = call.operand(0), call.attributes.get("axes", ())
    named = axes_of(x.node, call.g.integers(call.operand(1).node, "axes") if call.has(1) else given)
    if not depends_on_data(*(x.dims[at] for at in named)):
        return None
    for at in named:
        x = call.b.rearranged(x, at, ())
    return [call.b.with_axes(x, tuple(axis for at, axis in enumerate(x.axes) if at not in named))]


def _split(call: RangedCall) -> Results:
    """Cuts an axis into parts whose sizes depend on the data, so that any of them may be empty."""
    b, x = call.b, call.operand(0)
    sizes = call.dims(1, "sizes") if call.has(1) else ()
    if not depends_on_data(*sizes):
        return None
    axis = axis_of(x.node, call.attributes.get("axis", 0))
    require(len(sizes) == call.g.outputs, f"it has {len(sizes)} sizes for {call.g.outputs} parts")
    *starts, total = itertools.accumulate(sizes, initial=0)
    b.require_equal(total, x.dims[axis])
    for size in sizes:
        b.require_at_most(0, size)
    x = b.without_gaps(x, axis)
    return [b.sliced(x, axis, start, 1, size) for start, size in zip(starts, sizes, strict=True)]


def with_equal_lists(op_type: str, call: RangedCall) -> RangedCall:
    """A scatter whose indices and updates have the same sizes, if those are equal only in a run."""
    if op_type not in ("ScatterND", "ScatterElements"):
        return call
    pair = [call.operand(1), call.operand(2)]
    for at in range(min(pair[0].node.rank - (op_type == "ScatterND"), pair[1].node.rank)):
        if depends_on_data(*(x.dims[at] for x in pair)):
            pair = call.b.aligned(pair, (at, at), broadcasts=False)
    return call.with_operand(1, pair[0]).with_operand(2, pair[1])


MASK_RULES: Mapping[str, Callable[[RangedCall], Results]] = {
    "Compress": _compress,
    "NonZero": _non_zero,
    "Split": _split,
    "Squeeze": _squeeze,
    "Unique": _unique,
}
