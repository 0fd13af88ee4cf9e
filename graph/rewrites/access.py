"""Lets a kernel address the source of a value that is only moved about, in place of a copy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Reshape, Slice, Transpose
from tilewright.graph.strided import Strided
from tilewright.graph.task import Operand
from tilewright.graph.tensor import Op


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
    return isinstance(node.op, Reshape | Transpose | Slice) and not node.task.epilogue


def moved(access: Strided, op: Op) -> Strided | None:
    """An access followed by an operator that only moves data, if one access can do both."""
    match op:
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
            access = access and moved(access, node.op)
        if access and (arranged := arrange(access)):
            return Addressed(source, arranged), chain[:depth]
    return None


def stored_through(node: Node, transpose: Node) -> Node | None:
    """A node that writes its result as `transpose` would, after any reshapes between the two."""
    assert isinstance(transpose.op, Transpose)
    order = transpose.op.order
    before = Strided.whole(transpose.shape).transposed(
        [order.index(at) for at in range(len(order))]
    )
    if (access := before.reshaped(node.shape)) is None:
        return None
    return replace(node, task=replace(node.task, result=replace(node.task.result, access=access)))
