"""ONNX's sequences and optionals. They disappear on import, and only their tensors are left."""

import itertools
from collections.abc import Callable

import onnx

from tilewright.graph.builder import axis_of, is_known
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.structure import (
    Container,
    StructureCall,
    Tensors,
    is_container,
)
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.tensor import PaddedTensor, axis_of_digits
from tilewright.graph.model import Node
from tilewright.graph.sizes import Dim, depends_on_data
from tilewright.graph.tensor import MAX_NODES, ShapeError, Unsupported, replaced, require


def with_new_axis(b: PaddedBuilder, x: PaddedTensor, axis: int) -> PaddedTensor:
    return b.with_axes(x, (*x.axes[:axis], (), *x.axes[axis:]))


def without_axis(b: PaddedBuilder, x: PaddedTensor, axis: int) -> PaddedTensor:
    return b.with_axes(x, x.axes_with(axis))


def stacked(b: PaddedBuilder, items: Tensors, axis: int) -> PaddedTensor:
    return b.concat([with_new_axis(b, x, axis) for x in items], axis)


def _rows(sequence: PaddedTensor) -> PaddedTensor | None:
    return sequence.node.op.rows if isinstance(sequence.node.op, Container) else None


def items_of(call: StructureCall, sequence: PaddedTensor) -> Tensors:
    b, op = call.b, sequence.node.op
    if not isinstance(op, Container) or op.items is None:
        raise ShapeError("its operand is no sequence")
    if op.rows is None:
        return op.items
    length = _known_length(b, op.rows.dims[0])
    return [without_axis(b, b.sliced(op.rows, 0, at, 1, 1), 0) for at in range(length)]


def _known_length(b: PaddedBuilder, length: Dim) -> int:
    if depends_on_data(length):
        raise Unsupported("a sequence whose length is computed at run time")
    if not isinstance(length, int):
        raise b.refusal((length,), "the length of its sequence depends on the size")
    if length > MAX_NODES:
        raise Unsupported(f"a sequence of more than {MAX_NODES:,} tensors")
    return length


def _axis_moved(b: PaddedBuilder, x: PaddedTensor, source: int, destination: int) -> PaddedTensor:
    order = [axis for axis in range(x.node.rank) if axis != source]
    return b.transpose(x, (*order[:destination], source, *order[destination:]))


def _sequence(call: StructureCall, *items: PaddedTensor) -> PaddedTensor:
    require(len({x.node.dtype for x in items}) <= 1, "its tensors differ in type")
    require(not any(is_container(x) for x in items), "an item is no tensor")
    return call.container(items)


def _position(call: StructureCall, given: PaddedTensor, length: int, last: int) -> int:
    """A known position in a sequence, which may count from the end and be up to `last`."""
    (position,) = call.g.integers(given.node, "a position")
    require(-length <= position <= last, f"a sequence of {length} has no position {position}")
    return position + length * (position < 0)


def _empty(call: StructureCall, *, dtype: int = 1) -> PaddedTensor:
    return _sequence(call)  # the tensors that are put into it have their own type


def _length(call: StructureCall, sequence: PaddedTensor) -> PaddedTensor:
    rows = _rows(sequence)
    return PaddedTensor.fixed(
        call.b.number(rows.dims[0] if rows else len(items_of(call, sequence)))
    )


def _at(call: StructureCall, sequence: PaddedTensor, position: PaddedTensor) -> PaddedTensor:
    b, rows = call.b, _rows(sequence)
    if rows is None:
        items = items_of(call, sequence)
        if is_known(position.node) or len({x.dims for x in items}) != 1:
            return items[_position(call, position, len(items), len(items) - 1)]
        rows = stacked(b, items, 0)
    index = PaddedTensor.fixed(b.g.reshape(position.node, (1,)))
    return without_axis(b, b.gather(rows, index, 0), 0)


def _insert(
    call: StructureCall, sequence: PaddedTensor, x: PaddedTensor, where: PaddedTensor | None = None
) -> PaddedTensor:
    items = items_of(call, sequence)
    at = _position(call, where, len(items), len(items)) if where else len(items)
    return _sequence(call, *items[:at], x, *items[at:])


def _erase(
    call: StructureCall, sequence: PaddedTensor, where: PaddedTensor | None = None
) -> PaddedTensor:
    items = items_of(call, sequence)
    require(bool(items), "its sequence is empty")
    at = _position(call, where, len(items), len(items) - 1) if where else len(items) - 1
    return _sequence(call, *items[:at], *items[at + 1 :])


def _split(
    call: StructureCall,
    x: PaddedTensor,
    split: PaddedTensor | None = None,
    *,
    axis: int = 0,
    keepdims: int = 1,
) -> PaddedTensor:
    b, axis = call.b, axis_of(x.node, axis)
    size, lengths = x.dims[axis], call.g.integers(split.node, "lengths") if split else (1,)
    if not (split and split.node.rank):  # one length for all parts but the last
        (each,) = lengths
        require(each > 0, f"its parts have the length {each}")
        # ONNX ignores `keepdims` if a length is given. ONNX Runtime and PyTorch's unbind do not.
        if each == 1:
            rows = _axis_moved(b, x, axis, 0)
            return call.sequence_of_rows(with_new_axis(b, rows, axis + 1) if keepdims else rows)
        whole = _known_length(b, size // each)
        rest = _known_length(b, size - whole * each)
        lengths = (each,) * whole + (rest,) * (rest > 0)
    require(min(lengths, default=0) >= 0, "a part has a negative length")
    b.require_equal(size, sum(lengths))
    starts = itertools.accumulate(lengths, initial=0)
    parts = [b.sliced(x, axis, start, 1, n) for start, n in zip(starts, lengths, strict=False)]
    return _sequence(call, *parts)


def _concat(
    call: StructureCall, sequence: PaddedTensor, *, axis: int, new_axis: int = 0
) -> PaddedTensor:
    if rows := _rows(sequence):
        axis = axis_of(rows.node, axis, rows.node.rank - (not new_axis))
        y = _axis_moved(call.b, rows, 0, axis)
        if new_axis:
            return y
        joined = axis_of_digits(*y.axes[axis], *y.axes[axis + 1])
        return call.b.with_axes(y, (*y.axes[:axis], joined, *y.axes[axis + 2 :]))
    items = items_of(call, sequence)
    require(bool(items), "its sequence is empty")
    axis = axis_of(items[0].node, axis, items[0].node.rank + bool(new_axis))
    return stacked(call.b, items, axis) if new_axis else call.b.concat(items, axis)


def _map(call: StructureCall, *operands: PaddedTensor, body: onnx.GraphProto) -> Tensors:
    length = len(items_of(call, operands[0]))
    columns = [items_of(call, x) if is_container(x) else [x] * length for x in operands]
    require(all(len(own) == length for own in columns), "its sequences differ in length")
    results = [call.run(body, arguments, None) for arguments in zip(*columns, strict=True)]
    return [_sequence(call, *(own[at] for own in results)) for at in range(len(body.output))]


def _optional(
    call: StructureCall, x: PaddedTensor | None = None, *, type: object = None
) -> PaddedTensor:
    return x or call.container(None)


def _has_element(call: StructureCall, x: PaddedTensor | None = None) -> PaddedTensor:
    return PaddedTensor.fixed(call.g.constant(x is not None and x.node.dtype != "optional"))


def _element(call: StructureCall, x: PaddedTensor) -> PaddedTensor:
    require(x.node.dtype != "optional", "its optional has no value")
    return x


def _reverse(g: Scope, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    """Reverses the start of each sequence in a batch. A length out of range fails the run."""
    require(x.rank > 1 and {batch_axis, time_axis} == {0, 1}, "its axes must be 0 and 1")
    require(lengths.shape == (x.shape[batch_axis],), "it needs a length for each sequence")
    rows = g.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
    shapes = [replaced((1, 1), axis, x.shape[axis]) for axis in (0, 1)]
    place = [g.reshape(g.coordinates(x, axis), shapes[axis]) for axis in (0, 1)]
    lengths, time = g.reshape(g.cast(lengths, "int64"), shapes[batch_axis]), place[time_axis]
    mirrored = g.math("sub", g.math("sub", lengths, 1), time)
    place[time_axis] = g.math("where", g.math("less", time, lengths), mirrored, time)
    index = g.math("add", g.math("mul", place[0], x.shape[1]), place[1])
    limits = g.math("less_equal", 0, lengths), g.math("less_equal", lengths, x.shape[time_axis])
    return g.gather(rows, g.math("where", g.math("and", *limits), index, rows.shape[0]), 0)


def _structural(convert: Callable[..., PaddedTensor | Tensors], limits: str = "") -> Converter:
    return Converter(convert, limits=limits, is_structural=True)


_KNOWN = "The position is known when compiling"
CONVERTERS = {
    "ConcatFromSequence": _structural(_concat),
    "Optional": _structural(_optional),
    "OptionalGetElement": _structural(_element),
    "OptionalHasElement": _structural(_has_element),
    "ReverseSequence": Converter(_reverse),
    "SequenceAt": _structural(_at, f"{_KNOWN}, or all tensors have one shape"),
    "SequenceConstruct": _structural(_sequence),
    "SequenceEmpty": _structural(_empty),
    "SequenceErase": _structural(_erase, _KNOWN),
    "SequenceInsert": _structural(_insert, _KNOWN),
    "SequenceLength": _structural(_length),
    "SequenceMap": _structural(_map),
    "SplitToSequence": _structural(_split, "The lengths are known when compiling"),
}
