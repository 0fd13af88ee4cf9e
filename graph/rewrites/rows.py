"""Joins reductions of the last axis, and the arithmetic between them, into one kernel.

It goes by structure and not by pattern, so it does not matter how an exporter wrote them.
"""

from collections.abc import Mapping

from tilewright.graph.model import Graph, Node, apply
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.ops.steps import Step

LONGEST_ROW = 1 << 14  # a longer one leaves the cache, and its plain sum loses precision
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
    last_axis = isinstance(node.op, Reduce) and node.op.axes == (node.rank - 1,)
    return last_axis and 1 < node.inputs[0].shape[-1] <= LONGEST_ROW


def _group(graph: Graph, head: Node, taken: set[Node]) -> list[Node]:
    """The nodes to fuse with `head`, or none if there are not several reductions.

    They end at the first full-size tensor after the last reduction. Later elementwise nodes become
    the epilogue.
    """
    whole, members = head.inputs[0].shape, [head]
    group: list[Node] = []
    while len(members) < MOST_STEPS and (reader := graph.next_reader(members)):
        reduces = _reduces_rows(reader) and reader.inputs[0].shape == whole
        maps = isinstance(reader.op, Elementwise) and reader.shape in (whole, head.shape)
        if reader in taken or not (reduces or maps):
            break
        members.append(reader)
        gains = _reductions(members) > max(1, _reductions(group))
        if gains and reader.shape == whole and graph.shows_only_last(members):
            group = members.copy()
    return group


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
