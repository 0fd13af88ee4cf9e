"""Gives each task run-time bounds beyond which it may skip its result.

It may skip what is padding, and also what no reader needs. The latter bounds values that no input
pads, such as a causal mask. A bound can always be dropped, which only costs time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.graph.builder import count_node
from tilewright.graph.model import Graph, Node, in_order
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.basic import Gather, Reshape, Transpose
from tilewright.graph.ops.control import Control
from tilewright.graph.ops.padded import Append, ComputedSize, Mask, SizeInput, Truncate
from tilewright.graph.rewrites.aligned_axes import aligned_axes
from tilewright.graph.rewrites.bounds import (
    Bound,
    access_of,
    all_through,
    count_in,
    in_source,
    of_true_shape,
    on_axis,
    on_separate_digits,
    with_only_axes,
)
from tilewright.graph.rewrites.padding_bounds import padding_bounds
from tilewright.graph.signature import Signature
from tilewright.graph.sizes import Dim
from tilewright.graph.strided import Strided
from tilewright.graph.task import Extent
from tilewright.graph.tensor import inverse


def with_extents(graph: Graph, signature: Signature | None) -> Graph:
    """The graph with extents on its tasks, and with an input for each size that those read."""
    if signature is None:
        return graph
    inputs, skipped = dict(graph.inputs), _skipped(graph, signature)

    counts: dict[Dim, Node] = {}

    def holding(count: Dim) -> Node:
        if count not in counts:
            node = count_node(count, holding)
            is_input = isinstance(node.op, SizeInput)
            counts[count] = inputs.setdefault(node.name, node) if is_input else node
        return counts[count]

    def bounded(node: Node, operands: tuple[Node, ...]) -> Node:
        if not (bounds := skipped.get(node)) or isinstance(node.op, Control):
            return node if operands == node.inputs else replace(node, inputs=operands)
        task = replace(node.task, extents=tuple(Extent(x.stride, x.size) for x in bounds))
        return replace(node, task=task, inputs=(*operands, *(holding(x.count) for x in bounds)))

    # A count of the data can bound a node that does not read it, so those counts come first. None
    # bounds what it is itself computed from, since it needs all of that.
    symbols = {x: x.op.size for x in graph.nodes if isinstance(x.op, ComputedSize)}
    symbols = {x: size for x, size in symbols.items() if size.symbol}
    new: dict[Node, Node] = {}
    for node in in_order([*symbols, *graph.outputs.values()]):
        new[node] = bounded(node, tuple(new[x] for x in node.inputs))
        if node in symbols:
            counts.setdefault(symbols[node], new[node])
    return Graph(inputs, {name: new[node] for name, node in graph.outputs.items()})


def _skipped(graph: Graph, signature: Signature) -> dict[Node, list[Bound]]:
    """The bounds of what each kernel may skip. It goes from the outputs back to the inputs."""
    unread: dict[Node, Sequence[Bound]] = {}  # what all readers so far leave, of a stored value

    def add_reader(x: Node, leaves: Sequence[Bound]) -> None:
        unread[x] = [bound for bound in unread.get(x, leaves) if bound in leaves]

    for name, node in graph.outputs.items():
        add_reader(node, of_true_shape(node.shape, signature.outputs.get(name, node.shape)))
    padding, skipped = padding_bounds(graph, signature), {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Reshape):
            add_reader(node.inputs[0], unread[node])
            continue
        own = [bound for bound in padding.get(node, ()) if not bound.is_filled]
        if node in padding:
            own += all_through(unread[node], access_of(node.task.result))
        skipped[node] = on_separate_digits(own)
        for position, x in enumerate(node.inputs):
            leaves = list(_unread_bounds(node, position, skipped[node]))
            add_reader(x, leaves and in_source(leaves, access_of(node.task.inputs[position])))
    return skipped


def _unread_bounds(node: Node, position: int, skipped: Sequence[Bound]) -> Iterator[Bound]:
    """The bounds on one of a node's inputs beyond which only `skipped` results depend on it."""
    task, shape = node.task, node.task.inputs[position].shape
    if isinstance(task.op, Control):  # a count may exist on only one side of a block's edge
        return
    result = Strided.whole(task.result.shape)
    match task.op, position:
        case Transpose(order), 0:
            yield from all_through(skipped, result.transposed(inverse(order)))
        case Gather(axis), 1:
            yield from all_through(skipped, replace(result, axes=(result.axes[axis],)))
        case _ if aligned := aligned_axes(task, position):
            yield from all_through(skipped, with_only_axes(result, aligned, shape))
    if (counted := _counted_axis(node, position)) and (count := count_in(counted[1])) is not None:
        yield on_axis(shape, counted[0], count)


def _counted_axis(node: Node, position: int) -> tuple[int, Node] | None:
    """The axis of an operand that its operator reads only up to a count, with that count."""
    last = len(node.task.operands) - 1
    match node.op:
        case Mask(axis) | Truncate(axis) if position == 0:
            return axis, node.inputs[1]
        case Append(axis) if position < 2:
            return axis, node.inputs[position + 2]
        case Attention() if node.op.key_capacity and 0 < position < last:
            return 1 if position == 2 else 2, node.inputs[last]
    return None
