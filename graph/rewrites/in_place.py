"""Finds the operators that can update an input of the graph where it lies, as state needs."""

from dataclasses import dataclass

from tilewright.graph.model import Graph, Node, unreshaped, viewed
from tilewright.graph.ops.basic import Input, Reshape
from tilewright.graph.ops.padded import Append, SizeInput
from tilewright.graph.ops.scatter import Overwritten, Scatter
from tilewright.graph.task import Operand, Task


def updated_input(node: Node) -> Node | None:
    """The input of which a node changes only a part, if there is one.

    Rewrites must give such a node no epilogue, and must leave its result where it is.
    """
    if not isinstance(node.op, Append | Scatter) or node.inputs[0].shape != node.shape:
        return None
    source = unreshaped(node.inputs[0])
    if isinstance(node.op, Scatter) and isinstance(source.op, Append):
        return updated_input(source)
    return source if isinstance(source.op, Input) else None


def first_update(graph: Graph, node: Node) -> Node:
    """The `Append` that only makes room for a `Scatter` and shares its memory, or else the node."""
    if not (isinstance(node.op, Scatter) and updated_input(node)):
        return node
    source = node.inputs[0]
    return source if isinstance(source.op, Append) and graph.uses[source] == 1 else node


def updates_in_place(graph: Graph, input_name: str, output_name: str) -> bool:
    """Whether an input and an output of a rewritten graph may be given the same memory."""
    state, update = graph.inputs[input_name], unreshaped(graph.outputs[output_name])
    first = first_update(graph, update)
    if updated_input(update) is not state or unreshaped(first.inputs[0]) is not state:
        return False
    ends = (first.task.operands[0], first.task.result, update.task.result)
    if first.task.epilogue or update.task.epilogue:
        return False
    if any(x.layout or x.within or x.access for x in ends):
        return False
    if isinstance(first.op, Append) and not _is_axis_length(first.inputs[2]):
        return False  # it would overwrite true elements, which a call that fails must leave
    later = graph.nodes[graph.nodes.index(first) + 1 :]
    read_later = [
        *first.inputs[1:],
        *(x for node in later if not isinstance(node.op, Reshape) for x in node.inputs),
        *graph.outputs.values(),
    ]
    return state not in map(viewed, read_later)


@dataclass(frozen=True)
class Undo:
    """The two kernels that let a call which fails take back an update in place."""

    save: Node  # runs just before the update
    restore: Node  # runs after a failure, with the update's memory as its result


def undo_of(update: Node) -> Undo | None:
    """What takes back an update in place. An `Append` needs nothing, as it writes only padding."""
    if not isinstance(update.op, Scatter):
        return None
    operands = update.task.operands
    inputs, old = update.inputs[: len(operands)], Operand(operands[2].shape, operands[2].dtype)
    places = update.op.axes, update.op.per_element
    save = Node(update.name, Task(Overwritten(*places), operands, old), inputs)
    restoring = Task(Scatter(*places), (*operands[:2], old, *operands[3:]), update.task.result)
    return Undo(save, Node(update.name, restoring, (*inputs[:2], save, *inputs[3:])))


def _is_axis_length(count: Node) -> bool:
    op = unreshaped(count).op
    return isinstance(op, SizeInput) and op.size.symbol is not None
