"""Lets a kernel address the source of a value that is only moved about, in place of a copy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Copy, Reshape, Slice, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Convolution, Dense
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.strided import Strided
from tilewright.graph.task import Operand
from tilewright.graph.tensor import inverse

SHORTEST_RUN = 8  # neighbouring elements; with fewer, a kernel's vectors would be mostly empty


@dataclass(frozen=True)
class Addressed:
    """A tensor as some elements of a node's value."""

    source: Node
    access: Strided

    @property
    def operand(self) -> Operand:
        is_constant = self.source.value is not None
        return Operand(self.access.shape, self.source.dtype, is_constant, access=self.access)


def only_moves(node: Node) -> bool:
    """Whether a node does nothing but rearrange, repeat or leave out its operand's elements."""
    return isinstance(node.op, Reshape | Transpose | Slice | Copy) and not node.task.epilogue


def moved(access: Strided, node: Node) -> Strided | None:
    """An access followed by a node that only moves data, if one access can do both."""
    match node.op:
        case Copy() if access.is_reshape and (own := node.task.operands[0].access):
            return replace(own, source=access.source)
        case Reshape(shape):
            return access.reshaped(shape)
        case Transpose(order):
            return access.transposed(order)
        case Slice(starts, steps, shape):
            return access.sliced(starts, steps, shape)
    return None


def addressed(
    x: Node,
    arrange: Callable[[Strided], Strided | None],
    is_transparent: Callable[[Node], bool] = only_moves,
) -> tuple[Addressed, list[Node]] | None:
    """Finds the earliest value in which x can be addressed, once `arrange` has been applied to it.

    It also returns the nodes that are then left out. A transparent node either only moves the data
    of its first input, or is one that the caller makes up for.
    """
    chain = [x]
    while is_transparent(chain[-1]):
        chain.append(chain[-1].inputs[0])
    for depth, source in reversed(list(enumerate(chain))):
        access: Strided | None = Strided.whole(source.shape)
        for node in filter(only_moves, reversed(chain[:depth])):
            access = access and moved(access, node)
        if access and (arranged := arrange(access)):
            return Addressed(source, arranged), chain[:depth]
    return None


def before_moves(access: Strided, moves: Sequence[Node]) -> Strided | None:
    """An access with reshapes and transposes undone, so in the shape of the first one's operand."""
    arranged: Strided | None = access
    for node in reversed(moves):
        if isinstance(node.op, Transpose):
            arranged = arranged and arranged.transposed(inverse(node.op.order))
        else:
            arranged = arranged and arranged.reshaped(node.inputs[0].shape)
    return arranged


def stored_through(node: Node, transpose: Node) -> Node | None:
    """A node that writes its result as `transpose` would, after any reshapes between the two."""
    before = before_moves(Strided.whole(transpose.shape), [transpose])
    if (access := before and before.reshaped(node.shape)) is None:
        return None
    return replace(node, task=replace(node.task, result=replace(node.task.result, access=access)))


def addresses_rows(node: Node) -> bool:
    """Whether a node's kernel finds each row of the last axis by itself, wherever that lies."""
    if isinstance(node.op, Rowwise):
        return node.op.axes == (node.task.result.rank - 1,)
    return isinstance(node.op, Elementwise) or _is_float_dense(node)


def _is_float_dense(node: Node) -> bool:
    return isinstance(node.op, Dense) and not node.task.is_integer


def store_in_place(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Lets the producer of a transpose's operand write the transposed tensor."""
    if not (isinstance(node.op, Transpose) and only_moves(node)):
        return node
    (producer,) = node.inputs
    while sole(producer) and isinstance(producer.op, Reshape):
        (producer,) = producer.inputs
    if not (sole(producer) and addresses_rows(producer)) or producer.task.result.access:
        return node
    stored = stored_through(producer, node)
    if not (stored and (access := stored.task.result.access)):
        return node
    # A matrix product can also transpose its tiles in registers.
    by_columns = _is_float_dense(producer) and [s for _, s in access.axes[-2]] == [1]
    return stored if by_columns or access.keeps_rows(SHORTEST_RUN) else node


def read_in_place(graph: Graph) -> Graph:
    """Leaves out each copy whose readers can all address its source."""
    stored = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if node in stored:
            sources = {at: x.source for at, x in _addressable(node, only_moves)}
            stored.update(sources.get(at, x) for at, x in enumerate(node.inputs))

    def reading_sources(node: Node) -> Node:
        inputs, operands = list(node.inputs), list(node.task.inputs)
        for at, found in _addressable(node, lambda x: only_moves(x) and x not in stored):
            inputs[at], operands[at] = found.source, found.operand
        count = len(node.task.operands)
        own, extras = tuple(operands[:count]), tuple(operands[count:])
        task = replace(node.task, operands=own, epilogue_operands=extras)
        return node if task == node.task else replace(node, task=task, inputs=tuple(inputs))

    return graph.with_nodes(list(map(reading_sources, graph.nodes)))


def _addressable(
    node: Node, is_transparent: Callable[[Node], bool]
) -> Iterator[tuple[int, Addressed]]:
    """The inputs that a node can read from before a copy, each with its position."""
    is_light = addresses_rows(node) and not isinstance(node.op, Dense)
    in_epilogue = isinstance(node.op, Convolution | Slice | Copy) and not node.task.is_integer
    if not (addresses_rows(node) or in_epilogue):
        return
    for at in range(0 if is_light else len(node.task.operands), len(node.inputs)):
        if node.task.inputs[at].access:
            continue
        found = addressed(
            node.inputs[at], lambda a: a if a.keeps_rows(SHORTEST_RUN) else None, is_transparent
        )
        if found and not all(isinstance(x.op, Reshape) for x in found[1]):
            yield at, found[0]
