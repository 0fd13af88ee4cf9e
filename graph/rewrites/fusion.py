"""Fuses elementwise operators into the kernel that produces their operand."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.graph.integer_layers import BYTES
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Reshape
from tilewright.graph.ops.elementwise import COMPARISONS, FROM_LIBM, Elementwise
from tilewright.graph.ops.layers import Layer
from tilewright.graph.ops.steps import Literal, Step

# An epilogue is repeated for each register of a tile, so long ones bloat the code.
MAX_EPILOGUE = 32
DECODER = Elementwise("dequantise", "float32")
THRESHOLDS = ("min", "max", *COMPARISONS)


def fuse_epilogues(graph: Graph, integers: bool = False) -> Graph:
    """Fuses elementwise operators into the epilogues of their producers.

    With `integers`, a layer's epilogue does not go on from quantised values to floats.
    """
    groups = _groups(graph, integers)
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in groups:
            new[node] = _fused(groups[node], new)
        elif not node.inputs:
            new[node] = node
    return Graph(graph.inputs, {name: new[node] for name, node in graph.outputs.items()})


def _groups(graph: Graph, integers: bool) -> dict[Node, list[Node]]:
    """The nodes of each kernel, by its last node. Layers take their epilogues first."""
    free = {node for node in graph.nodes if node.inputs}

    def decoding(reader: Node, members: Sequence[Node]) -> list[Node]:
        """The nodes that dequantise another operand, which is smaller to read while quantised."""
        return [
            x
            for x in reader.inputs
            if x.op == DECODER and x in free and x not in members
            if x.shape == reader.shape and graph.uses[x] == 1
        ]

    def grow(head: Node) -> list[Node]:
        members, closed = [head], 1
        while len(members) <= MAX_EPILOGUE:
            reader = graph.next_reader(members)
            if reader is None or reader not in free:
                break
            if not isinstance(reader.op, Elementwise) or reader.shape != head.shape:
                break
            if reader.op.function in FROM_LIBM:  # a call would empty the registers of a tile
                break
            if integers and isinstance(head.op, Layer) and _decodes(reader, members[-1]):
                break
            members += [*decoding(reader, members), reader]
            if graph.shows_only_last(members):
                closed = len(members)
        return members[:closed]

    groups = {}
    for head in sorted(graph.nodes, key=lambda node: not isinstance(node.op, Layer)):
        if head in free:
            members = [head] if isinstance(head.op, Reshape) else grow(head)
            free.difference_update(members)
            groups[members[-1]] = members
    return groups


def _decodes(reader: Node, x: Node) -> bool:
    return reader.dtype == "float32" and x.dtype in BYTES


def _fused(members: Sequence[Node], new: Mapping[Node, Node]) -> Node:
    head, *epilogue = members
    arguments = [[_literal(node, x) or x for x in node.inputs] for node in epilogue]
    outside = [x for row in arguments for x in row if isinstance(x, Node) and x not in members]
    extras = list(dict.fromkeys(outside))
    values = [head, *extras, *epilogue]
    steps = [
        Step(node.op, tuple(values.index(x) if isinstance(x, Node) else x for x in row))
        for node, row in zip(epilogue, arguments, strict=True)
        if isinstance(node.op, Elementwise)
    ]
    task = replace(
        head.task,
        result=members[-1].task.result,
        epilogue=tuple(steps),
        epilogue_operands=tuple(x.operand for x in extras),
    )
    return Node(head.name, task, tuple(new[x] for x in (*head.inputs, *extras)))


def _literal(node: Node, x: Node) -> Literal | None:
    """Thresholds become part of the task. Scales and biases do not, since training changes them."""
    is_threshold = isinstance(node.op, Elementwise) and node.op.function in THRESHOLDS
    if is_threshold and x.value is not None and x.size == 1:
        return Literal(x.value.item(), x.dtype)
    return None
