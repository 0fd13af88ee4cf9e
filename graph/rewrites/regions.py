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
    # Its forms, the default first, by names that logs store and so must never change.
    alternatives: tuple[str, ...]
    rebuilds: Mapping[str, Rebuild]  # for all but the form that it has in the graph

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()[:12]

    @property
    def default(self) -> str:
        return self.alternatives[0]


def apply_alternatives(graph: Graph, regions: Iterable[Region], chosen: Mapping[str, str]) -> Graph:
    """The graph with each region in the form that `chosen` has for its id, or its default."""
    owners = {
        node: (region, rebuild)
        for region in regions
        if (rebuild := region.rebuilds.get(chosen.get(region.id, region.default)))
        for node in region.results
    }
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in new:
            continue
        if node in owners:
            region, rebuild = owners[node]
            rebuilt = rebuild([new[x] for x in region.inputs])
            new.update(zip(region.results, rebuilt, strict=True))
        else:
            new[node] = node.reading(tuple(new[x] for x in node.inputs))
    return Graph(graph.inputs, {name: new[node] for name, node in graph.outputs.items()})
