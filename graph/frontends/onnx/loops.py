"""ONNX's Loop and Scan. Each becomes a block, unless only unrolling gives it fixed shapes."""

from collections import Counter
from dataclasses import dataclass

import onnx

from tilewright.graph.builder import axis_of, is_known
from tilewright.graph.control_flow import BlockBuilder
from tilewright.graph.frontends.common.import_options import LARGEST_COUNT
from tilewright.graph.frontends.onnx.carried import CarriedValues, MustUnroll, Rooms
from tilewright.graph.frontends.onnx.converter import Converter
from tilewright.graph.frontends.onnx.declared import declared_shape
from tilewright.graph.frontends.onnx.functions import all_graphs, all_nodes
from tilewright.graph.frontends.onnx.sequences import items_of, stacked, with_new_axis
from tilewright.graph.frontends.onnx.structure import (
    Container,
    StructureCall,
    SubgraphFailed,
    Tensors,
    is_container,
)
from tilewright.graph.frontends.ranges.operators import collected
from tilewright.graph.frontends.ranges.tensor import NeedsPadding, PaddedTensor
from tilewright.graph.model import Node
from tilewright.graph.ops.control import ENDLESS
from tilewright.graph.ops.faults import Checked, Fault
from tilewright.graph.sizes import Dim, bounds, larger
from tilewright.graph.tensor import Shape, Unsupported, require

MOST_UNROLLED = 1024  # iterations
FEW_ITERATIONS = 32  # so many are unrolled to spare the model sizes that depend on the data


@dataclass
class _NeedsRoom(Exception):
    """A body must be converted again, since a carried value changes its length."""

    rooms: Rooms
    changes_with_data: bool


def loop(
    call: StructureCall,
    most: PaddedTensor | None = None,
    condition: PaddedTensor | None = None,
    *firsts: PaddedTensor,
    body: onnx.GraphProto,
) -> list[PaddedTensor]:
    g = call.g
    fits = len(body.input) == 2 + len(firsts) and len(body.output) > max(len(firsts), g.outputs)
    require(fits, "its body has other inputs or outputs than it has")
    count = most.node if most else g.constant(ENDLESS, "int64")
    start = condition.node if condition else g.constant(True)
    try:
        return _loop_with_room(call, count, start, firsts, body)
    except NeedsPadding:  # as from a slice at the index
        if not is_known(count) or g.known(count, "count").item() > FEW_ITERATIONS:
            raise
        if (results := _unrolled_loop(call, count, start, firsts, body)) is None:
            raise
    except SubgraphFailed:  # perhaps only because the index is no constant
        if (results := _unrolled_loop(call, count, start, firsts, body)) is None:
            raise
    except MustUnroll as reason:
        if (results := _unrolled_loop(call, count, start, firsts, body)) is None:
            raise Unsupported(
                f"{reason}, unless it is known to end within {MOST_UNROLLED:,} iterations"
            ) from None
    return results


def _loop_with_room(
    call: StructureCall, count: Node, start: Node, firsts: Tensors, body: onnx.GraphProto
) -> list[PaddedTensor]:
    """The results of a loop whose carried values may change their lengths."""
    rooms: Rooms = {}
    while True:
        try:
            return _loop_as_block(call, count, start, firsts, body, rooms)
        except _NeedsRoom as needs:
            may_unroll = not (rooms or needs.changes_with_data)  # which keeps the shapes fixed
            rooms = needs.rooms
        if may_unroll and (results := _unrolled_loop(call, count, start, firsts, body)):
            return results
        if not call.follows_sizes:
            raise NeedsPadding(call.g.name)


def _loop_as_block(
    call: StructureCall,
    count: Node,
    start: Node,
    firsts: Tensors,
    body: onnx.GraphProto,
    rooms: Rooms,
) -> list[PaddedTensor]:
    g, b = call.g, call.b
    given = b.sizes.values_of(g.constant(g.known(count, "count")) if is_known(count) else count)
    fixed: Dim | None = None if given is None else larger(given.item(), 0)
    if fixed is not None and bounds(fixed)[1] > LARGEST_COUNT:  # as exporters write for no count
        fixed = None
    with call.block(count, start) as block:
        # A list that only grows at its end is collected as an output is.
        lists = [at for at, x in enumerate(firsts) if _is_list(x) and _appends(body, at)]
        kept = [is_same or at in lists for at, is_same in enumerate(_unchanged(body, 2, 1))]
        carry = CarriedValues.of(call, block, firsts, kept, rooms)
        arguments = [*_counters(call, body, block.index), *carry.arguments]
        goes_on, *results = call.run(body, arguments, block)
        if (needed := carry.rooms_for(results, b.sizes.bound_of(g, count))) != rooms:
            raise _NeedsRoom(needed, carry.changes_with_data(results))
        appended = [items_of(call, results[at])[-1] for at in lists]
        for at, y in zip(lists, appended, strict=True):
            if any(x.dims != y.dims for x in items_of(call, firsts[at])):
                raise MustUnroll("a sequence that gets a tensor of another shape")
        nexts, outputs = carry.nexts(results), [*appended, *results[len(firsts) :]]
        rows = fixed if _is_true(call, start) and _is_true(call, goes_on.node) else None
        is_measured = rows is None and bool(outputs)
        if is_measured:
            block.carry(g.constant([0], "int64"))
            nexts.append(g.math("add", block.index, 1))
            rows = b.sizes.room_up_to(g, b.sizes.bound_of(g, count))
        every = [_collected(call, block, y, block.index, rows or 0, 0) for y in outputs]
        limit = call.loop_limit if fixed is None else ENDLESS
        finals, stacks = block.close(nexts, [y.node for y in every], goes_on.node, limit)
    every = [PaddedTensor(node, y.axes) for node, y in zip(stacks, every, strict=True)]
    if is_measured:
        done = g.math("min", finals[-1], every[0].node.shape[0])
        done = g.apply(Checked(Fault.OVER_BOUND), done, g.math("equal", done, finals[-1]))
        every = [b.counted(y, 0, done) for y in every]
    filled = {}
    for at, added in zip(lists, every, strict=False):
        earlier = [with_new_axis(b, x, 0) for x in items_of(call, firsts[at])]
        filled[at] = call.sequence_of_rows(b.concat([*earlier, added], 0) if earlier else added)
    return [*(filled.get(at, x) for at, x in enumerate(carry.lasts(finals))), *every[len(lists) :]]


def _unrolled_loop(
    call: StructureCall, count: Node, condition: Node, values: Tensors, body: onnx.GraphProto
) -> list[PaddedTensor] | None:
    """The results of a loop that is converted once for each iteration, if those are known."""
    g, outputs = call.g, list[Tensors]()
    if not is_known(count):
        return None
    most = g.known(count, "count").item()
    if MOST_UNROLLED < most <= LARGEST_COUNT:
        return None
    for index in range(min(most, MOST_UNROLLED + 1)):
        if not is_known(condition) or index == MOST_UNROLLED:
            return None
        if not _is_true(call, condition):
            break
        arguments = [*_counters(call, body, g.constant(index, "int64")), *values]
        goes_on, *results = (_folded(call, y) for y in call.run(body, arguments, None))
        condition, values = goes_on.node, results[: len(values)]
        outputs.append(results[len(values) :])
    if not outputs and g.outputs > len(values):
        return None
    return [*values, *(stacked(call.b, own, 0) for own in zip(*outputs, strict=True))]


def _folded(call: StructureCall, x: PaddedTensor) -> PaddedTensor:
    """A small known value as a constant, so that no iteration computes all earlier ones again."""
    if is_container(x) or x.node.size > 1 or not is_known(x.node):
        return x
    return PaddedTensor.fixed(call.g.constant(call.g.known(x.node, "value")))


def _counters(call: StructureCall, body: onnx.GraphProto, index: Node) -> list[PaddedTensor]:
    """A body's index and its condition, which is true whenever it runs, in the declared ranks."""
    pairs = zip((index, call.g.constant(True)), body.input, strict=False)
    return [
        PaddedTensor.fixed(call.g.reshape(x, (1,) * len(declared_shape(spec) or ())))
        for x, spec in pairs
    ]


def _is_true(call: StructureCall, condition: Node) -> bool:
    return is_known(condition) and bool(call.g.known(condition, "condition").all())


def _unchanged(body: onnx.GraphProto, first_input: int, first_output: int) -> list[bool]:
    """For each carried value, whether a body only passes it on."""
    sources: dict[str, str] = {}
    for node in body.node:
        if node.op_type == "Identity":
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    pairs = zip(body.input[first_input:], body.output[first_output:], strict=False)
    return [sources.get(y.name, y.name) == x.name for x, y in pairs]


def _is_list(x: PaddedTensor) -> bool:
    """Whether a value is a sequence that is kept as separate tensors."""
    return isinstance(x.node.op, Container) and x.node.op.items is not None and not x.node.op.rows


def _appends(body: onnx.GraphProto, position: int) -> bool:
    """Whether all that a loop's body does with a carried sequence is to append one tensor."""
    name, last = body.input[2 + position].name, body.output[1 + position].name
    nodes = list(all_nodes(body.node))
    given = Counter(spec.name for graph in all_graphs(body) for spec in graph.output)
    steps = []
    while len(readers := [x for x in nodes if name in x.input]) == 1 and not given[name]:
        if (reader := readers[0]) not in body.node or any(reader.input[2:]) or reader in steps:
            return False
        steps.append(reader)
        name = reader.output[0]
    changes = [node.op_type for node in steps if node.op_type != "Identity"]
    return name == last and given[name] == 1 and not readers and changes == ["SequenceInsert"]


def _collected(
    call: StructureCall, block: BlockBuilder, y: PaddedTensor, position: Node, rows: Dim, axis: int
) -> PaddedTensor:
    """An output of all iterations, along a new axis."""
    require(not is_container(y), "it collects a sequence")
    if any(map(call.b.sizes.arose_in_block, y.dims)):
        raise MustUnroll("an output whose size depends on the iteration's data")
    axis = axis_of(y.node, axis, y.node.rank + 1)
    others = map(PaddedTensor.fixed, (position, block.count))
    return collected(call.b, axis, rows, with_new_axis(call.b, y, axis), *others)


def scan(
    call: StructureCall,
    *operands: PaddedTensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Shape = (),
    scan_input_directions: Shape = (),
    scan_output_axes: Shape = (),
    scan_output_directions: Shape = (),
) -> list[PaddedTensor]:
    b, states = call.b, len(operands) - num_scan_inputs
    fits = 0 <= states < len(operands) == len(body.input) and len(body.output) >= states
    require(fits, "its body has other inputs or outputs than it has")
    sequences = operands[states:]
    inputs = _axes_and_directions(len(sequences), scan_input_axes, scan_input_directions)
    axes = [axis_of(x.node, axis) for x, (axis, _) in zip(sequences, inputs, strict=True)]
    steps = sequences[0].dims[axes[0]]
    for x, axis in zip(sequences, axes, strict=True):
        b.require_equal(x.dims[axis], steps)
    with call.block(b.sizes.count(steps)) as block:
        carry = CarriedValues.of(call, block, operands[:states], _unchanged(body, 0, 0), {})
        positions = [block.position(backwards) for backwards in (False, True)]
        rows = [
            _row(call, block, x, positions[backwards], axis)
            for x, axis, (_, backwards) in zip(sequences, axes, inputs, strict=True)
        ]
        results = call.run(body, [*carry.arguments, *rows], block)
        outputs = _axes_and_directions(
            len(results) - states, scan_output_axes, scan_output_directions
        )
        every = [
            _collected(call, block, y, positions[backwards], steps, axis)
            for y, (axis, backwards) in zip(results[states:], outputs, strict=True)
        ]
        finals, stacks = block.close(carry.nexts(results), [y.node for y in every])
    pairs = zip(stacks, every, strict=True)
    return [*carry.lasts(finals), *(PaddedTensor(node, y.axes) for node, y in pairs)]


def _row(
    call: StructureCall, block: BlockBuilder, x: PaddedTensor, position: Node, axis: int
) -> PaddedTensor:
    """A sequence's part at a position that is known to be in range."""
    x = call.b.without_gaps(x, axis)
    return PaddedTensor(block.row(x.node, position, axis), x.axes_with(axis))


def _axes_and_directions(count: int, axes: Shape, directions: Shape) -> list[tuple[int, bool]]:
    """The axis of each of a Scan's inputs or outputs, and whether it runs backwards."""
    axes, directions = axes or (0,) * count, directions or (0,) * count
    is_valid = len(axes) == len(directions) == count and set(directions) <= {0, 1}
    require(is_valid, "its axes or directions do not fit its inputs and outputs")
    return list(zip(axes, map(bool, directions), strict=True))


CONVERTERS = {
    "Loop": Converter(
        loop,
        limits=f"If a carried value changes its rank, a known count of up to {MOST_UNROLLED:,}",
        is_structural=True,
    ),
    "Scan": Converter(scan, limits="States keep their shapes", since=9, is_structural=True),
}
