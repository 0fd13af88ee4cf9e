"""Common subexpression elimination."""

from collections.abc import Callable

from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.control import Control
from tilewright.graph.tensor import Op


def merge_duplicates(graph: Graph, kind: type[Op] = Op) -> Graph:
    """Keeps the first of the nodes of a `kind` that run the same task on the same inputs."""
    first: dict[tuple[str, tuple[Node, ...]], Node] = {}

    def merged(node: Node, sole: Callable[[Node], bool]) -> Node:
        if not isinstance(node.op, kind) or isinstance(node.op, Control):
            return node
        return first.setdefault((node.task.key, node.inputs), node)  # a key tells 0 from -0

    return graph.rewrite(merged)
