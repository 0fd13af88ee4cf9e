"""Makes the state of the generator of random numbers an input of the kernels."""

from tilewright.graph.model import Graph
from tilewright.graph.ops.random import RandomState


def with_random_state(graph: Graph) -> Graph:
    """The graph with one node for the generator's state, among its inputs, if it draws numbers."""
    states = [node for node in graph.nodes if isinstance(node.op, RandomState)]
    if not states:
        return graph
    name = "random state"
    while name in graph.inputs:
        name += "'"
    merged = graph.with_nodes([states[0] if node in states else node for node in graph.nodes])
    return Graph({**graph.inputs, name: states[0]}, merged.outputs)
