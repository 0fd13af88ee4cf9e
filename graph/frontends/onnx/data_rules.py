"""The ONNX operators that take a size as an operand, where that is computed from the data."""

from collections.abc import Callable, Mapping

import numpy as np

from tilewright.graph.builder import axis_of, is_known
from tilewright.graph.frontends.onnx.ranged_rules import RangedCall, reshaped, sliced
from tilewright.graph.frontends.ranges.estimates import has_unknowns
from tilewright.graph.frontends.ranges.slicing import LONGEST_STRIDE, progression_count
from tilewright.graph.frontends.ranges.tensor import PaddedTensor, axis_of_size
from tilewright.graph.model import Node, in_order
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.control import Begin
from tilewright.graph.ops.padded import SizeInput
from tilewright.graph.sizes import Dim, bounds, depends_on_data, product
from tilewright.graph.tensor import MAX_ELEMENTS, require


def has_data_sizes(call: RangedCall) -> bool:
    """Whether a node takes a size that follows from the data or a loop, not from other sizes."""
    given = (call.operand(at).node for at in call.converter.size_operands if call.has(at))
    unknown = [x for x in given if call.b.sizes.values_of(x) is None]
    sources = (x.op for x in in_order(unknown) if isinstance(x.op, Input | Begin))
    return not all(isinstance(op, SizeInput) for op in sources)


def with_measured_sizes(op_type: str, call: RangedCall) -> RangedCall:
    """The same node with sizes of their own in that operand, so that the rules for ranges apply."""
    (position,), x = call.converter.size_operands, call.operand(0)
    sizes = _elements(call, position)
    for at, size in enumerate(sizes):
        if not isinstance(size, Node):
            continue
        back = len(sizes) - at
        if op_type == "Expand" and back <= x.node.rank and x.dims[-back] != 1:
            _check_is_one_of(call, size, 1, x.dims[-back])
            sizes[at] = 1
        elif op_type in ("Split", "TopK"):
            axis = call.attributes.get("axis", 0 if op_type == "Split" else -1)
            room = x.node.shape[axis_of(x.node, axis)]
            sizes[at] = _length(call, size, room)
        else:
            sizes[at] = _length(call, size)
    values = np.array(sizes, object).reshape(call.operand(position).node.shape)
    node = call.b.sizes.node_of(call.g, values, "int64")
    return call.with_operand(position, PaddedTensor.fixed(node))


def with_full_slices(call: RangedCall) -> RangedCall:
    """The same node, for the runs in which no slice such as x[i:i+4] is cut short. Others fail."""
    full = call.b.sizes.full_lengths
    for position, x in enumerate(call.operands):
        for at, size in enumerate(x.dims if x else ()):
            if size in full and depends_on_data(size):
                y = call.b.rearranged(call.operand(position), at, axis_of_size(full[size]))
                call = call.with_operand(position, y)
    return call


def _elements(call: RangedCall, position: int) -> list[Dim | Node]:
    """Each integer of an operand: as a size if it is one, and otherwise as a scalar."""
    g, x = call.g, call.operand(position)
    if x.is_padded:
        raise call.b.refusal(x.dims, "the number of its sizes varies")
    require(x.node.dtype.startswith("int"), f"its sizes must be integers, not {x.node.dtype}")
    listed = g.reshape(g.cast(x.node, "int64"), (x.node.size,))
    estimates = call.b.sizes.estimates.of(listed)
    require(estimates is not None, f"it has {listed.size} sizes")
    return [
        g.reshape(g.sliced(listed, {0: range(at, at + 1)}), ()) if has_unknowns(size) else size
        for at, size in enumerate(np.asarray(estimates).flat)
    ]


def _length(call: RangedCall, given: Node, room: int | None = None) -> Dim:
    """The size for an integer that a valid run keeps from 0 to `room`."""
    g, count = call.g, call.g.math("max", given, 0)
    if room is not None:
        count = g.math("min", count, room)
    call.b.sizes.check(g, g.math("equal", count, given))
    return call.b.sizes.measured(g, count, room)


def _check_is_one_of(call: RangedCall, given: Node, first: Dim, second: Dim) -> None:
    matches = (call.g.math("equal", given, call.b.number(size)) for size in (first, second))
    call.b.sizes.check(call.g, call.g.math("or", *matches))


def _reshape(call: RangedCall) -> list[PaddedTensor]:
    g, x, given = call.g, call.operand(0), _elements(call, 1)
    copied = () if call.attributes.get("allowzero") else x.dims
    sizes = [
        copied[at] if size == 0 and at < len(copied) else size for at, size in enumerate(given)
    ]
    unknown = {}
    for at, size in enumerate(sizes):
        if isinstance(size, Node) and call.b.sizes.is_measured(g.math("max", size, 0)):
            sizes[at] = _length(call, size)
        elif isinstance(size, Node) and at < len(copied):
            unknown[at] = g.math("where", g.math("equal", size, 0), call.b.number(copied[at]), size)
        elif isinstance(size, Node):
            unknown[at] = size
    known = {at: size for at, size in enumerate(sizes) if not isinstance(size, Node)}
    if len(unknown) == 1 and -1 not in known.values():  # only one value fits, so it needs no bound
        ((at, size),) = unknown.items()
        y = reshaped(call, tuple(known.get(own, -1) for own in range(len(sizes))))
        _check_is_one_of(call, size, -1, y.dims[at])
        return [y]
    if -1 not in known.values():  # so one of the others may be, at run time
        rest = call.b.number(product(known.values()))
        for size in unknown.values():
            rest = g.math("mul", rest, g.math("abs", size))
        missing = g.math("div", call.b.number(product(x.dims)), rest)
        for at, size in unknown.items():
            if bounds(call.b.sizes.estimates.single(size))[0] < 0:
                unknown[at] = g.math("where", g.math("equal", size, -1), missing, size)
    known |= {at: _length(call, size) for at, size in unknown.items()}
    return [reshaped(call, tuple(known[at] for at in range(len(sizes))))]


def _range(call: RangedCall) -> list[PaddedTensor]:
    g, given = call.g, [call.operand(at) for at in range(3)]
    dtype = given[0].node.dtype
    alike = {(x.dims == (1,) * x.node.rank, x.node.dtype) for x in given} == {(True, dtype)}
    require(alike and dtype != "bool", "its bounds are not single numbers of one type")
    wide = dtype if dtype.startswith("float") else "int64"
    start, stop, step = (g.cast(g.reshape(x.node, ()), wide) for x in given)
    call.b.sizes.check(g, g.math("less", 0, g.math("abs", step)))
    size = call.b.sizes.measured(g, _range_count(call, start, stop, step))
    room = bounds(size)[1]
    g.check_constant((room,), "int64")
    values = g.math("add", start, g.folded(g.math("mul", g.constant(np.arange(room), wide), step)))
    return [call.b.truncated(PaddedTensor.fixed(g.cast(values, dtype)), 0, size)]


def _range_count(call: RangedCall, start: Node, stop: Node, step: Node) -> Node:
    g = call.g
    if start.dtype == "int64" and is_known(step):
        return progression_count(g, start, stop, g.known(step, "step").item())
    distance = g.math("sub", stop, start)
    if start.dtype != "int64":
        count = g.math("max", g.math("ceil", g.math("div", distance, step)), 0)
        return g.math("min", count, 2 * MAX_ELEMENTS)  # so that it fits an integer
    forwards = g.math("where", g.math("less", step, 0), g.math("neg", distance), distance)
    stride = g.clamped(g.math("abs", step), 1, LONGEST_STRIDE)
    return g.math(
        "max", g.math("div", g.math("add", forwards, g.math("sub", stride, 1)), stride), 0
    )


# Any other operator with `size_operands` goes through `with_measured_sizes`.
DATA_RULES: Mapping[str, Callable[[RangedCall], list[PaddedTensor]]] = {
    "Range": _range,
    "Reshape": _reshape,
    "Slice": lambda call: [sliced(call, _elements(call, 1), _elements(call, 2))],
}
