"""Regions: parts of a graph that can be computed in several ways, of which a race picks one."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.graph.model import Graph, Node

Rebuild = Callable[[Sequence[Node]], Sequence[Node]]  # a region's results, from its inputs


@dataclass(frozen=True, eq=False)
class Region:
    """A matched subgraph, with the other forms that it can take. Regions do not overlap."""

    key: str  # canonical, like a task's: regions with the same key get the same alternative
    title: str
    inputs: tuple[Node, ...]  # each is computed before any of the results
    results: tuple[Node, ...]
    default: str  # the name of the form that it has in the graph
    # The other forms, by names that logs store and so must never change.
    rebuilds: Mapping[str, Rebuild]

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()[:12]

    @property
    def alternatives(self) -> tuple[str, ...]:
        """The names of all its forms, the default first."""
        return (self.default, *self.rebuilds)


def apply_alternatives(graph: Graph, regions: Iterable[Region], chosen: Mapping[str, str]) -> Graph:
    """The graph with some regions rebuilt. `chosen` maps their ids to names in `rebuilds`."""
    owners = {node: region for region in regions if region.id in chosen for node in region.results}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in new:
            continue
        if region := owners.get(node):
            rebuilt = region.rebuilds[chosen[region.id]]([new[x] for x in region.inputs])
            new.update(zip(region.results, rebuilt, strict=True))
        else:
            new[node] = node.reading(tuple(new[x] for x in node.inputs))
    return Graph(graph.inputs, {name: new[node] for name, node in graph.outputs.items()})
