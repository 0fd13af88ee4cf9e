"""Turns a chain of operators that only move data into one copy, or none.

It goes by where each element ends up, so it does not matter how an exporter wrote a roll, a window
partition or an upsampling.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Concat, Copy, Gather, Reshape
from tilewright.graph.rewrites.access import SHORTEST_RUN, Addressed, moved, only_moves
from tilewright.graph.strided import Strided
from tilewright.graph.task import Operand, Task
from tilewright.graph.tensor import Array, Shape

MOST_TRACED = 1 << 24  # elements of a tensor whose positions are followed one by one


def merge_moves(graph: Graph, tables: bool) -> Graph:
    """Merges each chain of moves. With `tables`, an irregular one can become a gather."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    chains: dict[Node, tuple[Node, list[Node]]] = {}
    taken: set[Node] = set()
    for last in reversed(graph.nodes):
        if last not in taken and (chain := _chain(graph, last, order)):
            chains[last] = chain
            taken.update(chain[1])

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        merged = None
        if node in chains:
            source, members = chains[node]
            merged = _merged(source, members, new[source], tables)
        new[node] = merged or node.reading(tuple(new[x] for x in node.inputs))
    return Graph(graph.inputs, {name: new[node] for name, node in graph.outputs.items()})


def _moved_inputs(node: Node) -> Sequence[Node]:
    """The values whose elements a node moves to places that are known when compiling."""
    if only_moves(node) or (isinstance(node.op, Gather) and node.inputs[1].value is not None):
        return node.inputs[:1]
    return node.inputs if isinstance(node.op, Concat) else ()


def _chain(graph: Graph, last: Node, order: Mapping[Node, int]) -> tuple[Node, list[Node]] | None:
    """The earliest value from which moves alone lead to `last`, and those moves in their order.

    They may branch and join again, but nothing else reads any of them.
    """
    members, reads = [last], Counter(_moved_inputs(last))
    source, count = None, 0
    while reads:
        latest = max(reads, key=order.__getitem__)
        if len(reads) == 1:
            source, count = latest, len(members)
        if not _moved_inputs(latest) or reads.pop(latest) < graph.uses[latest]:
            break
        members.append(latest)
        reads.update(_moved_inputs(latest))
    return (source, members[:count][::-1]) if source else None


def _merged(source: Node, members: Sequence[Node], x: Node, tables: bool) -> Node | None:
    """The result of the moves with `x` in place of their source, if merging them gains."""
    copies = [node for node in members if not isinstance(node.op, Reshape)]
    if not copies or (len(copies) == 1 and not isinstance(copies[0].op, Gather)):
        return None
    g, shape = Builder(copies[-1].name), members[-1].shape
    branches = any(isinstance(node.op, Concat) for node in members)
    access = None if branches else Strided.whole(source.shape)
    for node in members:
        access = access and moved(access, node)
    if access:
        return _strided_copy(g, x, access, shape)
    if not all(0 < node.size <= MOST_TRACED for node in (source, *members)):
        return None
    positions = _traced(source, members)
    access = Strided.fitting(source.shape, positions)
    if len(copies) == 1:  # a gather, which gains only if a neighbour may then address it
        return _strided_copy(g, x, access, shape) if access and _in_rows(access, shape) else None
    if access:
        return _strided_copy(g, x, access, shape)
    return _gathered_blocks(g, x, positions, shape) if tables else None


def _traced(source: Node, members: Sequence[Node]) -> Array:
    """The position in the source of each element of the last member."""
    positions = {source: np.arange(source.size, dtype=np.int32).reshape(source.shape)}
    for node in members:
        operands = [positions[x] if x in positions else np.asarray(x.value) for x in node.inputs]
        positions[node] = node.op.evaluate(*operands)
    return positions[members[-1]].ravel()


def _strided_copy(g: Builder, x: Node, access: Strided, shape: Shape) -> Node:
    """A reshape or a transpose where that will do, as other rewrites know those, or else a copy."""
    by_runs = access.by_runs()
    if order := by_runs.permutation():
        stored = tuple(by_runs.shape[order.index(axis)] for axis in range(len(order)))
        return g.reshape(g.transpose(g.reshape(x, stored), order), shape)
    # In its own shape, it can be written into a concatenation.
    operand = Addressed(x, _in_rows(access, shape) or by_runs).operand
    task = Task(Copy(), (operand,), Operand(operand.shape, x.dtype))
    return g.reshape(Node(g.name, task, (x,)), shape)


def _in_rows(access: Strided, shape: Shape) -> Strided | None:
    """An access in a shape, if vectors can be loaded along the rows of that."""
    shaped = access.reshaped(shape)
    return shaped if shaped and shaped.keeps_rows(SHORTEST_RUN) else None


def _gathered_blocks(g: Builder, x: Node, positions: Array, shape: Shape) -> Node | None:
    """A gather of the longest blocks that stay together, unless they are too short to pay."""
    starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
    edges = np.concatenate([starts, positions[starts], [x.size, positions.size]])
    block = int(np.gcd.reduce(edges))
    if block < SHORTEST_RUN:
        return None
    blocks = g.reshape(x, (x.size // block, block))
    return g.reshape(g.gather(blocks, g.constant(positions[::block] // block), 0), shape)
