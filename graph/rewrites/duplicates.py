"""Common subexpression elimination."""

from collections.abc import Callable, Hashable

from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.control import Control
from tilewright.graph.tensor import Op

LARGEST_COMPARED = 1 << 16  # elements of a constant that is compared by its values


def merge_duplicates(graph: Graph, kind: type[Op] = Op) -> Graph:
    """Keeps the first of the nodes of a `kind` that run the same task on the same inputs."""
    first: dict[Hashable, Node] = {}

    def merged(node: Node, sole: Callable[[Node], bool]) -> Node:
        if not isinstance(node.op, kind) or isinstance(node.op, Control):
            return node
        key = node.task.key, *map(_identity, node.inputs)  # a task's key tells 0 from -0
        return first.setdefault(key, node)

    return graph.rewrite(merged)


def _identity(x: Node) -> Hashable:
    """What makes two inputs of one task the same. Each layer of a model has its own constants."""
    return x if x.value is None or x.size > LARGEST_COMPARED else x.value.tobytes()
