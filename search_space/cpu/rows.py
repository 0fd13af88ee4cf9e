"""The kernel of a row-wise operator: a pass over the row for each reduction, and one to store."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.codegen import ir
from tilewright.codegen.elementwise import primitives
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.rowwise import LONG_ROW
from tilewright.graph.strided import joined
from tilewright.graph.task import Task
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.tiling import Tiling, parallel_over, sweep, widths
from tilewright.search_space.elements import finished, reduced, reducer
from tilewright.search_space.row import Row, as_rows

CHAINS = 4  # vectors side by side, since each addition waits for the one before
CACHE_LINE = 16  # floats
PASSES = 4  # about how often a kernel reads each element
BANDS = 64  # into which long interleaved rows are divided, whatever the number of threads


def emit_rowwise(
    b: KernelBuilder, task: Task, inputs: list[View], output: Output, lanes: int, threads: int
) -> None:
    inputs, output = as_rows(task, inputs, output)
    _, rows, length = output.shape
    if rows > 1 and length > LONG_ROW and threads > 1:
        _rows_in_bands(b, task, inputs, output, lanes)
    elif rows > 1:
        _rows_abreast(b, task, inputs, output, lanes, threads)
    else:
        _row_by_row(b, task, inputs, output, lanes)


def _row_by_row(
    b: KernelBuilder, task: Task, inputs: list[View], output: Output, lanes: int
) -> None:
    """Emits the stage for rows that are contiguous, with vectors along them."""
    planes, length, width = output.axis(0), output.shape[2], lanes * CHAINS
    output = _in_runs(output)
    *_, runs, run = output.shape
    for plane, _, _ in sweep(b, planes, 1, 1, cost=PASSES * length):
        row = Row(task, inputs, plane, 0)
        for position, op, source in row.reductions():
            row.totals[position] = _total_along(b, row, position, op, source, width)
        with b.loop(runs) as part:
            for column, count in b.spans(run, width):
                value = row.value(row.last, part * run + column, count)
                output.store((plane, 0, part, column), value)


def _rows_abreast(
    b: KernelBuilder, task: Task, inputs: list[View], output: Output, lanes: int, threads: int
) -> None:
    """Emits the stage for rows that are interleaved, with a row in each lane."""
    planes, rows, length = output.shape
    # Few rows are divided among all threads, but no two threads write to one cache line.
    width = min(lanes * CHAINS, CACHE_LINE * ceil_div(planes * rows, threads * CACHE_LINE))
    for plane, first, count in sweep(b, output.axis(0), output.axis(1), width, PASSES * length):
        row = Row(task, inputs, plane, first, abreast=count)
        for position, op, source in row.reductions():
            row.totals[position] = _total_abreast(b, row, position, op, source, count)
        with b.loop(length) as column:
            output.store((plane, first, column), row.value(row.last, column, count), along=1)


def _rows_in_bands(
    b: KernelBuilder, task: Task, inputs: list[View], output: Output, lanes: int
) -> None:
    """Emits a stage for each pass over long interleaved rows, as in an InstanceNorm of a volume.

    Such rows are too few to divide among threads, so each thread takes bands of their columns. A
    reduction leaves a total for each band, and the later stages combine those.
    """
    planes, rows, length = output.shape
    bands = Tiling(length, ceil_div(length, BANDS), even=True)
    earlier: dict[int, tuple[Reduce, View]] = {}  # by position, with totals [plane, row, band]

    def each_band() -> Iterator[tuple[Row, tuple[Index, Index, Index], int, Index, int]]:
        """Yields some rows, their (plane, first row, band), their number, and the band's range."""
        with parallel_over(b, (output.axis(0), bands.count), threads=0) as (plane, band):
            for first, count in b.spans(rows, lanes * CHAINS):
                row = Row(task, inputs, plane, first, abreast=count)
                for position, (op, totals) in earlier.items():
                    of_band = functools.partial(_load_abreast, totals, plane, first, count)
                    total = reduced(b, op, ir.Type(totals.dtype, count), bands.count, of_band)
                    row.totals[position] = finished(op, total, length)
                for start, size in bands.cases(b, band):
                    yield row, (plane, first, band), count, start, size

    any_row = Row(task, inputs, 0, 0)
    for position, op, source in any_row.reductions():
        dtype = any_row.types[source].dtype
        totals = View.scratch(b, dtype, (planes, bands.count, rows)).transposed((0, 2, 1))
        for row, place, count, start, size in each_band():
            term = functools.partial(_value_from, row, source, start, count)
            totals.store(place, reduced(b, op, ir.Type(dtype, count), size, term), along=1)
        earlier[position] = op, totals
    for row, (plane, first, _), count, start, size in each_band():
        with b.loop(start, start + size) as column:
            output.store((plane, first, column), row.value(row.last, column, count), along=1)


def _load_abreast(view: View, plane: Index, first: Index, count: int, column: Index) -> Value:
    return view.load((plane, first, column), count, along=1)


def _value_from(row: Row, position: int, start: Index, lanes: int, offset: Index) -> Value:
    return row.value(position, start + offset, lanes)


def _total_along(
    b: KernelBuilder, row: Row, position: int, op: Reduce, source: int, width: int
) -> Value:
    dtype, length = row.types[source].dtype, row.length
    combine, start = reducer(op.function, dtype)
    kept = _memory_to_keep(b, row, position, source, length)
    if length > LONG_ROW:
        whole, rest = divmod(length, width)
        kind = ir.Type(dtype, width)
        vectors = [reduced(b, op, kind, whole, lambda i: row.value(source, i * width, width))]
        vectors += [row.value(source, whole * width, rest)] if rest else []
    else:
        sums = {
            count: b.variable(ir.constant(start, ir.Type(dtype, count)))
            for count in dict.fromkeys(widths(length, width))
        }
        for column, count in b.spans(length, width):
            value = row.value(source, column, count)
            sums[count].set(combine(sums[count].get(), value))
            if kept is not None:
                b.store(kept + column, value)
        vectors = [own.get() for own in sums.values()]
    total = functools.reduce(combine, [primitives.across_lanes(combine, x) for x in vectors])
    if kept is not None:
        row.kept[source] = kept
    return finished(op, total, length)


def _total_abreast(
    b: KernelBuilder, row: Row, position: int, op: Reduce, source: int, lanes: int
) -> Value:
    kept = _memory_to_keep(b, row, position, source, row.length * lanes)

    def term(column: Index) -> Value:
        value = row.value(source, column, lanes)
        if kept is not None:
            b.store(row.kept_at(kept, column), value)
        return value

    total = reduced(b, op, ir.Type(row.types[source].dtype, lanes), row.length, term)
    if kept is not None:
        row.kept[source] = kept
    return finished(op, total, row.length)


def _memory_to_keep(
    b: KernelBuilder, row: Row, position: int, source: int, size: int
) -> Value | None:
    """Scratch for the terms of a reduction, if a later pass needs them and they stay in the cache.

    Softmax needs its exponentials again, and they are slower to compute than to load.
    """
    again = any(source in s.arguments for at, s in row.steps.items() if at != position)
    is_kept = again and source in row.steps and size <= LONG_ROW
    return b.local(row.types[source].dtype, size) if is_kept else None


def _in_runs(output: Output) -> Output:
    """Splits the columns into [run, element], with the longest runs that are even in every view.

    A row of a GroupNorm has several channels, and its epilogue has a scale for each.
    """
    run = math.gcd(*(view.axes[2][-1][0] for view in output.views))

    def split(view: View) -> View:
        *slower, (size, stride) = view.axes[2]
        runs = joined([*slower, (size // run, stride * run)])
        return replace(view, axes=(*view.axes[:2], runs, joined([(run, stride)])))

    return replace(output, result=split(output.result), operands=tuple(map(split, output.operands)))
