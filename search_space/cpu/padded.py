"""CPU templates for the operators that keep padding from reaching a true result."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from tilewright.codegen import ir
from tilewright.codegen.extents import Digit, PaddedAxis, load_count, quotient
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.padded import Append, ComputedSize, Mask, Regroup, Truncate
from tilewright.graph.sizes import Atom, Dim, Quotient, Symbol, symbols_of
from tilewright.search_space.cpu.copying import copy_tensor, needs_copy
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.template import Config, GenericTemplate


class CpuMask(GenericTemplate):
    """Copies the true part of a tensor along an axis, and fills the rest."""

    name, operators = "generic.mask", (Mask,)
    op: Mask

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        split = (self.op.axis, 1, len(output.shape) - self.op.axis - 1)
        source, output, count = inputs[0].grouped(*split), output.grouped(*split), inputs[1].pointer
        outer, length, inner = output.shape
        if self.op.halo is not None:
            self._emit_with_halo(source, output, count, self.op.halo)
            return
        if inner == 1:
            for row, first, lanes in sweep(b, output.axis(0), output.axis(1), self.lanes):
                left = ir.cast(ir.as_value(load_count(b, count, length) - first), "int32")
                kept = _lane_numbers(lanes) < left
                value = source.load((row, first, 0), lanes, along=1)
                output.store((row, first, 0), ir.select(kept, value, self.op.value), along=1)
            return
        rows = output.grouped(2, 1).axis(0)
        for row, column, lanes in sweep(b, rows, output.axis(2), self.lanes):
            plane, position = ir.unravel(row, outer, length)
            for is_true in b.branches(position < load_count(b, count, length)):
                fill = ir.constant(self.op.value, ir.Type(source.dtype, lanes))
                value = source.load((plane, position, column), lanes) if is_true else fill
                output.store((plane, position, column), value)

    def _emit_with_halo(self, source: View, output: Output, count: Value, halo: int) -> None:
        """Writes the positions up to the halo's end. In place, it starts at the halo."""
        b, (outer, length, _) = source.builder, output.shape

        def first() -> Index:
            return ir.select(needs_copy(source, output), 0, load_count(b, count, length))

        def written() -> Index:
            return ir.smaller(load_count(b, count, length) + halo, length) - first()

        rows = PaddedAxis.of(output.axis(0), Digit(length, written))
        for row, column, lanes in sweep(b, rows, output.axis(2), self.lanes):
            plane, offset = ir.unravel(row, outer, length)
            at = (plane, first() + offset, column)
            for is_true in b.branches(at[1] < load_count(b, count, length)):
                fill = ir.constant(self.op.value, ir.Type(source.dtype, lanes))
                output.store(at, source.load(at, lanes) if is_true else fill)


class CpuAppend(GenericTemplate):
    """Copies the true parts of two tensors. It leaves the first if the result lies there."""

    name, operators = "generic.append", (Append,)
    op: Append

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        axis, capacity, shape = self.op.axis, self.op.capacity, output.shape
        split = (axis, len(shape) - axis)
        first, second = (view.grouped(*split) for view in inputs[:2])
        output = output.grouped(*split)
        inner = output.shape[1] // capacity
        is_moved = needs_copy(first, output)
        cost = output.shape[1] if is_moved is True else second.shape[1]
        for row, _, _ in sweep(b, output.axis(0), 1, 1, cost):
            kept = load_count(b, inputs[2].pointer, min(inputs[0].shape[axis], capacity))
            room = ir.smaller(capacity - kept, inputs[1].shape[axis])
            added = load_count(b, inputs[3].pointer, room)
            with b.when(is_moved):
                self._copy(first, output, row, 0, kept, inner)
            self._copy(second, output, row, kept, added, inner)

    def _copy(
        self, source: View, output: Output, row: Index, start: Index, count: Index, inner: int
    ) -> None:
        """Copies exactly `count` blocks of `inner` elements of a row, to the block `start` on."""
        b, offset = source.builder, start * inner
        if inner >= self.lanes:
            with b.loop(count) as block:
                for column, lanes in b.spans(inner, self.lanes):
                    at = block * inner + column
                    output.store((row, offset + at), source.load((row, at), lanes))
            return
        _copy_run(source, output, row, (0, offset), count * inner, self.lanes)


class CpuRegroup(GenericTemplate):
    """Fills each run of the new last digit from the runs of the old one that it overlaps."""

    name, operators = "generic.regroup", (Regroup,)
    op: Regroup

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        split = (len(output.shape) - 1, 1)
        source, output = inputs[0].grouped(*split), output.grouped(*split)
        digits = [
            Digit(capacity, partial(load_count, b, count.pointer, capacity))
            for capacity, count in zip((*self.op.old, *self.op.new), inputs[1:], strict=True)
        ]
        (*old_runs, old), (*new_runs, new) = digits[: len(self.op.old)], digits[len(self.op.old) :]
        runs = PaddedAxis.of(output.axis(0), *new_runs)
        for index, _, _ in sweep(b, runs, 1, 1, cost=new.size):
            row, run = ir.unravel(index, output.shape[0], runs.size // output.shape[0])
            stored = PaddedAxis.of(*old_runs).valid()
            old_length, new_length = (PaddedAxis.of(digit).end() for digit in (old, new))
            # These two count among the true elements of the row.
            start = PaddedAxis.of(*new_runs).valid().position_of(run) * new_length
            end = ir.smaller(start + new_length, stored.count * old_length)
            first, last = (
                quotient(at, old_length, source.shape[1] + output.shape[1])
                for at in (start, ir.larger(end - 1, 0))
            )
            with b.when(start < end), b.loop(first, last + 1) as part:
                low = ir.larger(start, part * old_length)
                high = ir.smaller(end, (part + 1) * old_length)
                places = (
                    stored.at(part) * old.size + (low - part * old_length),
                    run * new.size + (low - start),
                )
                _copy_run(source, output, row, places, high - low, self.lanes)


def _copy_run(
    source: View, output: Output, row: Index, starts: tuple[Index, Index], length: Index, lanes: int
) -> None:
    """Copies exactly `length` elements of a row, from the first of `starts` to the second."""
    b, (origin, target) = source.builder, starts
    with b.loop(length // lanes) as vector:
        at = vector * lanes
        output.store((row, target + at), source.load((row, origin + at), lanes))
    with b.loop(length // lanes * lanes, length) as at:
        output.store((row, target + at), source.load((row, origin + at)))


class CpuTruncate(GenericTemplate):
    """Copies a tensor. Its extents leave out the padding."""

    name, operators = "generic.truncate", (Truncate,)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        copy_tensor(b, inputs[0], output, self.lanes)


class CpuComputedSize(GenericTemplate):
    """Evaluates a size from the values of its symbols."""

    name, operators = "generic.computed_size", (ComputedSize,)
    op: ComputedSize

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        with b.parallel(1):
            pairs = zip(symbols_of(self.op.size), inputs, strict=True)
            lengths = {symbol: view.load([0]) for symbol, view in pairs}
            output.store([0], ir.as_value(_evaluated(self.op.size, lengths)))


def _evaluated(size: Dim, lengths: Mapping[Symbol, Value]) -> Index:
    def atom_value(atom: Atom) -> Index:
        if isinstance(atom, Symbol):
            return lengths[atom]
        if isinstance(atom, Quotient):  # the IR divides only what is not negative
            dividend, divisor = _evaluated(atom.dividend, lengths), atom.divisor
            below_zero = 0 - (divisor - 1 - dividend) // divisor
            return ir.select(dividend < 0, below_zero, dividend // divisor)
        return ir.smaller(_evaluated(atom.first, lengths), _evaluated(atom.second, lengths))

    if isinstance(size, int):
        return size
    return sum(math.prod(map(atom_value, atoms), start=n) for atoms, n in size.terms)


def _lane_numbers(lanes: int) -> Value:
    return ir.vector([ir.constant(lane, ir.Type("int32")) for lane in range(lanes)])
