"""Joins reductions over the same axes, and the arithmetic between them, into one kernel.

It goes by structure and not by pattern, so it does not matter how an exporter wrote them.
"""

import math
from collections.abc import Mapping

from tilewright.graph.model import Graph, Node, apply
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.rowwise import LONG_ROW, Rowwise
from tilewright.graph.ops.steps import Step
from tilewright.graph.tensor import Shape

FEWEST_LONG_ROWS = 16  # with fewer, most threads would have none
FEWEST_ABREAST = 8  # neighbouring rows, if vectors must run across them
MOST_STEPS = 24


def fuse_rows(graph: Graph) -> Graph:
    groups: dict[Node, list[Node]] = {}
    taken: set[Node] = set()
    for head in graph.nodes:
        if _reduces_rows(head) and head not in taken and (members := _group(graph, head, taken)):
            taken.update(members)
            groups[members[-1]] = members

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in groups:
            new[node] = _fused(groups[node], new)
        elif node not in taken:
            new[node] = node.reading(tuple(new[x] for x in node.inputs))
    return Graph(graph.inputs, {name: new[node] for name, node in graph.outputs.items()})


def _reduces_rows(node: Node) -> bool:
    """Whether a node is a reduction whose rows give work to a kernel's vectors and threads."""
    if not isinstance(node.op, Reduce):
        return False
    first, end, whole = node.op.axes[0], node.op.axes[-1] + 1, node.inputs[0].shape
    length, abreast = math.prod(whole[first:end]), math.prod(whole[end:])
    return (
        end - first == len(node.op.axes)
        and (abreast == 1 or abreast >= FEWEST_ABREAST)
        and length > 1
        and (length <= LONG_ROW or node.size >= FEWEST_LONG_ROWS)
    )


def _group(graph: Graph, head: Node, taken: set[Node]) -> list[Node]:
    """The nodes to fuse with `head`, or none if its result is not spread over the rows again.

    They end at the first full-size tensor after the last reduction. Later elementwise nodes become
    the epilogue.
    """
    (terms,) = head.inputs
    whole, members = terms.shape, [head]
    if isinstance(terms.op, Elementwise) and graph.uses[terms] == 1 and terms not in taken:
        members.insert(0, terms)  # such as the squares of an RMSNorm
    group: list[Node] = []
    while len(members) < MOST_STEPS and (reader := graph.next_reader(members)):
        reduces = _axes(reader) == _axes(head) and reader.inputs[0].shape == whole
        maps = isinstance(reader.op, Elementwise) and reader.shape in (whole, head.shape)
        if reader in taken or not (reduces or maps):
            break
        members.append(reader)
        gains = _reductions(members) > _reductions(group)
        if gains and reader.shape == whole and graph.shows_only_last(members):
            group = members.copy()
    return group


def _axes(node: Node) -> Shape:
    return node.op.axes if isinstance(node.op, Reduce) else ()


def _reductions(nodes: list[Node]) -> int:
    return sum(map(_reduces_rows, nodes))


def _fused(members: list[Node], new: Mapping[Node, Node]) -> Node:
    operands = list(dict.fromkeys(x for node in members for x in node.inputs if x not in members))
    values = [*operands, *members]
    steps = tuple(
        Step(node.op, tuple(map(values.index, node.inputs)))
        for node in members
        if isinstance(node.op, Elementwise | Reduce)
    )
    return apply(members[0].name, Rowwise(steps), *(new[x] for x in operands))
