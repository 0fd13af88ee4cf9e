"""Plans memory: gives every value a place, shared between values whose lifetimes are disjoint."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.codegen.ir.builder import ALIGNMENT, aligned
from tilewright.codegen.link.program import Jump, Place
from tilewright.compiler.steps import Steps
from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node, viewed
from tilewright.graph.ops.control import Collect
from tilewright.graph.rewrites.in_place import Undo, undo_of
from tilewright.search_space.schedule import FAULT_BYTES

Life = tuple[int, int]  # the first and the last step that touches a value
Packing = tuple[dict[Node, int], int]  # each value's offset, and the size of the whole


@dataclass(frozen=True)
class MemoryPlan:
    """The order of a graph's kernels, and where each value is stored."""

    steps: Sequence[Node]  # those that need a kernel, in order
    places: Mapping[Node, Place]  # of all values but constants
    arena_bytes: int
    fault: Place | None  # of the flag that fails a run, if any step can set it
    # The kernels that take back updates of the state after a failure, each with a flag of its own.
    restores: Mapping[Node, Place] = field(default_factory=dict)
    jumps: Mapping[Node, Jump] = field(default_factory=dict)  # of the steps at the edges of blocks


def plan_memory(
    graph: Graph, granule: int = ALIGNMENT, tight: bool = False, in_place: Collection[Node] = ()
) -> MemoryPlan:
    """Plans a graph's memory. With `tight`, it takes longer to find a smaller arena.

    The nodes `in_place` overwrite the state, which a call that fails must leave as it was.
    """
    listed = Steps.of(graph)
    steps, homes = listed.nodes, listed.homes
    owned = {node: Place("input", index=i) for i, node in enumerate(graph.inputs.values())}
    for index, node in enumerate(graph.outputs.values()):
        owner = homes[node][0]
        if not node.size:
            continue
        if owner in owned or not owner.inputs or owner is not viewed(node):
            owner = listed.copy(node)  # its memory is taken
        owned[owner] = Place("output", index=index)
    if not steps:  # all outputs are empty, but every engine runs at least one kernel
        zero = Builder("nothing").constant([0], "float32")
        homes[zero] = zero, 0
        listed.copy(zero)

    undos = _undos(steps, in_place)
    for update, undo in undos.items():
        steps.insert(steps.index(update), undo.save)
        homes |= {undo.save: (undo.save, 0), undo.restore: homes[update]}
    restores = [undo.restore for undo in undos.values()]

    lives: dict[Node, Life] = {}
    for time, step in enumerate([*steps, *restores]):
        for owner, _ in (homes[x] for x in (*step.inputs, step)):
            if owner.inputs and owner not in owned:
                lives[owner] = lives.get(owner, (time,))[0], time
    lives, jumps = _through_loops(lives, listed), _jumps(listed)
    sizes = {node: aligned(node.task.result.nbytes, granule) for node in lives}
    packings = [_by_first_use(lives, sizes), *([_by_size(lives, sizes)] if tight else [])]
    offsets, arena_bytes = min(packings, key=lambda packing: packing[1])
    owned.update({node: Place("arena", offset) for node, offset in offsets.items()})
    places = {
        node: replace(owned[owner], offset=owned[owner].offset + offset)
        for node, (owner, offset) in homes.items()
        if owner in owned
    }
    if not any(step.task.can_fault for step in steps):
        return MemoryPlan(steps, places, arena_bytes, None, jumps=jumps)
    fault, *flags = (Place("arena", arena_bytes + at * FAULT_BYTES) for at in range(1 + len(undos)))
    arena_bytes += aligned((1 + len(flags)) * FAULT_BYTES, granule)
    restore_flags = dict(zip(restores, flags, strict=True))
    return MemoryPlan(steps, places, arena_bytes, fault, restore_flags, jumps)


def _through_loops(lives: Mapping[Node, Life], steps: Steps) -> dict[Node, Life]:
    """The lives in order of first use, where what a later iteration needs lasts a whole loop."""
    lives, times = dict(lives), {step: time for time, step in enumerate(steps.nodes)}
    for own in steps.blocks:
        start, end = times[own.block.begin], times[own.last]
        collected = {steps.owner(x) for x in own.block.results if isinstance(x.op, Collect)}
        for node, (first, last) in lives.items() if own.block.repeats else ():
            if node in collected or first < start <= last:
                lives[node] = min(first, start), max(last, end)
    return dict(sorted(lives.items(), key=lambda item: item[1][0]))


def _jumps(steps: Steps) -> dict[Node, Jump]:
    """The jump over each block that does not run, and the one back to each loop's body."""
    times, jumps = {step: time for time, step in enumerate(steps.nodes)}, {}
    for own in steps.blocks:
        begin, is_counted = own.block.begin, own.block.is_counted
        jumps[begin] = Jump(times[own.last] + 1, is_counted)
        if own.block.repeats:
            jumps[own.last] = Jump(times[begin] + 1, is_counted)
    return jumps


def _undos(steps: Sequence[Node], in_place: Collection[Node]) -> dict[Node, Undo]:
    """What takes back each update in place after which another kernel can still fail."""
    last = max((at for at, step in enumerate(steps) if step.task.can_fault), default=0)
    return {step: undo for step in steps[:last] if step in in_place and (undo := undo_of(step))}


def _by_first_use(lives: Mapping[Node, Life], sizes: Mapping[Node, int]) -> Packing:
    """Packs values in order of first use, each in the lowest gap among those still live."""
    offsets, size = {}, 0
    alive: list[tuple[int, int, int]] = []  # start, end, last read
    for node, (first_use, last_use) in lives.items():
        alive = [entry for entry in alive if entry[2] >= first_use]
        offsets[node] = offset = _lowest_gap((entry[:2] for entry in alive), sizes[node])
        size = max(size, offset + sizes[node])
        alive.append((offset, offset + sizes[node], last_use))
    return offsets, size


def _by_size(lives: Mapping[Node, Life], sizes: Mapping[Node, int]) -> Packing:
    """Packs values largest first, so that none lands behind a gap that is too small for it."""
    offsets: dict[Node, int] = {}
    for node in sorted(lives, key=lambda node: -sizes[node]):
        first_use, last_use = lives[node]
        met = [x for x in offsets if lives[x][0] <= last_use and first_use <= lives[x][1]]
        offsets[node] = _lowest_gap(((offsets[x], offsets[x] + sizes[x]) for x in met), sizes[node])
    return offsets, max((offsets[node] + sizes[node] for node in offsets), default=0)


def _lowest_gap(taken: Iterable[tuple[int, int]], count: int) -> int:
    offset = 0
    for start, end in sorted(taken):
        if offset + count <= start:
            break
        offset = max(offset, end)
    return offset
