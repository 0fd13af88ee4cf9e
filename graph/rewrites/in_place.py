"""Finds the operators that can update an input of the graph where it lies, as state needs."""

from tilewright.graph.model import Graph, Node, unreshaped
from tilewright.graph.ops.basic import Input, Reshape
from tilewright.graph.ops.padded import Append, SizeInput


def updated_input(node: Node) -> Node | None:
    """The input of which a node changes only a part, if there is one.

    Rewrites must give such a node no epilogue, and must leave its result where it is.
    """
    if not isinstance(node.op, Append) or node.inputs[0].shape != node.shape:
        return None
    source = unreshaped(node.inputs[0])
    return source if isinstance(source.op, Input) else None


def updates_in_place(graph: Graph, input_name: str, output_name: str) -> bool:
    """Whether an input and an output of a rewritten graph may be given the same memory."""
    state, update = graph.inputs[input_name], unreshaped(graph.outputs[output_name])
    if updated_input(update) is not state:
        return False
    old, result = update.task.operands[0], update.task.result
    if update.task.epilogue or any(x.layout or x.within or x.access for x in (old, result)):
        return False
    # With any other count than the input's own length, it would overwrite true elements, and a
    # call that then fails could not leave the state as it was.
    count = unreshaped(update.inputs[2]).op
    if not (isinstance(count, SizeInput) and count.size.symbol):
        return False
    later = graph.nodes[graph.nodes.index(update) + 1 :]
    read_later = [
        *update.inputs[1:],
        *(x for node in later if not isinstance(node.op, Reshape) for x in node.inputs),
        *graph.outputs.values(),
    ]
    return state not in map(unreshaped, read_later)
