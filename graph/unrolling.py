"""Replaces the blocks whose counts are known by copies of their bodies."""

from collections import defaultdict

from tilewright.graph.builder import Builder
from tilewright.graph.model import Block, Graph, Node, apply
from tilewright.graph.ops.basic import Gather
from tilewright.graph.ops.control import Captured, Carried, Collect, End, Final
from tilewright.graph.ops.padded import COUNT
from tilewright.graph.tensor import ShapeError

MOST_UNROLLED_NODES = 100_000  # beyond which a block stays one


def unrolled(graph: Graph, most_iterations: int = MOST_UNROLLED_NODES) -> Graph:
    """The graph without the blocks that are known to run from once to `most_iterations` times."""
    if not graph.blocks:
        return graph
    graph = _without_unread_results(graph)
    copier = _Copier(graph, most_iterations)
    try:
        copier.copy(range(len(graph.nodes)))
    except ShapeError:  # an iteration always fails, which is for a run to report
        return graph
    return Graph(graph.inputs, {name: copier.new[y] for name, y in graph.outputs.items()})


def _without_unread_results(graph: Graph) -> Graph:
    """The graph in which no block computes a result that nothing reads."""
    read = defaultdict(set)  # by the `End`
    for node in graph.nodes:
        if isinstance(node.op, Final):
            read[node.inputs[1]].add(node.inputs[0])

    def pruned(node: Node) -> Node:
        if not isinstance(node.op, End):
            return node
        fixed = 2 + 2 * node.op.carried
        results = (x for x in node.inputs[fixed:] if x in read[node])
        return apply(node.name, node.op, *node.inputs[:fixed], *results)

    return graph.with_nodes(list(map(pruned, graph.nodes)))


class _Copier:
    """Copies the nodes of a graph, those of an unrolled block once for each iteration."""

    def __init__(self, graph: Graph, most_iterations: int) -> None:
        self._graph, self._most_iterations = graph, most_iterations
        self.new: dict[Node, Node] = {}  # the latest copy of each node

    def copy(self, positions: range) -> None:
        at = positions.start
        while at < positions.stop:
            node = self._graph.nodes[at]
            if (block := self._graph.blocks.get(node)) and self._can_unroll(block):
                self._unroll(block)
                at = block.positions.stop
                continue
            self.new[node] = self._copied(node)
            at += 1

    def _copied(self, node: Node) -> Node:
        inputs = tuple(self.new[x] for x in node.inputs)
        if isinstance(node.op, Captured | Carried | Final) and not inputs[1].inputs:
            # Its block is unrolled, and has left a constant in place of its `Begin` or `End`.
            return self.new[node] if isinstance(node.op, Carried) else inputs[0]
        copy = node.reading(inputs)
        if copy is node:
            return node
        if isinstance(node.op, Gather) and inputs[1].value is not None:
            node.op.check(inputs[1].value, inputs[0].shape)
        return Builder(node.name).folded(copy) if node.dtype == COUNT.dtype else copy

    def _can_unroll(self, block: Block) -> bool:
        count = block.iterations or 0
        inside = (self._graph.nodes[at] for at in block.positions)
        copies = sum(self._graph.runs(x) for x in inside) if count > 1 else 0
        fills_rows = all(x.op.rows == count for x in block.results if isinstance(x.op, Collect))
        return 0 < count <= self._most_iterations and copies <= MOST_UNROLLED_NODES and fills_rows

    def _unroll(self, block: Block) -> None:
        new, g = self.new, Builder(block.begin.name)
        values = {x: new[x.inputs[0]] for x in block.nexts}
        rows: dict[Node, dict[int, Node]] = defaultdict(dict)
        collected = {x: x.op for x in block.results if isinstance(x.op, Collect)}
        for index in range(block.iterations or 0):
            new |= values | {block.begin: g.constant([index], COUNT.dtype)}
            self.copy(block.positions[1:-1])
            for x in collected:
                row, position, _ = new[x].inputs
                rows[x][g.known(position, "a position").item()] = row
            values = {x: new[following] for x, following in block.nexts.items()}
        new |= values | {block.end: new[block.begin]}
        for x, op in collected.items():
            new[x] = g.concat([rows[x][position] for position in sorted(rows[x])], op.axis)
