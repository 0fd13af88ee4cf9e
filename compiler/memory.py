"""Gives every value a place, and lets values that are never alive together share one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.builder import aligned
from tilewright.codegen.library import Place
from tilewright.graph.model import Graph, Node, apply
from tilewright.graph.ops import Reshape


@dataclass(frozen=True)
class MemoryPlan:
    steps: Sequence[Node]  # those that need a kernel, in order
    places: Mapping[Node, Place]  # of all values but constants
    arena_bytes: int


def storage(node: Node) -> Node:
    """The value whose memory this one uses: a reshape is only another view of it."""
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node


def plan_memory(graph: Graph) -> MemoryPlan:
    steps = [node for node in graph.nodes if node.inputs and not isinstance(node.op, Reshape)]
    places = {node: Place("input", index) for index, node in enumerate(graph.inputs.values())}
    for index, node in enumerate(graph.outputs.values()):
        home = storage(node)
        if home in places or not home.inputs:  # an input, a constant or another output: copy it
            home = apply(node.name, Reshape(node.shape), node)
            steps.append(home)
        places[home] = Place("output", index)

    last_read = {storage(x): time for time, step in enumerate(steps) for x in step.inputs}
    lives = {step: (time, last_read[step]) for time, step in enumerate(steps) if step not in places}
    offsets, arena_bytes = _pack(lives)
    places.update({node: Place("arena", offset) for node, offset in offsets.items()})
    return MemoryPlan(steps, places, arena_bytes)


def _pack(lives: Mapping[Node, tuple[int, int]]) -> tuple[dict[Node, int], int]:
    """In order of birth, each value takes the lowest gap that fits among those still alive."""
    offsets, size = {}, 0
    alive: list[tuple[int, int, int]] = []  # start, end, last read
    for node, (born, dies) in lives.items():
        alive = sorted(entry for entry in alive if entry[2] >= born)
        offset, count = 0, aligned(node.task.result.nbytes)
        for start, end, _ in alive:
            if offset + count <= start:
                break
            offset = end
        offsets[node], size = offset, max(size, offset + count)
        alive.append((offset, offset + count, dies))
    return offsets, size
