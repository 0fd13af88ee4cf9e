"""Lets the producers of a concatenation write straight into it."""

import math
from dataclasses import replace

from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Concat, Reshape
from tilewright.graph.ops.control import Control
from tilewright.graph.ops.layers import Layer
from tilewright.graph.rewrites.in_place import updated_input
from tilewright.graph.tensor import Shape


def concatenate_in_place(graph: Graph, alignment: int = 1) -> Graph:
    # Reshapes, blocks, the packing of weights and strided accesses take a tensor to have no gaps.
    gapless = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Reshape)}
    gapless |= {node.inputs[1] for node in graph.nodes if isinstance(node.op, Layer)}
    gapless |= {node for node in graph.nodes if node.task.result.access}
    gapless |= {x for node in graph.nodes if isinstance(node.op, Control) for x in node.inputs}
    for node in graph.nodes:
        gapless |= {x for x, own in zip(node.inputs, node.task.inputs, strict=True) if own.access}
    outputs = set(graph.outputs.values())
    within: dict[Node, Shape] = {}
    in_place: dict[Node, list[bool]] = {}
    for node in reversed(graph.nodes):  # an outer concatenation decides where an inner one lies
        if not isinstance(node.op, Concat) or node.task.epilogue:
            continue
        whole, in_place[node] = within.get(node) or node.shape, []
        offset, step = 0, math.prod(whole[node.op.axis + 1 :]) * node.operand.itemsize
        for x in node.inputs:
            has_gaps = replace(x.operand, within=whole).span > x.size
            is_placed = isinstance(x.op, Reshape | Control) or updated_input(x)
            computed = bool(x.inputs) and not is_placed
            fits = (
                computed
                and offset % alignment == 0
                and x not in within
                and x not in outputs
                and not (has_gaps and x in gapless)
            )
            if fits:
                within[x] = whole if has_gaps else ()
            in_place[node].append(fits)
            offset += x.shape[node.op.axis] * step

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        updated = node.reading(tuple(new[x] for x in node.inputs))
        task = updated.task
        if within.get(node):
            task = replace(task, result=replace(task.result, within=within[node]))
        if isinstance(task.op, Concat) and node in in_place:
            task = replace(task, op=replace(task.op, in_place=tuple(in_place[node])))
        new[node] = updated if task is updated.task else replace(updated, task=task)
    return Graph(graph.inputs, {name: new[node] for name, node in graph.outputs.items()})
