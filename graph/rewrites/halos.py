"""Shortens the mask before a window to the halo that the window reaches past the true end.

The time of a 1-D convolution then follows the true length, however long the padded axis is.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cache, partial

from tilewright.graph.model import Graph, Node, unreshaped
from tilewright.graph.ops.basic import Reshape
from tilewright.graph.ops.control import Control
from tilewright.graph.ops.layers import Convolution, Layer, Pool
from tilewright.graph.ops.padded import OVERHANG, Mask
from tilewright.graph.rewrites.bounds import access_of, count_in, in_source, on_axis
from tilewright.graph.rewrites.padding_bounds import Padding, padding_bounds
from tilewright.graph.signature import Signature


def shorten_masks(graph: Graph, signature: Signature | None) -> Graph:
    """Gives a halo to each mask that only 1-D windows read."""
    if signature is None:
        return graph
    padding = cache(partial(padding_bounds, graph, signature))  # few models need it
    halos: dict[Node, list[int | None]] = defaultdict(list)
    for y in graph.outputs.values():
        halos[y].append(None)
    for node in graph.nodes:
        for position, x in enumerate(node.inputs):
            if isinstance(x.op, Mask):
                halos[x].append(_halo(node) if position == 0 else None)

    def shortened(node: Node) -> Node:
        op, needed = node.op, halos[node]
        if not isinstance(op, Mask) or op.axis != 1 or node.task.epilogue or None in needed:
            return node
        in_place = _may_overwrite(graph, node, padding())
        own = replace(op, halo=max(filter(None, needed)), in_place=in_place)
        return replace(node, task=replace(node.task, op=own))

    return graph.with_nodes(list(map(shortened, graph.nodes)))


def _halo(reader: Node) -> int | None:
    """How far a node reads past the true end of its data's axis 1. None if it has no 1-D window."""
    op = reader.op.unwrapped if isinstance(reader.op, Layer) else reader.op
    if not isinstance(op, Convolution | Pool) or len(op.window) > 1:
        return None
    if (data := reader.task.operands[0]).layout or data.access:
        return None
    (slide,) = op.window
    return slide.reach + abs(slide.after) + OVERHANG * slide.stride * slide.dilation


def _may_overwrite(graph: Graph, mask: Node, padding: Padding) -> bool:
    """Whether a mask may fill its operand's memory, since no other reader needs those elements.

    They need none that is padding. But another mask would, if it shared that memory too.
    """
    x = unreshaped(mask.inputs[0])
    if not x.inputs or isinstance(x.op, Control):  # its memory is the caller's, or another value's
        return False
    if x in map(unreshaped, graph.outputs.values()) or x.task.result.within:
        return False
    readers = [y for y in graph.nodes if x in map(unreshaped, y.inputs)]
    readers = [y for y in readers if not isinstance(y.op, Reshape)]
    if readers == [mask]:
        return True
    first = next(y for y in readers if isinstance(y.op, Mask))
    stored, count = (
        in_source(padding.get(x, ()), access_of(x.task.result)),
        count_in(mask.inputs[1]),
    )
    return mask is first and count is not None and on_axis(mask.shape, 1, count) in stored
