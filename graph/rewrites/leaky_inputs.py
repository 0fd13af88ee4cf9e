"""Lets a 1-D convolution apply the LeakyReLU before it, as it reads its data.

In a vocoder's residual block, the sum needs the value from before the activation too. So that
cannot be an epilogue, and would be a pass of its own over a tensor that no cache holds.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Conv
from tilewright.graph.ops.padded import Mask

LEAST_CHANNELS = 16  # in and out; with fewer, Winograd may not run, and other kernels need a copy
OWN_READS = 3  # of its operand, by the nodes of one LeakyReLU


def fuse_leaky_inputs(graph: Graph) -> Graph:
    """Moves into convolutions each LeakyReLU whose operand has further readers."""
    # Nodes are renewed as the graph is rewritten, and weights are not.
    needed_twice = {
        node.inputs[1]
        for node in graph.nodes
        if (found := _activated_data(node)) and graph.uses[found[0]] > OWN_READS
    }

    def fused(node: Node, sole: Callable[[Node], bool]) -> Node:
        if not (found := _activated_data(node)) or node.inputs[1] not in needed_twice:
            return node
        (x, slope), (data, weights) = found, node.inputs
        if isinstance(data.op, Mask):  # the activation keeps its zeros
            x = data.reading((x, data.inputs[1]))
        assert isinstance(node.op, Conv)
        task = replace(node.task, op=replace(node.op, leak=slope))
        return replace(node, task=task).reading((x, weights))

    return graph.rewrite(fused) if needed_twice else graph


def _activated_data(node: Node) -> tuple[Node, float] | None:
    """The operand and the slope of the LeakyReLU before a convolution that suits Winograd."""
    op = node.op
    if not isinstance(op, Conv) or len(op.window) > 1 or op.plain or op.leak is not None:
        return None
    (data, weights), (slide,) = node.inputs, op.window
    is_wide = min(weights.shape[0] // op.groups, weights.shape[1]) >= LEAST_CHANNELS
    if weights.value is None or not is_wide or slide.stride > 1 or slide.kernel == 1:
        return None
    return _leaky_relu(data.inputs[0] if data.op == Mask(1, 0) else data)


def _leaky_relu(node: Node) -> tuple[Node, float] | None:
    """The x and the slope of a node that is `where(x < 0, x * slope, x)`."""
    if node.op != Elementwise("where", "float32"):
        return None
    test, scaled, x = node.inputs
    if (test.op, scaled.op) != (Elementwise("less", "bool"), Elementwise("mul", "float32")):
        return None
    zero, slope = (own.inputs[1].value if own.inputs[0] is x else None for own in (test, scaled))
    if zero is None or slope is None or (zero.size, slope.size) != (1, 1) or zero.item() != 0:
        return None
    return (x, slope.item()) if math.isfinite(slope.item()) else None
