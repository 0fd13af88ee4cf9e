"""Builds a padded graph from the fixed graphs that one piece of a model has at a few sizes.

Converters know only fixed shapes. If they make the same nodes at every sampled size, and each
number that differs is one polynomial of the sizes, then those nodes are applied to padded tensors.
Anything else is refused. So every operator takes ranges with no code of its own.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.operators import apply_padded, collected
from tilewright.graph.frontends.ranges.sampling import LengthPool
from tilewright.graph.frontends.ranges.tensor import (
    DataSizeRefused,
    PaddedTensor,
    RangeRefused,
    axis_of_size,
    is_padded,
)
from tilewright.graph.model import Node, in_order
from tilewright.graph.ops.basic import Reduce, Reshape, Slice
from tilewright.graph.ops.control import Collect
from tilewright.graph.ops.layers import Conv, Pool
from tilewright.graph.ops.padded import Mask
from tilewright.graph.sizes import (
    DataSymbol,
    Dim,
    Lengths,
    Size,
    Symbol,
    bounds,
    product,
    symbols_of,
    value_of,
)
from tilewright.graph.tensor import Array, ShapeError, Unsupported

HIGHEST_DEGREE = 4  # of a product of sizes that a number is recognised as
MOST_TRACES = 24


class _Ambiguous(Exception):
    """The traces so far cannot tell two sizes apart, and one at these lengths can."""

    def __init__(self, lengths: Lengths) -> None:
        self.lengths = lengths


@dataclass(frozen=True)
class Trace:
    """The nodes of a piece of a model at fixed sizes, from `inputs` to `results`."""

    inputs: Sequence[Node]
    results: Sequence[Node]


def generalised(
    b: PaddedBuilder,
    trace_at: Callable[[Lengths], Trace],
    operands: Sequence[PaddedTensor],
    sizes: Sequence[Dim] = (),
    pads_by_size: bool = False,
) -> list[PaddedTensor]:
    """The results of a piece of a model on padded operands, which stand for its traces' inputs.

    `sizes` are those that it depends on besides the operands' shapes. If it `pads_by_size`, a
    strided window may be padded differently at a size that is not sampled.
    """
    digits = (digit.size for x in operands for axis in x.axes for digit in axis)
    known = list(dict.fromkeys(size for size in (*digits, *sizes) if isinstance(size, Size)))
    symbols = symbols_of(*known)
    try:
        return _generalised(b, trace_at, operands, known, symbols, pads_by_size)
    except DataSizeRefused:
        # The user cannot narrow a count of the data, so only a run with too few elements fails.
        usable = [_from_least_usable(trace_at, symbols, symbol) for symbol in symbols]
        if usable == symbols:
            raise
    for symbol, own in zip(symbols, usable, strict=True):
        b.require_at_most(own.low, Size.of(symbol))
    return _generalised(b, trace_at, operands, known, usable, pads_by_size)


def _from_least_usable(
    trace_at: Callable[[Lengths], Trace], symbols: Sequence[Symbol], symbol: Symbol
) -> Symbol:
    """A symbol of the data without the short lengths that a piece of a model cannot take."""

    def is_usable(length: int) -> bool:
        try:
            trace = trace_at({**{x.name: x.high for x in symbols}, symbol.name: length})
        except (ShapeError, Unsupported):
            return False
        return all(y.size for y in trace.results)

    lengths = range(max(symbol.low, 1), symbol.high)
    if not isinstance(symbol, DataSymbol) or is_usable(lengths.start):
        return symbol
    return replace(symbol, low=lengths.start + bisect.bisect(lengths, False, key=is_usable))


def _generalised(
    b: PaddedBuilder,
    trace_at: Callable[[Lengths], Trace],
    operands: Sequence[PaddedTensor],
    known: list[Size],
    symbols: Sequence[Symbol],
    pads_by_size: bool,
) -> list[PaddedTensor]:
    """The same from traces in the ranges of `symbols`, which the `known` sizes are made of."""
    pool = LengthPool.of(*symbols)
    points = pool.first_samples(known)
    traces = [trace_at(points[0]), *(_traced_or_refused(trace_at, x, symbols) for x in points[1:])]
    while True:
        replay = _Replay(b, pool, points, known.copy(), pads_by_size)
        try:
            results = replay.results(traces, operands)
            break
        except _Ambiguous as ambiguous:
            if len(points) == MOST_TRACES:
                raise replay.refusal("it has too many sizes to tell them apart") from None
            points.append(ambiguous.lengths)
            traces.append(_traced_or_refused(trace_at, ambiguous.lengths, symbols))

    smallest = {symbol.name: max(symbol.low, 1) for symbol in symbols}
    if all(value_of(size, smallest) > 0 for size in known):
        try:
            shapes = [y.shape for y in _traced_or_refused(trace_at, smallest, symbols).results]
        except Unsupported:  # a converter's doubt about a size of 1, which the other sizes settle
            return results
        if shapes != [tuple(value_of(dim, smallest) for dim in y.dims) for y in results]:
            raise replay.refusal(f"it gives another kind of shape for {_described(smallest)}")
    return results


def _traced_or_refused(
    trace_at: Callable[[Lengths], Trace], lengths: Lengths, symbols: Sequence[Symbol]
) -> Trace:
    try:
        return trace_at(lengths)
    except ShapeError as error:
        raise RangeRefused.of(symbols, f"for {_described(lengths)}, {error}") from None


def _described(lengths: Lengths) -> str:
    return " and ".join(f"{name} = {length}" for name, length in lengths.items())


@dataclass(frozen=True)
class _Replay:
    """Applies the nodes that some traces have in common to padded tensors."""

    b: PaddedBuilder
    pool: LengthPool
    points: Sequence[Lengths]  # of the traces
    known: list[Size]  # the sizes met so far, which numbers may be made of
    pads_by_size: bool
    made: dict[Node, PaddedTensor] = field(default_factory=dict)  # by the first trace's nodes

    def refusal(self, cause: str, node: Node | None = None) -> RangeRefused:
        if node and node.name != self.b.g.name:
            cause = f"at the node {node.name!r}, {cause}"
        return self.b.refusal(self.known, cause)

    def results(
        self, traces: Sequence[Trace], operands: Sequence[PaddedTensor]
    ) -> list[PaddedTensor]:
        self._check_samples()
        self.made.update(zip(traces[0].inputs, operands, strict=True))
        orders = [in_order([*trace.inputs, *trace.results]) for trace in traces]
        positions = [{node: at for at, node in enumerate(order)} for order in orders]
        for nodes in zip(*orders, strict=False):
            forms = {
                (type(node.op), node.dtype, node.rank, *(own[x] for x in node.inputs))
                for node, own in zip(nodes, positions, strict=True)
            }
            if len(forms) > 1:
                raise self.refusal("it takes other steps at other sizes", nodes[0])
            if nodes[0] not in self.made:
                self._replay(nodes)
        ends = {tuple(own[y] for y in t.results) for t, own in zip(traces, positions, strict=True)}
        if len(ends) > 1:
            raise self.refusal("it takes other steps at other sizes")
        return [self.made[y] for y in traces[0].results]

    def _replay(self, nodes: Sequence[Node]) -> None:
        first = nodes[0]
        try:
            result = self._applied(PaddedBuilder(self.b.g.named(first.name), self.b.sizes), nodes)
        except RangeRefused as error:
            if first.name == self.b.g.name:
                raise
            raise type(error)(f"at the node {first.name!r}, {error}") from None
        for node, lengths in zip(nodes, self.points, strict=True):
            if node.shape != tuple(value_of(dim, lengths) for dim in result.dims):
                raise self.refusal("its result's shape does not follow from its operands'", first)
        sizes = (digit.size for axis in result.axes for digit in axis)
        if new := [size for size in sizes if isinstance(size, Size) and size not in self.known]:
            self.known.extend(dict.fromkeys(new))
            self._check_samples()
        self.made[first] = result

    def _check_samples(self) -> None:
        if lengths := self.pool.breaking_a_relation(self.known, self.points):
            raise _Ambiguous(lengths)

    def _applied(self, b: PaddedBuilder, nodes: Sequence[Node]) -> PaddedTensor:
        first, op = nodes[0], nodes[0].op
        if first.value is not None:
            return self._constant(b, nodes)
        operands = [self.made[x] for x in first.inputs]
        if isinstance(op, Reshape):
            return b.reshape(operands[0], self._sizes(b, [node.shape for node in nodes]))
        if isinstance(op, Slice):
            return self._slice(b, operands[0], nodes)
        if isinstance(op, Collect):
            (rows,) = self._sizes(b, [(node.shape[op.axis],) for node in nodes])
            return collected(b, op.axis, rows, *operands)
        if any(node.op != op for node in nodes):
            raise b.refusal(self.known, "its padding or its windows change with the size")
        if not any(x.is_padded for x in operands):
            return PaddedTensor.fixed(b.g.apply(op, *(x.node for x in operands)))
        if self.pads_by_size and isinstance(op, Conv | Pool):
            for slide, axis in zip(op.window, operands[0].axes[1:], strict=False):
                if is_padded(axis) and min(slide.stride, slide.reach) > 1:
                    raise b.refusal(
                        operands[0].dims, "the padding of its strided window may depend on it"
                    )
        result = apply_padded(b, op, operands)
        if isinstance(op, Reduce) and result.node.op == op:
            # The rest of a softmax reads the masked scores too, and so needs no further mask.
            (masked,) = result.node.inputs
            if isinstance(masked.op, Mask) and masked.inputs[0] is operands[0].node:
                self.made[first.inputs[0]] = PaddedTensor(masked, operands[0].axes)
        return result

    def _slice(self, b: PaddedBuilder, x: PaddedTensor, nodes: Sequence[Node]) -> PaddedTensor:
        ops = [node.op for node in nodes if isinstance(node.op, Slice)]
        if any(op.steps != ops[0].steps for op in ops):
            raise b.refusal(self.known, "the step of its slice changes with the size")
        starts = self._sizes(b, [op.starts for op in ops])
        lengths = self._sizes(b, [op.shape for op in ops])
        for at, (start, step, length) in enumerate(zip(starts, ops[0].steps, lengths, strict=True)):
            for index in (start, start + (length - 1) * step) if length != x.dims[at] else ():
                b.require_at_most(0, index)
                b.require_at_most(index + 1, x.dims[at])
            x = b.sliced(x, at, start, step or 1, length if step else 1)
        return b.expand(x, lengths)

    def _constant(self, b: PaddedBuilder, nodes: Sequence[Node]) -> PaddedTensor:
        """A constant that is the same in all traces, or a size, or the start of the largest one."""
        first, values = nodes[0], [np.asarray(node.value) for node in nodes]
        dims = self._sizes(b, [value.shape for value in values])
        if all(_have_same_start(values[0], value) for value in values[1:]):
            if first.shape == tuple(bounds(dim)[1] for dim in dims):
                return PaddedTensor(first, tuple(map(axis_of_size, dims)))
        elif all(value.size == 1 and float(value.item()).is_integer() for value in values):
            (size,) = self._sizes(b, [(int(value.item()),) for value in values])
            return PaddedTensor.fixed(b.g.reshape(b.number(size, first.dtype), first.shape))
        raise b.refusal(self.known, "the indices or weights that it needs change with the size")

    def _sizes(self, b: PaddedBuilder, rows: Sequence[Sequence[int]]) -> tuple[Dim, ...]:
        """The size that each column of numbers stands for. There is a row for each trace."""
        return tuple(self._size(b, numbers) for numbers in zip(*rows, strict=True))

    def _size(self, b: PaddedBuilder, numbers: tuple[int, ...]) -> Dim:
        if len(set(numbers)) == 1:
            return numbers[0]
        if not (fitting := list(dict.fromkeys(self._fitting(np.array(numbers, object))))):
            raise b.refusal(self.known, "what it makes of the size is no sum or product of sizes")
        for other in fitting[1:]:
            if lengths := self.pool.telling_apart(self.known, fitting[0], other):
                raise _Ambiguous(lengths)
        return fitting[0]

    def _fitting(self, numbers: Array) -> Iterator[Dim]:
        """The multiples of products of sizes, and the sums of sizes, that have these values."""

        def sampled(size: Dim) -> Array:
            return np.array([value_of(size, lengths) for lengths in self.points], object)

        # A size such as 12 * batch is split again, so its parts count by themselves.
        parts = [size // math.gcd(*(n for _, n in size.terms)) for size in self.known]
        factors = {x: sampled(x) for x in (*parts, *map(Size.of, symbols_of(*self.known)))}
        for degree in range(1, HIGHEST_DEGREE + 1):
            for chosen in itertools.combinations_with_replacement(factors, degree):
                values = functools.reduce(np.multiply, map(factors.__getitem__, chosen))
                if values[0] and (values * (numbers[0] // values[0]) == numbers).all():
                    yield product(chosen) * (numbers[0] // values[0])
        for size in (*self.known, *(x + y for x, y in itertools.combinations(self.known, 2))):
            if len(offsets := set(numbers - sampled(size))) == 1:
                yield size + offsets.pop()


def _have_same_start(a: Array, b: Array) -> bool:
    """Whether two arrays have the same bytes where they overlap."""
    overlap = tuple(slice(min(pair)) for pair in zip(a.shape, b.shape, strict=True))
    is_same_view = (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides)
    return is_same_view or a[overlap].tobytes() == b[overlap].tobytes()
