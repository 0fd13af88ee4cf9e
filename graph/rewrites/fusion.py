"""Fuses elementwise operators into the kernel that produces their operand."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.integer_layers import BYTES
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Gather, Reshape, Transpose
from tilewright.graph.ops.control import Control
from tilewright.graph.ops.elementwise import COMPARISONS, Elementwise
from tilewright.graph.ops.layers import Layer
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.ops.steps import Literal, Step
from tilewright.graph.rewrites.access import SHORTEST_RUN, Addressed, addresses_rows, before_moves
from tilewright.graph.rewrites.in_place import updated_input
from tilewright.graph.strided import Strided
from tilewright.graph.task import Operand

# An epilogue is repeated for each register of a tile, so long ones bloat the code.
MAX_EPILOGUE = 32
DECODER = Elementwise("dequantise", "float32")
THRESHOLDS = ("min", "max", *COMPARISONS)


def fuse_epilogues(graph: Graph, integers: bool = False) -> Graph:
    """Fuses elementwise operators into the epilogues of their producers.

    An epilogue can go on behind reshapes and transposes: the kernel then addresses its further
    operands and its result through them. With `integers`, a layer's epilogue does not go on from
    quantised values to floats.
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

    def siblings(reader: Node, members: Sequence[Node]) -> list[Node]:
        """The other operands that are functions of the head's own, as in a LeakyReLU."""
        head = members[0]
        return [
            x
            for x in dict.fromkeys(reader.inputs)
            if isinstance(head.op, Elementwise) and isinstance(x.op, Elementwise)
            if x in free and x not in members and x.op != DECODER and not x.op.calls_libm
            if x.shape == reader.shape == head.shape and graph.uses[x] == 1
            if all(own in head.inputs or own.value is not None for own in x.inputs)
        ]

    def grow(head: Node) -> list[Node]:
        members, closed = [head], 1
        while len(members) <= MAX_EPILOGUE:
            reader = graph.next_reader(members)
            if reader is None or reader not in free:
                break
            if _is_move(reader) and graph.uses[members[-1]] == 1 and graph.shows_only_last(members):
                members.append(reader)
                continue
            if not isinstance(reader.op, Elementwise) or reader.shape != members[-1].shape:
                break
            if reader.op.calls_libm:  # a call would empty the registers of a tile
                break
            if integers and isinstance(head.op, Layer) and _decodes(reader, members[-1]):
                break
            members += [*decoding(reader, members), *siblings(reader, members), reader]
            if not _can_address(members):
                break
            if graph.shows_only_last(members):
                closed = len(members)
        return members[:closed]

    groups = {}
    for head in sorted(graph.nodes, key=lambda node: not isinstance(node.op, Layer)):
        if head in free:
            accumulates = isinstance(head.op, Scatter) and head.op.reduction
            is_alone = isinstance(head.op, Reshape | Control) or accumulates or updated_input(head)
            members = [head] if is_alone else grow(head)
            free.difference_update(members)
            groups[members[-1]] = members
    return groups


def _decodes(reader: Node, x: Node) -> bool:
    return reader.dtype == "float32" and x.dtype in BYTES


def _is_move(node: Node) -> bool:
    return isinstance(node.op, Reshape | Transpose)


def _can_address(members: Sequence[Node]) -> bool:
    """Whether a kernel can load and store whole vectors through the moves among its members."""
    head, *rest = members
    if not (moves := list(filter(_is_move, rest))):
        return True
    result = before_moves(Strided.whole(members[-1].shape), moves)
    if result is None or not result.keeps_rows(SHORTEST_RUN):
        return False
    keeps_order = isinstance(head.op, Layer | Gather) and result.is_reshape
    if not (addresses_rows(head) or (keeps_order and not head.task.is_integer)):
        return False

    def suits(access: Strided | None) -> bool:
        if access and isinstance(head.op, Rowwise):  # it stores a row run by run
            access = replace(access, axes=(access.axes[-1][-1:],))
        return access is not None and access.keeps_rows(SHORTEST_RUN)

    return all(
        suits(_seen_by_head(x, members[: at + 1]))
        for at, node in enumerate(members)
        if at > members.index(moves[0])
        for x in node.inputs
        if x not in members
    )


def _seen_by_head(x: Node, members: Sequence[Node]) -> Strided | None:
    """An operand of the last of the members, arranged as the first one's result is."""
    moves = list(filter(_is_move, members[1:]))
    return before_moves(Strided.whole(x.shape).broadcast(members[-1].shape), moves)


def _fused(members: Sequence[Node], new: Mapping[Node, Node]) -> Node:
    head, g = members[0], Builder(members[0].name)
    arguments: dict[Node, list[Node | Addressed | Literal]] = {}
    same = {head: head}  # for each member, the one that computes its elements
    for at, node in enumerate(members[1:], start=1):
        same[node] = same[node.inputs[0]] if _is_move(node) else node
        if not _is_move(node):
            arguments[node] = [
                same.get(x) or _literal(node, x) or _outside(x, members[: at + 1])
                for x in node.inputs
            ]
    outside = (x for row in arguments.values() for x in row if isinstance(x, Addressed))
    extras = list(dict.fromkeys(outside))
    values = [head, *extras, *arguments]
    steps = [
        Step(node.op, tuple(x if isinstance(x, Literal) else values.index(x) for x in row))
        for node, row in arguments.items()
        if isinstance(node.op, Elementwise)
    ]
    # A plain operand keeps a task's key free of the shapes around it.
    read = [
        (plain := g.reshape(new[x.source], x.access.shape), plain.operand)
        if x.access.is_reshape
        else (new[x.source], x.operand)
        for x in extras
    ]
    last = members[-1]
    access = before_moves(Strided.whole(last.shape), list(filter(_is_move, members[1:])))
    assert access is not None
    task = replace(
        head.task,
        result=Operand(head.shape, last.dtype, access=None if access.is_reshape else access),
        epilogue=tuple(steps),
        epilogue_operands=tuple(operand for _, operand in read),
    )
    inputs = (*(new[x] for x in head.inputs), *(x for x, _ in read))
    fused = Node(head.name, task, inputs)
    return fused if fused.shape == last.shape else g.reshape(fused, last.shape)


def _outside(x: Node, members: Sequence[Node]) -> Addressed:
    access = _seen_by_head(x, members)
    assert access is not None
    return Addressed(x, access.unbroadcast())


def _literal(node: Node, x: Node) -> Literal | None:
    """Thresholds become part of the task. Scales and biases do not, since training changes them."""
    is_threshold = isinstance(node.op, Elementwise) and node.op.function in THRESHOLDS
    if is_threshold and x.value is not None and x.size == 1:
        return Literal(x.value.item(), x.dtype)
    return None
