"""Soft non-maximum suppression, in which a selected box lowers the scores of those it overlaps."""

import math
from collections.abc import Sequence

from tilewright.graph.control_flow import BlockBuilder
from tilewright.graph.frontends.onnx.converter import only_float32
from tilewright.graph.frontends.onnx.sorting import top_k
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.model import Node


def soft_suppression(
    g: OnnxOpBuilder, boxes: Node, scores: Node, steps: int, settings: Sequence[Node]
) -> tuple[Node, Node, Node]:
    """The positions and final scores of `steps` selections, and how many of those are true.

    The `settings` are the IoU threshold, the score threshold, and the Gaussian's sigma. A box that
    is selected or suppressed has the score minus infinity.
    """
    only_float32(boxes, scores, *settings)
    overlap, least, sigma = (g.reshape(x, (1,)) for x in settings)
    rate = g.math("where", g.math("less", 0, sigma), g.math("div", -0.5, sigma), 0)
    first, second = (g.transpose(g.sliced(boxes, {1: range(at, at + 2)}), (1, 0)) for at in (0, 2))
    corners = [g.math(bound, first, second) for bound in ("min", "max")]
    start = g.math("where", g.math("less", least, scores), scores, -math.inf)

    block = BlockBuilder(g, steps)
    overlap, least, rate, given, *corners = map(
        block.capture, (overlap, least, rate, start, *corners)
    )
    left = block.carry(start)
    # A negative score rises as it decays, but LiteRT still ranks it by what it was.
    _, place = top_k(g, g.math("min", left, given), k=1)
    iou = _iou_with(g, place, *corners)
    decayed = g.math("mul", left, g.math("exp", g.math("mul", g.math("mul", rate, iou), iou)))
    is_out = g.math("equal", g.coordinates(left, 0), place)
    is_out = g.math("or", is_out, g.math("less_equal", overlap, iou))
    decayed = g.math("where", is_out, -math.inf, decayed)
    lists = [block.collect(x, block.index, steps) for x in (place, g.gather(left, place, 0))]
    _, lists = block.close(
        [g.math("where", g.math("less", least, decayed), decayed, -math.inf)], lists
    )

    places, values = (g.reshape(x, (steps,)) for x in lists)
    return places, values, g.reduce("sum", g.cast(g.math("less", -math.inf, values), "int64"), [0])


def _iou_with(g: OnnxOpBuilder, place: Node, low: Node, high: Node) -> Node:
    """The intersection over union of one box with each. The bounds are [axis, box]."""

    def area(start: Node, end: Node) -> Node:
        sides = g.math("max", g.math("sub", end, start), 0)
        return g.math("mul", g.indexed(sides, [0]), g.indexed(sides, [1]))

    own_low, own_high = g.gather(low, place, 1), g.gather(high, place, 1)
    common = area(g.math("max", low, own_low), g.math("min", high, own_high))
    union = g.math("sub", g.math("add", area(low, high), area(own_low, own_high)), common)
    return g.math("where", g.math("less", 0, common), g.math("div", common, union), 0)
