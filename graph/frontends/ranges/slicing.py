"""Slices a padded tensor between two bounds, which are sizes or are computed from the data."""

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.estimates import has_unknowns
from tilewright.graph.frontends.ranges.tensor import PaddedTensor
from tilewright.graph.model import Node
from tilewright.graph.sizes import Dim, bounds, depends_on_data, larger, smaller
from tilewright.graph.tensor import ceil_div

LONGEST_STRIDE = 2**62  # any longer one gives the same count, and could overflow


def progression_length(start: Dim, stop: Dim, step: int) -> Dim:
    """The length of a Python range."""
    distance = stop - start if step > 0 else start - stop
    return larger((distance + abs(step) - 1) // abs(step), 0)


def progression_count(g: Builder, start: Node, stop: Node, step: int) -> Node:
    """The length of a Python range whose start and stop are nodes."""
    distance = g.math("max", g.math("sub", *((stop, start) if step > 0 else (start, stop))), 0)
    if abs(step) == 1:
        return distance
    stride = min(abs(step), LONGEST_STRIDE)
    return g.math("div", g.math("add", distance, stride - 1), stride)


def sliced_between(
    b: PaddedBuilder, x: PaddedTensor, position: int, start: Dim | Node, end: Dim | Node, step: int
) -> PaddedTensor:
    """Slices one axis as ONNX does: a negative bound counts from the end, and both are clamped."""
    size, least = x.dims[position], 0 if step > 0 else -1
    first, stop = _clamped(b, start, size, 0, least), _clamped(b, end, size, least, least)
    if isinstance(first, Node) or isinstance(stop, Node):
        count = progression_count(b.g, _as_node(b, first), _as_node(b, stop), step)
        ends = [b.sizes.estimates.single(n) if isinstance(n, Node) else n for n in (start, end)]
        longest = min(bounds(size)[1], _longest(*ends[:: 1 if step > 0 else -1]))
        length = b.sizes.measured(b.g, count, most=ceil_div(longest, abs(step)))
        if not has_unknowns(full := progression_length(ends[0], ends[1], step)) and full != 0:
            b.sizes.full_lengths[length] = full
    else:
        length = progression_length(first, stop, step)
    return b.sliced(x, position, first, step, length)


def _as_node(b: PaddedBuilder, index: Dim | Node) -> Node:
    return index if isinstance(index, Node) else b.number(index)


def _clamped(b: PaddedBuilder, index: Dim | Node, size: Dim, low: int, beyond: int) -> Dim | Node:
    """A slice's bound counted from the start of the axis, kept from `low` to `size + beyond`."""
    if not isinstance(index, Node):
        least, most = bounds(index)
        if not least < 0 <= most:
            return smaller(larger(index + size if most < 0 else index, low), size + beyond)
        if not depends_on_data(index):
            raise b.refusal((index,), f"its bound {index} counts from the end at only some sizes")
    g, given = b.g, _as_node(b, index)
    given = g.math("where", g.math("less", given, 0), g.math("add", given, b.number(size)), given)
    return g.clamped(given, low, b.number(size + beyond))


def _longest(low: Dim, high: Dim) -> int:
    """The most elements between two bounds, on an axis of any length. For x[i:i+4] it is 4."""
    least, most = bounds(high - low)
    may_span_the_axis = least < 0 and bounds(low)[1] >= 0 > bounds(high)[0]  # as x[1:-1] does
    return 2**63 if may_span_the_axis else max(most, 1)
